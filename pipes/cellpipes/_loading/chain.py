"""Our datapipes as nodes of a graph, and how they run with no `Loader`: directly, or under other hosts."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from cellpipes._loading.engine import Engine, Staffing
from cellpipes._loading.parts import Feed, Stage, Turn
from cellpipes._runtime.sealed import Sealed
from cellpipes._runtime.seeding import iterate_on_cpu
from cellpipes._stages.compile import compile_pipe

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

    def __iter__(self) -> Iterator[Any]:
        root, stages = unchain(self)
        # Hosts seed every worker's copy once an epoch, whether or not that copy then gets to iterate.
        hosted = self._host_epochs > 0
        epoch = self._host_epochs - 1 + self._passes * NEXT_PASS if hosted else self._passes
        self._passes += 1
        worker = get_worker_info()
        if worker is not None:
            stages = functools.reduce(operator.add, (stage.in_torch_worker() for stage in stages), ())
        if not isinstance(root, Origin):
            share = (worker.id, worker.num_workers) if worker else (0, 1)
            turn = Turn(epoch, share=share, seed=self._host_seed)
            return _run_alone(root, stages, turn)
        feed, share = root.feed.value, root.take_share()
        if worker is not None:
            feed.reader.in_torch_worker()
        if hosted and SHARDING_PRIORITIES.MULTIPROCESSING not in root.shares:
            spans_ranks = share[1] > (worker.num_workers if worker else 1)
            if spans_ranks:  # Ranks draw different seeds, and torch's DataLoader shares its own among them.
                feed = feed.with_settings({"seed": self._host_seed})
        return _run_alone(feed, stages, Turn(epoch, share=share))

    def __len__(self) -> int:
        root, _ = unchain(self)
        return root.feed.value.steps(self._passes, 1) if isinstance(root, Origin) else len(root)

    def set_seed(self, seed: int) -> None:
        """Begin an epoch. Other loaders call this; to choose a seed, pass it to `shuffle`."""
        self._host_epochs += 1
        self._host_seed, self._passes = seed, 0

    def is_replicable(self) -> bool:
        """Tell torchdata whether this stage may run in its workers."""
        return self._stage.value is None or not self._stage.value.stays_in_trainer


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


def _run_alone(origin: Any, stages: Sequence[Stage], turn: Turn) -> Iterator[Any]:
    engine = Engine(origin, stages, Staffing(threads=1 if turn.share[1] > 1 else None), compile_pipe)
    items = engine.run(turn)
    try:
        for item in iterate_on_cpu(items):
            yield item.value
    finally:
        items.close()
        engine.stop()
