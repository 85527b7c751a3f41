"""The features of stacked matrices: matched by name between datasets, and which cell measured which."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cellpipes._catalog import peaks as peak_lists
from cellpipes._catalog.naming import NamedBy, NameLists, Naming, Renaming, describe_sums, with_old_names
from cellpipes._errors import listing, warn
from cellpipes._formats.contract import Element
from cellpipes._formats.regions.intervals import merge_checked
from cellpipes._formats.tables import read_names
from cellpipes._imports import pd
from cellpipes._matrix.columns import ColumnMap
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import map_columns, stack, take_rows
from cellpipes._plan.seeds import digest
from cellpipes._types import Array

# Regions, "merge", "exact" or None.
Peaks: TypeAlias = "pd.DataFrame | str | None"

_BY_COLUMN = "If the files name their features in different ways, match them by a var column with var_names=."
# A list whose first files already have their own peaks is refused before the others are read.
_FEW_FILES = 5


def asks_for_regions(peaks: Peaks) -> bool:
    return peaks is not None and not (isinstance(peaks, str) and peaks == "exact")


class Item(NamedTuple):
    """What one dataset of a list gives to a stacked matrix."""

    # None if the dataset lacks the matrix.
    element: Element | None
    n_cells: int
    # Each cell's row in the matrix, or -1. None if its rows are the cells.
    rows: Array | None = None
    # What names the features.
    column: Naming = None
    # For an item that is itself a stack, in place of the element's: its mask, and each row's row of that.
    measured: Callable[[], tuple[FeatureMask, Array]] | None = None


def stack_items(
    items: Sequence[Item], join: str | None, peaks: Peaks = None, *, sums: bool = False
) -> tuple[RowReader, Measured]:
    """Return one matrix of all the items' cells over their joined features, and what describes those.

    With `sums`, an item's features of one name are added up.
    """
    features = _join_features(items, join, peaks, sums)
    matrices = []
    for item, number in zip(items, features.list_of, strict=True):
        matrix = None if item.element is None else item.element.matrix
        if matrix is not None and features.maps:
            matrix = map_columns(matrix, features.maps[number])
        matrices.append(None if matrix is None else take_rows(matrix, item.rows))
    return stack(matrices, [item.n_cells for item in items]), Measured(features, items)


def _join_features(items: Sequence[Item], join: str | None, peaks: Peaks, sums: bool) -> Features:
    real = {i: item.element for i, item in enumerate(items) if item.element is not None}
    named = {i: (each.var, items[i].column) for i, each in real.items() if each.var is not None}
    list_of = [0 if i in real else -1 for i in range(len(items))]
    width = next(iter(real.values())).matrix.shape[1]
    if len(named) < len(real):
        _check_unnamed(list(real.values()))
        return Features(width, list_of, [], [])
    table, naming = next(iter(named.values()))
    if len(real) == 1 and not (sums or isinstance(naming, Renaming) or asks_for_regions(peaks)):
        return Features(width, list_of, [NamedBy(table, naming)], [])  # No name is read.

    tables = [table for table, _ in named.values()]
    if (peaks is None or asks_for_regions(peaks)) and not any(own for _, own in named.values()):
        tables = peak_lists.named_by_position(tables, always=peaks is not None) or tables
    # Each sample's own peaks have new names, which over a long list would fill the memory.
    lists = NameLists(may_merge=sums, skips=peak_lists.has_peaks if asks_for_regions(peaks) else None)
    pairs = [(table, naming) for table, (_, naming) in zip(tables, named.values(), strict=True)]
    numbers = lists.add(pairs[:_FEW_FILES])
    if len(pairs) > _FEW_FILES:
        if peaks is None:
            peak_lists.matched_by_position(lists, tables[:_FEW_FILES])
        numbers += lists.add(pairs[_FEW_FILES:])
    for i, number in zip(named, numbers, strict=True):
        list_of[i] = number
    if len(lists.coded) < len(lists.tables):
        peak_lists.require_one_genome(tables)
        regions, maps = _onto_regions(lists, peaks, join)
        return Features(len(regions), list_of, lists.tables, maps, regions)
    coded = peak_lists.matched_by_position(lists, tables) if peaks is None else lists.coded
    vocabulary = lists.vocabulary.to_numpy()
    if peaks is None or asks_for_regions(peaks):
        peak_lists.require_one_place(
            {table: coded[i] for table, i in zip(tables, numbers, strict=True)}, vocabulary
        )
    if len(coded) == 1 and not (sums and len(vocabulary) < width):
        return Features(width, list_of, lists.tables, [])
    maps = _place(coded, vocabulary, lists.sources, join, sums)
    return Features(maps[0].width, list_of, lists.tables, maps)


def _onto_regions(lists: NameLists, peaks: Peaks, join: str | None) -> tuple[pd.DataFrame, list[ColumnMap]]:
    """Return the regions that `peaks=` asks for, and each list's map onto them."""
    sources, own = lists.sources, [peak_lists.peaks_of(each) for each in lists.tables]
    regions = merge_checked(own, sources) if isinstance(peaks, str) else peaks
    assert regions is not None
    maps = [peak_lists.onto_regions(each, source, regions) for each, source in zip(own, sources, strict=True)]
    if not isinstance(peaks, str):
        return regions, maps
    hint = (
        "These are merged peaks, and one that a sample did not call is unknown there, not closed. For Cell "
        "Ranger folders, fragments=True counts every peak in every sample."
    )
    reached = [np.unique(each.pairs()[1]) for each in maps]
    kept, _ = _choose(reached, regions.index.to_numpy(object), sources, join, hint)
    narrowing = ColumnMap.taking(np.flatnonzero(kept), len(regions))
    return regions[kept], [each.then(narrowing) for each in maps]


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


