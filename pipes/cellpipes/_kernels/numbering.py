"""A hash table that numbers 128-bit digests in order of first appearance."""

import numpy as np

from cellpipes._kernels.jit import loop
from cellpipes._types import Array


@loop
def number_digests(known: Array, count: int, slots: Array, digests: Array, numbers: Array) -> int:
    """Write the number of each digest, add the new ones to the `count` in `known`, and return the new count.

    A digest is a row of two uint64. `slots` holds numbers, and -1 where it is free.
    """
    for i in range(len(digests)):
        low, high = digests[i, 0], digests[i, 1]
        slot = np.int64(low % np.uint64(len(slots)))
        while slots[slot] >= 0 and (known[slots[slot], 0] != low or known[slots[slot], 1] != high):
            slot = slot + 1 if slot + 1 < len(slots) else np.int64(0)
        if slots[slot] < 0:
            known[count, 0], known[count, 1] = low, high
            slots[slot] = count
            count += 1
        numbers[i] = slots[slot]
    return count
