"""Copying sparse rows, checking their column numbers, and putting them in canonical form."""

import numpy as np

from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.streaming import finish_stores, prefetch, stream_row
from cellpipes._types import Array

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
    lowest, highest = columns[0], columns[-1]
    if irregular:
        for k in range(columns.size):
            lowest = min(lowest, columns[k])
            highest = max(highest, columns[k])
    outside = np.uint64(lowest) >= np.uint64(width) or np.uint64(highest) >= np.uint64(width)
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


@inner_loop
def find_kept(columns: Array, keeps: Array, found: Array) -> int:
    """List the selected entries, each as its place above its column in 64 bits. Return how many they are."""
    count = np.uint64(0)
    for k in range(columns.size):
        # Always writing, and then perhaps advancing, avoids a branch that cannot be predicted. `keeps` has
        # one byte a column, and so stays in a faster cache than a table of new numbers would.
        column = np.uint32(columns[k])
        found[count] = k << 32 | column
        count += keeps[column]
    return np.int64(count)  # type: ignore[return-value]


@loop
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
    """Copy row `i` to offset `targets[i]`, and return the rows' flags. `past_cache` needs equal layouts."""
    flags = 0
    for i in range(starts.size):
        if i + 1 < starts.size:
            start, size = starts[i + 1], ends[i + 1] - starts[i + 1]
            prefetch(indices, start * indices.itemsize, size * indices.itemsize)
            prefetch(data, start * data.itemsize, size * data.itemsize)
        columns, values = indices[starts[i] : ends[i]], data[starts[i] : ends[i]]
        if past_cache:
            stream_row(columns, out_indices[targets[i] :])
            stream_row(values, out_data[targets[i] :])
        else:
            copy(columns, out_indices[targets[i] :])
            copy(values, out_data[targets[i] :])
        flags |= check_row(columns, width)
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
