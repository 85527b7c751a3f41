"""Which row of each modality is which cell of a dataset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from cellpipes._catalog.barcode_lists import BarcodeLists, have_same_barcodes
from cellpipes._catalog.table_rows import between, name_slices
from cellpipes._errors import warn
from cellpipes._formats.contract import Dataset
from cellpipes._formats.tables import Table, opened_together
from cellpipes._matrix.views import compact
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
        return np.concatenate([np.empty(0, object), *self.barcode_slices()])

    def barcode_slices(self, cells: Array | None = None) -> Iterator[Array]:
        """Yield the barcodes of all cells, or of these ascending ones, in pieces that are not empty."""
        for table, rows in filter(None, (*self.modalities.values(), self.global_part)):
            if rows is None:
                yield from name_slices(table, cells)
                return
        # Cells are in order of first appearance, so each table has a run of new ones, in its own order.
        start = 0
        for table, rows in filter(None, (self.global_part, *self.modalities.values())):
            assert rows is not None
            stop = start + int(np.count_nonzero(rows[start:] >= 0))
            yield from name_slices(
                table, rows[start:stop] if cells is None else rows[between(cells, start, stop)]
            )
            start = stop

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


def cells_by_dataset(
    pairings: Sequence[Pairing], cells: Array | None
) -> Iterator[tuple[Pairing, Array | None]]:
    """Yield each of the stacked datasets with its part of some ascending cells, counted from its first."""
    start = 0
    for pairing in pairings:
        yield pairing, None if cells is None else between(cells, start, start + pairing.n_cells) - start
        start += pairing.n_cells


def pair(dataset: Dataset) -> Pairing:
    """Pair the modalities by barcode. A stored obsmap may be stale, so it is never read."""
    tables = {key: modality.obs for key, modality in dataset.modalities.items()}
    global_part = None if dataset.global_part is None else dataset.global_part.obs
    return pair_tables(dataset.name, tables, global_part, dataset.axis)


def pair_tables(name: str, tables: dict[str, Table], global_part: Table | None, axis: int = 0) -> Pairing:
    """Pair the obs of each modality, and the global one if there is one."""
    everything = [*([] if global_part is None else [global_part]), *tables.values()]
    with opened_together(everything):
        lists = None if have_same_barcodes(everything) else BarcodeLists(everything)
    if lists is None:
        aligned = {key: AlignedTable(table, None) for key, table in tables.items()}
        return Pairing(
            name, everything[0].n_rows, aligned, AlignedTable(global_part, None) if global_part else None
        )
    if axis == 1 and global_part is not None:
        own = [lists.coded[lists.number_of(table)] for table in tables.values()]
        if np.array_equal(lists.coded[0], np.concatenate(own)):
            return _one_after_another(name, tables, global_part)

    # The lists of the modalities, each under the name of the first that has it.
    owners = {lists.number_of(table): key for key, table in reversed(tables.items())}
    owners = dict(sorted(owners.items()))
    counts = lists.counts
    for (i, first), (j, second) in combinations(owners.items(), 2):
        common = (counts[i] > 0) & (counts[j] > 0)
        if (repeated := common & (counts[i] + counts[j] > 2)).any():
            code = int(repeated.argmax())
            raise ValueError(
                f"{tables[first if counts[i][code] > 1 else second].name} repeats the barcode "
                f"{lists.spell(i, code)!r}, so {first!r} and {second!r} cannot be paired. Make the barcodes "
                "unique, for example by adding the sample to them."
            )
        if not common.any() and axis != 1 and tables[first].n_rows and tables[second].n_rows:
            one, other = (lists.spell(number, lists.coded[number][0]) for number in (i, j))
            warn(
                f"{name}: {first!r} and {second!r} have no barcode in common, so no cell has both. "
                f"{first!r} has {one!r}, and {second!r} has {other!r}."
            )
    unclear = None if global_part is None or 0 in owners else _unclear_barcode(lists, list(owners))
    n_cells, maps = lists.rows(list(owners))
    aligned = {key: AlignedTable(table, maps[lists.number_of(table)]) for key, table in tables.items()}
    return Pairing(
        name, n_cells, aligned, AlignedTable(global_part, maps[0]) if global_part else None, unclear
    )


def _one_after_another(name: str, tables: dict[str, Table], global_part: Table) -> Pairing:
    """Lay out a MuData whose modalities hold different cells, even where their barcodes happen to match."""
    aligned, start = {}, 0
    for key, table in tables.items():
        rows = np.full(global_part.n_rows, -1)
        rows[start : start + table.n_rows] = np.arange(table.n_rows)
        aligned[key] = AlignedTable(table, compact(rows))
        start += table.n_rows
    return Pairing(name, global_part.n_rows, aligned, AlignedTable(global_part, None))


def _unclear_barcode(lists: BarcodeLists, modalities: list[int]) -> str | None:
    """Find a repeated barcode of a modality whose cells the global obs, list 0, does not list in order."""
    coded, counts = lists.coded, lists.counts
    for i in modalities:
        repeated = (counts[0] > 0) & (counts[i] > 0) & (counts[0] + counts[i] > 2)
        if repeated.any() and not np.array_equal(coded[0][counts[i][coded[0]] > 0], coded[i]):
            return lists.spell(i, int(repeated.argmax()))
    return None
