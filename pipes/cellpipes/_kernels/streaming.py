"""Prefetches, and stores that bypass the cache, for which numba has no syntax."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature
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


def _stream_line(_: Any, target: Any, source: Any, leaves_zeros: Any) -> Definition:
    """Copy the line at the address `source` to the aligned address `target`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        line = ir.VectorType(ir.IntType(64), LINE_BYTES // 8)
        to, origin = (builder.inttoptr(address, line.as_pointer()) for address in values[:2])
        store = builder.store(builder.load(origin, align=1), to, align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        with builder.if_then(values[2]):
            builder.store(line(None), origin, align=1)

    return types.void(types.int64, types.int64, types.boolean), generate


def _finish_stores(_: Any) -> Definition:
    """Make streamed lines visible to other cores."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


def _prefetch_line(_: Any, address: Any) -> Definition:
    """Start loading the line at `address`. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer, number = builder.inttoptr(values[0], cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, number(0), number(2), number(1)])  # Data, to read, into level 2.

    return types.void(types.int64), generate


prefetch_line = intrinsic(_prefetch_line)
stream_line = intrinsic(_stream_line)
finish_stores = intrinsic(_finish_stores)


@inner_loop
def scratch_start(row: Array, room: Array) -> int:
    """Return the place in `room` that lies in its cache line as the start of `row` does.

    From a scratch row that starts there, `stream` reads whole lines, and straddles none.
    """
    return (address(row) - address(room)) % LINE_BYTES // row.itemsize  # type: ignore[no-any-return]


@inner_loop
def stream(target: int, source: int, n_bytes: int, leaves_zeros: bool) -> None:
    """Do as `memcpy`, without reading the target into the cache. `leaves_zeros` clears the source."""
    head = min(n_bytes, -target % LINE_BYTES)
    tail = n_bytes - (n_bytes - head) % LINE_BYTES
    if head:
        memcpy(target, source, head)
        memset(source, 0, head * leaves_zeros)
    for offset in range(head, tail, LINE_BYTES):
        stream_line(target + offset, source + offset, leaves_zeros)
    if tail < n_bytes:
        memcpy(target + tail, source + tail, n_bytes - tail)
        memset(source + tail, 0, (n_bytes - tail) * leaves_zeros)


@inner_loop
def prefetch(array: Array, start: int, n_bytes: int) -> None:
    """Start loading a row that begins at the byte `start`, while the row before it is worked on."""
    for offset in range(0, min(n_bytes + LINE_BYTES, _PREFETCHED_BYTES), LINE_BYTES):
        prefetch_line(address(array) + start + offset)
