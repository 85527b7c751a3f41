"""`Batches.statistics`: the mean and variance of each feature in each group.

Threads read and transform the batches. These are then added in order, with the features divided among the
threads. Each feature so meets a part's cells in one order, whatever the number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cellpipes._engine.stage import BatchInfo, Stage
from cellpipes._errors import listing, warn
from cellpipes._imports import pd
from cellpipes._runtime.machine import format_bytes, free_memory
from cellpipes._runtime.resources import Resources
from cellpipes._stages.schema import MatrixSchema
from cellpipes._stages.transforms import OneMatrixStage
from cellpipes._statistics import sums
from cellpipes._statistics.passes import Coverage, Groups, Pass, Reduction, pass_over
from cellpipes._statistics.sums import HostRows
from cellpipes._torch import datapipes
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import StageNode, require_same_features, schema_of
from cellpipes._types import Array

# A thread's share of a batch must outweigh waking it, and its share of a row the search for that share.
_FEWEST_VALUES_IN_PART, _FEWEST_VALUES_IN_ROW = 100_000, 64
# For each group and feature: four numbers, and the table's index.
_TABLE_BYTES = 40
# A stage before `find_moments` may put a bool under this key. `is_flagged` tells whether any was True.
FLAG = "cellpipes flag"


def feature_statistics(pipe: IterDataPipe[Any], key: str, by: str | Sequence[str] | None) -> pd.DataFrame:
    schema_of(pipe).require_matrix(key, "statistics")
    if (matrix := schema_of(pipe).matrices.get(key)) is None:
        _require_like_columns(list(_last_known(pipe, key)), key)
    over = pass_over("statistics", key, pipe)
    groups = None if by is None else Groups(over, by)
    moments = find_moments(over, groups, _TABLE_BYTES)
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
    earlier_key = stage.key if isinstance(stage, OneMatrixStage) and stage.out == key else key
    for source in datapipes.sources(pipe):
        yield from _last_known(source, earlier_key)


def _require_like_columns(known: Sequence[MatrixSchema], key: str) -> None:
    """Refuse to add up a matrix's columns by position where what was known of it shows that to be wrong."""
    require_same_features(known, key)
    if any(matrix.has_gaps() for matrix in known):
        raise ValueError(
            f"Some cells did not measure all features of {key!r}, and a .map() or a third-party stage hides "
            "which zeros are real. Take the statistics before that stage, and choose features with .select()."
        )


def _warn_of_absent_cells(over: Pass) -> None:
    is_new = not any(over.key in each.schema.matrices for each in over.selections)
    catalogs = [(each, each.catalog) for each in over.selections if each.catalog]
    masks = (cells.pick(mask) for cells, catalog in catalogs for mask in catalog.present.values())
    if is_new and not all(mask.all() for mask in masks):
        warn(
            f"Some cells lack a modality, but a .map() or a third-party stage made {over.key!r}, so all "
            "cells count. Keep the matrix under its own key, or .subset() the cells that have it."
        )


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
    is_flagged: bool

    def n_measured(self) -> Array:
        """Return the number of each group's cells that measured each feature."""
        return np.array([_n_measured(cells, self.patterns) for cells in self.cells])


def _n_measured(cells: Array, patterns: Array) -> Array:
    return np.asarray(cells[cells > 0].astype(np.float64) @ patterns[cells > 0])


class _Sums(NamedTuple):
    table: Array
    cells: Array
    is_flagged: bool


