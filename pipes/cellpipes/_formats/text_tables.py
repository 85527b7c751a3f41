"""The one reader of delimited text, as editors, spreadsheets, R and pandas save it.

A table has a header, and a list, such as that of a matrix's barcodes, need not. All fields are read as text.
`typed` then decides whether a column holds numbers, bools or labels, so that no label is lost.
"""

from __future__ import annotations

import csv
import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from cellpipes._errors import listing, reading, warn
from cellpipes._imports import pd
from cellpipes._io.location import Location

TextRows: TypeAlias = list[list[str]]

# The name of the column of row labels, which pandas and R save with none.
ROW_LABELS = ""
# What pandas and readr call that column when they read it back.
NAMES_FOR_NO_NAME = {"Unnamed: 0", "...1"}
# How R, pandas and Excel write a missing number. "None" is not among them: it is a usual dose or treatment.
MISSING_NUMBERS = ["NA", "NaN", "nan", "<NA>", "N/A", "n/a", "#N/A", "NULL", "null"]

# Tried in turn, after any byte order mark. Detectors that go by statistics misread a lone Greek letter.
_ENCODINGS = ["utf-8", "cp1252"]
# The first separator outside quotes counts: later titles may hold another, as "size, µm" does in a TSV file.
_LINE_OF_FIELDS = re.compile(r'^(?:"[^"\n]*"|[^,;\t\n])*+(?P<separator>[,;\t]).*', re.MULTILINE)
# A row number or a quoted field, and then the separator that pandas or R uses unless told otherwise.
_FIRST_FIELD = re.compile(r'(\d+|"[^"]*")([,; ])')
# No leading zero, as in the sample "01", and at most the 18 digits that always fit int64.
_INTEGER = r"[-+]?(?:0|[1-9][0-9]{0,17})"
# An exponent needs a sign or a fraction before it, since "1E5" is a plate's well or a clone.
_NUMBER = rf"{_INTEGER}(?:[eE][-+][0-9]+)?|(?:{_INTEGER}|[-+]?)\.[0-9]+(?:[eE][-+]?[0-9]+)?|[-+]?[iI]nf"
# Numbers as spreadsheets show them too: with a unit, grouped digits or brackets.
_LIKE_A_NUMBER = r"\W{0,2}\d[\d.,'\s]*(?:[eE][-+]?\d+)?(?:\W{1,2}|\s\w{1,3})?"
# The mark may be that of decimals or of thousands.
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(?P<mark>[.,])[0-9]{3}")
_USE_PANDAS = "Read the file with pandas.read_csv, and join the DataFrame."


def read_text(location: Location) -> str:
    """Return the text of a plain or gzipped file, with newlines alone at the ends of its lines."""
    from bs4 import UnicodeDammit  # Here, so that `import cellpipes` does not wait for it.

    with reading(location.name), location.open_decompressed() as file:
        text = UnicodeDammit(file.read(), user_encodings=_ENCODINGS).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")  # DOS ends a file with Ctrl-Z.


def read_list(location: Location, other_separators: str = "") -> TextRows:
    """Return the rows of a list. Its separator is a tab, unless every line shows that it is another."""
    text = read_text(location)
    lines = [line for line in io.StringIO(text) if not line.isspace()]
    separator = "\t" if "\t" in text else _separator_of_list(lines, other_separators)
    rows = list(_split(lines, separator, location.name))
    # A row number, an id, a name and a type make four fields.
    if separator == " " and '"' not in text and max(map(len, rows)) > 4:
        raise ValueError(
            f"{location.name} has spaces between its fields and no quotes, so it is unclear where a field "
            "such as Gene Expression ends. Save it with tabs."
        )
    return rows


