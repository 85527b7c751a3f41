"""The counting sort that turns columns into rows."""

import numpy as np
from numpy.typing import NDArray

from cellpipes._kernels.jit import kernel


@kernel
def claim_slots(keys: NDArray[np.int64], cursors: NDArray[np.int64]) -> NDArray[np.int64]:
    """Give each entry the next free slot of its key, advancing `cursors`. The keys are in range."""
    slots = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        slots[i] = cursors[keys[i]]
        cursors[keys[i]] += 1
    return slots
