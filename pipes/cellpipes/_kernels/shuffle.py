"""numpy's `RandomState.shuffle`, step for step, without the GIL and several times as fast."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellpipes._kernels.jit import loop


@loop
def continue_shuffle(values: NDArray[Any], last: int, draws: NDArray[np.uint32]) -> int:
    """Swap each place from `last` down with a random one at or below it, until `draws` run out.

    Return the place to go on from, which is 0 at the end. `draws` is overwritten.
    """
    mask = 1
    while mask < last:
        mask = 2 * mask + 1
    # First the draws alone: one that is too large is passed over, with no branch that cannot be predicted.
    place, count = last, 0
    for k in range(draws.size):
        if place <= mask >> 1:
            mask >>= 1
            if place == 0:
                break
        draw = draws[k] & mask
        draws[np.uint64(count)] = draw
        is_usable = draw <= place
        count += is_usable
        place -= is_usable
    # Then the swaps, whose cache misses can now overlap.
    for k in range(count):
        own, other = np.uint64(last - k), draws[k]
        values[own], values[other] = values[other], values[own]
    return place
