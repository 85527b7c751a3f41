"""Other people's sharded datapipes, of which each worker iterates a copy."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from cellpipes._datapipes import external
from cellpipes._engine.feed import EpochSpec
from cellpipes._engine.prefetch import Items
from cellpipes._engine.stage import BatchInfo, InFlight, JobContext, run_stages
from cellpipes._engine.workers.pool import WorkerPool
from cellpipes._plan.seeds import derive_seed
from cellpipes._runtime.seeding import seed_globals


class ShardedPipeFeed:
    """A datapipe in which every item passes a sharding filter."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.running: Iterator[tuple[int, Any]] = iter(())

    def __iter__(self) -> Iterator[Any]:
        yield from self.pipe

    def length(self, spec: EpochSpec, workers: int) -> int:
        """Add up the workers' lengths: each batches, or takes the head of, its own share."""
        lengths = []
        for worker in range(workers):
            external.shard(self.pipe, spec.rank, spec.world_size, worker, workers)
            lengths.append(len(self.pipe))
        return sum(lengths)

    def prepare(self, spec: EpochSpec, worker: int = 0, workers: int = 1) -> None:
        external.shard(self.pipe, spec.rank, spec.world_size, worker, workers)
        external.seed(self.pipe, (spec.seed, spec.epoch), spec.rank, worker)


def _begin(job_context: JobContext, spec: EpochSpec, worker: int, workers: int) -> None:
    stream: ShardedPipeFeed = job_context.source
    stream.prepare(spec, worker, workers)
    seed_globals(derive_seed("worker", spec.seed, spec.epoch, spec.rank, worker))
    stream.running = enumerate(stream)


def _pull(job_context: JobContext, spec: EpochSpec, worker: int, workers: int) -> InFlight | None:
    for number, value in job_context.source.running:
        step = BatchInfo((spec.seed, spec.epoch, 0, spec.rank, number * workers + worker))
        return run_stages(job_context, InFlight(value, step))
    return None


def pull_from_workers(workers: WorkerPool, spec: EpochSpec) -> Items:
    """Take an item from each worker in turn, until all have run out."""
    numbers = range(workers.count)
    begun = [workers.submit_to(number, _begin, spec, number, workers.count) for number in numbers]
    for task in begun:
        task.result()
    pending = deque(
        (number, workers.submit_to(number, _pull, spec, number, workers.count)) for number in [*numbers] * 2
    )
    try:
        while pending:
            number, task = pending.popleft()
            if (item := task.result()) is not None:
                pending.append((number, workers.submit_to(number, _pull, spec, number, workers.count)))
                yield item
    finally:
        for _, task in pending:
            task.cancel()
