"""Replace each source of a pipe by a cache of what its stages need, and those stages by their twins."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from cellpipes._cache.build import cache_matrices
from cellpipes._cache.matrices import PackedMatrix
from cellpipes._catalog.catalog import Narrowing
from cellpipes._engine.stage import Stage
from cellpipes._feeds import derive
from cellpipes._feeds.feeds import PlannedFeed, SamplerFeed
from cellpipes._feeds.selection import Selection
from cellpipes._matrix.matrix import RowReader
from cellpipes._narrow.needs import Node, trace, union
from cellpipes._narrow.rows import CachedSums, NarrowRows, RowSum, SumTable, numbers_by_row
from cellpipes._obs.ordering import order_for_cache
from cellpipes._partners.reading import alone, owners, partners_of, with_partners
from cellpipes._plan.profile import ReadProfile, side_by_side
from cellpipes._rowpass.operations import (
    DivideByGeometricMean,
    Normalize,
    Operation,
    PerCell,
    PerFeature,
    per_cell_sources,
)
from cellpipes._stages.readers import CellReader, ReadRequest
from cellpipes._stages.transforms import MatrixStage, selected_var
from cellpipes._torch import datapipes
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import SourceNode, StageNode, flatten, pipe_over
from cellpipes._types import Array, Rows


def cache_pipe(
    pipe: IterDataPipe[Any], path: str | os.PathLike[str] | None, device: torch.device | str | int | None
) -> IterDataPipe[Any]:
    """Return a copy of the graph that reads from caches. A third-party stage needs all that reaches it."""
    place = derive.Place.of(path, device)
    if not any(map(_feed_of_cells, datapipes.walk(pipe))):
        raise TypeError(
            ".cache() needs cells from cellpipes.open: a dataset's batches have no known matrices."
        )

    # By id, since several branches may read one node, as those of a `fork` do.
    done: dict[int, IterDataPipe[Any]] = {}

    def cached(node: IterDataPipe[Any]) -> IterDataPipe[Any]:
        if id(node) not in done:
            done[id(node)] = convert(node)
        return done[id(node)]

    def convert(node: IterDataPipe[Any]) -> IterDataPipe[Any]:
        root, stages = flatten(node)
        if feed := _feed_of_cells(root):
            return pipe_over(*_cached(feed, stages, place))
        if root is not node:
            return functools.reduce(StageNode, stages, cached(root))
        datapipes.replace_sources(node, cached)
        return node

    return convert(datapipes.copy_graph(pipe))


def _feed_of_cells(node: object) -> PlannedFeed | SamplerFeed | None:
    feed = node.feed.value if isinstance(node, SourceNode) else None
    return feed if isinstance(feed, PlannedFeed | SamplerFeed) and feed.selection.catalog else None


class _NeedsAllError(Exception):
    """A sum cannot be found beforehand, so the pipe must find it from all features."""


@dataclass(eq=False)
class _Need:
    """One cache: some rows of a matrix, which may serve several keys, as it does for neighbours."""

    matrix: RowReader
    rows: Rows | None
    # For each key: the cells that bring it, their prefix, and what the stages make of it.
    users: dict[str, tuple[Selection, str, Node]] = field(default_factory=dict)
    # None for all. The rest is for a cache of fewer.
    columns: Array | None = None
    twins: dict[int, MatrixStage] = field(default_factory=dict)
    # By digest.
    sums: dict[str, RowSum] = field(default_factory=dict)
    tables: dict[str, SumTable] = field(default_factory=dict)

    def has_rows(self, rows: Rows | None) -> bool:
        return rows is self.rows if rows is None or self.rows is None else np.array_equal(rows, self.rows)

    def source(self) -> RowReader:
        """Work out what is needed, and return the rows to pack."""
        columns, width = union(node.needed() for *_, node in self.users.values()), self.matrix.shape[1]
        if columns is None or len(columns) == width:
            return self.matrix
        try:
            for cells, prefix, node in self.users.values():
                self.twins.update(node.narrowed(columns, width, functools.partial(self._add, cells, prefix)))
        except _NeedsAllError:
            return self.matrix
        self.columns = columns
        return NarrowRows(self.matrix, columns, self.rows, self.sums)

    def _add(
        self,
        cells: Selection,
        prefix: str,
        before: tuple[Operation, ...],
        operation: Normalize | DivideByGeometricMean,
    ) -> CachedSums:
        numbers: dict[PerCell, Array] | None = {}
        if per_cell_sources(operations := (*before, operation)):
            assert isinstance(cells.reader, CellReader)
            rows = cells.rows_at(positions := np.arange(len(cells)))
            labels = {"mask": np.ones(len(cells), bool)} if prefix else {}  # Only found partners have values.
            labels |= cells.reader.labels(ReadRequest(rows, positions, {}))
            slots = rows if self.rows is None else self.rows.searchsorted(rows)
            numbers = numbers_by_row(operations, {prefix + key: each for key, each in labels.items()}, slots)
        if numbers is None:
            raise _NeedsAllError
        wanted = RowSum(before, operation, numbers)
        self.sums.setdefault(digest := wanted.digest(), wanted)
        return CachedSums(f"{prefix}index", self.tables.setdefault(digest, SumTable()))

    def take_sums(self, cache: PackedMatrix) -> bool:
        """Give the stages their sums. Return False if some sum means more than a factor for its cell.

        The stages refuse a negative sum, and NaN spreads in its own ways, so those need the whole rows.
        """
        sums = cache.directory.sums[slice(None) if self.rows is None else cache.slots(self.rows), 1:]
        rows = None if self.rows is None else PerFeature(self.rows)
        for table, column in zip(self.tables.values(), sums.T, strict=True):
            table.sums, table.rows = PerFeature(column.copy()), rows
        for twin in self.twins.values():
            twin.held += tuple(self.tables.values())
        return bool(((sums >= 0) & (sums < np.inf)).all())

    def whole_profile(self, cache: PackedMatrix) -> ReadProfile:
        """Return the profile that a cache of all features would have."""
        if self.columns is None:
            return cache.read_profile
        sizes, index_bytes = cache.directory.sums[:, 0], 4 * cache.is_sparse
        row_bytes = int(sizes.sum()) * (cache.dtype.itemsize + index_bytes) / max(len(sizes), 1)
        return replace(cache.read_profile, row_bytes=row_bytes)


def _cached(
    feed: PlannedFeed | SamplerFeed, stages: Sequence[Stage], place: derive.Place
) -> tuple[PlannedFeed | SamplerFeed, tuple[Stage, ...]]:
    own, partners = alone(feed.selection), partners_of(feed.selection)
    needs = _needs(owners(feed.selection), stages)
    caches = _build(needs, place)
    by_key = {key: (need, caches[need]) for need in needs for key in need.users}
    partners = tuple(
        replace(
            each,
            cells=_over_caches(each.cells, f"{each.prefix}_", by_key, place),
            draw=each.draw.cached(place.folder),
        )
        for each in partners
    )
    selection = functools.reduce(with_partners, partners, _over_caches(own, "", by_key, place))
    twins = {at: twin for need in needs if need.columns is not None for at, twin in need.twins.items()}
    stages = tuple(twins.get(at, stage) for at, stage in enumerate(stages))
    if isinstance(feed, SamplerFeed) or own.before_narrowing is not None:
        return feed.over(selection), stages
    profiles = [
        need.whole_profile(cache) for key, (need, cache) in by_key.items() if key in own.reader.matrices
    ]
    order = order_for_cache(feed.plan.order, side_by_side(profiles, own.n_rows).of_rows(own.rows))
    return PlannedFeed(selection, replace(feed.plan, order=order)), stages


def _needs(everyone: Sequence[tuple[Selection, str]], stages: Sequence[Stage]) -> list[_Need]:
    roots = trace([prefix + key for cells, prefix in everyone for key in _matrices(cells)], stages)
    needs: list[_Need] = []
    for cells, prefix in everyone:
        rows = derive.distinct_rows(cells)
        for key, matrix in _matrices(cells).items():
            shared = (each for each in needs if each.matrix is matrix and each.has_rows(rows))
            if (need := next(shared, None)) is None:
                needs.append(need := _Need(matrix, rows))
            need.users[prefix + key] = cells, prefix, roots[prefix + key]
    return needs


def _matrices(cells: Selection) -> Mapping[str, RowReader]:
    assert cells.catalog is not None
    return cells.catalog.matrices


def _build(needs: Sequence[_Need], place: derive.Place) -> dict[_Need, PackedMatrix]:
    caches: dict[_Need, PackedMatrix] = {}
    for first in needs:
        # Matrices of the same rows are built in one call, which checks the room for all before it begins.
        alike = [each for each in needs if each not in caches and each.has_rows(first.rows)]
        if not (named := {next(iter(need.users)): need for need in alike}):
            continue
        built = cache_matrices({key: need.source() for key, need in named.items()}, first.rows, *place)
        for key, need in named.items():
            if need.columns is not None and not need.take_sums(built[key]):
                need.columns = None
                built |= cache_matrices({key: need.matrix}, need.rows, *place)
            caches[need] = built[key]
    return caches


def _over_caches(
    cells: Selection, prefix: str, by_key: dict[str, tuple[_Need, PackedMatrix]], place: derive.Place
) -> Selection:
    whole, narrow, kept = {}, {}, {}
    for key in _matrices(cells):
        (need, cache), schema = by_key[prefix + key], cells.schema.matrices[key]
        if need.columns is None:
            whole[key] = cache
        else:
            var, measured = (
                selected_var(schema.var, need.columns, None),
                schema.measured().select(need.columns),
            )
            narrow[key], kept[key] = cache, Narrowing(var, measured, "")
    cached = derive.over_caches(cells, whole | narrow, kept, place)
    if not narrow or cells.before_narrowing is not None:
        return cached
    assert cells.catalog is not None
    return replace(cached, before_narrowing=replace(cells, source=cells.catalog.with_matrices(whole, {})))
