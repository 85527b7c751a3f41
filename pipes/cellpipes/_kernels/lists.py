"""From Arrow's lists to sparse rows."""

import numpy as np

from cellpipes._kernels.jit import loop
from cellpipes._types import Array


@loop
def copy_lists(
    starts: Array,
    ends: Array,
    tokens: Array,
    values: Array,
    first: int,
    width: int,
    columns: Array,
    data: Array,
) -> tuple[bool, bool]:
    """Lay lists end to end, with `first` taken from each token. numpy's passes take four times as long.

    Return whether any column is outside `width`, and whether any value is negative.
    """
    is_outside, is_negative, at = False, False, 0
    for i in range(starts.size):
        own_tokens, own_values = tokens[starts[i] : ends[i]], values[starts[i] : ends[i]]
        own_columns, own_data = columns[at:], data[at:]
        # Two loops with no early exit, so that they are vectorised.
        for k in range(own_tokens.size):
            column = own_tokens[k] - first
            own_columns[k] = column
            is_outside |= bool(np.uint64(column) >= np.uint64(width))
        for k in range(own_values.size):
            own_data[k] = own_values[k]
            is_negative |= own_values[k] < 0
        at += own_tokens.size
    return is_outside, is_negative


def nonzeros(values: Array) -> tuple[Array, Array, Array]:
    """Return each row's number of non-zeros, their columns and their values. scipy takes far longer."""
    height, width = values.shape
    flat = values.ravel()
    places = np.flatnonzero(flat != 0)
    starts = np.arange(height + 1) * width
    counts = np.diff(places.searchsorted(starts))
    return counts, (places - starts[:-1].repeat(counts)).astype(np.int32), flat[places]
