"""Which row of each modality is which cell of a dataset, for its barcodes and its graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import chain, combinations, repeat
from typing import NamedTuple, TypeVar

import numpy as np

from cellpipes._catalog.encoding import parts
from cellpipes._errors import ConflictError, choices, warn
from cellpipes._formats.barcodes import SUFFIX, why_suffix_counts
from cellpipes._formats.contract import NO_MODALITY, Dataset, Matrices, open_matrix
from cellpipes._formats.tables import ALL_ROWS, Table, opened_together, read_names, row_slices
from cellpipes._imports import pd
from cellpipes._io.many import for_each_file
from cellpipes._kernels.numbering import Numbering
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import compact, is_identity, move_columns, stack, take_rows
from cellpipes._plan.seeds import position_dtype
from cellpipes._types import Array

T = TypeVar("T")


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
    # By modality. A MuData's own are under `NO_MODALITY`, like an AnnData's.
    graphs: Mapping[str, Matrices] = field(default_factory=dict)
    # Those of the dataset.
    paths: tuple[str, ...] = ()

    def require_clear_barcodes(self, what: str) -> None:
        """Refuse to match something of the global part to the cells by barcodes that repeat."""
        if self.unclear_barcode is not None:
            raise ConflictError(
                f"{what} cannot be matched to the cells, since the barcode {self.unclear_barcode!r} repeats. "
                "Make the barcodes unique, or use what one modality has."
            )

    def opened(self) -> AbstractContextManager[object]:
        """Keep the dataset's files open within a block."""
        return opened_together(table for table, _ in self.modalities.values())

    def barcode_slices(self, cells: Array | None = None) -> Iterator[Array]:
        """Yield the barcodes of all cells, or of these ascending ones, in pieces that are not empty."""
        for table, rows in filter(None, (*self.modalities.values(), self.global_part)):
            if rows is None:
                yield from _name_slices(table, cells)
                return
        # Cells are in order of first appearance, so each table has a run of new ones, in its own order.
        start = 0
        for table, rows in filter(None, (self.global_part, *self.modalities.values())):
            assert rows is not None
            stop = start + int(np.count_nonzero(rows[start:] >= 0))
            yield from _name_slices(
                table, rows[start:stop] if cells is None else rows[_between(cells, start, stop)]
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
        yield pairing, None if cells is None else _between(cells, start, start + pairing.n_cells) - start
        start += pairing.n_cells


def visit_datasets(
    work: Callable[[Pairing, Array | None], T], pairings: Sequence[Pairing], cells: Array | None, doing: str
) -> Iterator[T]:
    """Yield what `work` gives for each dataset and its part of `cells`. Remote ones are read at once."""
    shares = list(cells_by_dataset(pairings, cells))
    return for_each_file(lambda share: work(*share), shares, (each.name for each in pairings), doing)


def pair(dataset: Dataset) -> Pairing:
    """Pair the modalities by barcode. A stored obsmap may be stale, so it is never read."""
    tables = {key: modality.obs for key, modality in dataset.modalities.items()}
    global_part = None if dataset.global_part is None else dataset.global_part.obs
    holders = {NO_MODALITY: dataset.global_part, **dataset.modalities}
    graphs = {key: part.graphs for key, part in holders.items() if part}
    return replace(
        pair_tables(dataset.name, tables, global_part, dataset.axis), graphs=graphs, paths=dataset.paths
    )


def pair_tables(name: str, tables: dict[str, Table], global_part: Table | None, axis: int = 0) -> Pairing:
    """Pair the obs of each modality, and the global one if there is one."""
    everything = [*([] if global_part is None else [global_part]), *tables.values()]
    with opened_together(everything):
        lists, note = None if _have_same_barcodes(everything) else _BarcodeLists(everything), ""
        # A MuData's global obs has settled which barcodes are one cell.
        if lists is not None and lists.has_both_spellings and global_part is None:
            lists, note = _without_suffix(lists, everything)
    if lists is None:
        aligned = {key: AlignedTable(table, None) for key, table in tables.items()}
        whole = AlignedTable(global_part, None) if global_part else None
        return Pairing(name, everything[0].n_rows, aligned, whole)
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
                f"{first!r} has {one!r}, and {second!r} has {other!r}.{note}"
            )
    unclear = None if global_part is None or 0 in owners else _unclear_barcode(lists, list(owners))
    n_cells, maps = lists.rows(list(owners))
    aligned = {key: AlignedTable(table, maps[lists.number_of(table)]) for key, table in tables.items()}
    whole = AlignedTable(global_part, maps[0]) if global_part else None
    return Pairing(name, n_cells, aligned, whole, unclear)


