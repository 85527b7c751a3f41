"""Which row of each modality is which cell of a dataset."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from cellpipes._formats.dataset import Dataset
from cellpipes._formats.tables import SLICE_ROWS, Table, opened_together, read_names, row_slices
from cellpipes._imports import pd
from cellpipes._matrix.views import compact, is_identity
from cellpipes._types import Array


class AlignedTable(NamedTuple):
    """A table with each cell's row in it: -1 if it lacks the cell, and None if its rows are the cells."""

    table: Table
    rows: Array | None


@dataclass(frozen=True)
class Pairing:
    """The cells of one dataset. It keeps row numbers, and no barcodes."""

    name: str
    n_cells: int
    modalities: dict[str, AlignedTable]
    global_part: AlignedTable | None = None
    # A repeated barcode that makes it unclear which row of the global obs is which cell.
    unclear_barcode: str | None = None

    def opened(self) -> AbstractContextManager[object]:
        """Keep the dataset's files open within a block."""
        return opened_together(table for table, _ in self.modalities.values())

    def barcodes(self) -> Array:
        for table, rows in self.modalities.values():
            if rows is None:
                return read_names(table)
        barcodes = np.empty(self.n_cells, object)
        for table, rows in self.modalities.values():
            assert rows is not None
            barcodes[rows >= 0] = read_names(table)[rows[rows >= 0]]
        return barcodes

    def barcode_slices(self) -> Iterator[Array]:
        """Yield `barcodes()` in pieces. They are all read at once only if no table lists them in order."""
        for table, rows in filter(None, (*self.modalities.values(), self.global_part)):
            if rows is None:
                with table.opened():
                    yield from (read_names(table, part) for part in row_slices(table))
                return
        yield from np.split(self.barcodes(), range(SLICE_ROWS, self.n_cells, SLICE_ROWS))

    def cells_of(self, modality: str) -> Pairing:
        """Return one modality's cells, in its own order, with their rows in the global obs."""
        table, rows = self.modalities[modality]
        global_part = self.global_part
        if global_part is not None and rows is not None:
            cells = np.argsort(rows)[self.n_cells - table.n_rows :]
            global_part = global_part._replace(
                rows=cells if global_part.rows is None else global_part.rows[cells]
            )
        own = {modality: AlignedTable(table, None)}
        return replace(self, n_cells=table.n_rows, modalities=own, global_part=global_part)


def pair(dataset: Dataset) -> Pairing:
    """Pair the modalities by barcode. A stored obsmap may be stale, so it is never read."""
    tables = {key: modality.obs for key, modality in dataset.modalities.items()}
    return pair_tables(
        dataset.name, tables, None if dataset.global_part is None else dataset.global_part.obs, dataset.axis
    )


