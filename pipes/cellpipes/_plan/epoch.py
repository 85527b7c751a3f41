"""One epoch's batches for one rank, from any position: of cells, or of sets of one group's cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from cellpipes._plan.batching import (
    Batching,
    Cut,
    Window,
    count_group_batches,
    count_members,
    count_steps,
    cut,
    sort_by_group,
)
from cellpipes._plan.order import Order
from cellpipes._plan.seeds import position_dtype, stream
from cellpipes._types import Array

# A small first window mixes badly, so it takes at most one in this many of a rank's steps. The next windows
# grow by this factor. That costs the epoch up to 1.5% of its entropy. Both are part of the order.
_STEPS_PER_FIRST_STEP, _GROWTH = 64, 4


class EpochSegment(NamedTuple):
    """Steps of an epoch that were taken on one number of ranks."""

    world_size: int
    steps: int


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything that fixes the batches, apart from the epoch and the ranks."""

    count: int
    order: Order
    batching: Batching

    @property
    def has_equal_epochs(self) -> bool:
        """False if the steps depend on how many cells an epoch draws from each group."""
        return self.order.kind != "sample" or self.batching.groups is None

    def steps(self, epoch: int, world_size: int) -> int:
        """Return each rank's steps in a whole epoch."""
        groups = self.batching.groups
        if groups is None:
            return count_steps(self.order.length(self.count), self.batching, world_size)
        drawn = self.order.sequence(self.count, epoch) if self.order.kind == "sample" else None
        sizes = count_members(drawn, groups, len(self.batching.group_names))
        if self.batching.set_size:
            return _count_set_steps(int(_count_sets(sizes, self.batching).sum()), self.batching, world_size)
        return int(count_group_batches(sizes, self.batching, world_size).sum()) // world_size

    def epoch(
        self, epoch: int, world_size: int, done_segments: tuple[EpochSegment, ...] = ()
    ) -> "EpochPlan | SetEpoch":
        """Plan the cells that the epoch's `done_segments` have left."""
        sequence = self.order.sequence(self.count, epoch)
        if self.batching.set_size:
            random = None if self.order.kind == "stored" else stream("sets", self.order.seed, epoch)
            return SetEpoch(sequence, self.batching, self.order.window, random, done_segments, world_size)
        for number, segment in enumerate(done_segments):
            sequence = EpochPlan(self, sequence, epoch, number, segment.world_size).left_after(segment.steps)
        return EpochPlan(self, sequence, epoch, len(done_segments), world_size)


class EpochPlan:
    """The batches of every rank over `sequence`."""

    def __init__(self, plan: Plan, sequence: Array, epoch: int, segment_number: int, world_size: int) -> None:
        self._plan = plan
        self._key = (plan.order.seed, epoch, segment_number)
        interleaving = None if plan.order.kind == "stored" else stream("interleave", *self._key)
        # Draws without replacement must come in their order, over all ranks.
        self._in_turn = plan.order.rotation is not None
        self._cut: Cut = cut(sequence, plan.batching, world_size, interleaving, in_turn=self._in_turn)
        self.steps: int = self._cut.sizes.shape[1]
        first_window = plan.order.first_window if epoch == segment_number == 0 else 0
        self._edges = _window_edges(self.steps, plan.batching.size, plan.order.window, first_window)

    def windows(self, rank: int, first_step: int = 0) -> Iterator[Window]:
        """Yield the positions in this rank's batches from `first_step` on."""
        if first_step >= self.steps:
            return
        for number in range(self._window_of(first_step), len(self._edges) - 1):
            start, stop = int(self._edges[number]), int(self._edges[number + 1])
            positions = self._cut.sequence[self._slots(rank, number)].astype(np.int64)
            bounds = [0, *np.cumsum(self._cut.sizes[rank, start:stop]).tolist()]
            skipped = max(0, first_step - start)
            yield Window(
                start + skipped, [positions[bounds[i] : bounds[i + 1]] for i in range(skipped, stop - start)]
            )

    def left_after(self, steps: int) -> Array:
        """Return the sequence without the cells of every rank's first `steps` batches."""
        sequence, starts, sizes = self._cut
        whole = self.steps if steps >= self.steps else int(self._edges[self._window_of(steps)])
        change = np.zeros(len(sequence) + 1, np.int8)
        change[starts[:, :whole]] = 1
        change[starts[:, :whole] + sizes[:, :whole]] -= 1
        left = np.cumsum(change[:-1], dtype=np.int8) == 0
        if whole < min(steps, self.steps):
            for rank in range(len(sizes)):
                left[self._slots(rank, self._window_of(steps))[: sizes[rank, whole:steps].sum()]] = False
        return np.asarray(sequence[left])

    def _window_of(self, step: int) -> int:
        return int(np.searchsorted(self._edges, step, side="right")) - 1

    def _slots(self, rank: int, number: int) -> Array:
        """Return the places in the sequence of one window's cells, in the order that they are served."""
        steps = slice(self._edges[number], self._edges[number + 1])
        starts, sizes = self._cut.starts[rank, steps], self._cut.sizes[rank, steps]
        if not (self._plan.order.mixes or self._in_turn) and self._plan.batching.groups is None:
            return np.arange(starts[0], starts[-1] + sizes[-1])  # A rank's batches lie end to end.
        slots: Array = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        if not self._plan.order.mixes:
            return slots
        mixed = slots[stream("mix", *self._key, rank, number).permutation(len(slots))]
        groups = self._plan.batching.groups
        if groups is None:
            return mixed
        places = np.argsort(groups[self._cut.sequence[slots]], kind="stable")
        slots[places] = mixed[np.argsort(groups[self._cut.sequence[mixed]], kind="stable")]
        return slots


