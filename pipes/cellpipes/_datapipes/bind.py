"""Preparing a graph of datapipes for a loader: each part that we can run gets an engine."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe

from cellpipes._datapipes import external
from cellpipes._datapipes.dataloader2 import is_dispatcher
from cellpipes._datapipes.external_feeds import ShardedPipeFeed
from cellpipes._datapipes.nodes import SourceNode, StageNode, flatten
from cellpipes._datapipes.outer_loader import NEXT_PASS
from cellpipes._engine.engine import Engine, ExecutionOptions
from cellpipes._engine.feed import EpochSpec, Feed
from cellpipes._engine.prefetch import Items
from cellpipes._engine.stats import StatsRecorder
from cellpipes._stages.compile import compile_pipe


class EngineNode(IterDataPipe[Any]):
    """Stands in the graph for the nodes that an engine runs."""

    def __init__(self, engine: Engine, recorder: StatsRecorder) -> None:
        self.engine = engine
        # What iterating gives next, and what `len` counts.
        self.spec = self.spec_for_len = EpochSpec(0)
        self.gave_last = False
        self._recorder = recorder
        self._items: Items | None = None
        # As an attribute, a datapipe that runs in this process stays part of the graph.
        self._source = None if isinstance(engine.origin, Feed | ShardedPipeFeed) else engine.origin

    def __iter__(self) -> Iterator[Any]:
        return self.batches()

    def batches(self) -> Iterator[Any]:
        """Do as `iter`, without the checks that torch wraps around each step of a datapipe."""
        self.abandon()
        spec, self.spec = self.spec, self.spec._replace(epoch=self.spec.epoch + NEXT_PASS)
        if isinstance(self.engine.origin, ShardedPipeFeed):
            self.engine.origin.prepare(spec)
        self._items = self.engine.run(spec, expect_more=True)
        self._recorder.expect(self.engine.compiled.names)
        return map(self._deliver, self._items)

    def __len__(self) -> int:
        origin, spec = self.engine.origin, self.spec_for_len
        if isinstance(origin, Feed):
            return origin.steps(spec.epoch, spec.world_size)
        if isinstance(origin, ShardedPipeFeed):
            return origin.length(spec, max(1, self.engine.options.workers))
        return len(origin)  # type: ignore[arg-type]

    def _deliver(self, item: Any) -> Any:
        self._recorder.add_work(item)
        self.gave_last = item.step.is_last
        return item.value

    def abandon(self) -> None:
        """Drop the batches that are under way."""
        items, self._items = self._items, None
        if items is not None and not items.gi_running:  # type: ignore[attr-defined]
            items.close()


def bind(pipe: IterDataPipe[Any], options: ExecutionOptions, recorder: StatsRecorder) -> IterDataPipe[Any]:
    """Give a copy of the graph in which outlets replace our chains and other people's sharded branches."""
    graph = external.copy_graph(pipe)
    for node in external.walk(graph):
        if external.is_sharder(node) and any(map(external.is_sharder, list(external.walk(node))[1:])):
            raise ValueError(
                "The pipe is sharded twice, which would lose data. Remove the later .sharding_filter(): "
                "a cellpipes source shards itself."
            )
    readers = _count_readers(graph)
    bound: dict[int, tuple[Any, Any]] = {}

    def replace(node: Any) -> Any:
        if id(node) not in bound:
            bound[id(node)] = (node, convert(node))
        return bound[id(node)][1]

    def convert(node: Any) -> Any:
        root, stages = flatten(node)
        if isinstance(root, SourceNode):
            return EngineNode(Engine(root.feed.value, stages, options, compile_pipe), recorder)
        if _suits_workers(root) and _stands_alone(root, readers):
            return EngineNode(Engine(ShardedPipeFeed(root), stages, options, compile_pipe), recorder)
        if root is not node:
            return EngineNode(Engine(replace(root), stages, options, compile_pipe), recorder)
        if not is_dispatcher(node):
            external.replace_sources(node, replace)
            return node
        return replace(node.source_datapipe).sharding_filter()

    result: IterDataPipe[Any] = replace(graph)
    return result


def _count_readers(pipe: Any) -> Counter[int]:
    return Counter(id(source) for node in external.walk(pipe) for source in external.sources(node))


def _stands_alone(branch: Any, readers: Counter[int]) -> bool:
    """Tell whether nothing else reads from `branch`, as the other half of a `fork` or `demux` would."""
    inside = _count_readers(branch)
    return readers[id(branch)] <= 1 and all(readers[node] == count for node, count in inside.items())


def _suits_workers(pipe: Any) -> bool:
    return external.is_sharded(pipe) and all(
        external.is_replicable(node)
        and not isinstance(node, StageNode | SourceNode | EngineNode)
        and not is_dispatcher(node)
        for node in external.walk(pipe)
    )