def _without_suffix(exact: _BarcodeLists, tables: list[Table]) -> tuple[_BarcodeLists, str]:
    """Return the lists with "-1" ignored, or else as they are spelled, with the reason if there is one."""
    loose = _BarcodeLists(tables, ignore=SUFFIX)
    if loose.n_codes == exact.n_codes:
        return exact, ""
    merges_cells = any(loose.n_distinct(table) < exact.n_distinct(table) for table in tables)
    note = why_suffix_counts(chain.from_iterable(map(_name_slices, tables)), merges_cells=merges_cells)
    return exact if note else loose, note


def _one_after_another(name: str, tables: dict[str, Table], global_part: Table) -> Pairing:
    """Lay out a MuData whose modalities hold different cells, even where their barcodes happen to match."""
    aligned, start = {}, 0
    for key, table in tables.items():
        rows = np.full(global_part.n_rows, -1)
        rows[start : start + table.n_rows] = np.arange(table.n_rows)
        aligned[key] = AlignedTable(table, compact(rows))
        start += table.n_rows
    return Pairing(name, global_part.n_rows, aligned, AlignedTable(global_part, None))


def _unclear_barcode(lists: _BarcodeLists, modalities: list[int]) -> str | None:
    """Find a repeated barcode of a modality whose cells the global obs, list 0, does not list in order."""
    coded, counts = lists.coded, lists.counts
    for i in modalities:
        repeated = (counts[0] > 0) & (counts[i] > 0) & (counts[0] + counts[i] > 2)
        if repeated.any() and not np.array_equal(coded[0][counts[i][coded[0]] > 0], coded[i]):
            return lists.spell(i, int(repeated.argmax()))
    return None


def _have_same_barcodes(tables: list[Table]) -> bool:
    """Return whether the tables list the same barcodes, holding only a slice of each in memory."""
    first, *others = {id(table): table for table in tables}.values()
    if any(table.n_rows != first.n_rows for table in others):
        return False
    for rows in row_slices(first, *others) if others else ():
        names = read_names(first, rows)
        if not all(np.array_equal(names, read_names(table, rows)) for table in others):
            return False
    return True


class _BarcodeLists:
    """The lists of barcodes that differ among some tables, less the suffix `ignore`.

    Codes follow first appearance.
    """

    def __init__(self, tables: list[Table], ignore: str = "") -> None:
        self.coded: list[Array] = []
        # For each list, the first table that has it.
        self._tables: list[Table] = []
        self._list_of: dict[int, int] = {}
        numbering, has_suffix = Numbering([table.n_rows for table in tables]), set[bool]()
        for table in {id(table): table for table in tables}.values():
            codes = np.empty(table.n_rows, numbering.dtype)
            for rows in row_slices(table):
                names = read_names(table, rows)
                has_suffix.update(map(str.endswith, names, repeat(SUFFIX)))
                if ignore:
                    names = np.array([name.removesuffix(ignore) for name in names], object)
                codes[rows] = numbering.add(names)
            same = (i for i, seen in enumerate(self.coded) if np.array_equal(seen, codes))
            number = self._list_of[id(table)] = next(same, len(self.coded))
            if number == len(self.coded):
                self.coded.append(codes)
                self._tables.append(table)
        self.n_codes, self.has_both_spellings = numbering.count, len(has_suffix) == 2
        del numbering  # Its memory serves what follows.
        # How often each list has each barcode: 0, 1, or 2 for more.
        self.counts = [
            np.bincount(codes, minlength=self.n_codes).clip(0, 2).astype(np.int8) for codes in self.coded
        ]

    def number_of(self, table: Table) -> int:
        return self._list_of[id(table)]

    def n_distinct(self, table: Table) -> int:
        return int(np.count_nonzero(self.counts[self.number_of(table)]))

    def spell(self, number: int, code: int) -> str:
        """Return the barcode of a code that this list has."""
        row = int(np.argmax(self.coded[number] == code))
        return str(read_names(self._tables[number], slice(row, row + 1))[0])

    def rows(self, of_cells: list[int]) -> tuple[int, list[Array | None]]:
        """Return how many cells the lists `of_cells` have, and each cell's row in every list.

        That is -1 where a list lacks the cell, and None stands for a list whose rows are the cells.
        """
        coded, n_codes = self.coded, self.n_codes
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
        most = np.zeros(self.n_codes, self.coded[0].dtype)
        for codes in self.coded:
            np.maximum(most, np.bincount(codes, minlength=self.n_codes), out=most, casting="unsafe")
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


