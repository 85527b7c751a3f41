"""The features of a matrix of the catalog, and the tables that name them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cellpipes._catalog.feature_mask import FeatureMask
from cellpipes._formats.containers.tables import GroupTable
from cellpipes._formats.tables import Table, as_names, read_names
from cellpipes._imports import pd
from cellpipes._types import Array

# The column of var that keeps the names which `var_names=` replaced. If it is taken, underscores are added.
OLD_NAMES = "original_name"


def name_bytes(names: Array) -> bytes:
    """Return names as bytes to hash. A list's bytes are those of its slices, joined."""
    return "\0".join([*names.tolist(), ""]).encode(errors="surrogatepass")


class NamedBy(NamedTuple):
    """A var table, and the column that names its features: None for its index."""

    table: Table
    column: str | None

    def names(self) -> Array:
        if self.column is None:
            return read_names(self.table)
        values = self.table.column(self.column)
        names = as_names(values)
        # Features without an id are not one and the same feature.
        missing = values.isna().to_numpy() | (names == "")
        return np.where(missing, read_names(self.table), names) if missing.any() else names

    def stored_bytes(self) -> list[bytes] | None:
        return self.table.stored_bytes(self.column) if isinstance(self.table, GroupTable) else None

    def frame(self) -> pd.DataFrame:
        with self.table.opened():
            frame = self.table.frame()
            return frame if self.column is None else frame.set_axis(pd.Index(self.names()))


@dataclass(frozen=True)
class Features:
    """The columns of one matrix of the catalog."""

    width: int
    # For each dataset, the number of its list of names; -1 if it lacks the matrix.
    list_of: list[int]
    # For each distinct list: the first table that has it. Empty if the features have no names.
    tables: list[NamedBy]
    # For each distinct list: the column of each name, or -1. Empty if there is one list.
    targets: list[Array]

    def _firsts(self) -> list[tuple[NamedBy, Array]]:
        """Return each table with those of its rows that are the first to describe a feature, in order."""
        firsts, described = [], 0
        for table, targets in zip(self.tables, self.targets, strict=True):
            if len(rows := np.flatnonzero(targets >= described)):
                firsts.append((table, rows))
                described += len(rows)
        return firsts

    def names(self) -> Array | None:
        if not self.targets:
            return self.tables[0].names() if self.tables else None
        return np.concatenate([table.names()[rows] for table, rows in self._firsts()])

    def var(self) -> pd.DataFrame:
        if not self.tables:
            return pd.DataFrame(index=pd.RangeIndex(self.width))
        if self.targets:
            frame = pd.concat([table.frame().iloc[rows] for table, rows in self._firsts()])
        else:
            frame = self.tables[0].frame()
        if all(table.column is None for table in self.tables):
            return frame
        column = OLD_NAMES
        while column in frame:
            column += "_"
        return frame.assign(**{column: self._old_names(frame.index)})

    def _old_names(self, names: pd.Index) -> Array:
        """Return each feature's name in the first table that renames it, or else its present name."""
        old: Array = names.to_numpy(object, copy=True)
        is_known = np.zeros(self.width, bool)
        for table, targets in zip(self.tables, self.targets or [np.arange(self.width)], strict=False):
            rows = np.flatnonzero(targets >= 0)
            rows = rows[~is_known[targets[rows]]]
            if table.column is not None and len(rows):
                old[targets[rows]] = read_names(table.table)[rows]
                is_known[targets[rows]] = True
        return old

    def measured(self) -> FeatureMask:
        list_of = np.array(self.list_of)
        if not self.targets:
            return FeatureMask.all_or_none(list_of >= 0, self.width)
        # The last row, which -1 picks, stays False.
        by_list = np.zeros((len(self.targets) + 1, self.width), bool)
        for row, targets in zip(by_list, self.targets, strict=False):
            row[targets[targets >= 0]] = True
        return FeatureMask.of(by_list, list_of)
