"""Kernels for sums along rows, and for running moments of columns, in float64."""

from typing import Any, NamedTuple

import numpy as np

from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.streaming import LINE_BYTES, prefetch_line
from cellpipes._types import Array

# A feature's running moments, of its non-zero values: their number, an origin, the sum of their offsets
# from that, and the sum of their squared deviations. The origin is the first value, or 0 for small counts.
# So offsets stay small where the mean is large, and whole where the values are counts.
COUNT, ORIGIN, OFFSETS, SQUARES = range(4)
# `finish_moments` puts its results in the same places. The count becomes an integer.
MEAN, TOTAL, VARIANCE = ORIGIN, OFFSETS, SQUARES

# A feature's *tally* holds the number, the sum and the sum of squares of its small counts in one word of 64
# bits, so that one exact addition does for a value. That is three times as fast as updating the moments.
_VALUE_BITS, _COUNT_BITS = 11, 10
_SUM_BITS = _COUNT_BITS + _VALUE_BITS
_ROWS_IN_TALLY, _LARGEST_TALLIED = (1 << _COUNT_BITS) - 1, (1 << _VALUE_BITS) - 1
_SQUARES_AT = _COUNT_BITS + _SUM_BITS
# The moments of many groups lie beyond the CPU cache, and are asked for this many values early.
_AHEAD = 32
# Rows are worked on in blocks, which vector instructions check first. The values this far on are asked for.
_BLOCK, _AHEAD_BYTES = 256, 4096
# An array of tallies ends in room for a block's words, which vector instructions make.
TALLY_SCRATCH = _BLOCK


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
def row_of(rows: HostRows, i: int) -> tuple[Array, Array]:
    """Return the columns and the values of row `i`."""
    first, last = rows.indptr[i], rows.indptr[i + 1]
    return rows.indices[:] if rows.is_dense else rows.indices[first:last], rows.data[first:last]


@inner_loop
def part_of_row(rows: HostRows, i: int, start: int, stop: int) -> tuple[Array, Array]:
    """Do as `row_of`, from the column `start` up to `stop`."""
    columns, values = row_of(rows, i)
    low = _count_below(columns, start) if start > 0 else 0
    high = _count_below(columns, stop) if stop < rows.width else columns.size
    return columns[low:high], values[low:high]


@inner_loop
def _block(row: tuple[Array, Array], start: int) -> tuple[Array, Array]:
    columns, values = row[0][start : start + _BLOCK], row[1][start : start + _BLOCK]
    for offset in range(_AHEAD_BYTES, _AHEAD_BYTES + values.nbytes, LINE_BYTES):
        prefetch_line(np.int64(columns.ctypes.data) + offset)
        prefetch_line(np.int64(values.ctypes.data) + offset)
    return columns, values


@loop
def sum_rows(rows: HostRows, members: Array, start: int, stop: int, out: Array) -> None:
    """Put in `out[i]` the row's non-zeros, its total, and its total over each mask in `members`.

    The masks are False outside the columns from `start` to `stop`.
    """
    for i in range(rows.n_rows):
        out[i, 1], out[i, 0] = sum_and_count(rows.data[rows.indptr[i] : rows.indptr[i + 1]])
        columns, values = part_of_row(rows, i, start, stop)
        for group in range(members.shape[0]):
            mask, total = members[group], 0.0
            for k in range(values.size):
                if mask[np.uint64(columns[k])]:
                    total += values[k]
            out[i, 2 + group] = total


@loop
def judge_counts(values: Array) -> tuple[bool, bool]:
    """Return whether any value is negative, and whether any is not whole."""
    is_negative = has_fraction = False
    for k in range(values.size):
        is_negative |= values[k] < 0
        has_fraction |= values[k] != np.floor(values[k])
    return is_negative, has_fraction


@loop
def find_above(rows: HostRows, order: Array, groups: Array, caps: Array, places: Array, found: Array) -> int:
    """List the values above `caps[group, column]`, and their flat places in `caps`. Return their number."""
    count = 0
    for i in order:
        row, own = row_of(rows, i), caps[groups[i]]
        for start in range(0, row[1].size, _BLOCK):
            columns, values = _block(row, start)
            has_any = False
            for k in range(values.size):
                has_any |= values[k] > own[np.uint32(columns[k])]
            for k in range(values.size if has_any else 0):
                if values[k] > own[np.uint32(columns[k])]:
                    places[count], found[count] = groups[i] * rows.width + columns[k], values[k]
                    count += 1
    return count


