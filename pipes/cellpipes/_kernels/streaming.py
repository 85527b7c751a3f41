"""Prefetches, and stores that bypass the cache, for which numba has no syntax."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from cellpipes._kernels.jit import inner_loop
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
    return int(np.int64(row.ctypes.data) - np.int64(room.ctypes.data)) % LINE_BYTES // row.itemsize


@inner_loop
def drain_row(scratch: Array, row: Array) -> None:
    """Move `scratch` to `row` without reading `row` into the cache, and zero `scratch`."""
    target, source = np.int64(row.ctypes.data), np.int64(scratch.ctypes.data)
    head = min(row.size, int(-target % LINE_BYTES) // row.itemsize)
    lines = (row.size - head) * row.itemsize // LINE_BYTES
    for j in range(head):
        row[j] = scratch[j]
        scratch[j] = 0
    for line in range(lines):
        offset = head * row.itemsize + line * LINE_BYTES
        drain_line(target + offset, source + offset)
    for j in range(head + lines * LINE_BYTES // row.itemsize, row.size):
        row[j] = scratch[j]
        scratch[j] = 0


@inner_loop
def stream_row(source: Array, row: Array) -> None:
    """Copy `source` to the start of `row` without reading that into the cache. They have the same layout."""
    target, origin = np.int64(row.ctypes.data), np.int64(source.ctypes.data)
    head = min(source.size, int(-target % LINE_BYTES) // row.itemsize)
    lines = (source.size - head) * row.itemsize // LINE_BYTES
    for j in range(head):
        row[j] = source[j]
    for line in range(lines):
        offset = head * row.itemsize + line * LINE_BYTES
        stream_line(target + offset, origin + offset)
    for j in range(head + lines * LINE_BYTES // row.itemsize, source.size):
        row[j] = source[j]


@inner_loop
def prefetch(array: Array, start: int, n_bytes: int) -> None:
    """Start loading a row that begins at the byte `start`, while the row before it is worked on."""
    for offset in range(0, min(n_bytes + LINE_BYTES, _PREFETCHED_BYTES), LINE_BYTES):
        prefetch_line(np.int64(array.ctypes.data) + start + offset)
