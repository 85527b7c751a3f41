"""One pass over a pipe, with steps that reduce its batches."""

from __future__ import annotations

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from cellpipes._catalog.encoding import Column
from cellpipes._engine.engine import ExecutionOptions, Stats
from cellpipes._engine.stage import BatchInfo, EpochSpec, Executor, Stage
from cellpipes._feeds.feeds import PlannedFeed
from cellpipes._feeds.selection import Selection, SelectionFeed
from cellpipes._imports import pd
from cellpipes._matrix.matrix import RowReader, RowSpans
from cellpipes._partners.reading import partners_of, with_only
from cellpipes._plan.batching import Batching, Window
from cellpipes._plan.epoch import Plan
from cellpipes._plan.order import Order
from cellpipes._plan.profile import Access, choose_stored_window
from cellpipes._plan.seeds import digest
from cellpipes._runtime.parts import Call, Progress, Work, current_team, run_all
from cellpipes._runtime.resources import Resources
from cellpipes._runtime.seeding import cpu_by_default, iterate_on_cpu
from cellpipes._stages.schema import DescribedStage, JoinableStage, Schema, matrix_at, schemas_along
from cellpipes._stages.transforms import DensifyStage, OneMatrixStage
from cellpipes._statistics.sums import HostRows
from cellpipes._torch import datapipes
from cellpipes._torch.bind import BoundGraph
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import SourceNode, StageNode, feed_of, flatten, run_alone, schema_of
from cellpipes._types import Array, Rows
from cellpipes._values.canonical import canonical
from cellpipes._values.csr import CSR, host_spans
from cellpipes._values.tensors import as_array

S = TypeVar("S")

# A batch of this size holds milliseconds of work, beside which Python's share is small.
_BATCH_BYTES = 16 << 20
# For users' code, where a sampler does not tell its batch size. It is the default of `Cells.batch`.
_USUAL_BATCHING = Batching(256)
# A part reads at least this many times the bytes of its sums, so that making and merging those costs little.
_PART_TO_SUMS = 16
# Cells of at least the first size have this many batches and parts for ranks to share, unless the parts' sums
# would together be larger than the second.
_FEWEST_PARTS, _SHARED_BYTES, _CHEAP_SUMS_BYTES = 16, 2 << 20, 32 << 20
# Each doubling of the parts has one more of their sums wait for a merge. Those take at most this much.
_WAITING_BYTES = 4 << 30
# A pass that is over sooner shows no bar.
_QUIET_SECONDS = 1.0


class Step(Stage):
    """A function that runs at the end of a pass: on its threads, or on each batch in turn if it must."""

    def __init__(
        self, name: str, function: Callable[[Any, BatchInfo, Resources], Any], *, needs_order: bool = False
    ) -> None:
        self.name, self._function, self.needs_order = name, function, needs_order

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        return self._function(batch, info, resources)