@inner_loop
def _join(moments: Array, entry: Any, more: float, origin: float, offsets: float, squares: float) -> None:
    """Add the moments of `more` values to an entry's, by the formula of Chan, Golub and LeVeque.

    It only ever adds squares, so nothing cancels. `moments` is flat: with a stride that is known to it, the
    compiler uses vector instructions.
    """
    at = 4 * entry
    count, earlier = moments[at + COUNT], moments[at + OFFSETS]
    kept = moments[at + ORIGIN] + origin * (count == 0)  # A branch could not be predicted.
    offsets += more * (origin - kept)
    gap = count * offsets - more * earlier
    moments[at + SQUARES] += squares + gap * gap / max(count * more * (count + more), 1.0)
    moments[at + COUNT], moments[at + ORIGIN], moments[at + OFFSETS] = count + more, kept, earlier + offsets


@inner_loop
def _add_to_tally(columns: Array, values: Array, shift: int, tally: Array) -> bool:
    """Add a block's values at `columns + shift` if all are small counts, and return whether they are."""
    words, differs = tally[-TALLY_SCRATCH:], False
    for k in range(values.size):
        n = np.int32(np.int32(values[k]) & _LARGEST_TALLIED)
        differs |= np.float32(n) != values[k]
        words[k] = (n > 0) | n << _COUNT_BITS | np.int64(np.int32(n * n)) << _SQUARES_AT
    for k in range(0 if differs else values.size):
        tally[np.uint64(columns[k] + shift)] += words[k]
    return not differs


@loop
def empty_tally(tally: Array, moments: Array) -> None:
    """Move the counts into the flat moments of the same entries."""
    for entry in range(moments.size // 4):
        word, tally[entry] = tally[entry], 0
        count, total = word & _ROWS_IN_TALLY, word >> _COUNT_BITS & (1 << _SUM_BITS) - 1
        squares = word >> _SQUARES_AT & (1 << _SUM_BITS + _VALUE_BITS) - 1
        deviations = (count * squares - total * total) / max(count, 1)
        _join(moments, entry, float(count), 0.0, float(total), deviations)


@loop
def add_moments(
    rows: HostRows, order: Array, groups: Array, start: int, n_tallied: Array, tally: Array, moments: Array
) -> None:
    """Add the rows `order` to `moments`: the flat entries, from `start` on, of a table of groups by features.

    Small counts go to `tally` instead, unless that is empty. `n_tallied` counts each group's rows in it.
    """
    size = moments.size // 4
    for i in order:
        shift = groups[i] * rows.width - start
        if shift >= size or shift + rows.width <= 0:
            continue
        row, is_tallied = part_of_row(rows, i, -shift, size - shift), False
        for first in range(0, row[1].size, _BLOCK):
            columns, values = _block(row, first)
            if tally.size and _add_to_tally(columns, values, shift, tally):
                is_tallied = True
                continue
            for k in range(values.size):
                later = row[0][min(first + k + _AHEAD, row[1].size - 1)]
                prefetch_line(np.int64(moments.ctypes.data) + 32 * (later + shift))
                if values[k] != 0:
                    _join(moments, np.uint32(columns[k] + shift), 1.0, np.float64(values[k]), 0.0, 0.0)
        n_tallied[groups[i]] += is_tallied
        if n_tallied[groups[i]] == _ROWS_IN_TALLY:
            n_tallied[groups[i]], low, high = 0, max(shift, 0), shift + rows.width
            empty_tally(tally[low:], moments[4 * low : 4 * high])


@loop
def merge_moments(moments: Array, later: Array) -> None:
    """Add the moments of later cells. Both are flat."""
    for entry in range(moments.size // 4):
        at = 4 * entry
        _join(moments, entry, later[at + COUNT], later[at + ORIGIN], later[at + OFFSETS], later[at + SQUARES])


@loop
def finish_moments(moments: Array, cells: Array, patterns: Array, n_measured: Array) -> int:
    """Turn moments into results. `cells[group, i]` cells measured the features of `patterns[i]`.

    `n_measured` is scratch. Return the number of entries that met a NaN or an infinite value.
    """
    spoiled = 0
    for group in range(len(moments)):
        own = moments[group]
        for column in range(n_measured.size):
            n_measured[column] = 0
        for i in range(len(patterns)):
            n_cells, pattern = cells[group, i], patterns[i]
            for column in range(pattern.size if n_cells else 0):
                n_measured[column] += n_cells * pattern[column]
        for column in range(n_measured.size):
            at = 4 * column
            count, n = own[at + COUNT], n_measured[column]
            total = count * own[at + ORIGIN] + own[at + OFFSETS]
            # The zeros join as a second sample.
            squares = own[at + SQUARES] + total * ((n - count) / (max(count, 1.0) * n)) * total
            is_spoiled = not np.isfinite(total)
            spoiled += is_spoiled
            total = np.nan if is_spoiled else total
            own[at + COUNT] = np.int64(count).view(np.float64)
            own[at + MEAN], own[at + TOTAL] = total / n, total
            own[at + VARIANCE] = np.nan if is_spoiled | (n < 2) else squares / (n - 1)
    return spoiled
