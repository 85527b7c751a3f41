"""`Batches.statistics`: a table of features, or of groups and features.

The mean and variance of each feature in each group.

Threads read and transform the batches. These are then added in order, with the features divided among the
threads. Each feature so meets its cells in one order, whatever the batches and the number of threads, and
there are no partial results to hold.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._engine.stage import BatchInfo, Stage
from cellpipes._errors import listing, warn
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._runtime.resources import Resources
from cellpipes._stages.schema import MatrixSchema
from cellpipes._stages.transforms import MatrixStage
from cellpipes._statistics import sums
from cellpipes._statistics.passes import (
    CellCoverage,
    Groups,
    HostRows,
    Pass,
    host_rows,
    pass_over,
    source_rows,
)
from cellpipes._torch import datapipes
from cellpipes._torch.nodes import StageNode, schema_of
from cellpipes._types import Array


def feature_statistics(pipe: IterDataPipe[Any], key: str, by: str | Sequence[str] | None) -> pd.DataFrame:
    schema_of(pipe).require_matrix(key, "statistics")
    if (matrix := schema_of(pipe).matrices.get(key)) is None:
        _require_like_columns(list(_last_known(pipe, key)), key)
    over = pass_over(pipe, key)
    groups = None if by is None else Groups(over, by)
    moments = find_moments(over, groups, "statistics")
    width = moments.mean.shape[1]
    if matrix is None:
        _warn_of_absent_cells(over)
    elif matrix.width != width:
        _require_like_columns([matrix], key)
    names = matrix.var().index if matrix is not None and matrix.width == width else pd.RangeIndex(width)
    if not moments.is_finite:
        spoiled = names[np.isnan(moments.total).any(axis=0)]
        warn(
            f"{key!r} has NaN or infinite values in {listing(spoiled, 3)}, so their mean, var and total are "
            "NaN. Leave those cells out with .subset(), or replace the values in a .map()."
        )
    columns = {"mean": moments.mean, "var": moments.var, "n_cells": moments.n_nonzero, "total": moments.total}
    index = names if groups is None else _by_group_and_feature(groups.labels, names)
    # With thousands of groups the table takes gigabytes, so it is not copied.
    return pd.DataFrame({name: values.reshape(-1) for name, values in columns.items()}, index, copy=False)


def _last_known(pipe: Any, key: str) -> Iterator[MatrixSchema]:
    """Yield the matrix as each branch of the pipe last knew it."""
    if isinstance(pipe, IterDataPipe) and (matrix := schema_of(pipe).matrices.get(key)) is not None:
        yield matrix
        return
    stage = pipe._stage.value if isinstance(pipe, StageNode) else None
    earlier_key = stage.key if isinstance(stage, MatrixStage) and stage.out == key else key
    for source in datapipes.sources(pipe):
        yield from _last_known(source, earlier_key)


def _require_like_columns(known: Sequence[MatrixSchema], key: str) -> None:
    """Refuse to add up a matrix's columns by position where what was known of it shows that to be wrong."""
    if any(not matrix.var().index.equals(known[0].var().index) for matrix in known[1:]):
        raise ValueError(
            f"The pipes that are combined here differ in the features of {key!r} or in their order, so a "
            "column is not one feature. Open the files in one call, as a list, or give each pipe the same "
            f".select({key!r}, names) before you combine them."
        )
    if any(matrix.has_gaps() for matrix in known):
        raise ValueError(
            f"Some cells did not measure all features of {key!r}, and a .map() or a third-party stage hides "
            "which zeros are real. Take the statistics before that stage, and choose features with .select()."
        )


def _warn_of_absent_cells(over: Pass) -> None:
    is_new = not any(over.key in each.schema.matrices for each in over.selections)
    if is_new and not all(mask.all() for each in over.selections for mask in _presence(each)):
        warn(
            f"Some cells lack a modality, but a .map() or a third-party stage made {over.key!r}, so all "
            "cells count. Keep the matrix under its own key, or .subset() the cells that have it."
        )


def _presence(selection: Selection) -> list[Array]:
    return [selection.pick(mask) for mask in selection.catalog.present.values()] if selection.catalog else []


def _by_group_and_feature(labels: pd.DataFrame, features: pd.Index) -> pd.MultiIndex:
    outer = pd.MultiIndex.from_frame(labels)
    codes, distinct = features.factorize()
    codes = codes.astype(np.min_scalar_type(-1 - len(distinct)))
    return pd.MultiIndex(
        levels=[*outer.levels, distinct],
        codes=[*(np.repeat(own, len(features)) for own in outer.codes), np.tile(codes, len(labels))],
        names=[*outer.names, features.name or "feature"],
        verify_integrity=False,
    )