def _choose(
    coded: list[Array], vocabulary: Array, sources: list[str], join: str | None, hint: str
) -> tuple[Array, Array]:
    """Return which names the join keeps, and how many lists have each."""
    lists_with = np.zeros(len(vocabulary), np.int64)
    for codes in coded:
        lists_with[codes] += 1  # Once for a name that repeats.
    in_all, in_any = lists_with == len(coded), lists_with > 0
    if (in_all == in_any).all():
        return in_all, lists_with
    if join is None:
        other = next(i for i, codes in enumerate(coded) if len(np.setxor1d(codes, coded[0])))
        odd = vocabulary[np.setxor1d(coded[other], coded[0])]
        raise ValueError(
            f"{sources[0]} and {sources[other]} have different features: {listing(odd, 3)} are in only one. "
            f'Pass join="inner" to keep the {in_all.sum()} that all files have, or join="outer" to keep all '
            f"{in_any.sum()} and fill with zeros. {hint}"
        )
    examples = " and ".join(f"{listing(vocabulary[coded[i]], 1)} in {sources[i]}" for i in (0, 1))
    if join == "inner" and not in_all.any():
        raise ValueError(f"No feature is in every file: there are {examples}. {hint}")
    if lists_with.max() == 1:
        warn(f"The files have no feature in common: there are {examples}. {hint}")
    return in_all if join == "inner" else in_any, lists_with


def _place(
    coded: list[Array], vocabulary: Array, sources: list[str], join: str | None, sums: bool
) -> list[ColumnMap]:
    """Return the map of each list onto the joined names, which are in order of first appearance."""
    kept, lists_with = _choose(coded, vocabulary, sources, join, _BY_COLUMN)
    column_of = np.full(len(vocabulary), -1, np.int32)
    targets, width = [], 0
    for codes, source in zip(coded, sources, strict=True):
        unclear = (np.bincount(codes, minlength=len(vocabulary)) > 1) & (lists_with > 1) & kept
        if unclear.any() and not sums:
            raise ValueError(
                f"{source} repeats the feature names {listing(vocabulary[unclear], 3)}, so they cannot be "
                'matched between files. Match by a column of unique ids, such as var_names="gene_ids", or '
                'add them up with duplicates="sum".'
            )
        columns = column_of[codes]
        new = np.flatnonzero((columns < 0) & kept[codes])
        numbers = pd.factorize(codes[new])[0] if sums else np.arange(len(new))
        columns[new] = column_of[codes[new]] = width + numbers
        width += int(numbers.max(initial=-1)) + 1
        targets.append(columns)
    return [ColumnMap(columns, width) for columns in targets]


