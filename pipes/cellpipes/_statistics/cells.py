"""What is known of a batch's cells beside their values: what they measured, and their groups."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cellpipes._engine.stage import BatchInfo
from cellpipes._imports import pd
from cellpipes._stages.coverage import ONE_RUN, Coverage
from cellpipes._statistics.passes import Pass
from cellpipes._types import Array, Rows
from cellpipes._values.arguments import as_array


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
