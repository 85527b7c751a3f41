"""Our datapipes as nodes of a graph."""

from collections.abc import Iterator
from multiprocessing import context
from typing import Any

from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from cellpipes._datapipes.opaque import Opaque
from cellpipes._datapipes.outer_loader import OuterLoaderState, stages_here
from cellpipes._engine.checkpoint import as_epoch
from cellpipes._engine.feed import EpochSpec, Feed
from cellpipes._engine.stage import Stage


class SourceNode(IterDataPipe[Any]):
    """The node that holds a feed, and that other hosts shard."""

    def __init__(self, feed: Opaque[Feed]) -> None:
        self.feed = feed
        self.shards: dict[int, tuple[int, int]] = {}

    def __iter__(self) -> Iterator[Any]:
        return iter(StageNode(self))

    def apply_sharding(
        self, count: int, number: int, sharding_group: int = SHARDING_PRIORITIES.DEFAULT
    ) -> None:
        self.shards = {**self.shards, sharding_group: (number, count)}

    def take_shard(self) -> tuple[int, int]:
        number, count = 0, 1
        for _, (own, among) in sorted(self.shards.items()):
            number, count = number + count * own, count * among
        if get_worker_info() is None:
            # With no workers, torch's DataLoader shards the user's own object, before each epoch.
            self.shards = {
                key: worker_shard
                for key, worker_shard in self.shards.items()
                if key != SHARDING_PRIORITIES.DEFAULT
            }
        return number, count


class StageNode(IterDataPipe[Any]):
    """A datapipe with at most one stage. Iterating it runs all consecutive chains as one."""

    def __init__(self, upstream: IterDataPipe[Any], stage: Stage | None = None) -> None:
        self._link(_own_copy(upstream), Opaque(stage))

    def _link(self, upstream: IterDataPipe[Any], stage: Opaque[Stage | None]) -> None:
        self._upstream = upstream
        self._stage = stage
        self._outer = OuterLoaderState()

    def __getstate__(self) -> Any:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        if context.get_spawning_popen() is None:
            return state
        return {**state, "_hosting": self._outer.for_spawning(self)}

    def __iter__(self) -> Iterator[Any]:
        (root, stages), outer = flatten(self), self._outer
        epoch, worker = outer.take_epoch(), get_worker_info()
        if not isinstance(root, SourceNode):
            spec = EpochSpec(
                epoch, worker_shard=(worker.id, worker.num_workers) if worker else (0, 1), seed=outer.seed
            )
            return outer.values(self, root, stages_here(root, stages), spec)
        feed, sharded_by = root.feed.value, set(root.shards)
        spec = EpochSpec(epoch, worker_shard=root.take_shard())
        return outer.values(self, feed, stages_here(feed, stages), spec, sharded_by)

    def __len__(self) -> int:
        root, _ = flatten(self)
        return (
            root.feed.value.steps(self._outer.direct_epoch, 1) if isinstance(root, SourceNode) else len(root)
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of this pipe's next iteration, directly or in torch's `DataLoader`.

        A `Loader` counts its own epochs.
        """
        self._outer.set_epoch(as_epoch(epoch))

    def set_seed(self, seed: int) -> None:
        """Begin an epoch. Other loaders call this; to choose a seed, pass it to `shuffle`."""
        self._outer.set_seed(seed)

    def is_replicable(self) -> bool:
        """Tell torchdata whether this stage may run in its workers."""
        return self._stage.value is None or not self._stage.value.main_process_only


def flatten(pipe: Any) -> tuple[Any, tuple[Stage, ...]]:
    """Give the first node upstream that is not a chain, and the stages from there on."""
    stages: tuple[Stage, ...] = ()
    while isinstance(pipe, StageNode):
        if pipe._stage.value is not None:
            stages = (pipe._stage.value, *stages)
        pipe = pipe._upstream
    return pipe, stages


def _own_copy(pipe: IterDataPipe[Any]) -> IterDataPipe[Any]:
    """Copy our nodes, so that what a host does to one branch cannot reach another."""
    if isinstance(pipe, SourceNode):
        return SourceNode(pipe.feed)
    if not isinstance(pipe, StageNode):
        return pipe
    twin = object.__new__(StageNode)
    twin._link(_own_copy(pipe._upstream), pipe._stage)
    return twin
