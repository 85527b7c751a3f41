"""`Batches.statistics`: the mean and variance of each feature in each group.

Each thread sums the batch that it has read, and those sums are merged in order. With many groups they would
be larger than the batch, so the batches are added to one table, whose pieces are divided among the threads.
Either way, no bit depends on the number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from cellpipes._engine.stage import BatchInfo, Stage
from cellpipes._errors import listing, warn
from cellpipes._imports import pd
from cellpipes._runtime.machine import format_bytes, free_memory, usable_cpus
from cellpipes._runtime.resources import DEFAULT_RESOURCES, Resources
from cellpipes._runtime.threads import ThreadPool
from cellpipes._stages.readers import slices
from cellpipes._stages.schema import MatrixSchema
from cellpipes._stages.transforms import OneMatrixStage
from cellpipes._statistics import sums
from cellpipes._statistics.labels import Coverage, Groups, LabelledRows, label_rows
from cellpipes._statistics.passes import Pass, Reduction, pass_over
from cellpipes._torch import datapipes
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import StageNode, require_same_features, schema_of
from cellpipes._types import Array

# A thread's share of the work must outweigh waking it.
_FEWEST_VALUES_IN_PART = 100_000
# A piece of the table has this many entries, which stay in the CPU cache while batches are added to them.
_CACHED_ENTRIES = 1 << 17
# A batch is summed apart if it has this many values for each entry of those sums, which must then be merged.
_FEWEST_VALUES_IN_ENTRY = 4
# For a smaller table it does not pay to ask how much memory is free, or to start threads.
_LARGE_TABLE_BYTES = 32 << 20
# For each group and feature: four numbers, and the batches that wait or, later, the table's index.
_TABLE_BYTES = 43
# A stage before `find_moments` may put a bool under this key. `is_flagged` tells whether any was True.
FLAG = "cellpipes flag"


def feature_statistics(pipe: IterDataPipe[Any], key: str, by: str | Sequence[str] | None) -> pd.DataFrame:
    over = pass_over_features("statistics", key, pipe)
    groups = None if by is None else Groups(over, by)
    moments = find_moments(over, groups, _TABLE_BYTES)
    names = feature_names(pipe, over, moments.mean.shape[1])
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


def pass_over_features(name: str, key: str, pipe: IterDataPipe[Any]) -> Pass:
    """Return a pass for sums over each column, which must be one feature in all batches."""
    schema_of(pipe).require_matrix(key, name)
    if key not in schema_of(pipe).matrices:
        _require_like_columns(list(_last_known(pipe, key)), key)
    return pass_over(name, key, pipe)


def likely_width(over: Pass) -> int:
    """Return the matrix's width. Where a map hides it, the widest matrix of the source stands for it."""
    if (matrix := over.schema.matrices.get(over.key)) is not None:
        return matrix.width
    return max(
        (each.width for cells in over.selections for each in cells.schema.matrices.values()), default=0
    )


def feature_names(pipe: IterDataPipe[Any], over: Pass, width: int) -> pd.Index:
    """Return the names of the `width` columns that the pass has met, or else their numbers."""
    matrix = schema_of(pipe).matrices.get(over.key)
    if matrix is None:
        _warn_of_absent_cells(over)
    elif matrix.width != width:
        _require_like_columns([matrix], over.key)
    return matrix.var().index if matrix is not None and matrix.width == width else pd.RangeIndex(width)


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
        return np.array([own[own > 0].astype(np.float64) @ self.patterns[own > 0] for own in self.cells])


