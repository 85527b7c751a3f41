"""The features of stacked matrices: matched by name between datasets, and which cell measured which."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cellpipes._errors import listing, warn
from cellpipes._formats.containers.tables import GroupTable
from cellpipes._formats.contract import Element
from cellpipes._formats.tables import Table, as_names, read_names
from cellpipes._imports import pd
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import move_columns, stack, take_rows
from cellpipes._types import Array

# The column of var that keeps the names which `var_names=` replaced. If it is taken, underscores are added.
OLD_NAMES = "original_name"


class Item(NamedTuple):
    """What one dataset of a list gives to a stacked matrix."""

    # None if the dataset lacks the matrix.
    element: Element | None
    n_cells: int
    # Each cell's row in the matrix, or -1. None if its rows are the cells.
    rows: Array | None = None
    # The var column that names the features, or None for the index.
    column: str | None = None


def stack_items(items: Sequence[Item], join: str | None) -> tuple[RowReader, Measured]:
    """Return one matrix of all the items' cells over their joined features, and what describes those."""
    features = _join_features(items, join)
    matrices = []
    for (element, _, rows, _), number in zip(items, features.list_of, strict=True):
        matrix = None if element is None else element.matrix
        if matrix is not None and features.targets:
            matrix = move_columns(matrix, features.targets[number], features.width)
        matrices.append(None if matrix is None else take_rows(matrix, rows))
    return stack(matrices, [item.n_cells for item in items]), Measured(features, items)


def _join_features(items: Sequence[Item], join: str | None) -> Features:
    real = {i: item.element for i, item in enumerate(items) if item.element is not None}
    named = {i: _NamedBy(each.var, items[i].column) for i, each in real.items() if each.var is not None}
    list_of = [0 if i in real else -1 for i in range(len(items))]
    width = next(iter(real.values())).matrix.shape[1]
    if len(real) == 1 or len(named) < len(real):
        _check_unnamed(list(real.values()))
        return Features(width, list_of, list(named.values()), [])
    lists = _NameLists()
    for i, table in named.items():
        list_of[i] = lists.add(table)
    targets: list[Array] = []
    if len(lists.tables) > 1:
        targets, width = _place(
            lists.coded, lists.vocabulary, [each.table.name for each in lists.tables], join
        )
    return Features(width, list_of, lists.tables, targets)


def _check_unnamed(elements: list[Element]) -> None:
    first = elements[0]
    for other in elements[1:]:
        if (other.var is None) != (first.var is None):
            named, unnamed = (first, other) if other.var is None else (other, first)
            raise ValueError(
                f"The columns of {named.matrix.name} have names and those of {unnamed.matrix.name} have "
                "none, so they cannot be matched. Store both as DataFrames, or both as arrays."
            )
        if other.matrix.shape[1] != first.matrix.shape[1]:
            raise ValueError(
                f"{first.matrix.name} has {first.matrix.shape[1]} columns and {other.matrix.name} has "
                f"{other.matrix.shape[1]}, with no names to match them by."
            )


def _place(
    coded: list[Array], vocabulary: pd.Index, sources: list[str], join: str | None
) -> tuple[list[Array], int]:
    """Return the column of each name of each list, in order of first appearance, and the width."""
    lists_with = np.zeros(len(vocabulary), np.int64)
    for codes in coded:
        lists_with[codes] += 1  # Once for a name that repeats.
    in_all = lists_with == len(coded)
    hint = "If the files name their features in different ways, match them by a var column with var_names=."
    if join is None and not in_all.all():
        other = next(i for i, codes in enumerate(coded) if len(np.setxor1d(codes, coded[0])))
        odd = vocabulary[np.setxor1d(coded[other], coded[0])]
        raise ValueError(
            f"{sources[0]} and {sources[other]} have different features: {listing(odd, 3)} are in only one. "
            f'Pass join="inner" to keep the {in_all.sum()} that all files have, or join="outer" to keep all '
            f"{len(vocabulary)} and fill with zeros. {hint}"
        )
    examples = " and ".join(f"{listing(vocabulary[coded[i]], 1)} in {sources[i]}" for i in (0, 1))
    if join == "inner" and not in_all.any():
        raise ValueError(f"No feature is in every file: there are {examples}. {hint}")
    if lists_with.max(initial=0) == 1:
        warn(f"The files have no feature in common: there are {examples}. {hint}")

    kept = in_all if join == "inner" else np.ones(len(vocabulary), bool)
    column_of = np.full(len(vocabulary), -1, np.int32)
    targets, width = [], 0
    for codes, source in zip(coded, sources, strict=True):
        unclear = (np.bincount(codes, minlength=len(vocabulary)) > 1) & (lists_with > 1) & kept
        if unclear.any():
            raise ValueError(
                f"{source} repeats the feature names {listing(vocabulary[unclear], 3)}, so they cannot be "
                'matched between files. Match by a column of unique ids, such as var_names="gene_ids".'
            )
        columns = column_of[codes]
        new = np.flatnonzero((columns < 0) & kept[codes])
        columns[new] = column_of[codes[new]] = np.arange(width, width + len(new))
        width += len(new)
        targets.append(columns)
    return targets, width


