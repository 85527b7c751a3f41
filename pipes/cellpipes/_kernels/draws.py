"""A random number for each place of a batch, by SplitMix64.

It keeps no state, so a GPU computes the same numbers in any order: see `_tokens/flat_rows.py`.
"""

import numpy as np

from cellpipes._kernels.jit import inner_loop

# Draws are below 2**62, so that they and their bound fit an int64, the only wide integer of torch.
DRAW_BITS = 62
HALF_BITS = DRAW_BITS // 2
# A place is its row above its column. That leaves room for a column for each base of a genome.
COLUMN_BITS = 36
STEP, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


@inner_loop
def draw(seed: int, row: int, column: int | np.int64) -> np.int64:
    bits = np.uint64(seed) + np.uint64((row << COLUMN_BITS) + column) * np.uint64(STEP)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(FIRST_FACTOR)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(SECOND_FACTOR)
    return np.int64((bits ^ bits >> np.uint64(31)) >> np.uint64(64 - DRAW_BITS))


@inner_loop
def one_of(count: int, drawn: np.int64) -> np.int64:
    """Return a number below `count`. It uses the draw's low half, and leaves the high one for a threshold."""
    return (drawn & (1 << HALF_BITS) - 1) * count >> HALF_BITS
