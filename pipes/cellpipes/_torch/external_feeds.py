"""Feeds over third-party datapipes."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe

from cellpipes._engine.feed import EpochSpec, Executor, Schedule
from cellpipes._engine.stage import BatchInfo, BatchKey, InFlight, JobContext, run_batch
from cellpipes._engine.workers.pool import WorkerPool
from cellpipes._plan.seeds import derive_seed
from cellpipes._runtime.seeding import seed_globals
from cellpipes._stages.schema import DescribedFeed, Schema
from cellpipes._torch import external


def _in_flight(value: Any, spec: EpochSpec, step: int) -> InFlight:
    return InFlight(value, BatchInfo(BatchKey(spec.seed, spec.epoch, 0, spec.rank, step)))


class PipeFeed(DescribedFeed):
    """A datapipe that the iterating thread pulls from."""

    can_use_workers = False

    def __init__(self, pipe: IterDataPipe[Any], schema: Schema) -> None:
        self.pipe, self.schema = pipe, schema

    def steps(self, spec: EpochSpec) -> int:
        return len(self.pipe)

    def schedule(self, spec: EpochSpec, executor: Executor, batches_per_job: int) -> Schedule:
        for step, value in zip(itertools.count(*spec.worker_shard), self.pipe):
            yield [_in_flight(value, spec, step)]


class ShardedPipeFeed(PipeFeed):
    """A datapipe in which every item passes a sharding filter, so that each worker can iterate a copy."""

    can_use_workers = drives_workers = True

    def __init__(self, pipe: IterDataPipe[Any], workers: int) -> None:
        super().__init__(pipe, Schema())
        self._workers = workers
        # In a worker: its items, with their steps.
        self._items: Iterator[tuple[int, Any]] = iter(())

    @property
    def job_data(self) -> "ShardedPipeFeed":
        return self

    def steps(self, spec: EpochSpec) -> int:
        """Add up the workers' lengths: each batches, or takes the head of, its own shard."""
        total = 0
        for worker in range(self._workers or 1):
            external.shard(self.pipe, spec.rank, spec.world_size, worker, self._workers or 1)
            total += super().steps(spec)
        return total

    def schedule(self, spec: EpochSpec, executor: Executor, batches_per_job: int) -> Schedule:
        """Take an item from each worker in turn, until all have run out."""
        if not isinstance(executor, WorkerPool):
            self._shard_and_seed(spec, 0)
            yield from super().schedule(spec, executor, 1)
            return
        workers = range(self._workers)
        for begun in [executor.submit_to(worker, _begin, spec, worker) for worker in workers]:
            begun.result()
        pending = deque((worker, executor.submit_to(worker, _pull, spec)) for worker in [*workers] * 2)
        try:
            while pending:
                worker, future = pending.popleft()
                if job := future.result():
                    pending.append((worker, executor.submit_to(worker, _pull, spec)))
                    yield job
        finally:
            for _, future in pending:
                future.cancel()

    def _shard_and_seed(self, spec: EpochSpec, worker: int) -> None:
        external.shard(self.pipe, spec.rank, spec.world_size, worker, self._workers or 1)
        external.seed(self.pipe, (spec.seed, spec.epoch), spec.rank, worker)


def _begin(context: JobContext, spec: EpochSpec, worker: int) -> None:
    feed: ShardedPipeFeed = context.feed_data
    feed._shard_and_seed(spec, worker)
    seed_globals(derive_seed("worker", spec.seed, spec.epoch, spec.rank, worker))
    feed._items = zip(itertools.count(worker, feed._workers), feed.pipe)


def _pull(context: JobContext, spec: EpochSpec) -> list[InFlight]:
    """Return the worker's next batch as a job, which is empty at the end."""
    items = itertools.islice(context.feed_data._items, 1)
    return [run_batch(context, _in_flight(value, spec, step)) for step, value in items]
