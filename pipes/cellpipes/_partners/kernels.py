"""Drawing other cells for each cell of a job. Each cell has a seed of its own."""

import numpy as np

from cellpipes._kernels.draws import DRAW_BITS, Spans, draw
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.ranking import SortSpace, rank
from cellpipes._types import Array

_HIGHEST_DRAW = (1 << DRAW_BITS) - 1


@loop
def draw_below(seeds: Array, limits: Array, out: Array) -> None:
    """Draw a whole number below each limit."""
    for i in range(len(out)):
        out[i] = draw(seeds[i], 0, 0) % limits[i]


@inner_loop
def _lowest_draws(
    seed: int, columns: Array, values: Array, limit: int, kept: Array, space: SortSpace, chosen: Array
) -> int:
    """Fill `chosen` with the columns whose draws are lowest, up to `limit`. Return how many there were."""
    # Read as floats, these integers keep their order, and `rank` puts the highest first.
    scores, size = space.scores.view(np.int64), 0
    for entry in range(columns.size):
        drawn = draw(seed, 0, np.int64(columns[entry]))
        scores[size], kept[size] = _HIGHEST_DRAW - drawn, columns[entry]
        size += int((drawn <= limit) & (values[entry] != 0))
    rank(space, size)
    count = 0
    for entry in space.order[:size]:
        if count == chosen.size:
            break
        if count == 0 or kept[entry] != chosen[count - 1]:  # An edge may be stored twice.
            chosen[count] = kept[entry]
            count += 1
    return count


@loop
def draw_columns(seeds: Array, spans: Spans, kept: Array, space: SortSpace, out: Array) -> None:
    """Fill each row of `out` with distinct columns of that row's non-zeros, and then with -1.

    The columns with the lowest draws win, so their stored order plays no part. `kept` and `space` have room
    for the longest row.
    """
    starts, ends, indices, data = spans
    k = out.shape[1]
    for row in range(len(out)):
        columns, values = indices[starts[row] : ends[row]], data[starts[row] : ends[row]]
        # Of a long row, sort only the lowest 2k + 8 or so. Nearly always k of them are edges.
        likely = _HIGHEST_DRAW // max(columns.size // (2 * k + 8), 1)
        for limit in (likely, _HIGHEST_DRAW):
            count = _lowest_draws(seeds[row], columns, values, limit, kept, space, out[row])
            if count == k or limit == _HIGHEST_DRAW:
                break
        out[row, count:] = -1


@loop
def hash_edges(numbers: Array, starts: Array, ends: Array, indices: Array, data: Array) -> np.uint64:
    """Return a sum of hashes of where the non-zeros are, in the rows that have these numbers."""
    total = np.uint64(0)
    for row in range(len(numbers)):
        seed = int(draw(0, 0, numbers[row]))
        for entry in range(starts[row], ends[row]):
            if data[entry] != 0:
                total += np.uint64(draw(seed, 0, int(np.int64(indices[entry]))))
    return total
