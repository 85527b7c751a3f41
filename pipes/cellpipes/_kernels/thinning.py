"""Binomial thinning of counts: each read is kept with its cell's probability."""

import numpy as np

from cellpipes._kernels.draws import DRAW_BITS, draw
from cellpipes._kernels.jit import loop
from cellpipes._types import Array

# Up to this count, a draw for each read is faster than numpy's binomial. Nearly all counts are.
FEW_READS = 32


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
def thin_rows(
    starts: Array,
    ends: Array,
    indices: Array,
    data: Array,
    shares: Array,
    seed: int,
    large: Array,
    out_indptr: Array,
    out_indices: Array,
    out_data: Array,
) -> None:
    """Write the counts that are left, with no zeros. `large` has the results for those above `FEW_READS`."""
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
