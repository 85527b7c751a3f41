"""Run our datapipes with no `Loader`: directly, or in an outer loader of torch, torchdata or accelerate."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from cellpipes._datapipes import accelerate
from cellpipes._datapipes.external_feeds import PipeFeed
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
        self.seed = self._seedings = self._passes = 0
        # What `set_epoch` chose, from which the counts above go on.
        self._first_epoch: int | None = None
        self._has_run_in_worker = False
        # accelerate's loader, as it was when it spawned this worker or last iterated the pipe.
        self._prepared: accelerate.PreparedLoader | None = None
        self._prepared_passes = 0

    @property
    def direct_epoch(self) -> int:
        """The epoch that iterating the pipe directly would give."""
        return (self._first_epoch or 0) + self._passes

    def set_epoch(self, epoch: int) -> None:
        self._first_epoch, self._seedings, self._passes = epoch, 0, 0

    def set_seed(self, seed: int) -> None:
        self.seed, self._seedings, self._passes = seed, self._seedings + 1, 0

    def for_spawning(self, pipe: IterDataPipe[Any]) -> "OuterLoaderState":
        """Return a copy for a worker that cannot ask accelerate itself."""
        twin = copy.copy(self)
        twin._prepared, twin._prepared_passes = accelerate.find_prepared_loader(pipe, is_pulling=False), 0
        return twin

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

    def batches(
        self,
        pipe: IterDataPipe[Any],
        feed: DescribedFeed,
        stages: Sequence[Stage],
        spec: EpochSpec,
        sharded_by: Collection[int],
    ) -> Iterator[Any]:
        """Yield an epoch. accelerate is asked at the first batch, since it may call `iter` long before."""
        prepared, copies = self._find_accelerate(pipe), 1
        if prepared is not None:
            spec = self._spec_for(prepared, spec)
            feed, spec, copies = accelerate.arrange(prepared, feed, spec)
        elif not isinstance(feed, PipeFeed):
            feed = self._feed_for_torch(feed, spec, sharded_by)
        for batch in run_alone(feed, stages, spec):
            for _ in range(copies):
                yield batch.value

    def _find_accelerate(self, pipe: IterDataPipe[Any]) -> accelerate.PreparedLoader | None:
        """Return the prepared loader that is iterating the pipe, if one is."""
        worker = get_worker_info()
        if worker is not None and not accelerate.is_rebuilt(worker.dataset):
            return None
        prepared = accelerate.find_prepared_loader(pipe, is_pulling=worker is None) or (
            self._prepared if worker else None
        )
        if prepared is None and worker is not None and accelerate.spans_processes():
            raise ValueError(
                "accelerate started these workers before its epoch, as with use_stateful_dataloader=True, so "
                f"the pipe cannot tell who shards among the ranks. {accelerate.REMEDY} Or use no workers."
            )
        return None if prepared is None or prepared.mode == "skip" else prepared

    def _spec_for(self, prepared: accelerate.PreparedLoader, spec: EpochSpec) -> EpochSpec:
        """Take accelerate's epoch, and leave the ranks to it."""
        passes = self._prepared_passes if prepared == self._prepared else 0
        self._prepared, self._prepared_passes = prepared, passes + 1
        worker = get_worker_info()
        if self._first_epoch is None:  # Persistent workers never hear of later epochs.
            spec = spec._replace(
                epoch=prepared.epoch + passes * (1 if worker else NEXT_PASS * (not prepared.is_direct))
            )
        return spec._replace(worker_shard=own_worker_shard())

    def _feed_for_torch(
        self, feed: DescribedFeed, spec: EpochSpec, sharded_by: Collection[int]
    ) -> DescribedFeed:
        worker = get_worker_info()
        workers = worker.num_workers if worker else 1
        if (
            worker is not None
            and workers > 1
            and not sharded_by
            and isinstance(worker.dataset, IterableDataset)
        ):
            warnings.warn(
                f"The pipe is inside a {type(worker.dataset).__name__}, where torch cannot shard it, so each "
                f"of the {workers} workers gets every cell. Use pipe.as_dataset(), which shards itself.",
                stacklevel=1,
            )
        if not self._seedings or SHARDING_PRIORITIES.MULTIPROCESSING in sharded_by:
            return feed
        may_be_resumed = sharded_by and "torchdata.stateful_dataloader" in sys.modules
        is_unrepeatable = self._first_epoch is None or "unseeded" in feed.automatic()
        if may_be_resumed and is_unrepeatable and feed.is_shuffled and spec.worker_shard[0] == 0:
            warnings.warn(
                "If this pipe is in a StatefulDataLoader, that cannot save its epoch or seed, because torch "
                "hides a datapipe's methods. A resumed run would repeat and skip cells. Pass it "
                "pipe.as_dataset(), or give shuffle a seed and call pipe.set_epoch() before each epoch.",
                stacklevel=1,
            )
        # Ranks draw different seeds, and torch's DataLoader shares its own among them.
        return feed.with_settings({"seed": self.seed}) if spec.worker_shard[1] > workers else feed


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
