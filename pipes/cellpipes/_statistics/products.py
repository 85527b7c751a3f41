"""Kernels for the products of a batch's rows with a dense matrix, and with themselves.

All add multiples of short dense rows, *strips*, in vector registers. Each entry of a result gets its terms in
one order, however the work is divided. With a sixth of the values non-zero, X'X is four times as
fast as BLAS makes it from dense rows.
"""

import math
from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.streaming import LINE_BYTES, Definition
from cellpipes._statistics.sums import HostRows, part_of_row, row_of
from cellpipes._types import Array

# A strip takes half the vector registers of AVX2 or NEON. X'X is summed in strips of float64.
_STRIP_BYTES = 256
STRIP = _STRIP_BYTES // 8
# X'X takes this many cells at a time, so that their strips stay in the CPU cache.
BLOCK_ROWS = 512
# A dense matrix is taken in blocks of its rows, which stay in the CPU's first cache if they have these bytes.
# For sparser data they grow, until a block holds this many of a cell's values.
_BLOCK_BYTES, _VALUES_IN_BLOCK = 24 << 10, 64


def in_strips(dense: Array) -> Array:
    """Return a copy in float64, with zeros after each row up to whole strips."""
    padded = aligned_zeros(len(dense), -(-dense.shape[1] // STRIP) * STRIP)
    padded[:, : dense.shape[1]] = dense
    return padded


def aligned_zeros(*shape: int) -> Array:
    """Do as `np.zeros`, from the start of a cache line. Loads that straddle two take twice as long."""
    room = np.zeros(math.prod(shape) + LINE_BYTES // 8)
    return room[-room.ctypes.data % LINE_BYTES // 8 :][: math.prod(shape)].reshape(shape)


def _add_strips(
    typing_context: Context, out: types.Array, dense: types.Array, picks: types.Array, factors: types.Array
) -> Definition:
    """Do `out += factors @ dense[picks]` for the first strip of columns, with no check of bounds."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        target, source, rows, numbers = (
            context.make_array(kind)(context, builder, each)
            for kind, each in zip(signature.args, arguments, strict=True)
        )
        lanes, int32 = 8 * _STRIP_BYTES // out.dtype.bitwidth, ir.IntType(32)
        strip, anything = ir.VectorType(context.get_value_type(out.dtype), lanes), ir.Undefined
        stride, place = (
            builder.extract_value(source.strides, 0),
            builder.bitcast(target.data, strip.as_pointer()),
        )
        total = cgutils.alloca_once_value(builder, builder.load(place, align=1))
        with cgutils.for_range(builder, rows.nitems) as step:
            row, factor = (builder.load(builder.gep(each.data, [step.index])) for each in (rows, numbers))
            offset = builder.mul(context.cast(builder, row, picks.dtype, types.intp), stride)
            values = builder.load(cgutils.pointer_add(builder, source.data, offset, place.type), align=1)
            factor = context.cast(builder, factor, factors.dtype, out.dtype)
            first = builder.insert_element(strip(anything), factor, int32(0))
            spread = builder.shuffle_vector(first, first, ir.VectorType(int32, lanes)(None))
            product = builder.fmul(spread, values, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        builder.store(builder.load(total), place, align=1)
        return context.get_dummy_value()

    assert out.dtype == dense.dtype
    return types.void(out, dense, picks, factors), generate


add_strips = intrinsic(_add_strips)


@inner_loop
def _block_width(rows: HostRows, dense: Array) -> int:
    sparsity = rows.n_rows * rows.width // max(rows.data.size, 1)
    return max(_BLOCK_BYTES // max(dense.strides[0], 1), _VALUES_IN_BLOCK * sparsity, 1)


@inner_loop
def _next_values(rows: HostRows, i: int, stop: int, places: Array) -> tuple[Array, Array]:
    """Return row `i` from its entry `places[i]` up to the column `stop`, and move that place on."""
    (columns, values), first = row_of(rows, i), places[i]
    last = min(stop, values.size) if rows.is_dense or stop >= rows.width else first
    while last < values.size and columns[last] < stop:
        last += 1
    places[i] = last
    return columns[first:last], values[first:last]


@loop
def multiply(rows: HostRows, dense: Array, places: Array, out: Array) -> None:
    """Add `rows @ dense` to `out`. Both hold whole strips. `places` has a zero for each row."""
    step = _block_width(rows, dense)
    for stop in range(step, rows.width + step, step):
        for i in range(rows.n_rows):
            columns, values = _next_values(rows, i, stop, places)
            for j in range(0, out.shape[1], _STRIP_BYTES // out.itemsize):
                add_strips(out[i, j:], dense[:, j:], columns, values)


@loop
def multiply_transposed(
    rows: HostRows, dense: Array, start: int, stop: int, places: Array, out: Array
) -> None:
    """Add `rows.T @ dense` to the rows of `out` from `start` to `stop`.

    Both hold whole strips. `places` has a zero for each row, and one more.
    """
    for i in range(rows.n_rows):
        places[i] = part_of_row(rows, i, 0, start)[1].size
    step, only = _block_width(rows, out), places[rows.n_rows : rows.n_rows + 1]
    for first in range(start, stop, step):
        for i in range(rows.n_rows):
            columns, values = _next_values(rows, i, min(first + step, stop), places)
            for j in range(0, out.shape[1], STRIP):
                for k in range(values.size):
                    add_strips(out[np.uint32(columns[k]), j:], dense[i:, j:], only, values[k:])


@loop
def sum_columns(rows: HostRows, patterns: Array, totals: Array, squares: Array) -> None:
    """Add each value to `totals[pattern, column]`, and its square to `squares[column]`."""
    for i in range(rows.n_rows):
        (columns, values), own = row_of(rows, i), totals[patterns[i]]
        for k in range(values.size):
            column, value = np.uint32(columns[k]), np.float64(values[k])
            own[column] += value
            squares[column] += value * value


@loop
def transpose_blocks(rows: HostRows, ranks: Array, ends: Array, cells: Array, values: Array) -> None:
    """Put each block of rows in CSC form, with the column `j` at `ranks[j]`.

    `ends` starts as zeros. A column's entries will lie from `ends[block, rank]` to `ends[block, rank + 1]`.
    """
    for block in range(len(ends)):
        own, first = ends[block], block * BLOCK_ROWS
        stop = min(first + BLOCK_ROWS, rows.n_rows)
        for i in range(first, stop):
            for column in row_of(rows, i)[0]:
                own[ranks[np.uint32(column)] + 1] += 1
        own[0] = start = rows.indptr[first]
        for rank in range(1, own.size):
            own[rank], start = start, start + own[rank]
        for i in range(first, stop):
            columns, row = row_of(rows, i)
            for k in range(row.size):
                end = np.uint64(ranks[np.uint32(columns[k])] + 1)
                at = np.uint64(own[end])
                cells[at], values[at] = i - first, row[k]
                own[end] += 1


@loop
def add_gram(ends: Array, cells: Array, values: Array, strips: Array, panel: Array, gram: Array) -> None:
    """Add to these strips of X'X, from transposed blocks. `panel` has a strip of zeros for a block's rows.

    `gram[strip, rank]` is a part of the lower triangle. The work for a value grows with its column's rank,
    so it is least if the densest columns come first.
    """
    width = gram.shape[1]
    for own in ends:
        for strip in strips:
            first = strip * STRIP
            for rank in range(first, min(first + STRIP, width)):
                for k in range(own[rank], own[rank + 1]):
                    panel[cells[k], rank - first] = values[k]
            for rank in range(first, width):
                start, stop = own[rank], own[rank + 1]
                add_strips(gram[strip, rank], panel, cells[start:stop], values[start:stop])
            for i in range(len(panel)):
                for j in range(STRIP):
                    panel[i, j] = 0


@loop
def unpack_gram(gram: Array, order: Array, upper: Array) -> None:
    """Add X'X to the upper triangle of `upper`. `order` has the column of each rank."""
    for rank in range(order.size):
        for other in range(rank + 1):
            a, b = order[rank], order[other]
            upper[min(a, b), max(a, b)] += gram[other // STRIP, rank, other % STRIP]
