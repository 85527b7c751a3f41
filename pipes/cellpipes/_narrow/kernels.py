"""The loop that sums rows for a cache. It is apart so that it is seldom compiled again."""

import numpy as np

from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._types import Array, Rows


def _plain_total(values: Array) -> float:
    total = 0.0
    for k in range(values.size):
        total += values[k]
    return total


# In float64 the order of the additions cannot change a sum of counts.
_total = inner_loop(_plain_total, fastmath={"reassoc"})


@loop
def sum_spans(starts: Rows, ends: Rows, data: Array, totals: Array) -> None:
    """Write each row's sum, or NaN if its values cancel out, so that only an empty row gets 0."""
    for row in range(starts.size):
        values = data[starts[row] : ends[row]]
        totals[row] = _total(values)
        if totals[row] == 0:
            for k in range(values.size):
                if values[k] != 0:
                    totals[row] = np.nan