@dataclass(frozen=True)
class Features:
    """The columns of one matrix of the catalog."""

    width: int
    # For each dataset, the number of its list of names; -1 if it lacks the matrix.
    list_of: list[int]
    # For each distinct list: the first table that has it. Empty if the features have no names.
    tables: list[NamedBy]
    # For each distinct list: where its features go. Empty if there is one list, which stays as it is.
    maps: list[ColumnMap]
    # What `peaks=` has mapped the lists onto. Otherwise each name goes to one column at most.
    regions: pd.DataFrame | None = None

    def describe_maps(self) -> str:
        """Return what a checkpoint must match beside the names, where those leave open what a column is."""
        is_renamed = any(isinstance(table.naming, np.ndarray) for table in self.tables)
        if self.regions is None and not is_renamed and all(each.most_summed == 1 for each in self.maps):
            return ""
        numbers = [np.array(self.list_of), *(each.numbers() for each in self.maps)]
        return f", mapped {digest(np.concatenate(numbers))}"

    def _first_in(self, numbers: Iterable[int]) -> Iterator[tuple[NamedBy, Array, Array]]:
        """Yield each of these tables with its rows for features that are new, and those rows' columns."""
        is_known = np.zeros(self.width, bool)
        for number in numbers:
            rows, columns = self.maps[number].pairs() if self.maps else [np.arange(self.width)] * 2
            if (is_new := ~is_known[columns]).any():
                yield self.tables[number], rows[is_new], columns[is_new]
            is_known[columns] = True

    def names(self) -> Array | None:
        if self.regions is not None:
            return np.asarray(self.regions.index, object)
        if not self.maps:
            return self.tables[0].names() if self.tables else None
        names = np.empty(self.width, object)
        for table, rows, columns in self._first_in(range(len(self.tables))):
            names[columns[::-1]] = table.names()[rows[::-1]]  # Backwards, so that the first spelling stays.
        return names

    def var(self) -> pd.DataFrame:
        if self.regions is not None:
            return self.regions
        if not self.tables:
            return pd.DataFrame(index=pd.RangeIndex(self.width))
        if self.maps:  # Features are in order of first appearance.
            firsts = self._first_in(range(len(self.tables)))
            frame = pd.concat(describe_sums(table.frame().iloc[rows], to) for table, rows, to in firsts)
        else:
            frame = self.tables[0].frame()
        if not (renamed := [number for number, table in enumerate(self.tables) if table.naming is not None]):
            return frame
        old = frame.index.to_numpy(object, copy=True)
        for table, rows, columns in self._first_in(renamed):
            agreed = describe_sums(pd.DataFrame(read_names(table.table)[rows]), columns)
            old[np.unique(columns)] = agreed[0].to_numpy(object, na_value=np.nan)
        return with_old_names(frame, old)

    def measured(self) -> FeatureMask:
        list_of = np.array(self.list_of)
        if not self.maps:
            return FeatureMask.all_or_none(list_of >= 0, self.width)
        # The last row, which -1 picks, stays False.
        by_list = np.zeros((len(self.maps) + 1, self.width), bool)
        for row, own in zip(by_list, self.maps, strict=False):
            row[own.targets[own.targets >= 0]] = True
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

    def mapped(self, columns: ColumnMap) -> FeatureMask:
        """Return the mask of the new columns. One is measured where any of its sources is."""
        return self.of(columns.reached_from(self.patterns), self.pattern_of)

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
        self._items = [
            (item.n_cells, item.measured or (item.element and item.element.measured), item.rows)
            for item in items
        ]

    def __eq__(self, other: object) -> bool:
        """Return whether a batch's index means the same row in both."""
        return self is other or (
            isinstance(other, Measured) and all(map(np.array_equal, self.runs, other.runs))
        )

    @cached_property
    def _inner(self) -> dict[int, tuple[FeatureMask, Runs]]:
        """The masks and runs of the items that are made of several datasets."""
        inner = {}
        for i, (n_cells, read, rows) in enumerate(self._items):
            if read and n_cells and (found := read()) is not None:
                own, row_of = found
                own = own if isinstance(own, FeatureMask) else FeatureMask.of(own, np.arange(len(own)))
                row_of = row_of if rows is None else row_of[rows]  # `present` masks the cells at -1.
                firsts = np.flatnonzero(row_of[1:] != row_of[:-1]) + 1
                inner[i] = own, Runs(firsts, row_of[np.append(0, firsts)].astype(np.int64))
        return inner

    def mask(self) -> FeatureMask:
        features, by_item = self.features, self.features.measured()
        if not self._inner:
            return by_item
        tables, n_rows = [by_item.patterns], len(by_item.patterns)
        row_of: list[int] = []
        for i, pattern in enumerate(by_item.pattern_of.tolist()):
            if i in self._inner:
                own = self._inner[i][0]
                own = own.mapped(features.maps[features.list_of[i]]) if features.maps else own
                tables.append(own.patterns)
                row_of += (n_rows + own.pattern_of).tolist()
                n_rows += len(own.patterns)
            else:
                row_of.append(pattern)
        return FeatureMask.of(np.vstack(tables), np.array(row_of, np.int64))

    @cached_property
    def runs(self) -> Runs:
        starts: list[int] = []
        rows: list[int] = []
        cell = row = 0
        for i, (n_cells, _, _) in enumerate(self._items):
            starts.append(cell)
            if i in self._inner:
                mask, own = self._inner[i]
                starts += (cell + own.starts).tolist()
                rows += (row + own.rows).tolist()
                row += len(mask.pattern_of)
            else:
                rows.append(row)
                row += 1
            cell += n_cells
        return Runs(np.array(starts[1:], np.int64), np.array(rows, np.int64))
