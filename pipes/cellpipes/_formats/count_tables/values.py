"""Parse a table's rows a piece at a time, and keep only what is not zero.

numpy parses them. pandas pays for every column of every piece, and these tables may have a million columns.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from cellpipes._formats.count_tables.layout import Layout, read_number
from cellpipes._formats.text_header import is_blank, split_line
from cellpipes._formats.text_tables import open_lines
from cellpipes._io.location import Location
from cellpipes._types import Array

# About how many fields a piece has. This bounds the memory that zeros take.
_PIECE_FIELDS = 1 << 20


class Piece(NamedTuple):
    # The text of the layout's columns of labels.
    labels: Array
    # How many values of each row are not zero, and then their columns and the values themselves.
    sizes: Array
    columns: Array
    values: Array


def read_pieces(location: Location, layout: Layout) -> Iterator[Piece]:
    # CosMx has a row for the transcripts of each field of view that lie in no cell.
    is_cosmx = {"fov", "cell_ID"} <= set(layout.titles)
    others = sorted(set(range(len(layout.titles))).difference(layout.values))
    runs = _runs(layout)
    with open_lines(location) as text:
        lines = (each for each in islice(enumerate(text, 1), layout.start, None) if not is_blank(each[1]))
        while piece := dict(islice(lines, _PIECE_FIELDS // len(layout.titles) + 1)):
            texts, dense = _parse(piece, layout, runs, others, location.name)
            if is_cosmx:
                is_cell = texts[:, others.index(layout.titles.index("cell_ID"))] != "0"
                texts, dense = texts[is_cell], dense[is_cell]
            places = np.flatnonzero(dense != 0)
            sizes = np.diff(places.searchsorted(np.arange(len(dense) + 1) * dense.shape[1]))
            columns = (places % dense.shape[1]).astype(np.min_scalar_type(dense.shape[1]))
            labels = texts[:, np.isin(others, layout.labels)]
            yield Piece(labels, sizes, columns, _narrowed(dense.ravel()[places]))


def _runs(layout: Layout) -> list[tuple[bool, int]]:
    """Return for each run of columns whether it holds values, and its length."""
    is_value = np.isin(np.arange(len(layout.titles)), layout.values).tolist()
    return [(kind, len(list(run))) for kind, run in groupby(is_value)]


def _parse(
    lines: dict[int, str], layout: Layout, runs: list[tuple[bool, int]], others: list[int], name: str
) -> tuple[Array, Array]:
    """Return the text of the columns `others`, and the values. `lines` are by their numbers."""
    # Integers are the quickest to parse. Between semicolons, a point need not mark decimals.
    for dtype in (np.int32,) if layout.separator == ";" else (np.int32, np.float64):
        record = [(str(i), dtype if is_value else object, (n,)) for i, (is_value, n) in enumerate(runs)]
        # Before 2.3, numpy only warns as it cuts 5.5 down to an integer.
        with suppress(ValueError), warnings.catch_warnings(action="error", category=DeprecationWarning):
            delimiter = layout.separator.strip(" ") or None
            table = np.loadtxt(lines.values(), record, None, delimiter, quotechar='"', ndmin=1)
            parts = [(is_value, table[str(i)]) for i, (is_value, _) in enumerate(runs)]
            texts = np.hstack(
                [np.empty((len(table), 0), object), *(part for is_value, part in parts if not is_value)]
            )
            dense = np.hstack([part for is_value, part in parts if is_value])
            # An unclosed quote joins lines.
            if len(table) == len(lines) and np.isfinite(dense).all():
                return _stripped(texts), dense
    rows = [_parse_line(line, layout, f"Line {number} of {name}") for number, line in lines.items()]
    texts = np.array([[fields[column] for column in others] for fields, _ in rows], object)
    return texts, np.array([values for _, values in rows])


def _stripped(texts: Array) -> Array:
    return np.array([text.strip().strip('"') for text in texts.ravel()], object).reshape(texts.shape)


def _parse_line(line: str, layout: Layout, where: str) -> tuple[list[str], list[float]]:
    """Parse what numpy does not, such as decimal commas, or else say what is wrong."""
    fields, separator = split_line(line, layout.separator), layout.separator
    if len(fields) != len(layout.titles):
        raise ValueError(
            f"{where} has {len(fields):,} fields, but should have {len(layout.titles):,}. Check that "
            "the file is whole, and that a name which holds the separator is in quotes."
        )
    texts = [fields[column] for column in layout.values]
    numbers = {text: read_number(text, separator) for text in set(texts)}
    for text, column in zip(texts, layout.values, strict=True):
        if not np.isfinite(numbers[text]):
            raise ValueError(
                f"{where} has {text!r} in the column {layout.titles[column]!r}, which needs a plain number "
                "with no mark for thousands. Nothing may be missing: write 0 if that is meant."
            )
    return fields, [numbers[text] for text in texts]


def _narrowed(values: Array) -> Array:
    """Return counts as integers, even if they were written as 3.0."""
    if values.dtype.kind == "f" and (np.abs(values) < 1 << 31).all() and (values % 1 == 0).all():
        return values.astype(np.int32)
    return values
