"""What `pair` and `neighbors` share: partners join the pipe's source, so that one job reads both."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from cellpipes._catalog.catalog import Catalog
from cellpipes._catalog.encoding import Column
from cellpipes._engine.stage import BatchKey, Job
from cellpipes._errors import warn
from cellpipes._feeds import derive
from cellpipes._feeds.derive import without_upload
from cellpipes._feeds.feeds import PlannedFeed, SamplerFeed
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._matrix.matrix import RowReader, RowSpans
from cellpipes._packed.rows import PackedRows
from cellpipes._plan.seeds import derive_seed
from cellpipes._rowpass.numba_pass import SparseRows
from cellpipes._stages.readers import CellReader, JobRead, ReadRequest
from cellpipes._stages.schema import Schema
from cellpipes._stages.transforms import DensifyStage
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import StageNode, feed_of, flatten, pipe_over, schema_of
from cellpipes._types import Allocate, Array, Rows


class Draw:
    """Gives `k` positions among the partners for each cell, with -1 where there are fewer.

    In this base, each cell is its own partner. That serves a pass that visits each of the partners once.
    """

    # What `print` adds to the call.
    note = ""

    def __init__(self, k: int = 1, *, may_lack: bool = False) -> None:
        # If some may lack, a batch has a mask of the partners that were found.
        self.k, self.may_lack = k, may_lack

    def __call__(self, cells: Rows, seeds: Array, pipe_seed: int) -> Rows:
        """Draw for these positions, each with its own seed."""
        return cells

    def identity(self) -> str:
        """Return what a checkpoint must match, in words that never change."""
        return "the same cell"

    def inputs(self) -> list[RowReader]:
        return []

    def cached(self, folder: Path | None) -> Draw:
        """Return the same draws, with those inputs in a cache that are slow to read."""
        return self


@dataclass(frozen=True, eq=False)
class Partners:
    """The cells that one call of `pair` or `neighbors` adds."""

    prefix: str
    cells: Selection
    draw: Draw
    # The call, as `print` shows it.
    description: str
    # For each column whose codes differ from the cells': the labels of the batches' codes, which are the
    # cells' and then those that only partners have; and the batches' code for each of the partners' own.
    recoded: Mapping[str, tuple[pd.Index, Array]] = field(default_factory=dict)
    # The cells as the user gave them, if their features were then matched. Checkpoints describe these.
    given: Selection | None = None

    def added_to(self, schema: Schema) -> Schema:
        """Return the schema of the batches with these partners in them."""
        own, prefix, draw = self.cells.schema, f"{self.prefix}_", self.draw
        for key, matrix in own.matrices.items():
            present_key = matrix.origin.present_key or ("mask" if draw.may_lack else None)
            origin = matrix.origin._replace(
                present_key=present_key and prefix + present_key,
                all_present=matrix.origin.all_present and not draw.may_lack,
                prefix=prefix,
                rows_per_cell=draw.k,
            )
            schema = schema.with_matrix(prefix + key, replace(matrix, origin=origin))
        keys = [prefix + key for key in (*own.other_keys, *["mask"] * draw.may_lack)]
        return schema.with_keys(*keys, row_bytes=8 * len(keys) * (draw.k - 1))

    def identity(self) -> str:
        cells = sorted((self.cells if self.given is None else self.given).identity().items())
        return f"{len(self.cells)} cells, {derive_seed(*map(str, cells)):016x}; {self.draw.identity()}"


@dataclass(frozen=True, eq=False)
class _PairedSelection(Selection):
    """Draws go by position, so `take` and other changes are for the cells `alone`."""

    partners: tuple[Partners, ...] = ()

    @functools.cached_property
    def reader(self) -> _PairedReader:
        assert self.catalog is not None
        assigned = {key: column for key, (_, column) in self.assigned.items()}
        return _PairedReader(self.catalog, assigned, [_Source(each) for each in self.partners])

    @property
    def schema(self) -> Schema:
        return functools.reduce(lambda schema, each: each.added_to(schema), self.partners, super().schema)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {f"partners {each.prefix}": each.identity() for each in self.partners}


class _Source:
    """What a job needs of `Partners`. It holds no barcodes or tables, since workers get a copy of it."""

    def __init__(self, partners: Partners) -> None:
        cells, self.prefix, self.draw = partners.cells, partners.prefix, partners.draw
        assert isinstance(cells.reader, CellReader)
        self.reader, self.rows = cells.reader, cells.rows
        # The labels in which -1 stands for no cell.
        self.coded = {"index", *cells.categories}
        # The added entry keeps the code -1 as it is.
        self.new_codes = {key: np.append(codes, -1) for key, (_, codes) in partners.recoded.items()}

    def request(self, positions: Rows, cells: Rows) -> ReadRequest:
        padding = positions < 0 if self.draw.may_lack else None
        if padding is not None:
            # A missing neighbour is read as the cell itself, which is at hand, and is then emptied.
            positions = np.where(padding, cells.repeat(self.draw.k), positions)
        rows = positions if self.rows is None else self.rows.take(positions).astype(np.int64)
        return ReadRequest(rows, positions, {}, padding=padding)

    def labels(self, request: ReadRequest) -> dict[str, Array]:
        labels = self.reader.labels(request)
        for key, codes in self.new_codes.items():
            labels[key] = codes.take(labels[key])
        if request.padding is not None:
            for key, values in labels.items():
                values[request.padding] = -1 if key in self.coded else 0
            labels["mask"] = ~request.padding
        return {f"{self.prefix}_{key}": values for key, values in labels.items()}


class _PairedReader(CellReader):
    """Draws and reads the partners in the job that reads the batch. Their matrices are like any other."""

    def __init__(self, catalog: Catalog, assigned: Mapping[str, Column], sources: Sequence[_Source]) -> None:
        super().__init__(catalog, assigned)
        self._sources = sources
        self.matrices, self._rows_per_cell = dict(self.matrices), {}
        for source in sources:
            for key, matrix in source.reader.matrices.items():
                self.matrices[f"{source.prefix}_{key}"] = matrix
                self._rows_per_cell[f"{source.prefix}_{key}"] = source.draw.k
            self.device = self.device or source.reader.device
        drawn = (each for each in sources if type(each.draw) is not Draw)
        scattered = (matrix for each in drawn for matrix in (*each.reader.inputs(), *each.draw.inputs()))
        self._slow = next(filter(is_chunked, scattered), None)

    def watch_waste(self, rows: Rows) -> None:
        """Warn of slow partners only once they are read, since a `.cache()` may follow their stage."""
        super().watch_waste(rows)
        slow, self._slow = self._slow, None
        if slow is not None:
            warn(
                f"Rows of {slow.name} are drawn at random, and it is compressed, remote or in many files, "
                'where scattered rows are slow to read. End the pipe with .cache() or .cache("folder").'
            )

    def inputs(self) -> list[RowReader]:
        return [*super().inputs(), *(graph for source in self._sources for graph in source.draw.inputs())]

    def rows_per_cell(self, key: str) -> int:
        return self._rows_per_cell.get(key, 1)

    def prepare(self, job: Job) -> JobRead:
        read, keys = super().prepare(job), [batch.info.key for batch in job]
        cells = np.concatenate([batch.value.positions for batch in job])
        for source in self._sources:
            drawn = source.draw(cells, _seeds(keys, read.bounds, source.prefix), keys[0].seed)
            request = source.request(drawn, cells)
            read.labels.update(source.labels(request))
            for key, matrix in source.reader.matrices.items():
                read.requests[f"{source.prefix}_{key}"] = request
                matrix.will_need(request.rows)
        return read

    def rows(self, key: str, request: ReadRequest, allocate: Allocate) -> SparseRows | Array:
        found, padding = super().rows(key, request, allocate), request.padding
        if padding is None or not padding.any():
            return found
        if isinstance(found, RowSpans):
            return found._replace(ends=np.where(padding, found.starts, found.ends), owned=False)
        if isinstance(found, PackedRows):
            return found._replace(sizes=np.where(padding, 0, found.sizes))
        found[padding] = 0
        return found


def _seeds(keys: Sequence[BatchKey], bounds: list[int], prefix: str) -> Array:
    """Return each cell's seed: that of its batch, plus its place in that."""
    first = np.array([derive_seed("partners", prefix, *key) for key in keys], np.uint64)
    first -= np.array(bounds[:-1], np.uint64)
    return np.asarray(first.repeat(np.diff(bounds)) + np.arange(bounds[-1], dtype=np.uint64))


