"""The one reader of delimited text, as editors, spreadsheets, R and pandas save it.

A table has a header, and a list, such as that of a matrix's barcodes, need not. All fields are read as text.
`typed` then decides whether a column holds numbers, bools or labels, so that no label is lost.
"""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from cellpipes._errors import listing, reading, warn
from cellpipes._formats.text_header import (
    COMMENT,
    MISSING_NUMBERS,
    is_blank,
    read_head,
    split_line,
    without_hash,
)
from cellpipes._imports import pd
from cellpipes._io.location import Location

TextRows: TypeAlias = list[list[str]]

# The name of the column of row labels, which pandas and R save with none.
ROW_LABELS = ""
# What pandas and readr call that column when they read it back.
NAMES_FOR_NO_NAME = {"Unnamed: 0", "...1"}
# The label of the row that a spreadsheet adds below a table.
TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)

# Tried in turn, after any byte order mark. Detectors that go by statistics misread a lone Greek letter.
_ENCODINGS = ["utf-8", "cp1252"]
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
# Text copied from a web page or a PDF has these.
_HIDDEN_SPACES = str.maketrans("\xa0\u2007\u2009\u202f", "    ", "\u200b\ufeff")
_SPACES = " \t\N{NO-BREAK SPACE}"
# This many rows tell how many fields a table has.
_HEAD_ROWS = 1000
_NEEDS_QUOTES = "The header must name each column, and a field that holds the separator needs quotes."
_USE_PANDAS = "Read the file with pandas.read_csv, and join the DataFrame."


def read_text(location: Location) -> str:
    """Return the text of a plain or gzipped file, with newlines alone at the ends of its lines."""
    from bs4 import UnicodeDammit  # Here, so that `import cellpipes` does not wait for it.

    with reading(location.name), location.open_decompressed() as file:
        # Given no bytes, it would log that it could not decode them.
        text = UnicodeDammit(file.read() or b"\n", user_encodings=_ENCODINGS).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")  # DOS ends a file with Ctrl-Z.


@contextmanager
def open_lines(location: Location) -> Iterator[Iterator[str]]:
    """Open text that may be too long to read whole. It is UTF-8, unless a byte order mark says otherwise."""
    from bs4.dammit import EncodingDetector

    with reading(location.name), location.open_decompressed() as file:
        encoding = EncodingDetector.strip_byte_order_mark(file.peek(4))[1]  # type: ignore[attr-defined]
        with io.TextIOWrapper(file, encoding or "utf-8", "replace") as lines:  # type: ignore[type-var]
            yield (line.strip("\ufeff\x1a") for line in lines)


def plain_text(label: object) -> str:
    """Return a label without what cannot be seen: odd spaces, separate accents, or that it is bytes."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    if text.startswith("b'") and text.endswith("'"):  # As pandas saves bytes.
        text = text[2:-1]
    return text if text.isascii() else unicodedata.normalize("NFC", text.translate(_HIDDEN_SPACES))


def read_rows(text: str, titles: re.Pattern[str]) -> tuple[list[str], dict[int, list[str]], str]:
    """Return the header, the rows by their lines' numbers, and the separator, for a table such as BED.

    It has a header only if a field of that fits `titles`. Comments and totals are dropped, wherever they are.
    """
    lines = plain_text(text).split("\n")
    if (head := read_head(lines, titles)) is None:
        return [], {}, ""
    header = without_hash(head.header, titles) if not head.is_headless else []
    header, start = (header, head.line + 1) if any(map(titles.fullmatch, header)) else ([], 0)
    rows = {
        number: split_line(line, head.separator)
        for number, line in enumerate(lines[start:], start + 1)
        if not (is_blank(line) or COMMENT.match(line))
    }
    rows = {number: row for number, row in rows.items() if not TOTAL.fullmatch(row[0])}
    return header, rows, head.separator


def read_list(location: Location, other_separators: str = "") -> TextRows:
    """Return the rows of a list. Its separator is a tab, unless every line shows that it is another."""
    text = read_text(location)
    lines = [line for line in io.StringIO(text) if not line.isspace()]
    separator = "\t" if "\t" in text else _separator_of_list(lines, other_separators)
    rows = list(filter(any, _split(lines, separator, location.name)))
    # A row number, an id, a name and a type make four fields.
    if separator == " " and '"' not in text and max(map(len, rows)) > 4:
        raise ValueError(
            f"{location.name} has spaces between its fields and no quotes, so it is unclear where a field "
            "such as Gene Expression ends. Save it with tabs."
        )
    return rows


def read_table(
    location: Location, keys: re.Pattern[str], counts: tuple[str, ...] = ()
) -> tuple[pd.DataFrame, str]:
    """Return a table of text, in which an empty field is missing, and its separator.

    `keys` fits the titles of its key columns, which help to find the header. A column whose title ends in one
    of `counts` is read as integers if it has nothing else, which is faster.
    """
    text, name = read_text(location), location.name
    file = io.BytesIO(text.encode())
    head = None if "\0" in text else read_head(map(bytes.decode, file), keys)
    if head is None or max(map(len, [head.header, *head.rows])) < 2:
        raise ValueError(
            f"{name} is not text with commas, semicolons or tabs between its fields. Save it as CSV or TSV, "
            "with at least two columns."
        )
    if head.is_headless:
        raise ValueError(
            f"The first row of {name}, {listing(head.header, 8)}, is like those below it, so it is not a "
            "header. Add a line that names the columns, or join pandas.read_csv(header=None, names=...)."
        )
    separator = head.separator
    file.seek(0)
    rows = _split(map(bytes.decode, itertools.islice(file, head.line, None)), separator, name)
    header = without_hash(list(map(plain_text, next(rows))), keys)
    if head.rows and _is_row_of_types(head.rows[0]):
        next(filter(any, rows))
    start = file.tell()
    # pandas passes over a misplaced quote, and may then join two rows, so the csv module checks all quotes.
    shapes = {(len(row), any(row)) for row in itertools.islice(rows, None if '"' in text else _HEAD_ROWS)}
    if not (widths := {width for width, has_values in shapes if has_values}):
        raise ValueError(f"{name} has no rows below its header.")
    is_short = widths == {len(header) + 1}  # R's write.table leaves the row labels out of the header.
    titles = [ROW_LABELS, *header] if is_short else header
    titles = titles + [""] * (max(shapes)[0] - len(titles))
    body = _read_fields(
        file.getvalue()[start:], separator, [title.endswith(counts) for title in titles], name
    )
    if separator == " " and (len(widths) > 1 or body.isna().any(axis=None)):
        raise ValueError(
            f"{name} has spaces between its fields, and more fields in some rows than in others, so their "
            "columns are unclear. Save it with commas or tabs."
        )
    if is_short and body[len(header)].isna().all():
        raise ValueError(
            f"Each row of {name} has an empty field more than the header, {listing(header, 8)}, so it is "
            "unclear which columns that names. Give the header as many fields as the rows."
        )
    for number in (number for number, title in enumerate(titles) if not title):
        if (row := body[number].first_valid_index()) is None:
            del body[number]
        elif number != body.columns[0]:
            raise ValueError(
                f"Column {number + 1} of {name} has no name in the header, {listing(filter(None, header), 8)}"
                f", but has a value in the row {listing(body.loc[row].dropna(), 8)}. {_NEEDS_QUOTES}"
            )
    frame = with_names(body, [titles[number] for number in body.columns], name)
    if text.startswith('"') and '"NA"' not in text:
        # R quotes labels, and writes a bare NA for a missing one.
        for title, column in frame.items():
            labels = column.mask(column == "NA")
            if (row := labels.first_valid_index()) is not None and f'"{labels[row]}"' in text:
                frame[title] = labels
    return frame, separator


def _is_row_of_types(row: list[str]) -> bool:
    """Return whether this is the second line of Single Cell Portal's header."""
    return row[0].upper() == "TYPE" and {field.lower() for field in row[1:]} <= {"group", "numeric", ""}


