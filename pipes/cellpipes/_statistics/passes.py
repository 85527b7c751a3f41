"""One pass over a pipe, with stages that reduce its batches put at its end."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._catalog.encoding import Column
from cellpipes._engine.engine import ExecutionOptions
from cellpipes._engine.feed import EpochSpec
from cellpipes._engine.stage import BatchInfo, Stage
from cellpipes._engine.stats import StatsRecorder
from cellpipes._feeds.feeds import PlannedFeed
from cellpipes._feeds.selection import Selection, SelectionFeed
from cellpipes._imports import pd
from cellpipes._partners.selection import partners_of
from cellpipes._plan.batching import Batching
from cellpipes._plan.defaults import choose_stored_window
from cellpipes._plan.epoch import Plan
from cellpipes._plan.order import Order
from cellpipes._runtime.seeding import iterate_on_cpu
from cellpipes._stages.schema import Schema, schemas_along
from cellpipes._statistics.pruning import can_prune, prune
from cellpipes._torch import external
from cellpipes._torch.bind import EngineNode, bind
from cellpipes._torch.known_batches import schema_of
from cellpipes._torch.nodes import SourceNode, StageNode, feed_of, flatten
from cellpipes._torch.outer_loader import run_alone

# A batch of this size holds milliseconds of work, beside which Python's share is small.
_BATCH_BYTES = 16 << 20
# For users' code, where a sampler does not tell its batch size. It is the default of `Cells.batch`.
_USUAL_BATCH_SIZE = 256
# A pass that is over sooner shows no bar.
_QUIET_SECONDS = 1.0


class Reduced(Protocol):
    """What the last stage makes of a batch. Its length is the batch's number of cells."""

    def __len__(self) -> int: ...


class Pass(ABC):
    """A pipe's batches, for the sake of `key`. Every rank reads them all, and none waits for another."""

    key: str
    # Of the batches that the reducing stages get.
    schema: Schema
    # The cells at the start of the pipe.
    selections: list[Selection]
    n_cells: int | None = None

    def run(self, stages: Sequence[Stage], label: str) -> Iterator[Any]:
        """Yield what `stages` make of each batch, in order, with a progress bar."""
        from cellpipes._runtime.progress import is_watched, progress_bar  # It imports tqdm.

        options = {"unit": " cells", "unit_scale": True, "delay": _QUIET_SECONDS, "disable": not is_watched()}
        with (
            progress_bar(total=self.n_cells, desc=f"{label} {self.key}", **options) as bar,
            closing(self._reduce(stages)) as results,
        ):
            for result in results:
                bar.update(len(result))
                yield result

    def positions(self, info: BatchInfo) -> slice | None:
        """Return the batch's places in the only selection, if no user's code can have changed its cells."""
        return None

    @abstractmethod
    def _reduce(self, stages: Sequence[Stage]) -> Generator[Reduced, None, None]: ...


class CellPass(Pass):
    """Each cell once, in stored order. Users' code gets batches as `batching` describes them."""

    def __init__(
        self, selection: Selection, stages: Sequence[Stage], key: str, batching: Batching | None = None
    ) -> None:
        self._is_pruned = can_prune(selection, stages)
        if self._is_pruned:
            selection, stages = prune(selection, stages, key)
        self.key, self.n_cells = key, len(selection)
        groups, names = (batching.groups, batching.group_names) if batching else (None, ())
        rows = None if partners_of(selection) else selection.rows  # Draws go by the given positions.
        # The given position of each cell of the pass, unless they were given in stored order.
        self.order = (
            np.argsort(rows, kind="stable") if rows is not None and (np.diff(rows) < 0).any() else None
        )
        if self.order is not None:
            selection = selection.take(self.order)
            groups = None if groups is None or self._is_pruned else groups[self.order]
        schemas = schemas_along(selection.schema, stages)
        if self._is_pruned:
            batching = Batching(max(int(_BATCH_BYTES / max(each.row_bytes() for each in schemas)), 1))
        else:
            batching = Batching(batching.size if batching else _USUAL_BATCH_SIZE, False, 1, groups, names)
        self.schema, self.selections, self._stages = schemas[-1], [selection], stages
        order = Order(window=choose_stored_window(selection.read_cost()))
        self._feed = PlannedFeed(selection, Plan(len(selection), order, batching))

    def positions(self, info: BatchInfo) -> slice | None:
        size = self._feed.plan.batching.size
        return slice(info.key.step * size, (info.key.step + 1) * size) if self._is_pruned else None

    def _reduce(self, stages: Sequence[Stage]) -> Generator[Reduced, None, None]:
        for batch in run_alone(self._feed, (*self._stages, *stages), EpochSpec(0)):
            yield batch.value


class PipePass(Pass):
    """The first epoch of a pipe with third-party stages. These may choose among batches, so all is kept."""

    def __init__(self, pipe: IterDataPipe[Any], key: str) -> None:
        feeds = [node.feed.value for node in external.walk(pipe) if isinstance(node, SourceNode)]
        self.key, self.schema = key, schema_of(pipe)
        self.selections = [feed.selection for feed in feeds if isinstance(feed, SelectionFeed)]
        self._pipe = pipe

    def _reduce(self, stages: Sequence[Stage]) -> Generator[Reduced, None, None]:
        pipe = self._pipe
        for stage in stages:
            pipe = StageNode(pipe, stage)
        # A copy, so that the user's pipe keeps its epoch and its shard.
        graph = bind(pipe, ExecutionOptions(), StatsRecorder())
        external.shard(graph, 0, 1)
        external.seed(graph, (0, 0), 0)
        try:
            yield from iterate_on_cpu(iter(graph))
        finally:
            for node in external.walk(graph):
                if isinstance(node, EngineNode):
                    node.abandon()
                    node.engine.stop()


def pass_over(pipe: IterDataPipe[Any], key: str) -> Pass:
    feed, stages, matrix = feed_of(pipe), flatten(pipe)[1], schema_of(pipe).matrices.get(key)
    if (
        matrix
        and matrix.origin.prefix
        and not (isinstance(feed, SelectionFeed) and can_prune(feed.selection, stages))
    ):
        raise TypeError(
            f"{key!r} holds drawn partners, and after a .map(), a random stage or a third-party one, they "
            "cannot each be counted once. Take this before that stage, or from a pipe of the partners' own."
        )
    if not isinstance(feed, SelectionFeed):
        return PipePass(pipe, key)
    selection = feed.selection
    batching = feed.plan.batching if feed.plan else Batching(feed.batch_size or _USUAL_BATCH_SIZE)
    if batching.set_size:  # Each set is a batch, with no fillers.
        batching, never = replace(batching, size=batching.set_size), np.zeros(len(selection), bool)
        selection = replace(
            selection, assigned={**selection.assigned, "repeat": (pd.Series(never), Column(never))}
        )
    return CellPass(selection, stages, key, batching)
