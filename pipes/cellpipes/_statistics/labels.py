"""What a pass needs to know of each cell: its group, and the features that it measured."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cellpipes._catalog.features import Runs
from cellpipes._engine.stage import BatchInfo
from cellpipes._imports import pd
from cellpipes._plan.seeds import digest
from cellpipes._runtime.resources import Resources
from cellpipes._stages.schema import ONE_RUN
from cellpipes._statistics.passes import Pass
from cellpipes._statistics.sums import HostRows
from cellpipes._types import Array, Rows


class Coverage:
    """Which features each cell measured. Cells of files with the same features share a pattern."""

    def __init__(self, over: Pass) -> None:
        matrix = over.schema.matrices.get(over.key)
        key = (matrix and matrix.origin.masked_key) or over.key
        masks = [each.catalog.present.get(key) for each in over.selections if each.catalog]
        self._present = next((mask for mask in masks if mask is not None and not mask.all()), None)
        # Patterns by features. It has no columns if all features are measured, or none is known.
        self.patterns: Array = np.ones((1, 0), bool)
        self._runs = ONE_RUN
        if matrix is not None and not matrix.measured().patterns.all():
            self.patterns, (starts, rows) = matrix.measured().patterns, matrix.pattern_runs(over.key)
            self._runs = Runs(starts, np.where(np.asarray(self.patterns.any(axis=1))[rows], rows, -1))
        # Whether every cell has the matrix, with every feature.
        self.is_complete = self._present is None and not self.patterns.size
        self.has_absent_cells = self._present is not None or bool((self._runs.rows < 0).any())

    def patterns_for(self, width: int) -> Array:
        """Return the patterns for batches of this width. If it is not theirs, all features were measured."""
        return (
            self.patterns if self.patterns.shape[1] == width else np.ones((len(self.patterns), width), bool)
        )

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
        over.arguments["groups"] = [*names, *map(digest, codes)]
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


class LabelledRows(NamedTuple):
    rows: HostRows
    group_of: Array
    pattern_of: Array
    # The rows that have the matrix, group by group.
    order: Array


def label_rows(
    over: Pass, coverage: Coverage, groups: Groups | None, batch: Any, info: BatchInfo, resources: Resources
) -> LabelledRows:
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
    return LabelledRows(rows, group_of, pattern_of, order[pattern_of[order] >= 0])
