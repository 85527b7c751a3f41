"""Our datapipes as nodes of a graph."""

from collections.abc import Iterator
from multiprocessing import context
from typing import Any

from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from cellpipes._datapipes.opaque import Sealed
from cellpipes._datapipes.outer_loader import Hosting, stages_here
from cellpipes._engine.checkpoint import as_epoch
from cellpipes._engine.feed import Feed, Turn
from cellpipes._engine.stage import Stage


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
        self._hosting = Hosting()

    def __getstate__(self) -> Any:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        if context.get_spawning_popen() is None:
            return state
        return {**state, "_hosting": self._hosting.for_spawning(self)}

    def __iter__(self) -> Iterator[Any]:
        (root, stages), hosting = unchain(self), self._hosting
        epoch, worker = hosting.take_epoch(), get_worker_info()
        if not isinstance(root, Origin):
            turn = Turn(epoch, share=(worker.id, worker.num_workers) if worker else (0, 1), seed=hosting.seed)
            return hosting.values(self, root, stages_here(root, stages), turn)
        feed, sharded_by = root.feed.value, set(root.shares)
        turn = Turn(epoch, share=root.take_share())
        return hosting.values(self, feed, stages_here(feed, stages), turn, sharded_by)

    def __len__(self) -> int:
        root, _ = unchain(self)
        return root.feed.value.steps(self._hosting.direct_epoch, 1) if isinstance(root, Origin) else len(root)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of this pipe's next iteration, directly or in torch's `DataLoader`.

        A `Loader` counts its own epochs.
        """
        self._hosting.set_epoch(as_epoch(epoch))

    def set_seed(self, seed: int) -> None:
        """Begin an epoch. Other loaders call this; to choose a seed, pass it to `shuffle`."""
        self._hosting.set_seed(seed)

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
