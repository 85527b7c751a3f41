"""Kernels that renumber the columns of sparse rows, and that sort entries into rows."""

import numpy as np

from cellpipes._kernels.jit import loop
from cellpipes._types import Array, Rows


@loop
def remap_spans(
    starts: Rows,
    ends: Rows,
    indices: Array,
    data: Array,
    targets: Array,
    out_ends: Rows,
    out_indices: Array,
    out_data: Array,
    at: int,
) -> int:
    """Copy rows to the output from `at` on. Return where they end, or -1 if a column is out of range.

    Column `c` becomes `targets[c]`, and is dropped where that is -1. The output needs room for those too.
    """
    width = np.uint64(len(targets))
    to = np.uint64(at)
    for row in range(len(starts)):
        columns, values = indices[starts[row] : ends[row]], data[starts[row] : ends[row]]
        for i in range(len(columns)):
            # As unsigned, a negative number is too large: one comparison checks both ends.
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


@loop
def count_entries(rows: Array, counts: Rows) -> None:
    """Add each row's entries to `counts`. The rows are unsigned and in range."""
    for i in range(len(rows)):
        counts[rows[i]] += 1


@loop
def place_entries(
    rows: Array, columns: Array, values: Array, cursors: Rows, out_columns: Array, out_values: Array
) -> None:
    """Write each entry at its row's cursor, and advance that. A row whose cursor is -1 is passed over."""
    room = np.uint64(len(out_values))
    for i in range(len(rows)):
        at = np.uint64(cursors[rows[i]])
        if at < room:
            out_columns[at], out_values[at] = columns[i], values[i]
            cursors[rows[i]] += 1