def _split(lines: Iterable[str], separator: str, name: str) -> Iterator[list[str]]:
    """Yield the rows, with no spaces around their fields."""
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True):
            yield list(map(str.strip, row))
    except csv.Error as error:
        raise ValueError(f"{name} is not valid CSV or TSV: {error}. Check its quotes.") from error


def _read_fields(rows: bytes, separator: str, are_counts: list[bool], name: str) -> pd.DataFrame:
    """Split with pandas' parser, for speed. Empty rows are dropped, and an empty field is NaN."""
    try:
        fields = pd.read_csv(
            io.BytesIO(rows),
            sep=separator,
            names=range(len(are_counts)),
            dtype={number: object for number, is_count in enumerate(are_counts) if not is_count},
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,  # In parts, a row that is too long may be cut short.
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{name} is not valid CSV or TSV: {str(error).strip()}. {_NEEDS_QUOTES}") from error
    if (fields.dtypes[are_counts] != np.int64).any():
        return _read_fields(rows, separator, [False] * len(are_counts), name)
    if any(space.encode() in rows for space in _SPACES if space != separator):
        for number in fields.select_dtypes(object):
            codes, texts = pd.factorize(fields[number].to_numpy())
            stripped = np.array([*(text.strip() or np.nan for text in texts), np.nan], object)
            fields[number] = pd.Series(stripped[codes], dtype=object)
    empty = fields[fields[0].isna()].isna().all(axis="columns")
    return fields.drop(empty.index[empty]).reset_index(drop=True) if empty.any() else fields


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


def with_names(frame: pd.DataFrame, names: list[str], name: str) -> pd.DataFrame:
    titles = pd.Index([ROW_LABELS if title in NAMES_FOR_NO_NAME else title for title in names])
    if titles.has_duplicates:
        raise ValueError(f"Two columns of {name} are named {titles[titles.duplicated()][0]!r}. Rename one.")
    frame = frame.copy(deep=False)
    frame.columns = titles
    return frame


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
    if column.dtype != object:
        return column
    where = f"The column {column.name!r} of {table_name}"
    codes, distinct = pd.factorize(column.to_numpy())
    texts = pd.Series(distinct, dtype=object)
    words = texts[texts.isin(MISSING_NUMBERS)]
    texts = texts.drop(words.index)
    if (values := _parse(texts, separator, where)) is not None:
        if values.dtype.kind != "f" and (len(words) or (codes < 0).any()):
            values = values.convert_dtypes()
        return pd.Series(values.reindex(range(len(distinct))).array.take(codes, allow_fill=True))
    if refuse_unclear and len(words):
        raise ValueError(
            f"{where} has {listing(words)} in {column.isin(words).sum()} rows, which may be a label or a "
            f"missing value. {_USE_PANDAS} It takes that as missing, unless keep_default_na=False."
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
    if all(text.lower() in ("true", "false") for text in texts):
        return texts.str.lower() == "true"
    if all(map(re.compile(_INTEGER).fullmatch, texts.tolist())):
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
