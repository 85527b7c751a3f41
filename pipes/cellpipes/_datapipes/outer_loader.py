"""Run our datapipes with no `Loader`: directly, or in torch's DataLoader or torchdata's DataLoader2."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch.utils.data import get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from cellpipes._datapipes import callers
from cellpipes._engine.engine import Engine, ExecutionOptions
from cellpipes._engine.feed import EpochSpec
from cellpipes._engine.stage import InFlight, Stage
from cellpipes._runtime.seeding import iterate_on_cpu
from cellpipes._stages.compile import compile_pipe
from cellpipes._stages.schema import DescribedFeed

# Added to the epoch for each further pass within it, as under `.cycle()`.
NEXT_PASS = 1 << 32


class OuterLoaderState:
    """One pipe's count of epochs, and what outer loaders have told it."""

    def __init__(self) -> None:
        self.seed: int | None = None
        self._seedings = self._passes = 0
        # What `set_epoch` chose, from which the counts above go on.
        self._first_epoch: int | None = None
        self._has_run_in_worker = False

    @property
    def direct_epoch(self) -> int:
        """The epoch that iterating the pipe directly would give."""
        return (self._first_epoch or 0) + self._passes

    def set_epoch(self, epoch: int) -> None:
        self._first_epoch, self._seedings, self._passes = epoch, 0, 0

    def set_seed(self, seed: int) -> None:
        self.seed, self._seedings, self._passes = seed, self._seedings + 1, 0

    def take_epoch(self) -> int:
        if get_worker_info() is not None and not self._has_run_in_worker:
            self._has_run_in_worker = True
            if self._first_epoch is not None:  # torch seeds a pipe twice each time that it starts workers.
                self._seedings = (self._seedings + 1) // 2
        # DataLoader and DataLoader2 call set_seed() once per epoch on every worker's copy, even one that is
        # never iterated, so counting those calls gives the epoch.
        count = self._seedings - 1 + self._passes * NEXT_PASS if self._seedings else self._passes
        self._passes += 1
        return (self._first_epoch or 0) + count


def own_share(
    feed: DescribedFeed, epoch: int, shards: Mapping[int, tuple[int, int]], loader_seed: int | None
) -> tuple[DescribedFeed, EpochSpec]:
    """Return what this copy of a pipe reads, from its number and the count in each sharding group."""
    if not shards and callers.is_in_dataset_worker():
        raise callers.worker_error("pipe")
    if SHARDING_PRIORITIES.DEFAULT in shards:
        # torch's DataLoader numbers the workers of all ranks together, with the rank varying fastest.
        number, count = shards[SHARDING_PRIORITIES.DEFAULT]
        world_size = max(count // own_worker_shard()[1], 1)
        rank, worker_shard = number % world_size, (number // world_size, count // world_size)
    else:
        rank, world_size = shards.get(SHARDING_PRIORITIES.DISTRIBUTED, (0, 1))
        worker_shard = shards.get(SHARDING_PRIORITIES.MULTIPROCESSING, (0, 1))
    if world_size > 1:
        if feed.plan is None:
            raise ValueError(
                "This loader shards among the ranks, which the sampler of .batch_from() may do too, so cells "
                "could be lost. Use pipe.loader(), which leaves the ranks to the sampler."
            )
        if SHARDING_PRIORITIES.DEFAULT in shards and loader_seed is not None:
            # Each rank draws its own seed, but the seed of torch's loader is the same on all.
            feed = feed.with_settings({"seed": loader_seed})
        elif "unseeded" in feed.automatic():
            raise ValueError(
                "In this loader, the ranks cannot share a drawn seed. Pass the same seed= to shuffle "
                "or sample on every rank, or use pipe.loader()."
            )
    return feed, EpochSpec(epoch, rank, world_size, worker_shard=worker_shard)


def own_worker_shard() -> tuple[int, int]:
    """Return this process's number among the workers of torch's DataLoader, and their count."""
    worker = get_worker_info()
    return (0, 1) if worker is None else (worker.id, worker.num_workers)


def run_alone(
    feed: DescribedFeed,
    stages: Sequence[Stage],
    spec: EpochSpec,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> Iterator[InFlight]:
    """Run one epoch with no `Loader`. `is_finalizing` is bound early, since it must outlast the modules."""
    if get_worker_info() is not None:
        if feed.reader is not None:
            feed.reader.in_torch_worker()
        stages = [replacement for stage in stages for replacement in stage.in_torch_worker()]
    options = ExecutionOptions(threads=1 if spec.worker_shard[1] > 1 else None)
    engine = Engine(feed, functools.partial(compile_pipe, feed, stages, False), options)
    batches = engine.run(spec)
    try:
        yield from iterate_on_cpu(batches)
    finally:
        if not is_finalizing():
            batches.close()
            engine.stop()
