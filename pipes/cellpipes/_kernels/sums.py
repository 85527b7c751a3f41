"""Sums along rows, and running moments of columns, in float64.

Row `i` has the values `data[indptr[i]:indptr[i + 1]]`. Its columns, in ascending order, are the same span
of `indices`, or all of `indices` where the rows are dense.
"""

import numpy as np

from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._types import Array

# A feature's running moments, of its non-zero values: their number, the first, the sum of their offsets
# from that one, and the sum of their squared deviations. Offsets stay small where the mean is large, and
# whole where the values are counts.
COUNT, FIRST, OFFSETS, SQUARES = range(4)
# `finish_moments` puts its results in the same places. The count becomes an integer.
MEAN, TOTAL, VARIANCE = FIRST, OFFSETS, SQUARES


def _sum_and_count(values: Array) -> tuple[float, int]:
    total, count = 0.0, 0
    for k in range(values.size):
        total += np.float64(values[k])
        count += values[k] != 0
    return total, count


# The freedom to reorder additions lets the compiler use vector instructions.
sum_and_count = inner_loop(_sum_and_count, fastmath={"reassoc"})


@loop
def sum_rows(
    indptr: Array, indices: Array, data: Array, is_dense: bool, members: Array, in_any: Array, out: Array
) -> None:
    """Add to `out[i]` the row's non-zeros, its total, and its total over each mask in `members`."""
    for i in range(indptr.size - 1):
        values = data[indptr[i] : indptr[i + 1]]
        out[i, 1], out[i, 0] = sum_and_count(values)
        if members.shape[0] == 0:
            continue
        columns = indices[:] if is_dense else indices[indptr[i] : indptr[i + 1]]
        for k in range(values.size):
            column = np.uint64(columns[k])
            if in_any[column]:
                for group in range(members.shape[0]):
                    if members[group, column]:
                        out[i, 2 + group] += values[k]


@inner_loop
def count_below(columns: Array, bound: int) -> int:
    """Do as `np.searchsorted`, which takes numba several times as long to compile."""
    low, high = 0, columns.size
    while low < high:
        middle = (low + high) >> 1
        if columns[middle] < bound:
            low = middle + 1
        else:
            high = middle
    return low


@loop
def add_moments(
    indptr: Array,
    indices: Array,
    data: Array,
    is_dense: bool,
    order: Array,
    groups: Array,
    start: int,
    stop: int,
    caps: Array,
    moments: Array,
) -> None:
    """Add the columns from `start` to `stop` of the rows `order` to `moments[group, column]`.

    Unless `caps` is empty, a value counts as at most `caps[group, column]`.
    """
    is_capped = caps.size > 0
    for i in order:
        columns = indices[:] if is_dense else indices[indptr[i] : indptr[i + 1]]
        low, high = count_below(columns, start), count_below(columns, stop)
        columns, values = columns[low:high], data[indptr[i] + low : indptr[i] + high]
        group = groups[i]
        own = moments[group]
        for k in range(values.size):
            value, column = np.float64(values[k]), np.uint64(columns[k])
            if value == 0:
                continue
            if is_capped and value > caps[group, column]:
                value = caps[group, column]
            count, offsets = own[column, COUNT], own[column, OFFSETS]
            first = own[column, FIRST] if count else value
            # The update of Youngs and Cramer, which only ever adds squares, so nothing cancels.
            gap = count * (value - first) - offsets
            own[column, COUNT] = count + 1
            own[column, FIRST] = first
            own[column, OFFSETS] = offsets + (value - first)
            own[column, SQUARES] += gap * gap / max(count * (count + 1), 1.0)


@loop
def finish_moments(moments: Array, as_integers: Array, cells: Array) -> int:
    """Turn one group's moments into results, where `cells[column]` cells measured each feature.

    Return the number of features that met a NaN or an infinite value.
    """
    spoiled = 0
    for column in range(cells.size):
        count, n = moments[column, COUNT], cells[column]
        total = count * moments[column, FIRST] + moments[column, OFFSETS]
        squares = moments[column, SQUARES]
        if 0 < count < n:  # The zeros join as a second sample.
            squares += (total / count) ** 2 * (count * (n - count) / n)
        if not np.isfinite(total):
            total = squares = np.nan
            spoiled += 1
        as_integers[column, COUNT] = np.int64(count)
        moments[column, MEAN] = total / n
        moments[column, TOTAL] = total
        moments[column, VARIANCE] = squares / (n - 1) if n > 1 else np.nan
    return spoiled
