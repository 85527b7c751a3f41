"""Pick rows out of a CSC matrix: count the entries of each, then put them in their places."""

import numpy as np

from cellpipes._kernels.jit import loop
from cellpipes._types import Array, Rows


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