class Reduction(ABC, Generic[S]):
    """Turns a pass's batches into sums of type `S`. A *part* is a run of batches with sums of its own.

    Batches and parts follow from the data alone. Other processes may get a pickled copy of this object, and
    send their sums back, so whatever a method finds must go in the sums, or be raised.
    """

    # The size of one part's sums, if it does not grow with the cells. Larger sums make longer parts.
    n_bytes = 0

    @abstractmethod
    def prepare(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        """Do the work on one batch that needs no other. Threads call this, in any order."""

    @abstractmethod
    def add(self, sums: S | None, prepared: Any, resources: Resources) -> S:
        """Add a part's next batch; its first comes with None. `resources.split` reaches all threads."""

    @abstractmethod
    def merge(self, earlier: S, later: S) -> S:
        """Return the sums of two adjacent runs of parts. It may change and reuse either."""


class Collect(Reduction[list[Any]]):
    """Lists what `function` makes of each batch, in order."""

    def __init__(self, function: Callable[[Any, BatchInfo, Resources], Any]) -> None:
        self._function = function

    def prepare(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        return self._function(batch, info, resources)

    def add(self, sums: list[Any] | None, prepared: Any, resources: Resources) -> list[Any]:
        return self.merge(sums or [], [prepared])

    def merge(self, earlier: list[Any], later: list[Any]) -> list[Any]:
        earlier.extend(later)
        return earlier


class _Reducing(Work[S | None]):
    """A pass with its reduction, cut into parts. A part with no batch has None for its sums."""

    def __init__(self, over: Pass, reduction: Reduction[S], before: Sequence[Stage]) -> None:
        self._over, self._reduction, self._before = over, reduction, before
        self.name, self.n_cells, self.n_bytes = over.name, over.n_cells or 0, over.n_bytes
        self.result_bytes = size = max(reduction.n_bytes, 1)
        self.calls_user_code = over.calls_user_code
        wanted = max(
            int(over.n_bytes / (_PART_TO_SUMS * size)), min(_CHEAP_SUMS_BYTES // size, over.fewest_parts)
        )
        self.n_parts = max(min(wanted, over.n_batches, 1 << min(_WAITING_BYTES // size, 32)), 1)

    def results(
        self, parts: range, progress: Progress, n_threads: int | None
    ) -> Generator[S | None, None, None]:
        over, reduction = self._over, self._reduction
        edges = [part * over.n_batches // self.n_parts for part in range(parts.start, parts.stop + 1)]
        sums: list[S] = []

        def add(prepared: Any, info: BatchInfo, resources: Resources) -> None:
            sums.append(reduction.add(sums.pop() if sums else None, prepared, resources))
            progress(0 if info.rows is None else len(info.rows))

        stages = *self._before, Step(over.name, reduction.prepare), Step(over.name, add, needs_order=True)
        ends = set(edges[1:-1])
        with closing(over.batches(stages, range(edges[0], edges[-1]), n_threads)) as added:
            for step, _ in enumerate(added, edges[0] + 1):
                if step in ends:
                    yield sums.pop()
        yield sums.pop() if sums else None

    def merge(self, earlier: S | None, later: S | None) -> S | None:
        assert earlier is not None  # Only a sole part can be empty.
        assert later is not None
        return self._reduction.merge(earlier, later)


class Pass(ABC):
    """A pipe's batches, for the sake of `key`."""

    # The public method that makes the pass.
    name: str
    key: str
    # Of the batches that the last steps get.
    schema: Schema
    # The cells at the start of the pipe.
    selections: list[Selection]
    n_cells: int | None = None
    # Both are 0 if they are not known beforehand. The pass is then one part, which each process runs itself.
    n_batches, n_bytes = 0, 0.0
    fewest_parts = 1
    calls_user_code = True
    # Callers add the arguments that change the sums, as plain values or digests. Ranks compare them.
    arguments: Call

    def reduce(self, reduction: Reduction[S], *before: Stage) -> S | None:
        """Return the sums of all batches as the stages `before` leave them, or None if there is no batch."""
        work, team = _Reducing(self, reduction, before), current_team() if self.n_batches else None
        with pass_bar(f"{self.name} {self.key}", self.n_cells) as bar:
            if team is None:
                return run_all(work, bar.update)
            team.agree(lambda: {"call": self.name, "key": self.key, **self.arguments, **self.identity})
            if self.calls_user_code:
                team.agree_on_values(self._sum_first_batch)
            return team.complete(work, bar.update)

    def _sum_first_batch(self) -> Array:
        """Return each feature's sum of values, and then its sum of their sizes."""

        def add_up(batch: Any, info: BatchInfo, resources: Resources) -> Array:
            rows = self.host_rows(batch, resources)
            columns = np.resize(rows.indices, len(rows.data))  # Dense rows share theirs.
            values = np.where(np.isfinite(rows.data), rows.data, 0)
            return np.concatenate([np.bincount(columns, each, rows.width) for each in (values, abs(values))])

        [sums] = self.batches([Step(self.name, add_up)], range(1), 1)
        return np.asarray(sums)

    @functools.cached_property
    def identity(self) -> Call:
        """The cells and stages, in words that do not depend on paths or on the process."""
        return {}

    def positions(self, info: BatchInfo) -> slice | None:
        """Return the batch's places in the only selection, if no user's code can have changed its cells."""
        return None

    @abstractmethod
    def batches(
        self, stages: Sequence[Stage], steps: range, n_threads: int | None
    ) -> Generator[Any, None, None]:
        """Yield what `stages` make of the batches `steps`, or of all if their number is not known."""

    def host_rows(self, batch: Any, resources: Resources) -> HostRows:
        matrix = matrix_at(batch, self.key, self.name)
        return host_rows(matrix, self.key, resources, is_trusted=self.schema.is_complete)

    def source_rows(self, batch: Any, info: BatchInfo, count: int) -> Rows:
        """Return the rows of the source that a batch's `count` cells are."""
        catalogs = [selection.catalog for selection in self.selections]
        first = catalogs[0]
        if len(catalogs) > 1 and not all(first and other and first.has_cells_of(other) for other in catalogs):
            raise ValueError(
                "The pipe mixes several sources, so a batch's index does not tell its cells' groups or what "
                "they measured. Open the files in one call, as a list."
            )
        rows = info.rows
        # A map may have dropped or reordered cells, so where there is an index, it decides.
        if first is not None and isinstance(batch, Mapping) and "index" in batch:
            rows = as_array(batch["index"])
        if rows is None or rows.shape != (count,):
            raise ValueError(
                f"The batch has {count} cells in {self.key!r}, but no 'index' for each, which tells their "
                "groups and what they measured. Let your functions keep 'index' in step with the matrix."
            )
        return rows


def pass_bar(name: str, n_cells: int | None) -> Any:
    from cellpipes._runtime.progress import is_watched, progress_bar  # It imports tqdm.

    options = {"unit": " cells", "unit_scale": True, "delay": _QUIET_SECONDS, "disable": not is_watched()}
    return progress_bar(total=n_cells, desc=name, **options)


def batching_of(feed: SelectionFeed) -> Batching:
    return feed.plan.batching if feed.plan else Batching(feed.batch_size or _USUAL_BATCHING.size)


def in_stored_order(selection: Selection, batching: Batching) -> tuple[Rows | None, Selection, Batching]:
    """Sort cells and their groups by row. Also return the given position of each, if that has changed."""
    rows = None if partners_of(selection) else selection.rows  # Draws go by the given positions.
    if rows is None or (rows[1:] >= rows[:-1]).all():
        return None, selection, batching
    order = np.argsort(rows, kind="stable")
    groups = None if batching.groups is None else batching.groups[order]
    return order, selection.take(order), replace(batching, groups=groups)


class _StepsFeed(PlannedFeed):
    """Reads nothing ahead beyond the step `stop`, since another process reads on from there."""

    def __init__(self, selection: Selection, plan: Plan, stop: int) -> None:
        super().__init__(selection, plan)
        self._stop = stop

    def _open(self, windows: Iterator[Window], spec: EpochSpec, executor: Executor) -> Iterator[Any]:
        own = itertools.takewhile(lambda window: window[0] < self._stop, windows)
        return super()._open(
            (Window(at, batches[: self._stop - at]) for at, batches, _ in own), spec, executor
        )


def host_rows(matrix: CSR | torch.Tensor, key: str, resources: Resources, *, is_trusted: bool) -> HostRows:
    (n_rows, width), is_dense = matrix.shape, not isinstance(matrix, CSR)
    if isinstance(matrix, CSR):
        spans = host_spans(matrix.to("cpu", non_blocking=False))
        if not is_trusted:  # A user's code may have put any columns in it.
            name = f"The batch's {key!r}"
            spans = canonical(spans, width, name, resources, may_widen=True).spans()
        indptr, indices, data = np.append(0, spans.ends), spans.indices, spans.data
    else:
        indptr, indices, data = np.arange(n_rows + 1) * width, np.arange(width), as_array(matrix)
    # Integers that float32 holds exactly need no kernels of their own.
    is_small = data.dtype.kind in "iu" and data.min(initial=0) >= 0 and data.max(initial=0) <= 1 << 24
    floats = np.ascontiguousarray(data.reshape(-1), np.result_type("f4" if is_small else data.dtype, "f4"))
    return HostRows(indptr, indices.astype(np.int32, copy=False), floats, is_dense, n_rows, width)


class CellPass(Pass):
    """Each cell once, in stored order. Users' code gets batches as `batching` describes them."""

    def __init__(
        self,
        name: str,
        key: str,
        selection: Selection,
        stages: Sequence[Stage] = (),
        batching: Batching = _USUAL_BATCHING,
    ) -> None:
        self._is_pruned = _can_prune(selection, stages)
        if self._is_pruned:
            selection, stages = _prune(selection, stages, key)
        self.name, self.key, self.n_cells, self.arguments = name, key, len(selection), {}
        self.order, selection, batching = in_stored_order(selection, batching)
        schemas = schemas_along(selection.schema, stages)
        row_bytes = max(each.row_bytes() for each in schemas)
        self.n_bytes = len(selection) * row_bytes
        if self.n_bytes >= _SHARED_BYTES or selection.catalog is None:  # A dataset does not tell its size.
            self.fewest_parts = _FEWEST_PARTS
        if self._is_pruned:
            batch_bytes = min(self.n_bytes / self.fewest_parts, _BATCH_BYTES)
            batching = Batching(max(math.ceil(batch_bytes / row_bytes), 1))
        else:
            batching = Batching(batching.size, False, 1, batching.groups, batching.group_names)
        self.schema, self.selections, self._stages = schemas[-1], [selection], stages
        order = Order(window=choose_stored_window(selection.read_profile()))
        self._plan = Plan(len(selection), order, batching)
        self.n_batches = self._plan.steps(0, 1)
        self.calls_user_code = selection.catalog is None or any(stage.calls_user_code for stage in stages)

    @functools.cached_property
    def identity(self) -> Call:
        [selection] = self.selections
        catalog, rows = selection.catalog, selection.rows_at(np.arange(min(len(selection), 1)))
        columns = dict(catalog.columns if catalog else {})
        columns |= {key: column for key, (_, column) in selection.assigned.items()}
        matrices = catalog.matrices if catalog else {}
        return {
            **PlannedFeed(selection, self._plan).identity(),
            "stages": [stage.identity() or repr(stage) for stage in self._stages],
            **{f"column {key}": digest(column.values) for key, column in columns.items()},
            **{f"values {key}": _glance_at(matrix, rows) for key, matrix in matrices.items()},
        }

    def positions(self, info: BatchInfo) -> slice | None:
        size = self._plan.batching.size
        return slice(info.key.step * size, (info.key.step + 1) * size) if self._is_pruned else None

    def batches(
        self, stages: Sequence[Stage], steps: range, n_threads: int | None
    ) -> Generator[Any, None, None]:
        feed = _StepsFeed(self.selections[0], self._plan, steps.stop)
        for batch in run_alone(
            feed, (*self._stages, *stages), EpochSpec(0, first_step=steps.start), n_threads
        ):
            yield batch.value


class PipePass(Pass):
    """The first epoch of a pipe with third-party stages. These may choose among batches, so all is kept."""

    def __init__(self, name: str, key: str, pipe: IterDataPipe[Any]) -> None:
        feeds = [node.feed.value for node in datapipes.walk(pipe) if isinstance(node, SourceNode)]
        self.name, self.key, self.schema = name, key, schema_of(pipe)
        self.selections = [feed.selection for feed in feeds if isinstance(feed, SelectionFeed)]
        self._pipe, self.arguments = pipe, {}

    def batches(
        self, stages: Sequence[Stage], steps: range, n_threads: int | None
    ) -> Generator[Any, None, None]:
        pipe = self._pipe
        for stage in stages:
            pipe = StageNode(pipe, stage)
        # A copy, so that the user's pipe keeps its epoch and its shard.
        graph = BoundGraph(pipe, ExecutionOptions())
        try:
            with cpu_by_default():
                batches = graph.run(EpochSpec(0), Stats())
            yield from iterate_on_cpu(batches)
        finally:
            graph.stop()


def pass_over(name: str, key: str, pipe: IterDataPipe[Any]) -> Pass:
    feed, stages, matrix = feed_of(pipe), flatten(pipe)[1], schema_of(pipe).matrices.get(key)
    can_prune = isinstance(feed, SelectionFeed) and _can_prune(feed.selection, stages)
    if matrix and matrix.origin.prefix and not can_prune:
        raise TypeError(
            f"{key!r} holds drawn partners, and after a .map(), a random stage or a third-party one, they "
            "cannot each be counted once. Take this before that stage, or from a pipe of the partners' own."
        )
    if not isinstance(feed, SelectionFeed):
        return PipePass(name, key, pipe)
    selection, batching = feed.selection, batching_of(feed)
    if batching.set_size:  # Each set is a batch, with no fillers.
        batching, never = replace(batching, size=batching.set_size), np.zeros(len(selection), bool)
        selection = replace(
            selection, assigned={**selection.assigned, "repeat": (pd.Series(never), Column(never))}
        )
    return CellPass(name, key, selection, stages, batching)


def _glance_at(matrix: RowReader, rows: Rows) -> str:
    """Return what tells most matrices of the same cells apart, such as counts from their logarithms."""
    is_counted = any(source.encoding == "fragments" for source in matrix.sources())
    if is_counted or matrix.read_profile.access is Access.IN_WHOLE_GROUPS:  # Any row costs a whole file.
        return f"{matrix.stored_values} {matrix.dtype}"
    found = matrix.read(rows)
    values = found.data[found.starts[0] : found.ends[0]] if isinstance(found, RowSpans) else found[0]
    return f"{matrix.stored_values} {matrix.dtype}, {digest(values)}"


def _can_prune(selection: Selection, stages: Sequence[Stage]) -> bool:
    are_cellwise = all(isinstance(stage, DescribedStage) and stage.is_cellwise for stage in stages)
    return are_cellwise and selection.catalog is not None


def _prune(selection: Selection, stages: Sequence[Stage], key: str) -> tuple[Selection, list[Stage]]:
    """Return the cells with only the matrix that `key` is made from, and the stages that change it."""
    [key], kept = stages_for([key], [s for s in stages if isinstance(s, OneMatrixStage | DensifyStage)])
    return with_only(selection, key), [
        stage
        for stage, before in zip(kept, schemas_along(selection.schema, kept), strict=False)
        if not isinstance(stage, DensifyStage)
        or str(stage.dtype) != f"torch.{before.matrices[stage.keys[0]].dtype}"
    ]


def stages_for(keys: Iterable[str], stages: Sequence[Stage]) -> tuple[set[str], list[Stage]]:
    """Return the keys that `keys` are made from, and the stages less those on others. None may be a map."""
    needed, kept = set(keys), list[Stage]()
    for stage in reversed(stages):
        if isinstance(stage, OneMatrixStage):
            if stage.out in needed:
                needed = needed - {stage.out} | {stage.key}
                kept.append(stage)
        elif isinstance(stage, DensifyStage):
            if own := tuple(key for key in stage.keys if key in needed):
                kept.append(replace(stage, keys=own, everything=False))
        else:
            needed |= {stage.key} if isinstance(stage, JoinableStage) else set()
            kept.append(stage)
    return needed, kept[::-1]
