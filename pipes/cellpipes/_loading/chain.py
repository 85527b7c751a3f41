"""Our datapipes as nodes of a graph, and how they run with no `Loader`: directly, or under other hosts."""

import functools
import operator
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from multiprocessing import context
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from cellpipes._loading import accelerate, foreign
from cellpipes._loading.engine import Engine, Staffing
from cellpipes._loading.parts import Feed, Item, Stage, Turn
from cellpipes._loading.position import as_epoch
from cellpipes._runtime.sealed import Sealed
from cellpipes._runtime.seeding import iterate_on_cpu
from cellpipes._stages.compile import compile_pipe
from cellpipes._stages.schema import is_shuffled

# Added to the epoch for each further pass within it, as under `.cycle()`.
NEXT_PASS = 1 << 32


class Origin(IterDataPipe[Any]):
    """The node that holds a feed, and that other hosts shard."""

    def __init__(self, feed: Sealed[Feed]) -> None:
        self.feed = feed
        self.shares: dict[int, tuple[int, int]] = {}

    def __iter__(self) -> Iterator[Any]:
        return iter(Chain(self))

    def apply_sharding(
        self, count: int, number: int, sharding_group: int = SHARDING_PRIORITIES.DEFAULT
    ) -> None:
        self.shares = {**self.shares, sharding_group: (number, count)}

    def take_share(self) -> tuple[int, int]:
        number, count = 0, 1
        for _, (own, among) in sorted(self.shares.items()):
            number, count = number + count * own, count * among
        if get_worker_info() is None:
            # With no workers, torch's DataLoader shards the user's own object, before each epoch.
            self.shares = {
                key: share for key, share in self.shares.items() if key != SHARDING_PRIORITIES.DEFAULT
            }
        return number, count


