"""Run our datapipes with no `Loader`: directly, or in torch's DataLoader or torchdata's DataLoader2."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch.utils.data import get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from cellpipes._compile.compile import compile_pipe
from cellpipes._engine.engine import Engine, ExecutionOptions
from cellpipes._engine.epochs import EpochCounter
from cellpipes._engine.feed import EpochSpec
from cellpipes._engine.stage import InFlight, Stage
from cellpipes._runtime.seeding import iterate_on_cpu
from cellpipes._stages.schema import DescribedFeed
from cellpipes._torch import callers

# Added to the epoch for each further pass within it, as under `.cycle()`.
NEXT_PASS = 1 << 32


class OuterLoaderState:
    """One pipe's epochs, and what outer loaders have told it.

    DataLoader and DataLoader2 call `set_seed` at the start of each epoch on every copy of a pipe, even one
    that is never iterated. So under them that call begins an epoch, and `iter` only a pass within it.
    """

    def __init__(self) -> None:
        self.epochs = EpochCounter()
        self.seed: int | None = None
        # The passes since `set_seed`, or None if the pipe is iterated directly.
        self._passes: int | None = None
        self._seeded_epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epochs.set(epoch)
        self._passes = None

    def set_seed(self, seed: int) -> None:
        self.seed = seed
        if callers.is_seeding_again():
            return
        if callers.is_waking_workers() and self.epochs.upcoming != self._seeded_epoch + 1:
            raise ValueError(
                f"Persistent workers cannot be told of pipe.set_epoch({self.epochs.upcoming}), and would run "
                f"epoch {self._seeded_epoch + 1}. Give the DataLoader pipe.as_dataset() and call set_epoch "
                "on that, or use pipe.loader()."
            )
        self.epochs.on_iter()
        self._seeded_epoch, self._passes = self.epochs.position.epoch, 0

    def take_epoch(self) -> int:
        if self._passes is None:
            self.epochs.on_iter()
            return self.epochs.position.epoch
        self._passes += 1
        return self._seeded_epoch + (self._passes - 1) * NEXT_PASS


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
