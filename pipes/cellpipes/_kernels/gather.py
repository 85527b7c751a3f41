"""Copying sparse rows, checking their column numbers, and putting them in canonical form."""

from typing import Any, TypeAlias

import numpy as np

from cellpipes._kernels.jit import c_function, inner_loop, loop
from cellpipes._kernels.native import address, as_array, call
from cellpipes._kernels.streaming import finish_stores, prefetch, stream
from cellpipes._types import Array, Bytes

# An array of any type, as a kernel that is compiled only once takes it: its bytes, the size of an item, and
# the address of a function that copies items to the kernel's own type.
Stored: TypeAlias = tuple[Bytes, int, int]

OUT_OF_RANGE = 1
NOT_CANONICAL = 2  # Some row's columns do not strictly increase.


@inner_loop
def check_row(columns: Array, width: int) -> int:
    """Return the flags of one row."""
    if columns.size == 0:
        return 0
    # No early exit, so that the loops are vectorised.
    irregular = False
    for k in range(columns.size - 1):
        irregular |= columns[k] >= columns[k + 1]
    # As unsigned, a negative number is too large: one comparison checks both ends.
    limit = np.uint64(width)
    outside = (np.uint64(columns[0]) >= limit) | (np.uint64(columns[-1]) >= limit)
    if irregular:
        for k in range(columns.size):
            outside |= np.uint64(columns[k]) >= limit
    return (OUT_OF_RANGE if outside else 0) | (NOT_CANONICAL if irregular else 0)


@loop
def check_columns(starts: Array, ends: Array, indices: Array, width: int) -> int:
    """Return the flags of these rows."""
    flags = 0
    for i in range(starts.size):
        flags |= check_row(indices[starts[i] : ends[i]], width)
    return flags


@loop
def lay_end_to_end(starts: Array, ends: Array, indptr: Array) -> bool:
    """Fill `indptr` for a compact copy of the rows, and return whether they already lie so."""
    in_place = True
    indptr[0] = 0
    for i in range(starts.size):
        in_place &= starts[i] == indptr[i] or starts[i] == ends[i]
        indptr[i + 1] = indptr[i] + ends[i] - starts[i]
    return in_place


@inner_loop
def copy(source: Array, target: Array) -> None:
    for k in range(min(source.size, target.size)):
        target[k] = source[k]


@c_function
def _copy_values(source: Any, target: Any, count: int) -> int:
    for k in range(count):
        target[k] = source[k]
    return 0


@c_function
def _copy_columns(source: Any, target: Any, count: int, width: int, n_copied: int) -> int:
    for k in range(n_copied):
        target[k] = source[k]
    return check_row(as_array(source, count), width)


def _as_bytes(array: Array) -> Bytes:
    view = np.ascontiguousarray(array).view(np.uint8)
    view.setflags(write=False)  # Some arrays are so already, and each kind would be a signature.
    return view


def stored_values(data: Array, wanted: np.dtype[Any]) -> Stored:
    """Return values for `load_values` to give in the type `wanted`."""
    kinds = [np.dtype(np.uint8) if each.kind == "b" else each for each in (data.dtype, wanted)]
    if data.dtype == wanted:
        kinds = [np.dtype(f"u{wanted.itemsize}")] * 2
    return _as_bytes(data), data.itemsize, _copy_values(*kinds, int)


def stored_columns(indices: Array, wanted: np.dtype[Any]) -> Stored:
    """Return column numbers for `load_columns` to give in the type `wanted`."""
    return _as_bytes(indices), indices.itemsize, _copy_columns(indices.dtype, wanted, int, int, int)


@inner_loop
def load_values(data: Stored, start: int, out: Array) -> None:
    """Fill `out` with the values from `start` on."""
    call(data[2], (address(data[0]) + start * data[1], address(out), out.size))


@inner_loop
def load_columns(indices: Stored, start: int, out: Array, width: int) -> int:
    """Fill `out` with the column numbers from `start` on, and return their flags."""
    source = address(indices[0]) + start * indices[1]
    return call(indices[2], (source, address(out), out.size, width, out.size))  # type: ignore[no-any-return]


@inner_loop
def prefetch_row(indices: Stored, data: Stored, start: int, size: int) -> None:
    prefetch(indices[0], start * indices[1], size * indices[1])
    prefetch(data[0], start * data[1], size * data[1])


def gather(
    starts: Array,
    ends: Array,
    indices: Array,
    data: Array,
    width: int,
    targets: Array,
    out_indices: Array,
    out_data: Array,
    past_cache: bool,
) -> int:
    """Copy row `i` to offset `targets[i]`, and return the rows' flags. `past_cache` needs equal types."""
    sources = stored_columns(indices, out_indices.dtype), stored_values(data, out_data.dtype)
    outs = out_indices.view(np.uint8), out_indices.itemsize, out_data.view(np.uint8), out_data.itemsize
    return _gather(starts, ends, *sources, width, targets, *outs, past_cache)


@loop
def _gather(
    starts: Array,
    ends: Array,
    indices: Stored,
    data: Stored,
    width: int,
    targets: Array,
    out_indices: Bytes,
    index_bytes: int,
    out_data: Bytes,
    value_bytes: int,
    past_cache: bool,
) -> int:
    flags = 0
    for i in range(starts.size):
        if i + 1 < starts.size:
            prefetch_row(indices, data, starts[i + 1], ends[i + 1] - starts[i + 1])
        size = ends[i] - starts[i]
        columns, values = address(indices[0]) + starts[i] * indices[1], address(data[0]) + starts[i] * data[1]
        to_columns = address(out_indices) + targets[i] * index_bytes
        to_values = address(out_data) + targets[i] * value_bytes
        if past_cache:
            stream(to_columns, columns, size * index_bytes)
            stream(to_values, values, size * value_bytes)
        else:
            call(data[2], (values, to_values, size))
        flags |= call(indices[2], (columns, to_columns, size, width, 0 if past_cache else size))
    finish_stores()
    return flags


@inner_loop
def _lowest_bit(word: np.uint64) -> int:
    """Return the position of the lowest set bit, from the exponent of that bit as a float."""
    bit = word & (~word + np.uint64(1))
    return int(np.float64(bit).view(np.int64) >> 52) - 1023


@inner_loop
def _sum_by_marking(
    indices: Array, data: Array, start: int, end: int, to: int, marks: Array, sums: Array
) -> int:
    for k in range(start, end):
        column = np.uint64(indices[k])
        word, bit = column >> np.uint64(6), np.uint64(1) << (column & np.uint64(63))
        if marks[word] & bit:
            sums[column] += data[k]
        else:
            sums[column] = data[k]
            marks[word] |= bit
    for place in range(marks.size):
        left = marks[place]
        marks[place] = 0
        while left:
            found = place * 64 + _lowest_bit(left)
            indices[to] = found
            data[to] = sums[found]
            to += 1
            left &= left - np.uint64(1)
    return to


@loop
def sort_and_sum(indptr: Array, indices: Array, data: Array, marks: Array, sums: Array) -> None:
    """Sort each row and sum its repeats, in place and in the values' type, by marking its columns.

    `marks` is zeros, with a bit for each column, and `sums` has a value for each. Columns must be in range.
    """
    start = to = 0
    for i in range(1, indptr.size):
        end = indptr[i]
        indptr[i] = to = _sum_by_marking(indices, data, start, end, to, marks, sums)
        start = end