class Chain(IterDataPipe[Any]):
    """A datapipe with at most one stage. Iterating it runs all consecutive chains as one."""

    def __init__(self, upstream: IterDataPipe[Any], stage: Stage | None = None) -> None:
        self._link(_own_copy(upstream), Sealed(stage))

    def _link(self, upstream: IterDataPipe[Any], stage: Sealed[Stage | None]) -> None:
        self._upstream = upstream
        self._stage = stage
        self._host_epochs = self._passes = self._host_seed = 0
        # What `set_epoch` chose, from which the counts above go on.
        self._first_epoch: int | None = None
        self._has_run_in_worker = False
        # accelerate's loader, as it was when it spawned this worker or last iterated this pipe.
        self._host: accelerate.Host | None = None
        self._passes_for_host = 0

    def __getstate__(self) -> Any:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        if context.get_spawning_popen() is None:
            return state
        return {**state, "_host": accelerate.find_host(self, is_pulling=False), "_passes_for_host": 0}

    def __iter__(self) -> Iterator[Any]:
        root, stages = unchain(self)
        epoch, worker = self._take_epoch(), get_worker_info()
        if not isinstance(root, Origin):
            share = (worker.id, worker.num_workers) if worker else (0, 1)
            return self._values(
                root, stages_here(root, stages), Turn(epoch, share=share, seed=self._host_seed)
            )
        feed, sharded_by = root.feed.value, set(root.shares)
        return self._values(feed, stages_here(feed, stages), Turn(epoch, share=root.take_share()), sharded_by)

    def __len__(self) -> int:
        root, _ = unchain(self)
        epoch = (self._first_epoch or 0) + self._passes
        return root.feed.value.steps(epoch, 1) if isinstance(root, Origin) else len(root)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of this pipe's next iteration, directly or in torch's `DataLoader`.

        A `Loader` counts its own epochs.
        """
        self._first_epoch, self._host_epochs, self._passes = as_epoch(epoch), 0, 0

    def set_seed(self, seed: int) -> None:
        """Begin an epoch. Other loaders call this; to choose a seed, pass it to `shuffle`."""
        self._host_epochs += 1
        self._host_seed, self._passes = seed, 0

    def is_replicable(self) -> bool:
        """Tell torchdata whether this stage may run in its workers."""
        return self._stage.value is None or not self._stage.value.stays_in_trainer

    def _take_epoch(self) -> int:
        if get_worker_info() is not None and not self._has_run_in_worker:
            self._has_run_in_worker = True
            if self._first_epoch is not None:  # torch seeds a pipe twice each time that it starts workers.
                self._host_epochs = (self._host_epochs + 1) // 2
        # Hosts seed every worker's copy once an epoch, whether or not that copy then gets to iterate.
        count = self._host_epochs - 1 + self._passes * NEXT_PASS if self._host_epochs else self._passes
        self._passes += 1
        return (self._first_epoch or 0) + count

    def _values(
        self, origin: Any, stages: Sequence[Stage], turn: Turn, sharded_by: Collection[int] = ()
    ) -> Iterator[Any]:
        # Not before the first batch: accelerate may make an iterator before it begins to use it.
        host, copies = self._find_accelerate(), 1
        if host is not None:
            turn = self._turn_for(host, turn)
        if not isinstance(origin, Feed):
            if host and host.mode == "dispatch" and host.world_size > 1 and foreign.is_shared_out(origin):
                raise ValueError(
                    "accelerate reads on rank 0 alone, so .sharding_filter() would lose the other ranks' "
                    f"items. {accelerate.REMEDY}"
                )
        elif host is not None:
            origin, turn, copies = accelerate.arrange(host, origin, turn)
        else:
            origin = self._feed_for_torch(origin, turn, sharded_by)
        for item in run_alone(origin, stages, turn):
            for _ in range(copies):
                yield item.value

    def _find_accelerate(self) -> accelerate.Host | None:
        """Return the prepared loader that is iterating this pipe, if one is."""
        worker = get_worker_info()
        if worker is not None and not accelerate.is_rebuilt(worker.dataset):
            return None
        host = accelerate.find_host(self, is_pulling=worker is None) or (self._host if worker else None)
        if host is None and worker is not None and accelerate.spans_processes():
            raise ValueError(
                "accelerate started these workers before its epoch, as with use_stateful_dataloader=True, so "
                f"the pipe cannot tell who shards among the ranks. {accelerate.REMEDY} Or use no workers."
            )
        return None if host is None or host.mode == "skip" else host

    def _turn_for(self, host: accelerate.Host, turn: Turn) -> Turn:
        """Take accelerate's epoch, and leave the ranks to it."""
        passes = self._passes_for_host if host == self._host else 0
        self._host, self._passes_for_host = host, passes + 1
        worker = get_worker_info()
        if self._first_epoch is None:  # Persistent workers never hear of later epochs.
            turn = turn._replace(
                epoch=host.epoch + passes * (1 if worker else NEXT_PASS * (not host.is_direct))
            )
        return turn._replace(share=(worker.id, worker.num_workers) if worker else (0, 1))

    def _feed_for_torch(self, feed: Feed, turn: Turn, sharded_by: Collection[int]) -> Feed:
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
        if not self._host_epochs or SHARDING_PRIORITIES.MULTIPROCESSING in sharded_by:
            return feed
        may_be_resumed = sharded_by and "torchdata.stateful_dataloader" in sys.modules
        is_unrepeatable = self._first_epoch is None or "unseeded" in feed.automatic()
        if may_be_resumed and is_unrepeatable and is_shuffled(feed) and turn.share[0] == 0:
            warnings.warn(
                "If this pipe is in a StatefulDataLoader, that cannot save its epoch or seed, because torch "
                "hides a datapipe's methods. A resumed run would repeat and skip cells. Pass it "
                "pipe.as_dataset(), or give shuffle a seed and call pipe.set_epoch() before each epoch.",
                stacklevel=1,
            )
        # Ranks draw different seeds, and torch's DataLoader shares its own among them.
        return feed.with_settings({"seed": self._host_seed}) if turn.share[1] > workers else feed


def unchain(pipe: Any) -> tuple[Any, tuple[Stage, ...]]:
    """Give the first node upstream that is not a chain, and the stages from there on."""
    stages: tuple[Stage, ...] = ()
    while isinstance(pipe, Chain):
        if pipe._stage.value is not None:
            stages = (pipe._stage.value, *stages)
        pipe = pipe._upstream
    return pipe, stages


def _own_copy(pipe: IterDataPipe[Any]) -> IterDataPipe[Any]:
    """Copy our nodes, so that what a host does to one branch cannot reach another."""
    if isinstance(pipe, Origin):
        return Origin(pipe.feed)
    if not isinstance(pipe, Chain):
        return pipe
    twin = object.__new__(Chain)
    twin._link(_own_copy(pipe._upstream), pipe._stage)
    return twin


def stages_here(origin: object, stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    """Return the stages as they must run in this process, which may be a worker of torch's."""
    if get_worker_info() is None:
        return stages
    if isinstance(origin, Feed):
        origin.reader.in_torch_worker()
    return functools.reduce(operator.add, (stage.in_torch_worker() for stage in stages), ())


def run_alone(
    origin: Any, stages: Sequence[Stage], turn: Turn, is_finalizing: Callable[[], bool] = sys.is_finalizing
) -> Iterator[Item]:
    """Run one epoch with no loader. `is_finalizing` is bound early, since it must outlast the modules."""
    engine = Engine(origin, stages, Staffing(threads=1 if turn.share[1] > 1 else None), compile_pipe)
    items = engine.run(turn)
    try:
        yield from iterate_on_cpu(items)
    finally:
        if not is_finalizing():
            items.close()
            engine.stop()
