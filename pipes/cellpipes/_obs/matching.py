"""Find a table's key columns, and its row for each cell."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np

from cellpipes._errors import choices
from cellpipes._feeds.selection import Selection
from cellpipes._formats.text_tables import ROW_LABELS
from cellpipes._imports import pd
from cellpipes._obs.keys import Codes, compare, compare_barcodes, other_suffix
from cellpipes._obs.reading import LabelTable
from cellpipes._types import Array

BARCODE = "barcode"
BARCODE_TITLE = re.compile(
    r"(cell[ ._-]?)?(barcodes?|bc|ids?|names?|index)|cells?|cb|obs[._]?names?|row[._]?names?|_index",
    re.IGNORECASE,
)


class Match(NamedTuple):
    """One way to line a table up with the cells."""

    # The table's column for each key.
    columns: Mapping[str, str]
    codes: Codes
    # The table row of each cell, or -1.
    rows: Array
    # Why a "-1" was not ignored, as a sentence for messages.
    note: str = ""

    @property
    def n_matched(self) -> int:
        return int((self.rows >= 0).sum())


def match(selection: Selection, table: LabelTable, on: Mapping[str, str | None]) -> Match:
    """Match by the keys of `on`, each in the table column that it names. None leaves that to be found."""
    columns = {key: _find_column(table, key, title) for key, title in on.items() if key != BARCODE or title}
    others = [
        compare(
            selection.values(key).series,
            table.frame[column],
            are_files=_holds_files(selection, key),
            separator=table.separator,
        )
        for key, column in columns.items()
        if key != BARCODE
    ]
    if BARCODE not in on:
        codes = functools.reduce(Codes.combined, others)
        return Match(columns, codes, codes.row_of_each_cell())

    tried: list[Match] = []
    for candidates in [[columns[BARCODE]]] if BARCODE in columns else _barcode_columns(table, columns):
        tried += [
            _match_barcodes(selection, table, {**columns, BARCODE: column}, others) for column in candidates
        ]
        if any(each.n_matched for each in tried):
            break
    if not tried:
        raise ValueError(
            f"There are no barcodes in {table.name}, in its index or in a column. To match by position, "
            "use cells.assign(name=values)."
        )
    best = max(tried, key=lambda each: each.n_matched)
    for other in tried:
        # A column with repeats, such as each cell's nearest neighbour, cannot be the key.
        if (other.rows != best.rows)[(other.rows >= 0) & (best.rows >= 0)].any() and _is_unique(other):
            first, second = best.columns[BARCODE], other.columns[BARCODE]
            raise ValueError(
                f"Both {first or 'the index'!r} and {second or 'the index'!r} of {table.name} hold these "
                f'cells\' barcodes, in different rows. Choose one, as in on={{"barcode": {second!r}}}.'
            )
    return best


def require_same_files(selection: Selection, table: LabelTable) -> None:
    """Refuse to take rows by position if they name other files. All Visium slides have the same barcodes."""
    key = selection.catalog.source_column if selection.catalog else None
    if key is None or key not in table.frame.columns:
        return
    codes = compare(selection.values(key).series, table.frame[key], are_files=_holds_files(selection, key))
    if ((codes.rows != codes.cells) & np.isin(codes.rows, codes.cells)).any():
        raise ValueError(
            f"The table has these cells' barcodes, but its column {key!r} has their files in another order. "
            f"Join with on={[key, BARCODE]}."
        )


def _holds_files(selection: Selection, key: str) -> bool:
    catalog = selection.catalog
    return catalog is not None and key == catalog.path_column and key not in selection.assigned


def _is_unique(match: Match) -> bool:
    return bool(pd.Index(match.codes.rows[match.codes.rows >= 0]).is_unique)


def _find_column(table: LabelTable, key: str, title: str | None) -> str:
    """Return the column of this name, or else the one that differs only in case, or else the row labels."""
    names, wanted = list(table.frame.columns), key if title is None else title
    alike = [name for name in names if name.casefold() == wanted.casefold()]
    if wanted in names or len(alike) == 1:
        return wanted if wanted in names else str(alike[0])
    if title is None and ROW_LABELS in names and not _are_row_numbers(table.frame[ROW_LABELS]):
        return ROW_LABELS
    raise KeyError(
        f"There is no column {wanted!r} in {table.name}. {choices(wanted, names)} If it has another name "
        f'there, write on={{{key!r}: "that name"}}.'
    )


def _are_row_numbers(column: pd.Series) -> bool:
    return bool(column.dropna().astype(str).str.isdecimal().all())


def _barcode_columns(table: LabelTable, taken: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Return the columns that are named like barcodes, and the others that hold text."""
    free = [name for name in table.frame.columns if name not in taken.values()]
    likely = [name for name in free if name == ROW_LABELS or BARCODE_TITLE.fullmatch(name)]
    # Row numbers go last, so that a message shows a real barcode.
    likely.sort(key=lambda name: _are_row_numbers(table.frame[name].head()))
    # Cells may be named "0", "1" and so on, which a column of cluster numbers would match by chance.
    return likely, [name for name in free if name not in likely and not _are_row_numbers(table.frame[name])]


def _match_barcodes(
    selection: Selection, table: LabelTable, columns: Mapping[str, str], others: list[Codes]
) -> Match:
    """Match barcodes as they are spelled, or without Cell Ranger's "-1" where that has one reading."""
    given = table.frame[columns[BARCODE]]
    codes = functools.reduce(Codes.combined, others, compare_barcodes(selection, given))
    exact = Match(columns, codes, codes.row_of_each_cell())
    if exact.n_matched == len(selection):
        return exact
    codes = functools.reduce(Codes.combined, others, compare_barcodes(selection, given, ignore="-1"))
    loose = Match(columns, codes, codes.row_of_each_cell())
    if np.array_equal(loose.rows, exact.rows):
        return exact
    # The whole source counts: a subset may hold only the first sample of an aggregated run.
    everyone = map(pd.Series, (selection.catalog or selection).barcode_slices())
    if (example := other_suffix(chain(everyone, [given]))) is not None:
        why = f"there are other suffixes too, as in {example!r}, and a barcode with none could be either"
    elif loose.codes.n_distinct() != exact.codes.n_distinct():
        why = "some barcodes occur both with it and without it"
    else:
        return loose
    return exact._replace(note=f' The suffix "-1" is not ignored, because {why}. Spell both sides alike.')
