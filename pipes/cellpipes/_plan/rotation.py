"""Draws without replacement: each group's cells come in rounds, which run on from epoch to epoch.

Any epoch is found from its number alone, in time that follows its draws and not the size of the groups.
"""

import itertools
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from cellpipes._kernels.draws import draw
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._plan.seeds import derive_seed, permutation
from cellpipes._types import Array

# A Feistel network mixes poorly if its halves are very small. Both numbers are part of the order.
_LEAST_HALF_BITS, _FEISTEL_STEPS = 3, 6


class Rotation(NamedTuple):
    # The positions, group by group.
    members: Array
    # For each group: its number of cells, and its relative share of the draws.
    sizes: Array
    shares: Array

    def sequence(self, draws: int, seed: int, epoch: int) -> Array:
        """Return an epoch's positions. The groups take turns at random."""
        before, after = self._apportion(epoch * draws), self._apportion((epoch + 1) * draws)
        counts = [stop - start for start, stop in zip(before, after, strict=True)]
        groups = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        places = [divmod(taken, size) for taken, size in zip(before, self.sizes.tolist(), strict=True)]
        cursors = np.array([(rounds % (1 << 62), place) for rounds, place in places], np.int64)
        sequence = permutation(draws, "turns", seed, epoch).astype(self.members.dtype, copy=False)
        starts, key = np.cumsum(self.sizes) - self.sizes, derive_seed("rounds", seed) >> 1
        _take_turns(sequence, groups, self.members, starts, self.sizes, cursors, key)
        return sequence

    def _apportion(self, total: int) -> list[int]:
        """Share out the first `total` draws. The arithmetic is exact, so no count falls as `total` rises."""
        shares = [Fraction(share) for share in self.shares.tolist()]
        still_due = list(itertools.accumulate(reversed(shares)))[::-1]
        counts = []
        for share, due in zip(shares, still_due, strict=True):
            counts.append(round(total * share / due) if share else 0)
            total -= counts[-1]
        return counts


@inner_loop
def _permuted(place: int, size: int, key: int) -> int:
    """Return an entry of a random permutation of `range(size)`, without making the others."""
    half = _LEAST_HALF_BITS
    while 1 << 2 * half < size:
        half += 1
    mask = (1 << half) - 1
    while True:  # The network permutes a power of four, so it is run until its result is in range.
        left, right = place >> half, place & mask
        for step in range(_FEISTEL_STEPS):
            left, right = right, left ^ int(draw(key, step, right)) & mask
        place = left << half | right
        if place < size:
            return place


@loop
def _take_turns(
    sequence: Array, groups: Array, members: Array, starts: Array, sizes: Array, cursors: Array, key: int
) -> None:
    """Replace each index into `groups` by that group's next cell. A cursor is a round and a place in it."""
    for at in range(len(sequence)):
        group = groups[sequence[at]]
        number, place = cursors[group, 0], cursors[group, 1]
        round_key = int(draw(int(draw(key, 0, np.int64(group))), 0, number))
        sequence[at] = members[starts[group] + _permuted(place, sizes[group], round_key)]
        is_last = place + 1 == sizes[group]
        cursors[group, 0], cursors[group, 1] = number + is_last, 0 if is_last else place + 1
