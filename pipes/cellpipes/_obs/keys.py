"""Compare a key column of the cells with one of a table, whatever their types and spellings."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from cellpipes._catalog.codes import number_pairs, recode, without_unused
from cellpipes._catalog.encoding import LAST_EXACT_FLOAT64, is_numeric, unbox
from cellpipes._catalog.numbering import Numbering
from cellpipes._feeds.selection import Selection
from cellpipes._formats.text_tables import has_unclear_mark
from cellpipes._imports import pd
from cellpipes._obs.file_names import find_files
from cellpipes._plan.seeds import position_dtype
from cellpipes._types import Array

# Stricter than Python, which reads the subcluster 1_1 as 11.
_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,99}\.?[0-9]{0,99}|\.[0-9]{1,99})(?:[eE][-+]?[0-9]{1,3})?")
_DECIMAL_COMMA = r"[-+]?(?:0,[0-9]+|[0-9]+,(?:[0-9]{1,2}|[0-9]{4,}))"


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


def compare(
    own: pd.Series, given: pd.Series, *, are_files: bool = False, separator: str | None = None
) -> Codes:
    """Code the cells' keys and the table's, as text. `separator` is that of the table's file."""
    (own_codes, own_labels), (given_codes, given_labels) = _factorize(own), _factorize(given)
    _require_exact(own_labels, given_labels)
    own_texts, given_texts = _as_text(own_labels), _as_text(given_labels)
    if are_files:
        files = own.cat.categories  # Also those of no cell here, so that a subset reads a name alike.
        found = find_files(given_texts, files)
        given_texts = given_texts.where(found < 0, files[found])
    elif own_labels.dtype == bool:
        given_texts = given_texts.str.capitalize()
    elif is_numeric(own_labels):
        if given_texts.str.fullmatch(_DECIMAL_COMMA).any():
            separator = ";"  # Then a point may mark thousands, whatever lies between the fields.
        given_texts = pd.Index([_read_number(text, separator) for text in given_texts], dtype=object)
    shared = pd.factorize(own_texts.append(given_texts))[0]
    return Codes(recode(own_codes, shared[: len(own_texts)]), recode(given_codes, shared[len(own_texts) :]))


def compare_barcodes(selection: Selection, given: pd.Series, *, ignore: str = "") -> Codes:
    """Do as `compare` for the cells' barcodes, less the suffix `ignore`. They are read in slices."""
    if selection.catalog is None:
        return compare(pd.Series(selection.barcodes()), given)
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
    return pd.Index([str(label).strip() for label in labels.tolist()], dtype=object)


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


def other_suffix(barcodes: Iterable[pd.Series]) -> str | None:
    """Return a barcode that ends in -2, -3 and so on, as those of an aggregated run do, if there is one."""
    for values in barcodes:
        texts = values.dropna().astype(str)
        if len(found := texts[texts.str.contains(r"-(?!1\s*$)\d+\s*$")]):
            return str(found.iloc[0])
    return None
