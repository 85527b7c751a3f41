"""One pass over a pipe, with stages that reduce its batches put at its end.

Leave out the matrices and stages of a pipe that a statistic does not depend on.

What is known of a batch's cells beside their values: what they measured, and their groups.

A batch's matrix as the arrays that the summing kernels take.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import IterDataPipe

from cellpipes._catalog.encoding import Column
from cellpipes._engine.engine import ExecutionOptions, StatsRecorder
from cellpipes._engine.stage import BatchInfo, EpochSpec, Stage
from cellpipes._feeds.feeds import PlannedFeed
from cellpipes._feeds.selection import Selection, SelectionFeed
from cellpipes._imports import pd
from cellpipes._partners.reading import partners_of, with_only
from cellpipes._plan.batching import Batching
from cellpipes._plan.epoch import Plan
from cellpipes._plan.order import Order
from cellpipes._plan.profile import choose_stored_window
from cellpipes._runtime.resources import Resources
from cellpipes._runtime.seeding import iterate_on_cpu
from cellpipes._stages.device import MoveStage, PinStage
from cellpipes._stages.per_cell import ONE_RUN, Coverage
from cellpipes._stages.schema import MatrixSchema, Schema, matrix_at, schemas_along
from cellpipes._stages.transforms import DensifyStage, MatrixStage
from cellpipes._stages.user import AttachStage
from cellpipes._tokens.mask import MaskTokensStage
from cellpipes._tokens.tokenize import TokenizeStage
from cellpipes._torch import datapipes
from cellpipes._torch.bind import EngineNode, bind
from cellpipes._torch.nodes import SourceNode, StageNode, feed_of, flatten, run_alone, schema_of
from cellpipes._types import Array, Rows
from cellpipes._values.arguments import as_array
from cellpipes._values.canonical import canonical
from cellpipes._values.csr import CSR, host_spans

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
        order = Order(window=choose_stored_window(selection.read_profile()))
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
        feeds = [node.feed.value for node in datapipes.walk(pipe) if isinstance(node, SourceNode)]
        self.key, self.schema = key, schema_of(pipe)
        self.selections = [feed.selection for feed in feeds if isinstance(feed, SelectionFeed)]
        self._pipe = pipe

    def _reduce(self, stages: Sequence[Stage]) -> Generator[Reduced, None, None]:
        pipe = self._pipe
        for stage in stages:
            pipe = StageNode(pipe, stage)
        # A copy, so that the user's pipe keeps its epoch and its shard.
        graph = bind(pipe, ExecutionOptions(), StatsRecorder())
        datapipes.shard(graph, 0, 1)
        datapipes.seed(graph, (0, 0), 0)
        try:
            yield from iterate_on_cpu(iter(graph))
        finally:
            for node in datapipes.walk(graph):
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


def can_prune(selection: Selection, stages: Sequence[Stage]) -> bool:
    """Return whether each stage is known to treat each cell alone, and what it reads."""
    known = MatrixStage | DensifyStage | MoveStage | PinStage | TokenizeStage | MaskTokensStage | AttachStage
    has_handlers = any(isinstance(stage, PinStage) and stage.calls_user_code for stage in stages)
    return selection.catalog is not None and not has_handlers and all(isinstance(s, known) for s in stages)


def prune(selection: Selection, stages: Sequence[Stage], key: str) -> tuple[Selection, list[Stage]]:
    """Return the cells with only the matrix that `key` is made from, and the stages that change it."""
    kept: list[Stage] = []
    for stage, before in reversed(list(zip(stages, schemas_along(selection.schema, stages), strict=False))):
        if isinstance(stage, MatrixStage) and stage.out == key:
            kept.insert(0, stage)
            key = stage.key
        elif isinstance(stage, DensifyStage) and key in stage.keys and _casts(stage, before.matrices[key]):
            kept.insert(0, replace(stage, keys=(key,), everything=False))
    return with_only(selection, key), kept


def _casts(stage: DensifyStage, matrix: MatrixSchema) -> bool:
    return str(stage.dtype) != f"torch.{matrix.dtype}"


def source_rows(over: Pass, batch: Any, info: BatchInfo, count: int) -> Rows:
    """Return the rows of the source that a batch's `count` cells are."""
    catalogs = [selection.catalog for selection in over.selections]
    first = catalogs[0]
    if len(catalogs) > 1 and not all(first and other and first.has_cells_of(other) for other in catalogs):
        raise ValueError(
            "The pipe mixes several sources, so a batch's index does not tell its cells' groups or what they "
            "measured. Open the files in one call, as a list."
        )
    rows = info.rows
    # A map may have dropped or reordered cells, so where there is an index, it decides.
    if first is not None and isinstance(batch, Mapping) and "index" in batch:
        rows = as_array(batch["index"])
    if rows is None or rows.shape != (count,):
        raise ValueError(
            f"The batch has {count} cells in {over.key!r}, but no 'index' for each, which tells their groups "
            "and what they measured. Let the pipe's functions keep 'index' in step with the matrix."
        )
    return rows


