"""Drawing other cells for each cell of a job. Each cell has a seed of its own."""

import numpy as np

from cellpipes._kernels.draws import draw
from cellpipes._kernels.jit import loop
from cellpipes._types import Array


@loop
def draw_below(seeds: Array, limits: Array, out: Array) -> None:
    """Draw a whole number below each limit."""
    for i in range(len(out)):
        out[i] = draw(seeds[i], 0, 0) % limits[i]


@loop
def draw_columns(
    seeds: Array, starts: Array, ends: Array, indices: Array, data: Array, keys: Array, out: Array
) -> None:
    """Fill each row of `out` with distinct columns of that row's non-zeros, and then with -1.

    The columns with the lowest draws win, so their stored order plays no part. `keys` is room for those.
    """
    k = out.shape[1]
    for row in range(len(out)):
        chosen, count = out[row], 0
        for entry in range(starts[row], ends[row]):
            key = draw(seeds[row], 0, int(np.int64(indices[entry])))
            place = count
            while place and keys[place - 1] > key:
                place -= 1
            if data[entry] == 0 or place == k or (place and keys[place - 1] == key):
                continue
            count = min(count + 1, k)
            for later in range(count - 1, place, -1):
                keys[later], chosen[later] = keys[later - 1], chosen[later - 1]
            keys[place], chosen[place] = key, indices[entry]
        chosen[count:] = -1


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
