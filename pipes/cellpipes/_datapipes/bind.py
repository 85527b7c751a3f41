"""Preparing a graph of datapipes for a loader: each part that we can run gets an engine."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe

from cellpipes._datapipes import external
from cellpipes._datapipes.dataloader2 import is_dispatcher
from cellpipes._datapipes.external_feeds import Stream
from cellpipes._datapipes.nodes import Chain, Origin, unchain
from cellpipes._datapipes.outer_loader import NEXT_PASS
from cellpipes._engine.engine import Engine, Staffing
from cellpipes._engine.feed import Feed, Turn
from cellpipes._engine.prefetch import Items
from cellpipes._engine.stats import Recorder
from cellpipes._stages.compile import compile_pipe


class Outlet(IterDataPipe[Any]):
    """Stands in the graph for the nodes that an engine runs."""

    def __init__(self, engine: Engine, recorder: Recorder) -> None:
        self.engine = engine
        # What iterating gives next, and what `len` counts.
        self.turn = self.measured_turn = Turn(0)
        self.gave_last = False
        self._recorder = recorder
        self._items: Items | None = None
        # As an attribute, a datapipe that runs in this process stays part of the graph.
        self._source = None if isinstance(engine.origin, Feed | Stream) else engine.origin

    def __iter__(self) -> Iterator[Any]:
        return self.batches()

    def batches(self) -> Iterator[Any]:
        """Do as `iter`, without the checks that torch wraps around each step of a datapipe."""
        self.abandon()
        turn, self.turn = self.turn, self.turn._replace(epoch=self.turn.epoch + NEXT_PASS)
        if isinstance(self.engine.origin, Stream):
            self.engine.origin.prepare(turn)
        self._items = self.engine.run(turn, expect_more=True)
        self._recorder.expect(self.engine.compiled.names)
        return map(self._deliver, self._items)

    def __len__(self) -> int:
        origin, turn = self.engine.origin, self.measured_turn
        if isinstance(origin, Feed):
            return origin.steps(turn.epoch, turn.world_size)
        if isinstance(origin, Stream):
            return origin.length(turn, max(1, self.engine.staffing.workers))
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


def bind(pipe: IterDataPipe[Any], staffing: Staffing, recorder: Recorder) -> IterDataPipe[Any]:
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
        root, stages = unchain(node)
        if isinstance(root, Origin):
            return Outlet(Engine(root.feed.value, stages, staffing, compile_pipe), recorder)
        if _suits_workers(root) and _stands_alone(root, readers):
            return Outlet(Engine(Stream(root), stages, staffing, compile_pipe), recorder)
        if root is not node:
            return Outlet(Engine(replace(root), stages, staffing, compile_pipe), recorder)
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
    return external.is_shared_out(pipe) and all(
        external.is_replicable(node)
        and not isinstance(node, Chain | Origin | Outlet)
        and not is_dispatcher(node)
        for node in external.walk(pipe)
    )