def source_of(pipe: IterDataPipe[Any], method: str, prefix: object) -> PlannedFeed | SamplerFeed:
    """Return the pipe's feed, if partners can be added to it."""
    feed = feed_of(pipe)
    if isinstance(feed, PlannedFeed | SamplerFeed):
        derive.with_matrices(feed.selection, method)
    if not isinstance(feed, PlannedFeed | SamplerFeed) or not schema_of(pipe).is_complete:
        raise TypeError(
            f".{method}() draws for the cells as they are read, so it comes before any .map() or third-party "
            f"stage, which might change them. Write cells.batch(...).{method}(...).map(...)."
        )
    if not isinstance(prefix, str) or not prefix:
        raise TypeError(f"prefix must be a name for the added keys to begin with, not {prefix!r}.")
    return feed


def add_partners(pipe: IterDataPipe[Any], source: PlannedFeed | SamplerFeed, partners: Partners) -> StageNode:
    """Return the stages of `pipe`, over the cells of `source` with their partners."""
    before, added = schema_of(pipe), partners.added_to(Schema())
    keys = [*before.matrices, *before.other_keys]
    for key in (*added.matrices, *added.other_keys):
        if key in keys:
            raise ValueError(
                f"The batches would have the key {key!r} twice. Choose another prefix=, or rename the column."
            )
        keys.append(key)
    feed = source.over(with_partners(source.selection, partners))
    # An earlier densify means the matrices that there were then.
    stages = [
        replace(each, everything=False) if isinstance(each, DensifyStage) else each
        for each in flatten(pipe)[1]
    ]
    return StageNode(pipe_over(feed, stages))


