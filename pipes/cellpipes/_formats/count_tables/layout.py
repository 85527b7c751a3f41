"""What a table's first lines show: whether it holds counts, in which columns, and which axis is the cells."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from cellpipes._errors import listing
from cellpipes._formats.text_header import MISSING_NUMBERS, NUCLEOTIDES, NUMBER, Head, without_hash
from cellpipes._formats.text_tables import NAMES_FOR_NO_NAME, ROW_LABELS, has_unclear_mark, plain_text

_CELLS = re.compile(r"(cell[ ._]?)?barcodes?|cells?([ ._]?(id|index|name))?|entity_?id|fov", re.IGNORECASE)
_FEATURES = re.compile(r"(genes?|features?|peaks?)([ ._]?(id|name|symbol)s?)?|symbol", re.IGNORECASE)
AXIS_TITLE = re.compile(f"{_CELLS.pattern}|{_FEATURES.pattern}", re.IGNORECASE)
# Columns of numbers that describe a row: ids, positions, conditions, stains, and what Seurat and scanpy add.
_OF_FEATURES = re.compile(
    rf"{AXIS_TITLE.pattern}|id|index|name|entrez(_?gene)?([ ._]?id)?|chr|start|end|length", re.IGNORECASE
)
OF_CELLS = re.compile(
    rf"{_OF_FEATURES.pattern}|(slide|sample|batch|donor|plate|well|replicate)([ ._]?id)?"
    r"|age|sex|day|time(point)?|stage|dose|area|volume|[xyz]_centroid|center_[xyz]|(?-i:Mean|Max)\.\D.*"
    r"|n_?(count|feature|gene|umi)s?(_.*)?|(percent|pct|total)[._].*|(\w+[._])?clusters?|\w+_snn_res.*"
    r"|(leiden|louvain).*|(umap|tsne)[_-]?\d",
    re.IGNORECASE,
)
# Barcodes may have been replaced by numbers.
_BARCODE = re.compile(rf"{NUCLEOTIDES.pattern}|^(?i:cell|barcode)[ ._-]?\d+$")
_ENSEMBL = re.compile(r"ENS[A-Z]*[GT]\d{11}")
# Most genes and cells have a digit or only capitals. So do the columns of an embedding, and of one-hot codes.
_LIKE_A_NAME = re.compile(r".*\d.*|[^a-z]{2,}")
_CAPITAL_OR_DIGIT = re.compile(r"[A-Z\d]")
_DIMENSION = re.compile(
    r"(x_\w+?|pca?|lsi|dim|latent|topic|factor|cluster|class|score|[vxz])?[ ._-]?\d{1,3}", re.IGNORECASE
)
_WORD = re.compile(r"(?!#|[-+]?inf).*[^\W\d].*", re.IGNORECASE)


class Layout(NamedTuple):
    separator: str
    # The line below the header, counted from 0.
    start: int
    # One for each field of a row.
    titles: list[str]
    # The columns of counts, and those that name or describe the rows. Any other is empty.
    values: list[int]
    labels: list[int]

    @property
    def names(self) -> list[str]:
        return [self.titles[column] for column in self.values]


def find_layout(head: Head, told: Collection[str], rows: str = "cells") -> Layout:
    """Sort the columns into counts and labels. `told` are titles of labels."""
    # Where the columns are cells, one may well be named "total_1" or "Leiden_A01".
    of_rows = OF_CELLS if rows == "cells" else _OF_FEATURES
    header = without_hash(list(map(plain_text, head.header)), AXIS_TITLE)
    n_named = max((column + 1 for column, title in enumerate(header) if title), default=0)
    # R's write.table leaves the row labels out of the header.
    is_short = len(head.rows[0]) > len(header) and any(head.rows[0][n_named:])
    header = [ROW_LABELS] * is_short + header[:n_named]
    titles = [ROW_LABELS if title in NAMES_FOR_NO_NAME else title for title in header]
    titles += [""] * (len(head.rows[0]) - len(titles))
    words = {
        field
        for field in set(chain.from_iterable(head.rows)).difference(MISSING_NUMBERS)
        if _WORD.fullmatch(field) and not NUMBER.fullmatch(field)
    }
    n_words = Counter(column for row in head.rows for column, field in enumerate(row) if field in words)
    values, labels = [], []
    for column, title in enumerate(titles):
        is_known = title in told or of_rows.fullmatch(title)
        if 2 * n_words[column] > len(head.rows) or is_known or not (title or column):
            labels.append(column)
        elif title:
            values.append(column)
    return Layout(head.separator, head.line + 1, titles, values, labels)


def check_columns(layout: Layout, head: Head, name: str) -> None:
    """Refuse values that have no title, and a first column that could be ids as well as counts."""
    for column, title in enumerate(layout.titles):
        if column and not title and any(any(row[column : column + 1]) for row in head.rows):
            raise ValueError(f"Column {column + 1} of {name} has values, but no name in the header.")
    first = [row[0] for row in head.rows]
    if layout.values[0] == 0 and len(set(first)) == len(first):
        raise ValueError(
            f"The first column of {name}, {layout.titles[0]!r}, has numbers that do not repeat, such as "
            f"{listing(first[:3])}, so it may hold ids or counts. If they are ids, name it 'cell' or 'gene'. "
            "If not, put a column of names before it."
        )


def unlike_counts(layout: Layout, head: Head) -> list[str]:
    """Return the columns of numbers at either end that lack something which all between them have."""
    names, fields = layout.names, set(chain.from_iterable(head.rows))
    fractions = {field for field in fields if read_number(field, layout.separator) % 1 > 0}
    rows = (row for row in head.rows if not fractions.isdisjoint(row))
    inexact = {column for row in rows for column, field in enumerate(row) if field in fractions}
    odd = np.zeros(len(names), bool)
    for has_it in (
        [column not in inexact for column in layout.values],
        *(
            [bool(test(name)) for name in names]
            for test in (_BARCODE.search, _LIKE_A_NAME.fullmatch, _CAPITAL_OR_DIGIT.search)
        ),
    ):
        usual = np.flatnonzero(has_it)
        if 2 * len(usual) > len(names) and usual[-1] - usual[0] + 1 == len(usual):
            odd |= np.logical_not(has_it)
    return list(compress(names, odd))


def read_number(text: str, separator: str) -> float:
    """Return NaN for anything but a plain number."""
    if NUMBER.fullmatch(text) and not has_unclear_mark(text, separator):
        with suppress(ValueError):
            return float(text.replace(",", ".") if separator == ";" else text)
    return np.nan


def holds_counts(layout: Layout, head: Head) -> bool:
    """Return whether this is unlike a table of labels, coordinates or scores, which has barcodes too."""
    names = layout.names
    n_alike = sum(bool(_LIKE_A_NAME.fullmatch(name) and not _DIMENSION.fullmatch(name)) for name in names)
    fields = {row[column] for row in head.rows for column in layout.values if column < len(row)}
    has_negatives = any(field.startswith("-") and NUMBER.fullmatch(field) for field in fields)
    return len(names) > max(2, len(layout.labels)) and 2 * n_alike > len(names) and not has_negatives


def find_rows(layout: Layout, head: Head) -> str | None:
    """Return "cells" or "features", or None if nothing shows what the rows are or the signs disagree."""
    across = layout.names[: len(head.rows) + 100]
    down = [[row[column] for row in head.rows if column < len(row)] for column in layout.labels]
    titles = [layout.titles[column] for column in layout.labels]

    def are(pattern: re.Pattern[str], *lists: list[str]) -> bool:
        return any(2 * sum(bool(pattern.search(name)) for name in names) > len(names) for names in lists)

    # A table that was transposed may keep its first title, so the names count first.
    for of_cells, of_features in (
        (are(_BARCODE, *down) or are(_ENSEMBL, across), are(_BARCODE, across) or are(_ENSEMBL, *down)),
        (any(name.startswith("Blank-") for name in layout.names), False),  # MERSCOPE's controls.
        (any(map(_CELLS.fullmatch, titles)), any(map(_FEATURES.fullmatch, titles))),
    ):
        if of_cells != of_features:
            return "cells" if of_cells else "features"
    return None