class _NameLists:
    """The distinct lists of feature names. Each is kept as codes, once, however many files have it."""

    def __init__(self) -> None:
        self.vocabulary = pd.Index([], dtype=object)
        self.tables: list[_NamedBy] = []
        self.coded: list[Array] = []
        # The lists' numbers, by a digest of the names, and by one of the bytes that store them.
        self._by_names: dict[bytes, int] = {}
        self._by_bytes: dict[bytes, int] = {}
        # Most files are like the one before, and comparing bytes is twenty times faster than hashing them.
        self._last: tuple[list[bytes], int] = [], -1

    def add(self, table: _NamedBy) -> int:
        """Return the number of the table's list. Names are decoded only if their stored bytes are new."""
        stored = table.stored_bytes()
        if stored is None:
            return self._add_names(table)
        if stored != self._last[0]:
            digest = b"".join(hashlib.sha256(piece).digest() for piece in stored)
            if digest not in self._by_bytes:
                self._by_bytes[digest] = self._add_names(table)
            self._last = stored, self._by_bytes[digest]
        return self._last[1]

    def _add_names(self, table: _NamedBy) -> int:
        names = table.names()
        number = self._by_names.setdefault(hashlib.sha256(name_bytes(names)).digest(), len(self.tables))
        if number == len(self.tables):
            codes = self.vocabulary.get_indexer(pd.Index(names, dtype=object))
            if (new := codes < 0).any():
                fresh, distinct = pd.factorize(names[new])
                codes[new] = len(self.vocabulary) + fresh
                self.vocabulary = pd.Index(
                    np.concatenate([self.vocabulary.to_numpy(), distinct]), dtype=object
                )
            self.tables.append(table)
            self.coded.append(codes.astype(np.int32))
        return number


def name_bytes(names: Array) -> bytes:
    """Return names as bytes to hash. A list's bytes are those of its slices, joined."""
    return "\0".join([*names.tolist(), ""]).encode(errors="surrogatepass")


class _NamedBy(NamedTuple):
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
    tables: list[_NamedBy]
    # For each distinct list: the column of each name, or -1. Empty if there is one list.
    targets: list[Array]

    def _firsts(self) -> list[tuple[_NamedBy, Array]]:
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


@dataclass(frozen=True, eq=False)
class FeatureMask:
    """Which features each dataset measured. As a whole table, it would take 1.3 GB for 35,000 files."""

    # The distinct rows, in order of first appearance. It may be a read-only view.
    patterns: NDArray[np.bool_]
    # Each dataset's row of `patterns`.
    pattern_of: Array

    @classmethod
    def of(cls, rows: NDArray[np.bool_], row_of: Array) -> FeatureMask:
        """Return the mask `rows[row_of]`."""
        numbers: dict[bytes, int] = {}
        number_of_row = np.zeros(len(rows), np.int64)
        for row in dict.fromkeys(row_of.tolist()):
            number_of_row[row] = numbers.setdefault(np.packbits(rows[row]).tobytes(), len(numbers))
        pattern_of = number_of_row[row_of]
        return cls(rows[row_of[np.unique(pattern_of, return_index=True)[1]]], pattern_of)

    @classmethod
    def all_or_none(cls, has_all: NDArray[np.bool_], width: int) -> FeatureMask:
        """Return a mask that takes no memory for its features, which may be every base of a genome."""
        narrow = cls.of(np.array([[False], [True]]), has_all.astype(np.int64))
        return cls(np.broadcast_to(narrow.patterns, (len(narrow.patterns), width)), narrow.pattern_of)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, FeatureMask)
            and np.array_equal(self.pattern_of, other.pattern_of)
            and np.array_equal(self.patterns, other.patterns)
        )

    def select(self, sources: Array) -> FeatureMask:
        """Return the mask of the columns `sources`, where -1 is one that no dataset measured."""
        return self.of(self.patterns[:, sources] & (sources >= 0), self.pattern_of)

    def table(self) -> NDArray[np.bool_]:
        """Return a row for each dataset: a read-only view, where one can stand for the whole."""
        shape = len(self.pattern_of), self.patterns.shape[1]
        if len(self.patterns) == 1:
            return np.broadcast_to(self.patterns, shape)
        if self.patterns.strides[1] == 0:
            return np.broadcast_to(self.patterns[self.pattern_of, :1], shape)
        return np.asarray(self.patterns[self.pattern_of])


class Runs(NamedTuple):
    """Runs of cells that share a row of the table. A dataset's cells lie together, so there are few."""

    # The cell at which each run but the first starts.
    starts: Array
    rows: Array

    def at(self, cells: Array) -> Array:
        return self.rows[np.searchsorted(self.starts, cells, side="right")]


class Measured:
    """A table of datasets by features, and each cell's row of it. Both are read on first use.

    Each item of the stack gives one row, or one for each dataset that it is made of.
    """

    def __init__(self, features: Features, items: Sequence[Item]) -> None:
        self.features = features
        # An item may itself be made of datasets that measured different features, as the Census is.
        self._items = [(item.n_cells, item.element and item.element.measured, item.rows) for item in items]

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
        by_item = self.features.measured()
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
        own, features = self._inner[item][0], self.features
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
        for i, (n_cells, _, _) in enumerate(self._items):
            starts.append(cell)
            if i in self._inner:
                table, own = self._inner[i]
                starts += (cell + own.starts).tolist()
                rows += (row + own.rows).tolist()
                row += len(table)
            else:
                rows.append(row)
                row += 1
            cell += n_cells
        return Runs(np.array(starts[1:], np.int64), np.array(rows, np.int64))