def open_graph(pairings: Sequence[Pairing], path: str, targets: Array, width: int) -> RowReader:
    """Return the graph at "obsp/NAME" or "MODALITY/obsp/NAME", with a row for each of the stacked cells.

    Each cell's column is its entry of `targets`, and is dropped where that is -1. No edge joins two datasets.
    """
    modality, found, name = f"/{path.strip('/').removeprefix('mod/')}".partition("/obsp/")
    modality, lengths = modality.removeprefix("/"), [each.n_cells for each in pairings]
    if not found or (modality and not any(modality in each.modalities for each in pairings)):
        raise _no_graph(pairings[0], path)
    graphs = [
        _own_graph(each, modality, name, own, width) if not modality or modality in each.modalities else None
        for each, own in zip(pairings, np.split(targets, np.cumsum(lengths)[:-1]), strict=True)
    ]
    return stack(graphs, lengths)


def _own_graph(pairing: Pairing, modality: str, name: str, targets: Array, width: int) -> RowReader:
    place = pairing.modalities.get(modality, pairing.global_part)
    path, stored = f"{modality}/obsp/{name}".removeprefix("/"), pairing.graphs.get(modality, {}).get(name)
    if stored is None or place is None:
        raise _no_graph(pairing, path)
    graph = open_matrix(stored, f"{pairing.name}:{path}")
    if modality not in pairing.modalities:
        pairing.require_clear_barcodes(graph.name)
    table, rows = place
    if graph.shape != (table.n_rows, table.n_rows):
        raise ValueError(
            f"{graph.name} has shape {graph.shape}, but {table.name} lists {table.n_rows} cells."
        )
    if rows is not None:
        by_cell, targets = targets, np.full(table.n_rows, -1, targets.dtype)
        targets[rows[rows >= 0]] = by_cell[rows >= 0]
    return take_rows(move_columns(graph, targets, width), rows)


def _no_graph(pairing: Pairing, path: str) -> KeyError:
    paths = [f"{key}/obsp/{name}".removeprefix("/") for key, own in pairing.graphs.items() for name in own]
    return KeyError(
        f"There is no graph {path!r} in {pairing.name}. {choices(path, paths)} "
        "A graph from elsewhere, or one made after cellpipes.open(), can be passed as a scipy matrix."
    )


def _name_slices(table: Table, rows: Array | None = None) -> Iterator[Array]:
    if rows is not None and not len(rows):
        return
    with table.opened():
        for span, wanted in spans_of(row_slices(table), rows, table.n_rows):
            yield read_names(table, span)[wanted]


def spans_of(
    slices: Iterable[slice], rows: Array | None, n_rows: int
) -> Iterator[tuple[slice, Array | slice]]:
    """Yield the part of each slice that must be read, and the places of the ascending `rows` in that."""
    for part in slices:
        if rows is None:
            yield part, ALL_ROWS
        elif len(own := _between(rows, part.start, min(part.stop, n_rows))):
            yield slice(int(own[0]), int(own[-1]) + 1), own - own[0]


def _between(rows: Array, start: int, stop: int) -> Array:
    # With bounds of another type, numpy would convert all the rows for each search.
    first, last = np.searchsorted(rows, np.array([start, stop], rows.dtype))
    return rows[first:last]
