"""Our datapipes as nodes of a graph. They describe a pipe, and an engine runs it."""

from collections.abc import Iterator
from multiprocessing import context
from typing import Any

from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from cellpipes._datapipes import external
from cellpipes._datapipes.external_feeds import PipeFeed
from cellpipes._datapipes.known_batches import DescribedNode, schema_of
from cellpipes._datapipes.opaque import Opaque
from cellpipes._datapipes.outer_loader import OuterLoaderState, own_worker_shard
from cellpipes._engine.checkpoint import as_epoch
from cellpipes._engine.feed import EpochSpec
from cellpipes._engine.stage import Stage
from cellpipes._stages.schema import DescribedFeed, Schema, schemas_along


class SourceNode(DescribedNode):
    """Holds a feed. Outer loaders shard it, as they would a `sharding_filter`."""

    def __init__(self, feed: Opaque[DescribedFeed]) -> None:
        self.feed = feed
        # By sharding group: this copy's number, and the number of copies.
        self.shards: dict[int, tuple[int, int]] = {}

    def __iter__(self) -> Iterator[Any]:
        return iter(StageNode(self))

    def apply_sharding(
        self, count: int, number: int, sharding_group: int = SHARDING_PRIORITIES.DEFAULT
    ) -> None:
        self.shards = {**self.shards, sharding_group: (number, count)}

    def take_shard(self) -> tuple[int, int]:
        """Return this copy's number among those of all sharding groups, and their count."""
        number, count = 0, 1
        for _, (own, among) in sorted(self.shards.items()):
            number, count = number + count * own, count * among
        if get_worker_info() is None:
            # With no workers, torch's DataLoader shards the user's own object, before each epoch.
            self.shards = {key: own for key, own in self.shards.items() if key != SHARDING_PRIORITIES.DEFAULT}
        return number, count

    def _schema(self) -> Schema:
        return self.feed.value.schema


class StageNode(DescribedNode):
    """Holds at most one stage. Iterating it runs the stages of all consecutive such nodes in one engine."""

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
        return {**state, "_outer": self._outer.for_spawning(self)}

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()  # Apart, since torch wraps each subclass's `__iter__` in its checks.

    def _iterate(self) -> Iterator[Any]:
        (root, stages), outer = flatten(self), self._outer
        if not isinstance(root, SourceNode):
            spec = EpochSpec(outer.take_epoch(), worker_shard=own_worker_shard(), seed=outer.seed)
            return outer.batches(self, feed_of(root), stages, spec, ())
        sharded_by = set(root.shards)
        spec = EpochSpec(outer.take_epoch(), worker_shard=root.take_shard())
        return outer.batches(self, feed_of(root), stages, spec, sharded_by)

    def __len__(self) -> int:
        return feed_of(self).steps(EpochSpec(self._outer.direct_epoch))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of this pipe's next iteration, directly or in torch's `DataLoader`.

        A `Loader` counts its own epochs.
        """
        for node in external.walk(self):
            if isinstance(node, StageNode):
                node._outer.set_epoch(as_epoch(epoch))

    def set_seed(self, seed: int) -> Any:
        """Begin an epoch. Other loaders call this; to choose a seed, pass it to `shuffle`."""
        self._outer.set_seed(seed)

    def is_replicable(self) -> bool:
        """Return whether torchdata may run this stage in its workers."""
        return self._stage.value is None or not self._stage.value.main_process_only

    def _schema(self) -> Schema:
        root, stages = flatten(self)
        return schemas_along(schema_of(root), stages)[-1]


def flatten(pipe: IterDataPipe[Any]) -> tuple[IterDataPipe[Any], tuple[Stage, ...]]:
    """Return the first node upstream that is no `StageNode`, and the stages from there on."""
    stages: tuple[Stage, ...] = ()
    while isinstance(pipe, StageNode):
        if pipe._stage.value is not None:
            stages = (pipe._stage.value, *stages)
        pipe = pipe._upstream
    return pipe, stages


def feed_of(pipe: IterDataPipe[Any]) -> DescribedFeed:
    """Return the feed of the stages that `flatten` finds."""
    root, _ = flatten(pipe)
    return root.feed.value if isinstance(root, SourceNode) else PipeFeed(root, schema_of(root))


def _own_copy(pipe: IterDataPipe[Any]) -> IterDataPipe[Any]:
    """Copy our nodes, so that an outer loader's sharding and seeding of one branch cannot reach another."""
    if isinstance(pipe, SourceNode):
        return SourceNode(pipe.feed)
    if not isinstance(pipe, StageNode):
        return pipe
    twin = object.__new__(StageNode)
    twin._link(_own_copy(pipe._upstream), pipe._stage)
    return twin