def _window_edges(steps: int, size: int, window: int, first_window: int) -> Array:
    """Return the step at which each window starts, and then `steps`. Windows hold whole batches of `size`."""
    longest, length = max(1, window // size), max(1, first_window // size)
    small, start = [], 0
    if first_window and steps >= _STEPS_PER_FIRST_STEP * length:
        while length < min(longest, (steps - start) // 2):
            small.append(start)
            start, length = start + length, _GROWTH * length
    # The others are of equal length, as a short last one would mix badly.
    count = max(1, -(-(steps - start) // longest))
    return np.append(np.array(small, np.int64), start + np.arange(count + 1) * (steps - start) // count)


class _Sets(NamedTuple):
    """An entry for each set. It has `n_new` cells of its group from the place `first` on, and then fillers.

    The fillers are the group's next cells, round and round. In a shuffled order that is a random draw, and
    a set holds no cell twice unless its group is too small.
    """

    group: Array
    first: Array
    n_new: Array

    def take(self, which: Array | slice) -> Self:
        return type(self)(*(column[which] for column in self))


def _count_sets(group_sizes: Array, batching: Batching) -> Array:
    """Return each group's sets."""
    size = batching.set_size
    return np.asarray(group_sizes // size if batching.drop_last else -(-group_sizes // size))


def _count_set_steps(n_sets: int, batching: Batching, world_size: int) -> int:
    in_step = batching.size // batching.set_size * world_size
    return n_sets // in_step if batching.drop_last else -(-n_sets // in_step)


def _cut_sets(group_sizes: Array, batching: Batching) -> _Sets:
    counts, size = _count_sets(group_sizes, batching), batching.set_size
    dtype = position_dtype(int(group_sizes.sum()) + size)
    group = np.repeat(np.arange(len(counts), dtype=dtype), counts)
    first = (np.arange(len(group), dtype=dtype) - (np.cumsum(counts) - counts).astype(dtype)[group]) * size
    return _Sets(group, first, np.minimum(group_sizes.astype(dtype)[group] - first, size))


def _divide_fullest(sets: _Sets, lacking: int) -> _Sets:
    """Make `lacking` more sets. One of fillers alone comes about only if a set has too few cells to share."""
    fullest = np.argsort(-sets.n_new, kind="stable")[:lacking]
    pieces = np.ones(len(sets.group), np.int64)
    pieces[fullest] += np.bincount(np.arange(lacking) % len(fullest))
    divided = _Sets(*(np.repeat(column, pieces) for column in sets))
    for start, count in zip((np.cumsum(pieces) - pieces)[fullest], pieces[fullest], strict=True):
        edges = np.arange(count + 1) * divided.n_new[start] // count
        divided.first[start : start + count] += edges[:-1]
        divided.n_new[start : start + count] = np.diff(edges)
    return divided


class SetEpoch:
    """An epoch's sets. Each step takes the next of them, and each rank an equal share of those."""

    def __init__(
        self,
        sequence: Array,
        batching: Batching,
        window: int,
        random: np.random.RandomState | None,
        done_segments: tuple[EpochSegment, ...],
        world_size: int,
    ) -> None:
        assert batching.groups is not None
        self._batching, self._window_steps = batching, max(1, window // batching.size)
        self._sequence, self._sizes = sort_by_group(sequence, batching.groups, len(batching.group_names))
        self._starts = np.cumsum(self._sizes) - self._sizes
        sets = _cut_sets(self._sizes, batching)
        if random is not None:
            sets = sets.take(random.permutation(len(sets.group)))
        for ranks, done in (*done_segments, (world_size, 0)):
            if (lacking := -len(sets.group) % ranks) and not batching.drop_last:
                sets = _divide_fullest(sets, lacking)
            self._sets_in_step = batching.size // batching.set_size * ranks
            sets = sets.take(slice(done * self._sets_in_step, None))
        self._sets, self._world_size = sets, world_size
        self.steps = _count_set_steps(len(sets.group), batching, world_size)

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