def pair_tables(name: str, tables: dict[str, Table], global_part: Table | None, axis: int = 0) -> Pairing:
    """Pair the obs of each modality, and the global one if there is one."""
    everything = [*([] if global_part is None else [global_part]), *tables.values()]
    with opened_together(everything):
        lists, list_of = _distinct_lists(everything)
    # The lists of the modalities, each under the name of the first that has it.
    owners = {list_of[id(table)]: key for key, table in reversed(tables.items())}
    owners = dict(sorted(owners.items()))
    if len(lists) <= 1:
        aligned = {key: AlignedTable(table, None) for key, table in tables.items()}
        return Pairing(
            name, everything[0].n_rows, aligned, AlignedTable(global_part, None) if global_part else None
        )
    if axis == 1 and global_part is not None:
        own = [lists[list_of[id(table)]] for table in tables.values()]
        if np.array_equal(lists[0], np.concatenate(own)):
            return _one_after_another(name, tables, global_part)

    codes, barcodes = pd.factorize(np.concatenate(lists))
    coded = np.split(codes, np.cumsum([len(names) for names in lists])[:-1])
    counts = [np.bincount(part, minlength=len(barcodes)) for part in coded]
    for (i, first), (j, second) in combinations(owners.items(), 2):
        common = (counts[i] > 0) & (counts[j] > 0)
        if (repeated := common & (counts[i] + counts[j] > 2)).any():
            code = repeated.argmax()
            raise ValueError(
                f"{tables[first if counts[i][code] > 1 else second].name} repeats the barcode "
                f"{barcodes[code]!r}, so {first!r} and {second!r} cannot be paired. Make the barcodes "
                "unique, for example by adding the sample to them."
            )
        if not common.any() and axis != 1 and len(lists[i]) and len(lists[j]):
            warnings.warn(
                f"{name}: {first!r} and {second!r} have no barcode in common, so no cell has both. "
                f"{first!r} has {lists[i][0]!r}, and {second!r} has {lists[j][0]!r}.",
                stacklevel=2,
            )
    unclear = None
    if global_part is not None and 0 not in owners:
        unclear = _unclear_barcode(barcodes, coded, counts, list(owners))

    # The second cell with a barcode is another cell than the first. Codes follow first appearance.
    if any(count.max(initial=0) > 1 for count in counts):
        ranks = [pd.Series(part).groupby(part).cumcount().to_numpy() for part in coded]
        codes = pd.factorize(codes + np.concatenate(ranks) * len(barcodes))[0]
        coded = np.split(codes, np.cumsum([len(names) for names in lists])[:-1])
    is_cell = np.zeros(codes.max(initial=-1) + 1, bool)
    for i in owners:
        is_cell[coded[i]] = True
    maps = [_rows(part, is_cell) for part in coded]
    aligned = {key: AlignedTable(table, maps[list_of[id(table)]]) for key, table in tables.items()}
    listed = AlignedTable(global_part, maps[0]) if global_part else None
    return Pairing(name, int(is_cell.sum()), aligned, listed, unclear)


def _match_by_slice(tables: list[Table]) -> bool:
    """Return whether long tables list the same barcodes, holding only a slice of each in memory.

    Short ones are left to `_distinct_lists`, which would have to read them again if they differed.
    """
    first, *others = tables
    if not others:
        return True
    if first.n_rows <= SLICE_ROWS or any(table.n_rows != first.n_rows for table in others):
        return False
    # The first hundred rows show most differences in order, before a whole slice is read in vain.
    for rows in (slice(100), *row_slices(*tables)):
        names = read_names(first, rows)
        if not all(np.array_equal(names, read_names(table, rows)) for table in others):
            return False
    return True


def _distinct_lists(tables: list[Table]) -> tuple[list[Array], dict[int, int]]:
    """Return the lists of barcodes that differ, and the number of each table's list by the table's id."""
    if _match_by_slice(list({id(table): table for table in tables}.values())):
        return [], dict.fromkeys(map(id, tables), 0)
    lists: list[Array] = []
    list_of: dict[int, int] = {}
    for table in tables:
        if id(table) not in list_of:
            names = read_names(table)
            number = next((i for i, seen in enumerate(lists) if np.array_equal(seen, names)), len(lists))
            if number == len(lists):
                lists.append(names)
            list_of[id(table)] = number
    return lists, list_of


def _one_after_another(name: str, tables: dict[str, Table], global_part: Table) -> Pairing:
    """Lay out a MuData whose modalities hold different cells, even where their barcodes happen to match."""
    aligned, start = {}, 0
    for key, table in tables.items():
        rows = np.full(global_part.n_rows, -1)
        rows[start : start + table.n_rows] = np.arange(table.n_rows)
        aligned[key] = AlignedTable(table, compact(rows))
        start += table.n_rows
    return Pairing(name, global_part.n_rows, aligned, AlignedTable(global_part, None))


def _unclear_barcode(
    barcodes: Array, coded: list[Array], counts: list[Array], modalities: list[int]
) -> str | None:
    """Find a repeated barcode of a modality whose cells the global obs, list 0, does not list in order."""
    for i in modalities:
        repeated = (counts[0] > 0) & (counts[i] > 0) & (counts[0] + counts[i] > 2)
        if repeated.any() and not np.array_equal(coded[0][counts[i][coded[0]] > 0], coded[i]):
            return str(barcodes[repeated.argmax()])
    return None


def _rows(codes: Array, is_cell: Array) -> Array | None:
    rows = np.full(len(is_cell), -1)
    rows[codes] = np.arange(len(codes))
    rows = rows[is_cell]
    return None if is_identity(rows, len(codes)) else compact(rows)
