"""Prefetches, and stores that bypass the cache, for which numba has no syntax."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from cellpipes._kernels.jit import inner_loop
from cellpipes._kernels.native import address, memcpy, memset
from cellpipes._types import Array

# An intrinsic's signature, and the function that generates its code.
Definition: TypeAlias = tuple[Signature, Callable[..., ir.Value]]

LINE_BYTES = 64
# A larger output would not stay in the CPU cache, and is written past it.
CACHED_OUTPUT_BYTES = 4 << 20
# After this much of a row, the processor's own prefetcher has noticed and taken over.
_PREFETCHED_BYTES = 2048


def _line_mover(*, leaves_zeros: bool) -> Callable[..., Definition]:
    """Return an intrinsic that copies the line at address `source` to the aligned address `target`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, addresses: Sequence[ir.Value]
    ) -> ir.Value:
        line = ir.VectorType(ir.IntType(64), LINE_BYTES // 8)
        to, origin = (builder.inttoptr(address, line.as_pointer()) for address in addresses)
        store = builder.store(builder.load(origin, align=1), to, align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        if leaves_zeros:
            builder.store(ir.Constant(line, None), origin, align=1)
        return context.get_dummy_value()

    def move_line(typing_context: Context, target: types.Integer, source: types.Integer) -> Definition:
        return types.void(types.int64, types.int64), generate

    return move_line


def _finish_stores(typing_context: Context) -> Definition:
    """Make drained lines visible to other cores."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate


def _prefetch_line(typing_context: Context, address: types.Integer) -> Definition:
    """Start loading the line at `address`. Any address is safe."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        pointer, number = builder.inttoptr(arguments[0], cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, number(0), number(2), number(1)])  # Data, to read, into level 2.
        return context.get_dummy_value()

    return types.void(types.int64), generate


prefetch_line = intrinsic(_prefetch_line)
drain_line = intrinsic(_line_mover(leaves_zeros=True))
stream_line = intrinsic(_line_mover(leaves_zeros=False))
finish_stores = intrinsic(_finish_stores)


@inner_loop
def scratch_start(row: Array, room: Array) -> int:
    """Return the place in `room` that lies in its cache line as the start of `row` does.

    From a scratch row that starts there, `drain_row` reads and zeroes whole lines, and straddles none.
    """
    return (address(row) - address(room)) % LINE_BYTES // row.itemsize  # type: ignore[no-any-return]


@inner_loop
def _whole_lines(target: int, n_bytes: int) -> tuple[int, int]:
    """Return the offsets between which these bytes fill whole lines."""
    head = min(n_bytes, -target % LINE_BYTES)
    return head, n_bytes - (n_bytes - head) % LINE_BYTES


@inner_loop
def drain_row(scratch: Array, row: Array) -> None:
    """Move `scratch` to `row` without reading `row` into the cache, and zero `scratch`."""
    target, source, n_bytes = address(row), address(scratch), row.size * row.itemsize
    head, tail = _whole_lines(target, n_bytes)
    if head:
        memcpy(target, source, head)
        memset(source, 0, head)
    for offset in range(head, tail, LINE_BYTES):
        drain_line(target + offset, source + offset)
    if tail < n_bytes:
        memcpy(target + tail, source + tail, n_bytes - tail)
        memset(source + tail, 0, n_bytes - tail)


@inner_loop
def stream(target: int, source: int, n_bytes: int) -> None:
    """Do as `memcpy`, without reading the target into the cache."""
    head, tail = _whole_lines(target, n_bytes)
    if head:
        memcpy(target, source, head)
    for offset in range(head, tail, LINE_BYTES):
        stream_line(target + offset, source + offset)
    if tail < n_bytes:
        memcpy(target + tail, source + tail, n_bytes - tail)


@inner_loop
def prefetch(array: Array, start: int, n_bytes: int) -> None:
    """Start loading a row that begins at the byte `start`, while the row before it is worked on."""
    for offset in range(0, min(n_bytes + LINE_BYTES, _PREFETCHED_BYTES), LINE_BYTES):
        prefetch_line(address(array) + start + offset)
