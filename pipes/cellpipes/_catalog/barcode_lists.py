"""The barcodes of a dataset's tables as codes, from which the cells follow."""

from __future__ import annotations

import numpy as np

from cellpipes._catalog.codes import parts
from cellpipes._catalog.numbering import Numbering
from cellpipes._formats.tables import Table, read_names, row_slices
from cellpipes._imports import pd
from cellpipes._matrix.views import is_identity
from cellpipes._plan.seeds import position_dtype
from cellpipes._types import Array


def have_same_barcodes(tables: list[Table]) -> bool:
    """Return whether the tables list the same barcodes, holding only a slice of each in memory."""
    first, *others = {id(table): table for table in tables}.values()
    if any(table.n_rows != first.n_rows for table in others):
        return False
    for rows in row_slices(first, *others) if others else ():
        names = read_names(first, rows)
        if not all(np.array_equal(names, read_names(table, rows)) for table in others):
            return False
    return True


class BarcodeLists:
    """The lists of barcodes that differ among some tables. Codes follow first appearance."""

    def __init__(self, tables: list[Table]) -> None:
        self.coded: list[Array] = []
        # For each list, the first table that has it.
        self._tables: list[Table] = []
        self._list_of: dict[int, int] = {}
        numbering = Numbering([table.n_rows for table in tables])
        for table in {id(table): table for table in tables}.values():
            codes = np.empty(table.n_rows, numbering.dtype)
            for rows in row_slices(table):
                codes[rows] = numbering.add(read_names(table, rows))
            same = (i for i, seen in enumerate(self.coded) if np.array_equal(seen, codes))
            number = self._list_of[id(table)] = next(same, len(self.coded))
            if number == len(self.coded):
                self.coded.append(codes)
                self._tables.append(table)
        self._n_codes = numbering.count
        del numbering  # Its memory serves what follows.
        # How often each list has each barcode: 0, 1, or 2 for more.
        self.counts = [
            np.bincount(codes, minlength=self._n_codes).clip(0, 2).astype(np.int8) for codes in self.coded
        ]

    def number_of(self, table: Table) -> int:
        return self._list_of[id(table)]

    def spell(self, number: int, code: int) -> str:
        """Return the barcode of a code that this list has."""
        row = int(np.argmax(self.coded[number] == code))
        return str(read_names(self._tables[number], slice(row, row + 1))[0])

    def rows(self, of_cells: list[int]) -> tuple[int, list[Array | None]]:
        """Return how many cells the lists `of_cells` have, and each cell's row in every list.

        That is -1 where a list lacks the cell, and None stands for a list whose rows are the cells.
        """
        coded, n_codes = self.coded, self._n_codes
        if any(count.max(initial=0) > 1 for count in self.counts):
            coded, n_codes = self._with_repeats_apart()
        is_cell = np.zeros(n_codes, bool)
        for number in of_cells:
            is_cell[coded[number]] = True
        maps = []
        for codes in coded:
            rows = np.full(n_codes, -1, position_dtype(len(codes)))
            rows[codes] = np.arange(len(codes), dtype=rows.dtype)
            rows = rows[is_cell]
            maps.append(None if is_identity(rows, len(codes)) else rows)
        return int(np.count_nonzero(is_cell)), maps

    def _with_repeats_apart(self) -> tuple[list[Array], int]:
        """Code the second cell with a barcode as another cell than the first, and so on."""
        # Each barcode gets as many places as the most cells that one list has with it.
        most = np.zeros(self._n_codes, self.coded[0].dtype)
        for codes in self.coded:
            np.maximum(most, np.bincount(codes, minlength=self._n_codes), out=most, casting="unsafe")
        next_place = np.cumsum(most, dtype=most.dtype) - most
        code_at, n_codes, coded = np.full(most.sum(), -1, most.dtype), 0, []
        for codes in self.coded:
            free, places = next_place.copy(), np.empty_like(codes)
            for part in parts(len(codes)):
                own = codes[part]
                places[part] = free[own] + pd.Series(own).groupby(own).cumcount().to_numpy()
                np.add.at(free, own, 1)
            new = places[code_at[places] < 0]
            code_at[new] = np.arange(n_codes, n_codes := n_codes + len(new), dtype=most.dtype)
            coded.append(code_at[places])
        return coded, n_codes
