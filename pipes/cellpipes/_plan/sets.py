"""Cutting an epoch into sets of equal size, each of one group's cells, and sharing those among the ranks."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from cellpipes._plan.batching import Batching, Window, sort_by_group
from cellpipes._plan.seeds import position_dtype
from cellpipes._types import Array


class Sets(NamedTuple):
    """An entry for each set. It has `n_new` cells of its group from the place `first` on, and then fillers.

    The fillers are the group's next cells, round and round. In a shuffled order that is a random draw, and
    a set holds no cell twice unless its group is too small.
    """

    group: Array
    first: Array
    n_new: Array

    def take(self, which: Array | slice) -> Self:
        return type(self)(*(column[which] for column in self))


def count_sets(group_sizes: Array, batching: Batching) -> Array:
    """Return each group's sets."""
    size = batching.set_size
    return np.asarray(group_sizes // size if batching.drop_last else -(-group_sizes // size))


def count_set_steps(n_sets: int, batching: Batching, world_size: int) -> int:
    in_step = batching.size // batching.set_size * world_size
    return n_sets // in_step if batching.drop_last else -(-n_sets // in_step)


def _cut(group_sizes: Array, batching: Batching) -> Sets:
    counts, size = count_sets(group_sizes, batching), batching.set_size
    dtype = position_dtype(int(group_sizes.sum()) + size)
    group = np.repeat(np.arange(len(counts), dtype=dtype), counts)
    first = (np.arange(len(group), dtype=dtype) - (np.cumsum(counts) - counts).astype(dtype)[group]) * size
    return Sets(group, first, np.minimum(group_sizes.astype(dtype)[group] - first, size))


def _divide_fullest(sets: Sets, lacking: int) -> Sets:
    """Make `lacking` more sets. One of fillers alone comes about only if a set has too few cells to share."""
    fullest = np.argsort(-sets.n_new, kind="stable")[:lacking]
    pieces = np.ones(len(sets.group), np.int64)
    pieces[fullest] += np.bincount(np.arange(lacking) % len(fullest))
    divided = Sets(*(np.repeat(column, pieces) for column in sets))
    for start, count in zip((np.cumsum(pieces) - pieces)[fullest], pieces[fullest], strict=True):
        edges = np.arange(count + 1) * divided.n_new[start] // count
        divided.first[start : start + count] += edges[:-1]
        divided.n_new[start : start + count] = np.diff(edges)
    return divided


class SetEpoch:
    """An epoch's sets. Each step takes the next of them, and each rank an equal share of those."""

    def __init__(
        self, sequence: Array, batching: Batching, window: int, random: np.random.RandomState | None
    ) -> None:
        assert batching.groups is not None
        self._batching, self._window_steps = batching, max(1, window // batching.size)
        self._sequence, self._sizes = sort_by_group(sequence, batching.groups, len(batching.group_names))
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._sets = _cut(self._sizes, batching)
        if random is not None:
            self._sets = self._sets.take(random.permutation(len(self._sets.group)))
        self._world_size, self.steps = 1, 0

    def share(self, world_size: int) -> None:
        """Plan the steps of this many ranks over the sets that are left."""
        n_sets = len(self._sets.group)
        if (lacking := -n_sets % world_size) and not self._batching.drop_last:
            self._sets = _divide_fullest(self._sets, lacking)
        self._world_size, self.steps = world_size, count_set_steps(n_sets, self._batching, world_size)

    def skip(self, steps: int) -> None:
        """Drop the sets of every rank's first `steps` batches."""
        self._sets = self._sets.take(slice(steps * self._sets_in_step, None))

    @property
    def _sets_in_step(self) -> int:
        return self._batching.size // self._batching.set_size * self._world_size

    def windows(self, rank: int, first_step: int = 0) -> Iterator[Window]:
        """Yield the positions in this rank's batches from `first_step` on."""
        places, size, in_step = np.arange(self._batching.set_size), self._batching.size, self._sets_in_step
        for start in range(first_step, self.steps, self._window_steps):
            stop = min(start + self._window_steps, self.steps)
            own = self._sets.take(slice(start * in_step + rank, stop * in_step, self._world_size))
            group, first, n_new = (column[:, None] for column in own)
            slots = self._starts[group] + (first + places) % self._sizes[group]
            positions, repeats = self._sequence[slots.ravel()].astype(np.int64), (places >= n_new).ravel()
            batches = [slice(at, at + size) for at in range(0, len(positions), size)]
            yield Window(start, [positions[at] for at in batches], [repeats[at] for at in batches])
