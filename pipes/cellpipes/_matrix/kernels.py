"""Copy sparse rows end to end, renumbering their columns.

Each kernel compares a column number with the width before using it, and returns -1 if one is out of range.

Pick rows out of a CSC matrix: count the entries of each, then put them in their places.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellpipes._kernels.jit import kernel, loop
from cellpipes._types import Array, Rows


@kernel
def columns_fit(starts: Array, ends: Array, indices: Array, width: int) -> bool:
    """Return whether all column numbers in the spans are from 0 to `width - 1`."""
    bad: Any = False
    for row in range(len(starts)):
        columns = indices[starts[row] : ends[row]]
        for i in range(len(columns)):
            # As unsigned, a negative number is too large: one comparison checks both ends.
            bad |= np.uint64(np.int64(columns[i])) >= np.uint64(width)
    return not bad


@kernel
def copy_spans(
    starts: Array,
    ends: Array,
    indices: Array,
    data: Array,
    width: int,
    out_ends: Array,
    out_indices: Array,
    out_data: Array,
    at: int,
) -> int:
    """Copy the spans to the output from `at` on, converting their types, and return where they end."""
    bad: Any = False
    for row in range(len(starts)):
        columns, values = indices[starts[row] : ends[row]], data[starts[row] : ends[row]]
        to_columns, to_values = out_indices[at:], out_data[at:]
        for i in range(len(columns)):
            bad |= np.uint64(np.int64(columns[i])) >= np.uint64(width)
            to_columns[i] = columns[i]
        for i in range(len(values)):
            to_values[i] = values[i]
        at += len(columns)
        out_ends[row] = at
    return -1 if bad else at


@kernel
def remap_spans(
    starts: Array,
    ends: Array,
    indices: Array,
    data: Array,
    targets: Array,
    out_ends: Array,
    out_indices: Array,
    out_data: Array,
    at: int,
) -> int:
    """Like `copy_spans`, but column `c` becomes `targets[c]`, and is dropped where that is -1.

    The output needs room for the dropped values too.
    """
    width = np.uint64(len(targets))
    to = np.uint64(at)
    for row in range(len(starts)):
        columns, values = indices[starts[row] : ends[row]], data[starts[row] : ends[row]]
        for i in range(len(columns)):
            column = np.uint64(np.int64(columns[i]))
            if column >= width:
                return -1
            # Writing always and advancing sometimes avoids a branch that cannot be predicted.
            target = targets[column]
            out_indices[to] = target
            out_data[to] = values[i]
            to += np.uint64(target >= 0)
        out_ends[row] = to
    return np.int64(to)  # type: ignore[return-value]


@kernel
def fan_out_spans(
    starts: Array,
    ends: Array,
    indices: Array,
    data: Array,
    targets: Array,
    twins: Array,
    out_ends: Array,
    out_indices: Array,
    out_data: Array,
    at: int,
) -> int:
    """Like `remap_spans`, but a value that goes to column `t` also goes to `twins[t]`, until that is -1."""
    for row in range(len(starts)):
        for i in range(starts[row], ends[row]):
            column = np.int64(indices[i])
            if column < 0 or column >= len(targets):
                return -1
            target = targets[column]
            while target >= 0:
                out_indices[at] = target
                out_data[at] = data[i]
                at += 1
                target = twins[target]
        out_ends[row] = at
    return at


@kernel
def claim_slots(keys: NDArray[np.int64], cursors: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return for each entry the next free slot of its key, advancing `cursors`. The keys are in range."""
    slots = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        slots[i] = cursors[keys[i]]
        cursors[keys[i]] += 1
    return slots


@loop
def count_rows(rows: Array, counts: Rows) -> bool:
    """Add each row's entries to `counts`. Return False if a row is out of range."""
    for i in range(len(rows)):
        # As unsigned, a negative number is too large: one comparison checks both ends.
        row = np.uint64(np.int64(rows[i]))
        if row >= np.uint64(len(counts)):
            return False
        counts[row] += 1
    return True


@loop
def place_entries(
    indptr: Rows, first: int, rows: Array, values: Array, cursors: Rows, columns: Array, data: Array
) -> None:
    """Write the entries from number `first` on at their rows' cursors. A row at -1 is passed over.

    The rows have been counted, so they are in range and have room.
    """
    column, start = np.searchsorted(indptr, first, side="right") - 1, 0
    while start < len(values):
        stop = min(indptr[column + 1] - first, len(values))
        own_rows, own_values = rows[start:stop], values[start:stop]
        for i in range(len(own_values)):
            row = np.uint64(own_rows[i])
            at = cursors[row]
            if at >= 0:
                columns[np.uint64(at)], data[np.uint64(at)] = column, own_values[i]
                cursors[row] = at + 1
        column, start = column + 1, stop
