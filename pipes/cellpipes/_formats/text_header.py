"""Find a text table's separator and its header, below any title, comments or Excel's `sep=`.

`csv.Sniffer` knows none of those, nor the header that R writes one field short.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# How R, pandas and Excel write a missing number. "None" is not among them: it is a usual dose or treatment.
MISSING_NUMBERS = ["NA", "NaN", "nan", "<NA>", "N/A", "n/a", "#N/A", "NULL", "null"]
COMMENT = re.compile(r'"?(#|sep=)')
NUCLEOTIDES = re.compile(r"[ACGT]{8,}")
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?")

_EXCEL_SEPARATOR = re.compile(r'"?sep=([^"\n])')
_QUOTED = re.compile(r'"[^"]*"')
_SEPARATOR = re.compile("[,;]")
# These show what a table is like, and a table of counts may have a million columns.
_MOST_LINES, _MOST_CHARACTERS, _MOST_COLUMNS = 300, 1 << 20, 50
_LEAST_LINES = 20


class Head(NamedTuple):
    separator: str
    # The line that names the columns if any does, counted from 0, and its fields.
    line: int
    header: list[str]
    # The first rows below it.
    rows: list[list[str]]
    # Whether the supposed header is a row like the others.
    is_headless: bool


def is_blank(line: str) -> bool:
    return not line.lstrip(' \t\n,;"\N{NO-BREAK SPACE}')


def split_line(line: str, separator: str) -> list[str]:
    if '"' in line:
        fields = next(csv.reader([line.strip(" \n")], delimiter=separator, skipinitialspace=True))
    else:
        fields = line.split(None if separator == " " else separator)
    return [field.strip() for field in fields]


def read_head(lines: Iterable[str], titles: re.Pattern[str]) -> Head | None:
    """Look at a table's first lines; None if all are blank. `titles` fits names that its header may have."""
    texts, numbers, size = [], [], 0
    for number, line in enumerate(lines):
        if not is_blank(line):
            texts.append(line)
            numbers.append(number)
            size += len(line)
        if len(texts) >= (_MOST_LINES if size < _MOST_CHARACTERS else _LEAST_LINES):
            break
    if not texts:
        return None
    # Only what comes first can be a comment. Further down, a barcode may start with "#".
    body = list(itertools.dropwhile(COMMENT.match, texts)) or texts
    # The later half is surely below any title.
    n_sure = (len(body) + 1) // 2
    told = _EXCEL_SEPARATOR.match(texts[0])
    separator = told[1] if told else _find_separator(body, n_sure)
    rows = [split_line(text, separator) for text in texts]
    place, is_headless = _find_header(rows, rows[-n_sure:], titles)
    return Head(separator, numbers[place], rows[place], rows[place + 1 :], is_headless)


def without_hash(header: list[str], titles: re.Pattern[str]) -> list[str]:
    """Take off the "#" that hides a header from other programs, but not that of "# genes"."""
    bare = header[0].lstrip("# ")
    return [bare, *header[1:]] if not bare or titles.fullmatch(bare) else header


def _find_separator(lines: list[str], n_sure: int) -> str:
    """A tab is no part of a field. Else the first mark counts: later fields may be "size, µm" or "0,5"."""
    bare = [_QUOTED.sub("", line) for line in lines]
    firsts = (
        "\t" if "\t" in line else found[0] if (found := _SEPARATOR.search(line)) else " "
        for line in bare[-n_sure:]
    )
    first = Counter(firsts).most_common(1)[0][0]
    # The first field may have a decimal comma too, which the header then lacks.
    if first == "," and sum(";" in line for line in bare) > sum("," in line for line in bare):
        return ";"
    return first


def _find_header(rows: list[list[str]], sure: list[list[str]], titles: re.Pattern[str]) -> tuple[int, bool]:
    """Return the header's place among `rows`, and whether it looks like data. `sure` are rows of data."""
    width = max(map(len, sure))
    filled = [
        column
        for column in {*range(1, min(width, _MOST_COLUMNS)), width - 1} - {0}
        if 2 * sum(any(row[column : column + 1]) for row in sure) > len(sure)
    ]

    def fits(row: list[str]) -> bool:
        is_full = all(any(row[column : column + 1]) for column in filled)
        return is_full and not any(row[width:]) and (width == 1 or any(row[1:]))

    def verdict(place: int) -> bool | None:
        return _is_header(without_hash(rows[place], titles), rows[place + 1 :], titles)

    plain = [place for place, row in enumerate(rows) if not COMMENT.match(row[0])]
    first_full = next((place for place in plain if fits(rows[place])), len(rows))
    if first_full < len(rows) and verdict(first_full):
        return first_full, False
    # Without such a sign, what stands above may be the header itself: R's short one, or one after a "#".
    above = [place for place in plain if place < first_full]
    if short := [place for place in above if len(rows[place]) == width - 1 and all(rows[place])]:
        return short[-1], False
    for place in range(first_full):
        if place not in plain and fits(rows[place]) and verdict(place):
            return place, False
    place = next((place for place in plain if any(rows[place][1:])), min(plain, default=0))
    return place, verdict(place) is False


def _is_header(row: list[str], below: list[list[str]], titles: re.Pattern[str]) -> bool | None:
    """Return whether a row names the columns below it or is like their values, or None if nothing shows."""
    signs: list[bool | None] = []
    for number, field in enumerate(row[:_MOST_COLUMNS]):
        column = [other[number] for other in below if any(other[number : number + 1])]
        values = [value for value in column if value != field and value not in MISSING_NUMBERS]
        if titles.fullmatch(field) and (not number or len(set(values)) == len(values)):
            return True
        signs.append(False if field in column else _is_title(field, values))
    if not row[0]:  # pandas and R leave the row labels unnamed.
        return True
    if signs[0] is not None:
        return signs[0]
    return True if True in signs else False if False in signs else None


def _is_title(field: str, values: Sequence[str]) -> bool | None:
    """Do as `_is_header` for one column: a word above numbers or ids is a title, and one of them is not."""
    if not field or not values or field in MISSING_NUMBERS:
        return None
    own, shapes = _shape(field), set(map(_shape, values))
    if own in shapes:
        return False
    return True if shapes == {"0"} or ("0" not in own and all("0" in each for each in shapes)) else None


def _shape(field: str) -> str:
    """Return what the values of a column tend to share: the field with a 0 for each number or barcode."""
    return "0" if NUMBER.fullmatch(field) else re.sub(r"\d+", "0", NUCLEOTIDES.sub("N0", field))
