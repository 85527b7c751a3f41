"""Giving the entries of rows other columns, and summing those that meet."""

import numpy as np

from cellpipes._kernels.gather import sum_by_marking
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.streaming import prefetch
from cellpipes._types import Array, Rows

BAD_COLUMN, TOO_LARGE = -1, -2
# A row that spreads is written two entries at a time, so its table and its output need this many spare ones.
SPARE = 2


@loop
def count_spread(starts: Rows, ends: Rows, indices: Array, bounds: Array) -> int:
    """Return how many entries the rows spread to. Columns that are out of range count for nothing."""
    total, last = 0, np.uint64(len(bounds) - 1)
    for row in range(len(starts)):
        columns = indices[starts[row] : ends[row]]
        for i in range(len(columns)):
            column = np.uint64(np.int64(columns[i]))
            if column < last:
                total += bounds[column + np.uint64(1)] - bounds[column]
    return total


@inner_loop
def _move(columns: Array, values: Array, targets: Array, out_columns: Array, out_values: Array) -> int:
    to, width = np.uint64(0), np.uint64(len(targets))
    for i in range(len(columns)):
        # As unsigned, a negative number is too large: one comparison checks both ends.
        column = np.uint64(np.int64(columns[i]))
        if column >= width:
            return BAD_COLUMN
        # Writing always and advancing sometimes avoids a branch that cannot be predicted.
        target = targets[column]
        out_columns[to] = target
        out_values[to] = values[i]
        to += np.uint64(target >= 0)
    return np.int64(to)  # type: ignore[return-value]


@inner_loop
def _spread(
    columns: Array, values: Array, bounds: Array, targets: Array, out_columns: Array, out_values: Array
) -> int:
    to, one, width = np.uint64(0), np.uint64(1), np.uint64(len(bounds) - 1)
    for i in range(len(columns)):
        column = np.uint64(np.int64(columns[i]))
        if column >= width:
            return BAD_COLUMN
        first, value = np.uint64(bounds[column]), values[i]
        count = np.uint64(bounds[column + one]) - first
        if to + count + np.uint64(SPARE) > np.uint64(len(out_values)):  # The rows changed since the count.
            return BAD_COLUMN
        # Few columns have more than two targets, so this branch is predictable where a plain loop is not.
        out_columns[to], out_columns[to + one] = targets[first], targets[first + one]
        out_values[to], out_values[to + one] = value, value
        if count > SPARE:
            for k in range(np.uint64(SPARE), count):
                out_columns[to + k], out_values[to + k] = targets[first + k], value
        to += count
    return np.int64(to)  # type: ignore[return-value]


@inner_loop
def _sum_runs(slots: Array, values: Array, column_of: Array) -> int:
    """Do as `_sum` for a row that is in order, as sorted peaks are after a map onto merged ones."""
    to, last = np.uint64(0), -1
    for i in range(len(slots)):
        slot = slots[i]
        if slot == last:
            values[to - np.uint64(1)] += values[i]
        else:
            slots[to], values[to], last = column_of[np.uint64(slot)], values[i], slot
            to += np.uint64(1)
    return np.int64(to)  # type: ignore[return-value]


@inner_loop
def _sum(slots: Array, values: Array, column_of: Array, marks: Array, sums: Array) -> int:
    """Replace a row's entries by the sum for each slot, in order. `marks` and `sums` are left zero again."""
    descends = False
    for i in range(len(slots) - 1):  # No early exit, so that it is vectorised.
        descends |= slots[i] > slots[i + 1]
    if descends:
        return sum_by_marking((slots, values), column_of, marks, sums, (slots, values))
    return _sum_runs(slots, values, column_of)


@inner_loop
def _exceeds(values: Array, limit: float) -> bool:
    found = False
    for i in range(len(values)):
        found |= bool(abs(np.float64(values[i])) >= limit)
    return found


@loop
def remap_spans(
    spans: tuple[Rows, Rows, Array, Array],
    targets: Array,
    bounds: Array | None,
    summing: tuple[Array, Array, Array, float] | None,
    out_bounds: Rows,
    out_indices: Array,
    out_data: Array,
) -> int:
    """Write rows from `out_bounds[0]` on, and their ends to the other bounds. Return 0, or the fault.

    Without `bounds`, column `c` goes to `targets[c]`, and the output needs room for those that are dropped.
    With `summing`, the targets are slots. It has each slot's column, a bit and a sum for each slot, and the
    size that no value may reach, or 0.
    """
    starts, ends, indices, data = spans
    to = out_bounds[0]
    for row in range(len(starts)):
        if row + 1 < len(starts):
            start, size = starts[row + 1], ends[row + 1] - starts[row + 1]
            prefetch(indices, start * indices.itemsize, size * indices.itemsize)
            prefetch(data, start * data.itemsize, size * data.itemsize)
        columns, values = indices[starts[row] : ends[row]], data[starts[row] : ends[row]]
        if bounds is None:
            size = _move(columns, values, targets, out_indices[to:], out_data[to:])
        else:
            size = _spread(columns, values, bounds, targets, out_indices[to:], out_data[to:])
        if size < 0:
            return BAD_COLUMN
        if summing is not None:
            column_of, marks, sums, limit = summing
            if limit and _exceeds(out_data[to : to + size], limit):
                return TOO_LARGE
            size = _sum(out_indices[to : to + size], out_data[to : to + size], column_of, marks, sums)
        to += size
        out_bounds[row + 1] = to
    return 0


@loop
def sum_dense(rows: Array, sources: Array, targets: Array, out: Array) -> None:
    """Set each column of `out` to the sum of the columns that are paired with it."""
    for row in range(len(rows)):
        values, sums = rows[row], out[row]
        for i in range(len(sums)):
            sums[i] = 0
        for i in range(len(sources)):
            sums[np.uint64(targets[i])] += values[np.uint64(sources[i])]
