"""The feed that `.batch_from` puts at the start of a pipe."""

import itertools
from collections.abc import Iterable, Sequence, Sized
from typing import Any, Self

from torch.utils.data import SequentialSampler

from cellpipes._engine.feed import EpochSpec, Executor, Schedule
from cellpipes._engine.stage import BatchInfo, BatchKey, InFlight
from cellpipes._feeds.selection import Selection, SelectionFeed, as_positions
from cellpipes._plan.seeds import derive_seed
from cellpipes._runtime.seeding import user_code
from cellpipes._stages.readers import ReadRequest


class SamplerFeed(SelectionFeed):
    """Batches that a user's sampler lists. As under torch's DataLoader, sharding among ranks is its job."""

    def __init__(self, selection: Selection, sampler: Iterable[Any], seed: int) -> None:
        size = getattr(sampler, "batch_size", None)
        super().__init__(selection, size if isinstance(size, int) else None)
        self.sampler, self._seed = sampler, seed
        selection.expect_scattered()
        self.is_shuffled = not isinstance(getattr(sampler, "sampler", sampler), Sequence | SequentialSampler)

    def over(self, selection: Selection) -> Self:
        """Return the same batches of `selection`, which has the same cells."""
        return type(self)(selection, self.sampler, self._seed)

    def with_settings(self, settings: dict[str, int]) -> Self:
        seed = settings.get("sampler_seed", self._seed)
        return self if seed == self._seed else type(self)(self.selection, self.sampler, seed)

    def steps(self, spec: EpochSpec) -> int:
        if not isinstance(self.sampler, Sized):
            raise TypeError(f"The sampler, a {type(self.sampler).__name__}, has no length.")
        return len(self.sampler)

    def identity(self) -> dict[str, Any]:
        try:
            steps = self.steps(EpochSpec(0))
        except (TypeError, NotImplementedError):
            steps = None
        return {**self.selection.identity(), "steps": steps}

    def schedule(self, spec: EpochSpec, executor: Executor, batches_per_job: int) -> Schedule:
        # One batch a job, since a sampler may follow the training and should not run far ahead of it.
        for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(spec.epoch)
        with user_code(derive_seed("sampler", self._seed, spec.epoch)):
            lists = iter(self.sampler)
        own, among = spec.worker_shard
        for number in itertools.count():
            with user_code(derive_seed("sampler", self._seed, spec.epoch, number)):
                try:
                    listed = next(lists)
                except StopIteration:
                    return
            if number % among == own:
                positions = as_positions(listed, len(self.selection))
                rows = self.selection.rows_at(positions)
                info = BatchInfo(BatchKey(self._seed, spec.epoch, 0, spec.rank, number), rows)
                self.reader.watch_waste(rows)
                yield [InFlight(ReadRequest(rows, positions, {}), info)]
