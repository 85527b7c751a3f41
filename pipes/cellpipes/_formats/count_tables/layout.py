"""What a table's first lines show: whether it holds counts, in which columns, and which axis is the cells."""

import re
from collections import Counter
from itertools import chain
from typing import NamedTuple

from cellpipes._errors import listing
from cellpipes._formats.text_header import MISSING_NUMBERS, NUCLEOTIDES, NUMBER, Head, without_hash
from cellpipes._formats.text_tables import NAMES_FOR_NO_NAME, ROW_LABELS, plain_text

_CELLS = re.compile(r"(cell[ ._]?)?barcodes?|cells?([ ._]?(id|index|name))?|entity_?id|fov", re.IGNORECASE)
_FEATURES = re.compile(r"(genes?|features?|peaks?)([ ._]?(id|name|symbol)s?)?|symbol", re.IGNORECASE)
AXIS_TITLE = re.compile(f"{_CELLS.pattern}|{_FEATURES.pattern}", re.IGNORECASE)
# Columns of numbers that describe a row: ids, positions, stains, and what Seurat and scanpy add.
_ANNOTATION = re.compile(
    rf"{AXIS_TITLE.pattern}|id|index|name|(slide|sample|batch|donor|entrez(_?gene)?)([ ._]?id)?"
    r"|chr|start|end|length|n_?(count|feature|gene|umi)s?(_.*)?|(percent|pct|total)[._].*|(\w+[._])?clusters?"
    r"|\w+_snn_res.*|(leiden|louvain).*|(umap|tsne)[_-]?\d|[xyz]_centroid|center_[xyz]|(mean|max)\..+",
    re.IGNORECASE,
)
# Barcodes may have been replaced by numbers.
_BARCODE = re.compile(rf"{NUCLEOTIDES.pattern}|^(?i:cell|barcode)[ ._-]?\d+$")
_ENSEMBL = re.compile(r"ENS[A-Z]*[GT]\d{11}")
# Most genes and cells have a digit or only capitals. So do the columns of an embedding, and of one-hot codes.
_LIKE_A_NAME = re.compile(r".*\d.*|[^a-z]{2,}")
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


def find_layout(head: Head) -> Layout:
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
        if 2 * n_words[column] > len(head.rows) or _ANNOTATION.fullmatch(title) or not (title or column):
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