# A thread's share of a batch must outweigh waking it, and its share of a row the search for that share.
_FEWEST_VALUES_IN_PART, _FEWEST_VALUES_IN_ROW = 100_000, 64


class Moments(NamedTuple):
    """Tables of groups by features. The first four are views of one array."""

    mean: Array
    var: Array
    n_nonzero: Array
    total: Array
    # Groups by patterns: their numbers of cells. And patterns by features: whether they measured them.
    cells: Array
    patterns: Array
    is_finite: bool

    def n_measured(self, group: int) -> Array:
        """Return the number of the group's cells that measured each feature."""
        return _n_measured(self.cells[group], self.patterns)


def _n_measured(cells: Array, patterns: Array) -> Array:
    return np.asarray(cells[cells > 0].astype(np.float64) @ patterns[cells > 0])


@dataclass(frozen=True)
class _LabeledRows:
    rows: HostRows
    groups: Array
    patterns: Array
    # The rows that have the matrix, group by group, so that a group's moments stay in the CPU cache.
    order: Array


class _LabelStage(Stage):
    """Brings a batch to the host, and finds its cells' groups and patterns."""

    def __init__(self, over: Pass, coverage: CellCoverage, groups: Groups | None, name: str) -> None:
        self._over, self._coverage, self._groups, self.name = over, coverage, groups, name

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> _LabeledRows:
        over, coverage = self._over, self._coverage
        rows = host_rows(batch, over.key, self.name, resources, is_checked=over.schema.is_complete)
        groups = patterns = np.zeros(len(rows), np.int64)
        if self._groups is not None and (positions := over.positions(info)) is not None:
            groups = self._groups.at_positions(positions).astype(np.int64)
        elif self._groups is not None:
            groups = self._groups.of_rows(source_rows(over, batch, info, len(rows))).astype(np.int64)
        if not coverage.is_complete:
            patterns = coverage.patterns_of(source_rows(over, batch, info, len(rows)))
            # Our sparse stages leave zeros as they are, but dense ones and users' code need not.
            if coverage.patterns.shape[1] == rows.width and (rows.is_dense or not over.schema.is_complete):
                rows = rows.masked(coverage.patterns, patterns)
        order = np.argsort(groups, kind="stable")
        return _LabeledRows(rows, groups, patterns, order[patterns[order] >= 0])


class _AddStage(Stage):
    """Holds the running moments. It takes their width from the first batch, since a map may change it."""

    needs_order = True

    def __init__(self, n_groups: int, n_patterns: int, caps: Array | None, name: str) -> None:
        self.cells = np.zeros((n_groups, n_patterns), np.int64)
        self.moments: Array | None = None
        self._caps, self.name = np.empty((0, 0)) if caps is None else caps, name

    def __call__(self, batch: _LabeledRows, info: BatchInfo, resources: Resources) -> range:
        rows, order = batch.rows, batch.order
        if self.moments is None:
            self.moments = np.zeros((len(self.cells), rows.width, 4))
        moments = self.moments
        if rows.width != moments.shape[1]:
            raise ValueError(
                f"This batch has {rows.width} features, and earlier ones had {moments.shape[1]}."
            )

        def add(part: slice) -> None:
            sums.add_moments(*rows.arguments, order, batch.groups, part.start, part.stop, self._caps, moments)

        least = max(_FEWEST_VALUES_IN_PART, _FEWEST_VALUES_IN_ROW * len(rows))
        resources.split(add, rows.width, len(rows.data) // least)
        np.add.at(self.cells, (batch.groups[order], batch.patterns[order]), 1)
        return range(len(rows))


def find_moments(
    over: Pass, groups: Groups | None, name: str, *, before: tuple[Stage, ...] = (), caps: Array | None = None
) -> Moments:
    """Run the pass, for the method `name`. `before` are further stages, and `caps` limit the values."""
    coverage = CellCoverage(over)
    adding = _AddStage(1 if groups is None else len(groups), len(coverage.patterns), caps, name)
    for _ in over.run((*before, _LabelStage(over, coverage, groups, name), adding), name):
        pass
    table, cells, matrix = adding.moments, adding.cells, over.schema.matrices.get(over.key)
    if table is None:
        table = np.zeros((len(cells), 0 if matrix is None else matrix.width, 4))
    patterns = coverage.patterns
    if patterns.shape[1] != table.shape[1]:
        patterns = np.ones((len(patterns), table.shape[1]), bool)
    integers = table.view(np.int64)
    spoiled = sum(
        sums.finish_moments(table[group], integers[group], _n_measured(cells[group], patterns))
        for group in range(len(table))
    )
    mean, var, total = (table[..., place] for place in (sums.MEAN, sums.VARIANCE, sums.TOTAL))
    return Moments(mean, var, integers[..., sums.COUNT], total, cells, patterns, not spoiled)
