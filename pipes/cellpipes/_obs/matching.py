"""Find a table's key columns, and its row for each cell, whatever the keys' types and spellings."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import chain
from typing import NamedTuple

import numpy as np

from cellpipes._catalog.encoding import (
    LAST_EXACT_FLOAT64,
    is_numeric,
    number_pairs,
    recode,
    unbox,
    without_unused,
)
from cellpipes._errors import choices, listing
from cellpipes._feeds.selection import Selection
from cellpipes._formats.barcodes import SUFFIX, why_suffix_counts
from cellpipes._formats.text_tables import ROW_LABELS, has_unclear_mark, plain_text
from cellpipes._imports import pd
from cellpipes._io.location import Location
from cellpipes._io.urls import shown
from cellpipes._kernels.numbering import Numbering
from cellpipes._plan.seeds import position_dtype
from cellpipes._types import Array

BARCODE = "barcode"
BARCODE_TITLE = re.compile(
    r"(cell[ ._-]?)?(barcodes?|bc|ids?|names?|index)|cells?|cb|obs[._]?names?|row[._]?names?|_index",
    re.IGNORECASE,
)
# Stricter than Python, which reads the subcluster 1_1 as 11.
_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,99}\.?[0-9]{0,99}|\.[0-9]{1,99})(?:[eE][-+]?[0-9]{1,3})?")
_DECIMAL_COMMA = r"[-+]?(?:0,[0-9]+|[0-9]+,(?:[0-9]{1,2}|[0-9]{4,}))"
_EXTENSION = re.compile(r"(\.(h5ad|h5mu|h5|hdf5|loom|zarr|mtx|mtx\.txt|parquet|zip|gz))+$")
# What Cell Ranger and GEO put after a sample's name.
_AFTER_SAMPLE = re.compile(r"[._-]((filtered|raw)_(feature|gene|peak)_bc_)?matri(x|ces)$")
_LEADING_DOTS = re.compile(r"^(\.\.?/)+")


class LabelTable(NamedTuple):
    """A table whose index, if it had one, is now a column."""

    frame: pd.DataFrame
    # For messages.
    name: str
    # That of a text file, whose fields are all still text. None where the columns have their own types.
    separator: str | None = None


class Codes(NamedTuple):
    """A number for the key of each cell and of each table row, equal where the keys are. -1 is no key."""

    cells: Array
    rows: Array

    def combined(self, other: Codes) -> Codes:
        """Return the codes of the pairs of keys."""
        first, second = np.concatenate(self), np.concatenate(other)
        codes = number_pairs(first, second, int(second.max(initial=0)) + 1)[0]
        codes[(first < 0) | (second < 0)] = -1
        return Codes(*np.split(codes, [len(self.cells)]))

    def row_of_each_cell(self) -> Array:
        """Return the table row that has each cell's key, or -1."""
        row_of_code = np.full(
            max(int(codes.max(initial=0)) for codes in self) + 2, -1, position_dtype(len(self.rows))
        )
        row_of_code[self.rows] = np.arange(len(self.rows))
        row_of_code[-1] = -1
        return row_of_code[self.cells]

    def n_distinct(self) -> tuple[int, int]:
        return len(pd.unique(self.cells)), len(pd.unique(self.rows))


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
        _compare(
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
    codes = _compare(selection.values(key).series, table.frame[key], are_files=_holds_files(selection, key))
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
    """Ids of ten digits or more, such as MERSCOPE's, are too long to be that or to match by chance."""
    texts = column.dropna().astype(str)
    return bool(texts.str.isdecimal().all() and not (len(texts) and texts.str.len().min() >= 10))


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
    codes = functools.reduce(Codes.combined, others, _compare_barcodes(selection, given))
    exact = Match(columns, codes, codes.row_of_each_cell())
    if exact.n_matched == len(selection):
        return exact
    codes = functools.reduce(Codes.combined, others, _compare_barcodes(selection, given, ignore=SUFFIX))
    loose = Match(columns, codes, codes.row_of_each_cell())
    if np.array_equal(loose.rows, exact.rows):
        return exact
    # The whole source counts: a subset may hold only the first sample of an aggregated run.
    everyone = chain((selection.catalog or selection).barcode_slices(), [given])
    note = why_suffix_counts(everyone, merges_cells=loose.codes.n_distinct() != exact.codes.n_distinct())
    return exact._replace(note=note) if note else loose


def _compare(
    own: pd.Series, given: pd.Series, *, are_files: bool = False, separator: str | None = None
) -> Codes:
    """Code the cells' keys and the table's, as text. `separator` is that of the table's file."""
    (own_codes, own_labels), (given_codes, given_labels) = _factorize(own), _factorize(given)
    _require_exact(own_labels, given_labels)
    own_texts, given_texts = _as_text(own_labels), _as_text(given_labels)
    if are_files:
        files = own.cat.categories  # Also those of no cell here, so that a subset reads a name alike.
        found = _find_files(given_texts, files)
        given_texts = given_texts.where(found < 0, files[found])
    elif own_labels.dtype == bool:
        given_texts = given_texts.str.capitalize()
    elif is_numeric(own_labels):
        if given_texts.str.fullmatch(_DECIMAL_COMMA).any():
            separator = ";"  # Then a point may mark thousands, whatever lies between the fields.
        given_texts = pd.Index([_read_number(text, separator) for text in given_texts], dtype=object)
    shared = pd.factorize(own_texts.append(given_texts))[0]
    return Codes(recode(own_codes, shared[: len(own_texts)]), recode(given_codes, shared[len(own_texts) :]))


def _compare_barcodes(selection: Selection, given: pd.Series, *, ignore: str = "") -> Codes:
    """Do as `_compare` for the cells' barcodes, less the suffix `ignore`. They are read in slices."""
    if selection.catalog is None:
        return _compare(pd.Series(selection.barcodes()), given)
    given_codes, given_labels = _factorize(given)
    numbering = Numbering([len(selection), len(given_labels)])

    def number(labels: pd.Index) -> Array:
        return numbering.add(np.array([text.removesuffix(ignore) for text in _as_text(labels)], dtype=object))

    rows = recode(given_codes, number(given_labels))
    return Codes(np.concatenate([np.empty(0, np.int8), *map(number, selection.barcode_slices())]), rows)


def _factorize(key: pd.Series) -> tuple[Array, pd.Index]:
    if key.dtype == "category":
        used = without_unused(key.array)
        return used.codes, pd.Index(np.asarray(used.categories))
    codes, labels = pd.factorize(unbox(key))
    return codes, pd.Index(np.asarray(labels))


def _as_text(labels: pd.Index) -> pd.Index:
    """Spell labels so that 1, 1.0 and "1" are one key, as are 0.1 in float32 and in float64."""
    if labels.dtype.kind == "f":
        return pd.Index([_respell_number(text) for text in labels.to_numpy().astype(str)], dtype=object)
    return pd.Index([plain_text(label).strip() for label in labels.tolist()], dtype=object)


def _require_exact(*sides: pd.Index) -> None:
    floats = [labels for labels in sides if labels.dtype.kind == "f"]
    if len(floats) != 1:
        return
    if large := [key for key in floats[0] if LAST_EXACT_FLOAT64 <= abs(key) < np.inf]:
        raise ValueError(
            f"The key {large[0]} is a float that is too large to tell neighbouring integers apart. Store or "
            'read the keys as integers or as text, as with dtype="Int64" in pandas.'
        )


def _read_number(text: str, separator: str | None) -> str:
    """Do as `_respell_number` for a table's key, which may have a decimal comma."""
    if has_unclear_mark(text, separator):
        raise ValueError(
            f"In the table's key {text!r}, the {text[-4]!r} may mark decimals or thousands. Read the "
            "table with pandas.read_csv(decimal=..., thousands=...), and join the DataFrame."
        )
    return _respell_number(text.replace(",", "."))


def _respell_number(text: str) -> str:
    if not _NUMBER.fullmatch(text):
        return text.lower()  # R writes Inf.
    number = Decimal(text)
    return str(int(number) if number == number.to_integral_value() else float(number))


def _find_files(spellings: pd.Index, labels: pd.Index) -> Array:
    """Return for each name of a file the position of the `source=` path that it stands for, or -1.

    A whole path is tried first, then the end of a path with or without its extension, then a folder on the
    way. A path that disagrees about a folder matches nothing: it may be another sample's file of that name.
    """
    by_path, by_end, by_folder = (defaultdict[str, set[int]](set) for _ in range(3))
    for number, label in enumerate(labels):
        by_path[label].add(number)
        for path in label.split(" + "):  # A dict of modalities is labelled with all its files.
            by_path[path].add(number)
            parts = path.partition("?")[0].split("/")
            stem = _EXTENSION.sub("", parts[-1])
            for last in (parts[-1], stem, _AFTER_SAMPLE.sub("", stem)):
                for end in _ends([*parts[:-1], last]):
                    by_end[end].add(number)
            for depth in range(2, len(parts)):
                for end in _ends(parts[:depth]):
                    by_folder[end].add(number)

    paths = [spelling.replace("\\", "/").rstrip("/") for spelling in spellings]
    ends = [_LEADING_DOTS.sub("", path) for path in paths]
    found = [
        by_path[spelling] or by_path[Location(path).name] or by_end[end]
        for spelling, path, end in zip(spellings, paths, ends, strict=True)
    ]
    named = set().union(*found)
    for position, (spelling, end) in enumerate(zip(spellings, ends, strict=True)):
        if not found[position] and not by_folder[end] <= named:
            found[position] = by_folder[end]
        if len(found[position]) > 1:
            candidates = labels[sorted(found[position])]
            raise ValueError(
                f"The table's {shown(spelling)!r} could be any of {listing(candidates, 3)}. "
                'Write more of the path, or name the items when you open them: source={"file": labels}.'
            )
    return np.array([min(numbers, default=-1) for numbers in found], np.int64)


def _ends(parts: list[str]) -> Iterator[str]:
    return ("/".join(parts[start:]) for start in range(len(parts)))