def read_table(location: Location) -> tuple[pd.DataFrame, str]:
    """Return a table of text, in which an empty field is missing, and its separator."""
    text, name = read_text(location), location.name
    line = _LINE_OF_FIELDS.search(text)
    if line is None or "\0" in line[0]:
        raise ValueError(
            f"{name} is not text with commas, semicolons or tabs between its fields. Save it as CSV or TSV, "
            "with at least two columns."
        )
    # Most fields repeat, and one string for each would take several times the memory.
    rows = (tuple(map(sys.intern, row)) for row in _split(io.StringIO(text), line["separator"], name))
    frame = _apply_header(pd.DataFrame(dict(enumerate(itertools.zip_longest(*rows))), dtype=object), name)
    if text.startswith('"') and '"NA"' not in text:
        # R quotes labels, and writes a bare NA for a missing one.
        for title, column in frame.items():
            labels = column.mask(column == "NA")
            if (row := labels.first_valid_index()) is not None and f'"{labels[row]}"' in text:
                frame[title] = labels
    return frame, line["separator"]


def _split(lines: Iterable[str], separator: str, name: str) -> Iterator[list[str]]:
    """Yield the rows that are not empty, with no spaces around their fields."""
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True):
            if any(fields := list(map(str.strip, row))):
                yield fields
    except csv.Error as error:
        raise ValueError(f"{name} is not valid CSV or TSV: {error}. Check its quotes.") from error


def _separator_of_list(lines: list[str], others: str) -> str:
    """Return the separator of text with no tab.

    `csv.Sniffer` would split barcodes such as "10,20" and "day 1 A", which must stay whole.
    """
    if fitting := [mark for mark in others if all(mark in line for line in lines)]:
        return fitting[0]
    body = lines[1:] or lines
    if not body or not all(map(_FIRST_FIELD.match, body)):
        return "\t"
    firsts, marks = zip(*(found.groups() for found in map(_FIRST_FIELD.match, body) if found), strict=True)
    return str(marks[0]) if len(set(marks)) == 1 and len(set(firsts)) == len(body) else "\t"


def _apply_header(fields: pd.DataFrame, name: str) -> pd.DataFrame:
    if len(fields) < 2:
        raise ValueError(f"{name} has no rows below its header.")
    header, body = fields.iloc[0].dropna().tolist(), fields.iloc[1:].reset_index(drop=True)
    is_filled = body.notna() & (body != "")
    if len(header) + 1 == body.shape[1] and body.iloc[:, -1].notna().all():
        if not is_filled.iloc[:, -1].any():
            raise ValueError(
                f"Each row of {name} has an empty field more than the header, {listing(header, 8)}, so it "
                "is unclear which columns that names. Give the header as many fields as the rows."
            )
        header = [ROW_LABELS, *header]  # R's write.table leaves the row labels out of the header.
    header += [""] * (body.shape[1] - len(header))
    kept = [number for number, title in enumerate(header) if title or is_filled[number].any()]
    for number in kept[1:]:
        if not header[number]:
            row = body[is_filled[number]].iloc[0].dropna()
            raise ValueError(
                f"Column {number + 1} of {name} has no name in the header, {listing(filter(None, header), 8)}"
                f", but has a value in the row {listing(row, 8)}. The header must be the first line, and a "
                "field that holds the separator needs quotes."
            )
    return with_names(body.where(is_filled)[kept], [header[number] for number in kept], name)


def with_names(frame: pd.DataFrame, names: list[str], name: str) -> pd.DataFrame:
    titles = pd.Index([ROW_LABELS if title in NAMES_FOR_NO_NAME else title for title in names])
    if titles.has_duplicates:
        raise ValueError(f"Two columns of {name} are named {titles[titles.duplicated()][0]!r}. Rename one.")
    return frame.set_axis(titles, axis="columns")


def has_unclear_mark(number: str, separator: str | None) -> bool:
    """Return whether a number may have a mark for thousands, as 1,000 may, or 1.000 between semicolons."""
    # Excel and R write semicolons where the comma is the decimal mark.
    grouped = _GROUPED.fullmatch(number)
    return grouped is not None and grouped["mark"] == ("." if separator == ";" else ",")


