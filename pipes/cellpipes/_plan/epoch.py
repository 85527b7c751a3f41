"""One epoch's batches for one rank, from any position."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cellpipes._plan.batching import (
    Batching,
    Cut,
    Window,
    count_group_batches,
    count_members,
    count_steps,
    cut,
)
from cellpipes._plan.order import Order
from cellpipes._plan.seeds import stream
from cellpipes._plan.sets import SetEpoch, count_set_steps, count_sets
from cellpipes._types import Array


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

    def steps(self, epoch: int, world_size: int) -> int:
        """Return each rank's steps in a whole epoch."""
        groups = self.batching.groups
        if groups is None:
            return count_steps(self.order.length(self.count), self.batching, world_size)
        drawn = self.order.sequence(self.count, epoch) if self.order.kind == "sample" else None
        sizes = count_members(drawn, groups, len(self.batching.group_names))
        if self.batching.set_size:
            return count_set_steps(int(count_sets(sizes, self.batching).sum()), self.batching, world_size)
        return int(count_group_batches(sizes, self.batching, world_size).sum()) // world_size

    def epoch(
        self, epoch: int, world_size: int, done_segments: tuple[EpochSegment, ...] = ()
    ) -> "EpochPlan | SetEpoch":
        """Plan the cells that the epoch's `done_segments` have left."""
        sequence = self.order.sequence(self.count, epoch)
        if self.batching.set_size:
            random = None if self.order.kind == "stored" else stream("sets", self.order.seed, epoch)
            sets = SetEpoch(sequence, self.batching, self.order.window, random)
            for segment in done_segments:
                sets.share(segment.world_size)
                sets.skip(segment.steps)
            sets.share(world_size)
            return sets
        for number, segment in enumerate(done_segments):
            sequence = EpochPlan(self, sequence, epoch, number, segment.world_size).left_after(segment.steps)
        return EpochPlan(self, sequence, epoch, len(done_segments), world_size)


class EpochPlan:
    """The batches of every rank over `sequence`."""

    def __init__(self, plan: Plan, sequence: Array, epoch: int, segment_number: int, world_size: int) -> None:
        self._plan = plan
        self._key = (plan.order.seed, epoch, segment_number)
        interleaving = None if plan.order.kind == "stored" else stream("interleave", *self._key)
        self._cut: Cut = cut(sequence, plan.batching, world_size, interleaving)
        self.steps: int = self._cut.sizes.shape[1]
        # Windows hold whole batches and are of equal length, as a short last one would mix badly.
        n_windows = max(1, -(-self.steps // max(1, plan.order.window // plan.batching.size)))
        self._edges = np.arange(n_windows + 1) * self.steps // n_windows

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
        if not self._plan.order.mixes and self._plan.batching.groups is None:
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
