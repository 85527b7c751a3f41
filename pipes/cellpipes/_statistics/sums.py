"""Kernels for sums along rows, and for running moments of columns, in float64."""

from typing import NamedTuple

import numpy as np

from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._types import Array

# A feature's running moments, of its non-zero values: their number, the first, the sum of their offsets
# from that one, and the sum of their squared deviations. Offsets stay small where the mean is large, and
# whole where the values are counts.
COUNT, FIRST, OFFSETS, SQUARES = range(4)
# `finish_moments` puts its results in the same places. The count becomes an integer.
MEAN, TOTAL, VARIANCE = FIRST, OFFSETS, SQUARES


class HostRows(NamedTuple):
    """Row `i` has the values `data[indptr[i]:indptr[i + 1]]`."""

    indptr: Array
    # The values' columns, in ascending order within a row. Dense rows share one list of all columns.
    indices: Array
    # float32 or float64, so that each kernel is compiled at most twice.
    data: Array
    is_dense: bool
    n_rows: int
    width: int


def _sum_and_count(values: Array) -> tuple[float, int]:
    total, count = 0.0, 0
    for k in range(values.size):
        total += np.float64(values[k])
        count += values[k] != 0
    return total, count


# The freedom to reorder additions lets the compiler use vector instructions.
sum_and_count = inner_loop(_sum_and_count, fastmath={"reassoc"})


@inner_loop
def _count_below(columns: Array, bound: int) -> int:
    """Do as `np.searchsorted`, which takes numba several times as long to compile."""
    low, high = 0, columns.size
    while low < high:
        middle = (low + high) >> 1
        if columns[middle] < bound:
            low = middle + 1
        else:
            high = middle
    return low


@inner_loop
def _part_of_row(rows: HostRows, i: int, start: int, stop: int) -> tuple[Array, Array]:
    """Return the columns and the values of row `i`, from the column `start` up to `stop`."""
    first, last = rows.indptr[i], rows.indptr[i + 1]
    columns = rows.indices[:] if rows.is_dense else rows.indices[first:last]
    low, high = _count_below(columns, start), _count_below(columns, stop)
    return columns[low:high], rows.data[first + low : first + high]


@loop
def sum_rows(rows: HostRows, members: Array, start: int, stop: int, out: Array) -> None:
    """Put in `out[i]` the row's non-zeros, its total, and its total over each mask in `members`.

    The masks are False outside the columns from `start` to `stop`.
    """
    for i in range(rows.n_rows):
        out[i, 1], out[i, 0] = sum_and_count(rows.data[rows.indptr[i] : rows.indptr[i + 1]])
        columns, values = _part_of_row(rows, i, start, stop)
        for group in range(members.shape[0]):
            mask, total = members[group], 0.0
            for k in range(values.size):
                if mask[np.uint64(columns[k])]:
                    total += values[k]
            out[i, 2 + group] = total


@loop
def add_moments(
    rows: HostRows, order: Array, groups: Array, start: int, stop: int, caps: Array, moments: Array
) -> None:
    """Add the columns from `start` to `stop` of the rows `order` to `moments[group, column]`.

    Unless `caps` is empty, a value counts as at most `caps[group, column]`.
    """
    is_capped = caps.size > 0
    for i in order:
        columns, values = _part_of_row(rows, i, start, stop)
        group = groups[i]
        own = moments[group]
        for k in range(values.size):
            value, column = np.float64(values[k]), np.uint64(columns[k])
            if value == 0:
                continue
            if is_capped and value > caps[group, column]:
                value = caps[group, column]
            count, offsets = own[column, COUNT], own[column, OFFSETS]
            if count == 0:
                own[column, COUNT], own[column, FIRST] = 1, value
                continue
            # The update of Youngs and Cramer, which only ever adds squares, so nothing cancels.
            offset, squares = value - own[column, FIRST], own[column, SQUARES]
            gap = count * offset - offsets
            own[column, COUNT], own[column, OFFSETS] = count + 1, offsets + offset
            own[column, SQUARES] = squares + gap * gap / (count * (count + 1))


@loop
def merge_moments(moments: Array, later: Array) -> None:
    """Add the moments of later cells, by the formula of Chan, Golub and LeVeque. Each row is a feature's."""
    for k in range(len(moments)):
        count, more = moments[k, COUNT], later[k, COUNT]
        if count == 0:
            for place in range(4):
                moments[k, place] = later[k, place]
        elif more > 0:
            offsets = later[k, OFFSETS] + more * (later[k, FIRST] - moments[k, FIRST])
            gap = count * offsets - more * moments[k, OFFSETS]
            moments[k, SQUARES] += later[k, SQUARES] + gap * gap / (count * more * (count + more))
            moments[k, COUNT], moments[k, OFFSETS] = count + more, moments[k, OFFSETS] + offsets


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