def is_chunked(matrix: RowReader) -> bool:
    """Return whether a scattered row costs far more than its own bytes."""
    return bool(matrix.read_profile.chunk_rows) and not matrix.read_profile.in_memory


def _own_fields(selection: Selection) -> dict[str, Any]:
    return {each.name: getattr(selection, each.name) for each in fields(Selection) if each.init}


def with_partners(selection: Selection, partners: Partners) -> _PairedSelection:
    return _PairedSelection(**_own_fields(selection), partners=(*partners_of(selection), partners))


def alone(selection: Selection) -> Selection:
    """Return the cells without their partners."""
    return Selection(**_own_fields(selection)) if isinstance(selection, _PairedSelection) else selection


def partners_of(selection: Selection) -> tuple[Partners, ...]:
    return selection.partners if isinstance(selection, _PairedSelection) else ()


def owners(selection: Selection) -> list[tuple[Selection, str]]:
    """Return the pipe's own cells and each of their partners, with what their batch keys begin with."""
    return [(alone(selection), ""), *((each.cells, f"{each.prefix}_") for each in partners_of(selection))]


def batch_categories(selection: Selection) -> dict[str, pd.Index]:
    """Return the labels of each key that holds codes, those of the partners too."""
    labels = alone(selection).categories
    for each in partners_of(selection):
        own = each.cells.categories | {key: both for key, (both, _) in each.recoded.items()}
        labels |= {f"{each.prefix}_{key}": theirs for key, theirs in own.items()}
    return labels


def owner_of(selection: Selection, key: str) -> tuple[Selection, str]:
    """Return the cells that bring this key of the batches, and the prefix that their keys have."""
    for partners in partners_of(selection):
        added = partners.added_to(Schema())
        if key in added.matrices or key in added.other_keys:
            return partners.cells, f"{partners.prefix}_"
    return alone(selection), ""


def without_others(selection: Selection, keys: Collection[str]) -> Selection:
    """Return the same cells and draws, with no matrices but those among these batch keys."""

    def fewer(cells: Selection, prefix: str) -> Selection:
        assert cells.catalog is not None
        kept = [key for key in cells.catalog.matrices if prefix + key in keys]
        return replace(cells, source=cells.catalog.with_only(*kept))

    partners = (replace(each, cells=fewer(each.cells, f"{each.prefix}_")) for each in partners_of(selection))
    return functools.reduce(with_partners, partners, fewer(alone(selection), ""))


def with_only(selection: Selection, key: str) -> Selection:
    """Return the cells that bring `key`, with no other matrix, for statistics. Partners keep their prefix."""
    cells, prefix = owner_of(selection, key)
    assert cells.catalog is not None
    narrow = replace(cells, source=without_upload(cells.catalog.with_only(key.removeprefix(prefix))))
    for owner in partners_of(selection):
        if f"{owner.prefix}_" == prefix:
            bare = replace(cells, source=cells.catalog.with_only())
            return with_partners(bare, replace(owner, cells=narrow, draw=Draw(may_lack=owner.draw.may_lack)))
    return narrow
