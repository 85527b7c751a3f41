"""Our datapipes as nodes of a graph. They describe a pipe, and an engine runs it."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from cellpipes._engine.checkpoint import as_epoch
from cellpipes._engine.feed import EpochSpec
from cellpipes._engine.stage import Stage
from cellpipes._stages.schema import DescribedFeed, Schema, schemas_along
from cellpipes._torch import callers, external
from cellpipes._torch.external_feeds import PipeFeed
from cellpipes._torch.known_batches import DescribedNode, schema_of
from cellpipes._torch.opaque import Opaque
from cellpipes._torch.outer_loader import OuterLoaderState, own_share, own_worker_shard, run_alone

S = TypeVar("S", bound=Stage)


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

    def take_shards(self) -> dict[int, tuple[int, int]]:
        """Return the shards for one epoch."""
        shards = self.shards
        if get_worker_info() is None:
            # With no workers, torch's DataLoader shards the user's own object, before each epoch.
            self.shards = {key: own for key, own in shards.items() if key != SHARDING_PRIORITIES.DEFAULT}
        return shards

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

    def __iter__(self) -> Iterator[Any]:
        callers.refuse_resuming_loaders("pipe")
        return self._iterate()  # Apart, since torch wraps each subclass's `__iter__` in its checks.

    def _iterate(self) -> Iterator[Any]:
        (root, stages), outer = flatten(self), self._outer
        feed, epoch = feed_of(root), outer.take_epoch()
        if isinstance(root, SourceNode):
            feed, spec = own_share(feed, epoch, root.take_shards(), outer.seed)
        else:
            spec = EpochSpec(epoch, worker_shard=own_worker_shard(), seed=outer.seed or 0)
        return (batch.value for batch in run_alone(feed, stages, spec))

    def __len__(self) -> int:
        return feed_of(self).steps(EpochSpec(self._outer.epochs.upcoming))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of this pipe's next iteration, directly or in torch's `DataLoader`.

        A `Loader` counts its own epochs.
        """
        for node in external.walk(self):
            if isinstance(node, StageNode):
                node._outer.set_epoch(as_epoch(epoch))

    def set_seed(self, seed: int) -> Any:
        """Begin an epoch. Other loaders call this; to choose a seed, pass it to `shuffle`."""
        # They call it in the training process of every rank, so no rank is left waiting for one that raised.
        callers.refuse_resuming_loaders("pipe")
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


def stages_of(pipe: IterDataPipe[Any], kind: type[S]) -> list[S]:
    """Return the stages of this kind in a pipe, on either side of third-party stages."""
    stages = (node._stage.value for node in external.walk(pipe) if isinstance(node, StageNode))
    return [stage for stage in stages if isinstance(stage, kind)]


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
