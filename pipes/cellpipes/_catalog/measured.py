"""Which features each cell of a stack measured."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cellpipes._catalog.feature_mask import FeatureMask
from cellpipes._catalog.features import Features
from cellpipes._formats.contract import ReadMeasured
from cellpipes._types import Array


class Runs(NamedTuple):
    """Runs of cells that share a row of the table. A dataset's cells lie together, so there are few."""

    # The cell at which each run but the first starts.
    starts: Array
    rows: Array

    def at(self, cells: Array) -> Array:
        return self.rows[np.searchsorted(self.starts, cells, side="right")]


class Item(NamedTuple):
    """One item of the stack."""

    n_cells: int
    # Set where the item may itself be made of datasets that measured different features, as the Census is.
    read: ReadMeasured | None = None
    # Each cell's row in the matrix, or -1. None if its rows are the cells.
    rows: Array | None = None


class Measured:
    """A table of datasets by features, and each cell's row of it. Both are read on first use.

    Each item of the stack gives one row, or one for each dataset that it is made of.
    """

    def __init__(self, features: Features, items: Sequence[Item]) -> None:
        self._features, self._items = features, items

    def __eq__(self, other: object) -> bool:
        """Return whether a batch's index means the same row in both."""
        return self is other or (
            isinstance(other, Measured) and all(map(np.array_equal, self.runs, other.runs))
        )

    @cached_property
    def _inner(self) -> dict[int, tuple[NDArray[np.bool_], Runs]]:
        """The tables and runs of the items that are made of several datasets."""
        inner = {}
        for i, (n_cells, read, rows) in enumerate(self._items):
            if read is not None and n_cells and (found := read()) is not None:
                table, row_of = found
                row_of = row_of if rows is None else row_of[rows]  # `present` masks the cells at -1.
                firsts = np.flatnonzero(row_of[1:] != row_of[:-1]) + 1
                inner[i] = table, Runs(firsts, row_of[np.append(0, firsts)].astype(np.int64))
        return inner

    def mask(self) -> FeatureMask:
        by_item = self._features.measured()
        if not self._inner:
            return by_item
        tables, n_rows = [by_item.patterns], len(by_item.patterns)
        row_of: list[int] = []
        for i, pattern in enumerate(by_item.pattern_of.tolist()):
            if i in self._inner:
                tables.append(self._joined(i))
                row_of += range(n_rows, n_rows + len(tables[-1]))
                n_rows += len(tables[-1])
            else:
                row_of.append(pattern)
        return FeatureMask.of(np.vstack(tables), np.array(row_of, np.int64))

    def _joined(self, item: int) -> NDArray[np.bool_]:
        """Return an item's own table over the features of the stack."""
        own, features = self._inner[item][0], self._features
        if not features.targets:
            return own
        targets = features.targets[features.list_of[item]]
        table = np.zeros((len(own), features.width), bool)
        table[:, targets[targets >= 0]] = own[:, targets >= 0]
        return table

    @cached_property
    def runs(self) -> Runs:
        starts: list[int] = []
        rows: list[int] = []
        cell = row = 0
        for i, item in enumerate(self._items):
            starts.append(cell)
            if i in self._inner:
                table, own = self._inner[i]
                starts += (cell + own.starts).tolist()
                rows += (row + own.rows).tolist()
                row += len(table)
            else:
                rows.append(row)
                row += 1
            cell += item.n_cells
        return Runs(np.array(starts[1:], np.int64), np.array(rows, np.int64))