class CellCoverage:
    """Which features each cell measured. Cells of files with the same features share a pattern."""

    def __init__(self, over: Pass) -> None:
        known = Coverage.of(over.schema, over.key)
        source_key = (
            (known.origin.present_key or over.key).removesuffix("_present").removeprefix(known.origin.prefix)
        )
        catalogs = [each.catalog for each in over.selections if each.catalog]
        masks = [catalog.present[source_key] for catalog in catalogs if source_key in catalog.present]
        self._present = next((mask for mask in masks if not mask.all()), None)
        # Patterns by features. It has no columns if all features are measured, or none is known.
        self.patterns: Array = np.ones((1, 0), bool)
        self._runs = ONE_RUN
        if known.patterns is not None and not known.patterns.all():
            self.patterns = known.patterns
            rows = known.runs.rows
            measured_any = np.asarray(known.patterns.any(axis=1))
            self._runs = known.runs._replace(rows=np.where(measured_any[rows], rows, -1))

    @property
    def is_complete(self) -> bool:
        """Whether every cell has the matrix, with every feature."""
        return self._present is None and not self.patterns.size

    @property
    def has_absent_cells(self) -> bool:
        return self._present is not None or bool((self._runs.rows < 0).any())

    def patterns_of(self, rows: Rows) -> Array:
        """Return each row's pattern, or -1 if it lacks the matrix."""
        patterns = self._runs.at(rows)
        return patterns if self._present is None else np.where(self._present[rows], patterns, -1)


class Groups:
    """The labels, or their combinations, that cells have in some obs columns. Missing is a label too."""

    def __init__(self, over: Pass, by: str | Sequence[str]) -> None:
        if not over.selections:
            raise TypeError("Groups are obs columns, and this pipe does not start from cellpipes' cells.")
        self._selections = over.selections
        names = [by] if isinstance(by, str) else by
        codes, tables = [], []
        for selection in over.selections:
            own, labels = selection.groups(by)
            example = np.zeros(len(labels), np.int64)
            example[own] = np.arange(len(own))
            codes.append(own)
            tables.append(pd.DataFrame({name: selection.series(name).array[example] for name in names}))
        # One row for each group.
        self.labels, self._by_position = tables[0], codes
        if len(tables) > 1:
            table = pd.concat(tables, ignore_index=True)
            merged = table.groupby(list(table), dropna=False, observed=True).ngroup().to_numpy()
            starts = np.cumsum([0, *map(len, tables)])
            self._by_position = [merged[start:][own] for start, own in zip(starts, codes, strict=False)]
            self.labels = table.iloc[np.unique(merged, return_index=True)[1]]

    def __len__(self) -> int:
        return len(self.labels)

    def at_positions(self, positions: slice) -> Array:
        return self._by_position[0][positions]

    def of_rows(self, rows: Rows) -> Array:
        groups: Array = self._by_row[rows]
        if (groups < 0).any():
            raise ValueError(f"The batch's 'index' holds {rows[groups < 0][0]}, which is none of the cells.")
        return groups

    @functools.cached_property
    def _by_row(self) -> Array:
        by_row = np.full(max(selection.n_rows for selection in self._selections), -1, np.int32)
        places = [slice(None) if each.rows is None else each.rows for each in self._selections]
        for rows, codes in zip(places, self._by_position, strict=True):
            by_row[rows] = codes
        if any((by_row[rows] != codes).any() for rows, codes in zip(places, self._by_position, strict=True)):
            raise ValueError(
                f"Copies of one cell have different labels in {list(self.labels)}, and after a .map() or a "
                "third-party stage they cannot be told apart. Take the statistics of each group's subset."
            )
        return by_row


@dataclass(frozen=True)
class HostRows:
    """Rows on the host, laid out as `_kernels.sums` describes."""

    indptr: Array
    indices: Array
    # float32 or float64, so that each kernel is compiled at most twice.
    data: Array
    is_dense: bool
    width: int

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @property
    def arguments(self) -> tuple[Array, Array, Array, bool]:
        return self.indptr, self.indices, self.data, self.is_dense

    def masked(self, masks: Array, mask_of_row: Array) -> HostRows:
        """Return the rows with zeros wherever their masks are False."""
        if self.is_dense:
            is_kept = masks[mask_of_row].reshape(-1)
        else:
            is_kept = masks[np.repeat(mask_of_row, np.diff(self.indptr)), self.indices]
        return replace(self, data=np.where(is_kept, self.data, 0))


def host_rows(batch: Any, key: str, caller: str, resources: Resources, *, is_checked: bool) -> HostRows:
    """Return the batch's matrix. Unless it `is_checked`, a user's code may have put any columns in it."""
    matrix = matrix_at(batch, key, caller)
    n_rows, width = matrix.shape
    if isinstance(matrix, CSR):
        spans = host_spans(matrix.to("cpu", non_blocking=False))
        if not is_checked:
            spans = canonical(spans, width, f"The batch's {key!r}", resources, may_widen=True).spans()
        indptr, indices, data = np.append(0, spans.ends), spans.indices, spans.data
    else:
        values = matrix.float() if matrix.dtype in (torch.float16, torch.bfloat16) else matrix
        indptr, indices, data = np.arange(n_rows + 1) * width, np.arange(width), values.numpy(force=True)
    floats = data.reshape(-1).astype(np.result_type(data.dtype, np.float32), copy=False)
    is_dense = not isinstance(matrix, CSR)
    return HostRows(
        indptr, indices.astype(np.int32, copy=False), np.ascontiguousarray(floats), is_dense, width
    )