def _add_batches(batches: Sequence[LabelledRows], table: Array, entries: slice) -> None:
    """Add to these flat entries of the table, piece by piece."""
    n_values = sum(len(each.rows.data) for each in batches)
    # A tally must then be emptied into every entry, which pays only with enough values.
    is_tallied = n_values >= max(table.size // 8, _FEWEST_VALUES_IN_PART)
    n_words = min(_CACHED_ENTRIES, entries.stop - entries.start) + sums.TALLY_SCRATCH
    tally = np.zeros(n_words * is_tallied, np.int64)
    for piece in slices(entries, _CACHED_ENTRIES):
        moments, n_tallied = (
            table.reshape(-1)[4 * piece.start : 4 * piece.stop],
            np.zeros(len(table), np.int64),
        )
        if 32 * n_values > table.size:  # Reading in order fills the cache several times as fast.
            moments[::8].sum()
        for rows, group_of, _, order in batches:
            sums.add_moments(rows, order, group_of, piece.start, n_tallied, tally, moments)
        if n_tallied.any():
            sums.empty_tally(tally, moments)


class _Sums(NamedTuple):
    table: Array
    cells: Array
    # Batches that `cells` counts, and that are yet to be added to the table.
    waiting: list[LabelledRows]
    is_flagged: bool

    def add_waiting(self, resources: Resources = DEFAULT_RESOURCES) -> None:
        n_entries, n_values = self.table.size // 4, sum(len(each.rows.data) for each in self.waiting)

        def add(pieces: slice) -> None:
            stop = min(pieces.stop * _CACHED_ENTRIES, n_entries)
            _add_batches(self.waiting, self.table, slice(pieces.start * _CACHED_ENTRIES, stop))

        if n_values:
            resources.split(add, -(-n_entries // _CACHED_ENTRIES), n_values // _FEWEST_VALUES_IN_PART)
        self.waiting.clear()

    def finish(self, patterns: Array, runs: Sequence[slice]) -> int:
        """Turn these runs of groups into results. Return how many of those are not finite."""
        width, spoiled = self.table.shape[1], 0
        for some in runs:
            _add_batches(self.waiting, self.table, slice(some.start * width, some.stop * width))
            flat = self.table[some].reshape(some.stop - some.start, 4 * width)
            spoiled += sums.finish_moments(flat, self.cells[some], patterns, np.empty(width))
        return spoiled


class _AddMoments(Reduction[_Sums]):
    def __init__(self, over: Pass, groups: Groups | None, entry_bytes: int) -> None:
        self._over, self._groups, self._entry_bytes = over, groups, entry_bytes
        self.coverage, self._n_groups = Coverage(over), 1 if groups is None else len(groups)
        self.n_bytes = 32 * self._n_groups * likely_width(over)

    def empty(self, width: int) -> _Sums:
        table = _new_table(self._over, self._n_groups, width, self._entry_bytes)
        return _Sums(table, np.zeros((self._n_groups, len(self.coverage.patterns)), np.int64), [], False)

    def prepare(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        labelled = label_rows(self._over, self.coverage, self._groups, batch, info, resources)
        rows, group_of, _, _ = labelled
        present, places = np.unique(group_of, return_inverse=True)
        own = {}
        if len(rows.data) >= max(_FEWEST_VALUES_IN_PART, _FEWEST_VALUES_IN_ENTRY * len(present) * rows.width):
            table = resources.allocate((len(present), rows.width, 4), np.dtype(np.float64))
            table[:] = 0
            _add_batches([labelled._replace(group_of=places)], table, slice(0, table.size // 4))
            own = dict(zip(present, table, strict=True))
        return labelled, own, isinstance(batch, Mapping) and batch.get(FLAG, False)

    def add(self, found: _Sums | None, prepared: Any, resources: Resources) -> _Sums:
        labelled, own, is_flagged = prepared
        rows, group_of, pattern_of, order = labelled
        found = found or self.empty(rows.width)  # A map may have changed the width.
        require_one_width(rows.width, found.table.shape[1])
        np.add.at(found.cells, (group_of[order], pattern_of[order]), 1)
        for group, moments in own.items():
            sums.merge_moments(found.table[group].reshape(-1), moments.reshape(-1))
        if not own:
            found.waiting.append(labelled)
            # A trip through a large table is slow, so several batches share one. Users' code may reuse its
            # arrays, so its batches cannot wait.
            n_bytes = sum(each.rows.data.nbytes + each.rows.indices.nbytes for each in found.waiting)
            if 3 * n_bytes >= found.table.nbytes or not self._over.schema.is_complete:
                found.add_waiting(resources)
        return found._replace(is_flagged=found.is_flagged or is_flagged)

    def merge(self, earlier: _Sums, later: _Sums) -> _Sums:
        require_one_width(later.table.shape[1], earlier.table.shape[1])
        later.add_waiting()
        sums.merge_moments(earlier.table.reshape(-1), later.table.reshape(-1))
        is_flagged = earlier.is_flagged or later.is_flagged
        return earlier._replace(cells=earlier.cells + later.cells, is_flagged=is_flagged)


def require_one_width(width: int, earlier: int) -> None:
    if width != earlier:
        raise ValueError(f"This batch has {width} features, and earlier ones had {earlier}.")


def find_moments(over: Pass, groups: Groups | None, entry_bytes: int, *before: Stage) -> Moments:
    """Run the pass, with the further stages `before`.

    It is refused unless the memory has `entry_bytes` for each group and feature.
    """
    adding = _AddMoments(over, groups, entry_bytes)
    found = over.reduce(adding, *before) or adding.empty(
        likely_width(over) * (over.key in over.schema.matrices)
    )
    table, cells, patterns = found.table, found.cells, adding.coverage.patterns_for(found.table.shape[1])
    runs = list(slices(slice(0, len(table)), max(_CACHED_ENTRIES // max(table.shape[1], 1), 1)))
    with closing(ThreadPool(usable_cpus() if table.nbytes > _LARGE_TABLE_BYTES else 0)) as threads:
        finish = functools.partial(found.finish, np.ascontiguousarray(patterns))
        spoiled = sum(threads.split(lambda some: finish(runs[some]), len(runs), 2 * threads.count))
    mean, var, total = (table[..., place] for place in (sums.MEAN, sums.VARIANCE, sums.TOTAL))
    n_nonzero = table.view(np.int64)[..., sums.COUNT]
    return Moments(mean, var, n_nonzero, total, cells, patterns, not spoiled, found.is_flagged)


def _new_table(over: Pass, n_groups: int, width: int, entry_bytes: int) -> Array:
    """Refuse what cannot fit. Allocating it may succeed, and filling it then kills the job."""
    needed = n_groups * width * entry_bytes
    if needed > _LARGE_TABLE_BYTES and needed > (free := free_memory()):
        raise MemoryError(
            f".{over.name}() would take {format_bytes(needed)} for {n_groups:,} groups of {width:,} "
            f"features, and {format_bytes(free)} of memory is free. Keep fewer features with .select(), or "
            "take fewer groups at a time with .subset()."
        )
    return np.zeros((n_groups, width, 4))
