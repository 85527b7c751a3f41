"""Prepare a graph of datapipes for a loader: each part that we can run gets an engine."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter import ShardingFilter

from cellpipes._compile.compile import compile_pipe
from cellpipes._engine.engine import Engine, ExecutionOptions, InFlights, StatsRecorder
from cellpipes._engine.stage import EpochSpec, InFlight, Stage
from cellpipes._stages.schema import DescribedFeed, Schema, schemas_along
from cellpipes._torch import datapipes
from cellpipes._torch.nodes import (
    NEXT_PASS,
    DescribedNode,
    PipeFeed,
    ShardedPipeFeed,
    SourceNode,
    feed_of,
    flatten,
)
from cellpipes._torch.torchdata import is_dispatcher


class EngineNode(DescribedNode):
    """Stands in a loader's graph for the nodes that one engine runs."""

    def __init__(
        self, feed: DescribedFeed, stages: Sequence[Stage], options: ExecutionOptions, recorder: StatsRecorder
    ) -> None:
        has_workers = options.workers > 0 and feed.can_use_workers
        self.engine = Engine(feed, functools.partial(compile_pipe, feed, stages, has_workers), options)
        self.stages = stages
        # What iterating yields next, and what `len` counts.
        self.spec = self.spec_for_len = EpochSpec(0)
        self.gave_last = False
        self._input_schema, self._recorder = feed.schema, recorder
        self._running: InFlights | None = None
        # As an attribute, a datapipe that runs in this process stays part of the graph.
        self._source = feed.pipe if type(feed) is PipeFeed else None

    def __iter__(self) -> Iterator[Any]:
        return self.batches()

    def __len__(self) -> int:
        return self.engine.feed.steps(self.spec_for_len)

    def batches(self) -> Iterator[Any]:
        """Do as `iter`, without the checks that torch wraps around each step of a datapipe."""
        self.abandon()
        spec, self.spec = self.spec, self.spec._replace(epoch=self.spec.epoch + NEXT_PASS)
        self._running = self.engine.run(spec, expect_more=True)
        self._recorder.expect(self.engine.compiled.names)
        return map(self._deliver, self._running)

    def abandon(self) -> None:
        """Drop the batches that are under way."""
        running, self._running = self._running, None
        if running is not None and not running.gi_running:  # type: ignore[attr-defined]
            running.close()

    def _deliver(self, batch: InFlight) -> Any:
        self._recorder.add_work(batch)
        self.gave_last = batch.info.is_last
        return batch.value

    def _schema(self) -> Schema:
        return schemas_along(self._input_schema, self.stages)[-1]


def bind(pipe: IterDataPipe[Any], options: ExecutionOptions, recorder: StatsRecorder) -> IterDataPipe[Any]:
    """Return a copy of the graph in which engines replace our nodes and third-party sharded branches."""
    graph = datapipes.copy_graph(pipe)
    for node in datapipes.walk(graph):
        if datapipes.is_sharder(node) and any(map(datapipes.is_sharder, list(datapipes.walk(node))[1:])):
            raise ValueError(
                "The pipe is sharded twice, which would lose data. Remove the later .sharding_filter(): "
                "a cellpipes source shards itself."
            )
    readers = _count_readers(graph)
    # By id: a node, which is held so that its id is not reused, and its replacement.
    bound: dict[int, tuple[IterDataPipe[Any], IterDataPipe[Any]]] = {}

    def replace(node: IterDataPipe[Any]) -> IterDataPipe[Any]:
        if id(node) not in bound:
            bound[id(node)] = (node, convert(node))
        return bound[id(node)][1]

    def convert(node: IterDataPipe[Any]) -> IterDataPipe[Any]:
        root, stages = flatten(node)
        if isinstance(root, SourceNode):
            return EngineNode(feed_of(root), stages, options, recorder)
        if _suits_workers(root) and _stands_alone(root, readers):
            return EngineNode(ShardedPipeFeed(root, options.workers), stages, options, recorder)
        if root is not node:
            return EngineNode(feed_of(replace(root)), stages, options, recorder) if stages else replace(root)
        if not is_dispatcher(node):
            datapipes.replace_sources(node, replace)
            return node
        return ShardingFilter(replace(node.source_datapipe))

    return replace(graph)


def _count_readers(pipe: IterDataPipe[Any]) -> Counter[int]:
    return Counter(id(source) for node in datapipes.walk(pipe) for source in datapipes.sources(node))


def _stands_alone(branch: IterDataPipe[Any], readers: Counter[int]) -> bool:
    """Return whether nothing else reads from `branch`, as the other half of a `fork` or `demux` would."""
    inside = _count_readers(branch)
    return readers[id(branch)] <= 1 and all(readers[node] == count for node, count in inside.items())


def _suits_workers(pipe: IterDataPipe[Any]) -> bool:
    return datapipes.is_sharded(pipe) and all(
        datapipes.is_replicable(node) and not isinstance(node, DescribedNode) and not is_dispatcher(node)
        for node in datapipes.walk(pipe)
    )
