"""Read all or some rows of a table in slices, so that its strings are never all Python objects at once.

`rows` ascend and do not repeat, and None stands for all of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from cellpipes._catalog.codes import recode
from cellpipes._catalog.obs_values import ObsValues, holds_text
from cellpipes._formats.tables import ALL_ROWS, Table, read_names, row_slices
from cellpipes._imports import pd
from cellpipes._types import Array

# Numbers and codes are small, and each read of codes decodes their labels again.
_SLICES_OF_NUMBERS_AT_ONCE = 16


def ascending(rows: Array) -> tuple[Array, Array | None]:
    """Return the distinct rows in order, and each given row's place among them if that is not its own."""
    if (rows[1:] > rows[:-1]).all():
        return rows, None
    distinct, places = np.unique(rows, return_inverse=True)
    return distinct, places


def between(rows: Array, start: int, stop: int) -> Array:
    # With bounds of another type, numpy would convert all the rows for each search.
    first, last = np.searchsorted(rows, np.array([start, stop], rows.dtype))
    return rows[first:last]


def name_slices(table: Table, rows: Array | None = None) -> Iterator[Array]:
    if rows is not None and not len(rows):
        return
    with table.opened():
        for span, wanted in _spans(row_slices(table), rows, table.n_rows):
            yield read_names(table, span)[wanted]


def read_rows(table: Table, name: str, rows: Array | None, *, code_text: bool) -> ObsValues:
    """Read a column. With `code_text`, strings are held as codes."""
    with table.opened():
        if code_text:
            return _coded(_column_slices(table, name, rows)) or read_rows(table, name, rows, code_text=False)
        return ObsValues(_joined(_column_slices(table, name, rows)))


def _joined(slices: Iterable[pd.Series]) -> pd.Series:
    first, *others = slices
    if others:
        return pd.concat([first, *others], ignore_index=True)
    return pd.Series(first.array, dtype=first.dtype, name=first.name, copy=False)


def _spans(slices: Iterable[slice], rows: Array | None, n_rows: int) -> Iterator[tuple[slice, Array | slice]]:
    """Yield the part of each slice that must be read, and the places of `rows` in that."""
    for part in slices:
        if rows is None:
            yield part, ALL_ROWS
        elif len(own := between(rows, part.start, min(part.stop, n_rows))):
            yield slice(int(own[0]), int(own[-1]) + 1), own - own[0]


def _column_slices(table: Table, name: str, rows: Array | None) -> Iterator[pd.Series]:
    """Yield at least one slice, so that the type shows even with no rows."""
    slices = list(row_slices(table))
    if len(slices) <= 1:
        yield table.column(name).iloc[ALL_ROWS if rows is None else rows]
        return
    first = table.column(name, slice(1))
    if rows is not None and not len(rows):
        yield first.iloc[:0]
    if not holds_text(first):
        step = table.n_rows if rows is None else slices[0].stop * _SLICES_OF_NUMBERS_AT_ONCE
        slices = [slice(start, start + step) for start in range(0, table.n_rows, step)]
    for span, wanted in _spans(slices, rows, table.n_rows):
        yield table.column(name, span).iloc[wanted]


def _coded(slices: Iterator[pd.Series]) -> ObsValues | None:
    """Return the column with any strings as codes, or None if it turns out to mix them with other values."""
    numbers: dict[str, int] = {}
    codes: list[Array] = []
    for part in slices:
        if not holds_text(part):
            return None if codes else ObsValues(_joined([part, *slices]))
        own, labels = pd.factorize(part)
        new = [numbers.setdefault(label, len(numbers)) for label in labels.tolist()]
        codes.append(recode(own, np.array(new, np.int64)))
    ranks, labels = pd.factorize(np.array(list(numbers), dtype=object), sort=True)
    coded = pd.Categorical.from_codes(recode(np.concatenate(codes), ranks), pd.Index(labels))
    return ObsValues(pd.Series(coded, copy=False), part.dtype)