def typed(column: pd.Series, separator: str, table_name: str, *, refuse_unclear: bool) -> pd.Series:
    """Return a column of text as numbers or bools if all of it is, and otherwise as it is.

    `refuse_unclear` is for a table that the user can read with pandas instead. It refuses labels that may be
    meant as numbers or as missing values, since batches would hold them as codes.
    """
    where = f"The column {column.name!r} of {table_name}"
    is_word = column.isin(MISSING_NUMBERS)
    codes, distinct = pd.factorize(column.mask(is_word))
    texts = pd.Series(distinct, dtype=object)
    if (values := _parse(texts, separator, where)) is not None:
        if values.dtype.kind != "f" and (codes < 0).any():
            values = values.convert_dtypes()
        return pd.Series(values.array.take(codes, allow_fill=True))
    if refuse_unclear and is_word.any():
        raise ValueError(
            f"{where} has {listing(column[is_word].unique())} in {is_word.sum()} rows, which may be a label "
            f"or a missing value. {_USE_PANDAS} It takes that as missing, unless keep_default_na=False."
        )
    are_ids = texts.str.fullmatch("[0-9]+").all()
    if 2 * texts.str.fullmatch(_LIKE_A_NUMBER).sum() > len(texts) and not are_ids:
        odd = texts[~_with_points(texts, separator).str.fullmatch(_NUMBER)]
        if refuse_unclear and 0 < len(odd) < len(texts):
            raise ValueError(
                f"{where} has numbers, but also {listing(odd, 3)}, so it may hold numbers or labels. "
                f"{_USE_PANDAS} For labels, pass dtype=str. For numbers, pass thousands= or na_values=."
            )
        warn(
            f"{where} looks like numbers, but is kept as labels because of "
            f"{listing(odd if len(odd) else _equal_as_numbers(texts, separator), 3)}. For numbers, correct "
            "the file."
        )
    return column


def _with_points(texts: pd.Series, separator: str) -> pd.Series:
    """Turn decimal commas into points. They count only between semicolons, and if no text has a point."""
    has_commas = separator == ";" and not texts.str.contains(".", regex=False).any()
    return texts.str.replace(",", ".") if has_commas else texts


def _parse(texts: pd.Series, separator: str, where: str) -> pd.Series | None:
    """Return distinct texts as bools, integers or floats, or None if they are labels."""
    if texts.empty:
        return texts.astype(np.float64)
    if texts.str.lower().isin(["true", "false"]).all():
        return texts.str.lower() == "true"
    if texts.str.fullmatch(_INTEGER).all():
        return texts.astype(np.int64)
    if separator == ";" and texts.str.replace(",", ".").str.fullmatch(_NUMBER).all():
        pointed = texts[texts.str.contains(".", regex=False)]
        if len(pointed) and all(has_unclear_mark(text, separator) for text in pointed):
            raise ValueError(
                f"{where} has {pointed.iloc[0]!r} between semicolons, where the point may mark decimals or "
                "thousands. Save the table with commas or tabs between its fields, and no mark for thousands."
            )
    texts = _with_points(texts, separator)
    if not texts.str.fullmatch(_NUMBER).all() or len(_equal_as_numbers(texts, separator)):
        return None
    integers = texts[texts.str.fullmatch(_INTEGER)].astype(np.int64)
    would_round = (integers.astype(np.float64).astype(np.int64) != integers).any()
    return None if would_round else texts.astype(np.float64)


def _equal_as_numbers(texts: pd.Series, separator: str) -> pd.Series:
    """Return the fractions that only their spelling tells apart, such as the subclusters 1.1 and 1.10."""
    numbers = _with_points(texts, separator).astype(np.float64)
    return texts[numbers.duplicated(keep=False) & (numbers % 1 > 0)]
