"""A random number for each place of a batch, by SplitMix64, and the thinning of counts with such numbers.

The generator keeps no state, so a GPU computes the same numbers in any order: see `_tokens/flat_rows.py`.
"""

from typing import TypeAlias

import numpy as np

from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._types import Array

# Draws are below 2**62, so that they and their bound fit an int64, the only wide integer of torch.
DRAW_BITS = 62
HALF_BITS = DRAW_BITS // 2
# A place is its row above its column. That leaves room for a column for each base of a genome.
COLUMN_BITS = 36
STEP, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# Up to this count, a draw for each read is faster than numpy's binomial. Nearly all counts are.
FEW_READS = 32

# Sparse rows, as the first fields of `RowSpans`: starts, ends, indices and data.
Spans: TypeAlias = tuple[Array, Array, Array, Array]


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


@loop
def count_reads(starts: Array, ends: Array, data: Array, totals: Array, n_large: Array) -> int:
    """Write each row's sum and its number of counts above `FEW_READS`. Return how many are not counts."""
    n_wrong = 0
    for row in range(len(starts)):
        total = large = 0
        for value in data[starts[row] : ends[row]]:
            count = int(np.int64(value))
            n_wrong += (count != value) | (count < 0)
            total += count
            large += count > FEW_READS
        totals[row], n_large[row] = total, large
    return n_wrong


@loop
def thin_rows(spans: Spans, shares: Array, seed: int, large: Array, out: tuple[Array, Array, Array]) -> None:
    """Write the counts that are left, with no zeros. `large` has the results for those above `FEW_READS`."""
    starts, ends, indices, data = spans
    out_indptr, out_indices, out_data = out
    at = next_large = out_indptr[0] = 0
    for row in range(len(starts)):
        limit = np.int64(shares[row] * 2.0**DRAW_BITS)
        for entry in range(starts[row], ends[row]):
            count, column, kept = int(np.int64(data[entry])), int(np.int64(indices[entry])), 0
            if count > FEW_READS:
                kept, next_large = large[next_large], next_large + 1
            else:
                for read in range(count):
                    kept += int(draw(seed, row * FEW_READS + read, column) < limit)
            out_indices[at], out_data[at] = column, kept
            at += kept > 0
        out_indptr[row + 1] = at