class _AddMoments(Reduction[_Sums]):
    def __init__(self, over: Pass, groups: Groups | None, entry_bytes: int, caps: Array | None) -> None:
        self._over, self._groups, self._entry_bytes = over, groups, entry_bytes
        self.coverage, self._caps = Coverage(over), np.empty((0, 0)) if caps is None else caps
        self._n_groups = 1 if groups is None else len(groups)
        matrix = over.schema.matrices.get(over.key)
        self.known_width = 0 if matrix is None else matrix.width
        # A map hides the width, which the widest matrix of the source then stands for.
        widths = [each.width for cells in over.selections for each in cells.schema.matrices.values()]
        self.n_bytes = 32 * self._n_groups * (self.known_width or max(widths, default=0))

    def empty(self, width: int) -> _Sums:
        table = _new_table(self._over, self._n_groups, width, self._entry_bytes)
        return _Sums(table, np.zeros((self._n_groups, len(self.coverage.patterns)), np.int64), False)

    def prepare(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        labelled = _label_rows(self._over, self.coverage, self._groups, batch, info, resources)
        return *labelled, isinstance(batch, Mapping) and batch.get(FLAG, False)

    def add(self, found: _Sums | None, prepared: Any, resources: Resources) -> _Sums:
        rows, group_of, pattern_of, order, is_flagged = prepared
        table, cells, was_flagged = found or self.empty(rows.width)  # A map may have changed the width.
        _require_width(rows.width, table)
        resources.split(
            lambda part: sums.add_moments(rows, order, group_of, part.start, part.stop, self._caps, table),
            rows.width,
            len(rows.data) // max(_FEWEST_VALUES_IN_PART, _FEWEST_VALUES_IN_ROW * rows.n_rows),
        )
        np.add.at(cells, (group_of[order], pattern_of[order]), 1)
        return _Sums(table, cells, was_flagged or is_flagged)

    def merge(self, earlier: _Sums, later: _Sums) -> _Sums:
        _require_width(later.table.shape[1], earlier.table)
        sums.merge_moments(earlier.table.reshape(-1, 4), later.table.reshape(-1, 4))
        return _Sums(earlier.table, earlier.cells + later.cells, earlier.is_flagged or later.is_flagged)


def _require_width(width: int, table: Array) -> None:
    if width != table.shape[1]:
        raise ValueError(f"This batch has {width} features, and earlier ones had {table.shape[1]}.")


def find_moments(
    over: Pass, groups: Groups | None, entry_bytes: int, *before: Stage, caps: Array | None = None
) -> Moments:
    """Run the pass, with the further stages `before`. `caps` limit each group's values of each feature.

    It is refused unless the memory has `entry_bytes` for each group and feature.
    """
    adding = _AddMoments(over, groups, entry_bytes, caps)
    table, cells, is_flagged = over.reduce(adding, *before) or adding.empty(adding.known_width)
    patterns = adding.coverage.patterns
    if patterns.shape[1] != table.shape[1]:
        patterns = np.ones((len(patterns), table.shape[1]), bool)
    integers = table.view(np.int64)
    spoiled = sum(
        sums.finish_moments(table[group], integers[group], _n_measured(cells[group], patterns))
        for group in range(len(table))
    )
    mean, var, total = (table[..., place] for place in (sums.MEAN, sums.VARIANCE, sums.TOTAL))
    return Moments(mean, var, integers[..., sums.COUNT], total, cells, patterns, not spoiled, is_flagged)


def _new_table(over: Pass, n_groups: int, width: int, entry_bytes: int) -> Array:
    """Refuse what cannot fit. Allocating it may succeed, and filling it then kills the job."""
    if (needed := n_groups * width * entry_bytes) > (free := free_memory()):
        raise MemoryError(
            f".{over.name}() would take {format_bytes(needed)} for {n_groups:,} groups of {width:,} "
            f"features, and {format_bytes(free)} of memory is free. Keep fewer features with .select(), or "
            "take fewer groups at a time with .subset()."
        )
    return np.zeros((n_groups, width, 4))


def _label_rows(
    over: Pass, coverage: Coverage, groups: Groups | None, batch: Any, info: BatchInfo, resources: Resources
) -> tuple[HostRows, Array, Array, Array]:
    """Return a batch's rows, their groups and patterns, and the order in which to add them."""
    rows = over.host_rows(batch, resources)
    group_of = pattern_of = np.zeros(rows.n_rows, np.int64)
    if groups is not None and (positions := over.positions(info)) is not None:
        group_of = groups.at_positions(positions).astype(np.int64)
    elif groups is not None:
        group_of = groups.of_rows(over.source_rows(batch, info, rows.n_rows)).astype(np.int64)
    if not coverage.is_complete:
        pattern_of = coverage.patterns_of(over.source_rows(batch, info, rows.n_rows))
        masks = coverage.patterns
        # Our sparse stages leave unmeasured features zero, but dense ones and users' code need not.
        if masks.shape[1] == rows.width and rows.is_dense:
            rows = rows._replace(data=np.where(masks[pattern_of].reshape(-1), rows.data, 0))
        elif masks.shape[1] == rows.width and not over.schema.is_complete:
            is_measured = masks[pattern_of.repeat(np.diff(rows.indptr)), rows.indices]
            rows = rows._replace(data=np.where(is_measured, rows.data, 0))
    # Group by group, so that a group's moments stay in the CPU cache. Cells that lack the matrix drop out.
    order = np.argsort(group_of, kind="stable")
    return rows, group_of, pattern_of, order[pattern_of[order] >= 0]
