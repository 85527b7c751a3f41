"""A table of counts as a modality. Its rows are named all through the file, so opening it reads it once."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd

from cellpipes._errors import choices, listing
from cellpipes._formats.contract import NO_MODALITY, Dataset, Description, LazyMatrix, Modality
from cellpipes._formats.count_tables import CSV
from cellpipes._formats.count_tables.layout import (
    AXIS_TITLE,
    OF_CELLS,
    Layout,
    check_columns,
    find_layout,
    find_rows,
    holds_counts,
    unlike_counts,
)
from cellpipes._formats.count_tables.values import Piece, read_pieces
from cellpipes._formats.text_header import read_head
from cellpipes._formats.text_tables import ROW_LABELS, TOTAL, open_lines, plain_text, typed, with_names
from cellpipes._io.location import Location
from cellpipes._matrix import convert
from cellpipes._matrix.matrix import RowReader
from cellpipes._types import Array

# What a value takes at most while it is converted, in its piece and in the result.
_VALUE_BYTES = 28
_SAMPLED_VALUES = 4096


def read(source: Location | CSV) -> Dataset | None:
    """Return the dataset in a table of counts, or None for a location that is no table with numbers."""
    is_told = isinstance(source, CSV)
    told = source if isinstance(source, CSV) else CSV(source)
    location, labels = Location(told.path), told.labels or ()
    name, head = location.name, None
    if location.is_file() and _is_text(location):
        with open_lines(location) as lines:
            head = read_head(lines, AXIS_TITLE)
    elif is_told and not location.exists():
        raise location.not_found()
    layout = find_layout(head, labels) if head and head.rows and not head.is_headless else None
    if is_told and not (layout and layout.values):
        raise ValueError(f"{name} is not a text table with a header, and rows of numbers below it.")
    if not (head and layout and (layout.values or any(map(OF_CELLS.fullmatch, layout.titles)))):
        return None
    choose = f'cellpipes.formats.CSV({location.basename!r}, rows="cells"), or with rows="features"'
    if not is_told and not holds_counts(layout, head):
        raise ValueError(
            f"{name} is not in a known format. With the columns {listing(head.header, 6)}, it seems to hold "
            f"labels or scores, which cells.join() adds to cells. If it is a matrix, open it as {choose}."
        )
    if (found := told.rows or find_rows(layout, head)) is None:
        down, across = listing(row[0] for row in head.rows[:2]), listing(layout.names[:2])
        raise ValueError(
            f"It is unclear whether the rows of {name}, such as {down}, or its columns, such as {across}, "
            f"are the cells. Open it as {choose}."
        )
    layout = layout if found == "cells" else find_layout(head, labels, found)
    check_columns(layout, head, name)
    if unknown := [title for title in labels if title not in layout.titles]:
        raise KeyError(
            f"{name} has no column {unknown[0]!r} for labels=. {choices(unknown[0], layout.titles)}"
        )
    choose = f'cellpipes.formats.CSV({location.basename!r}, rows="{found}", labels='
    if told.labels is None and (odd := unlike_counts(layout, head)):
        raise ValueError(
            f"The columns {listing(odd, 10)} of {name} are unlike the others, so they may describe the "
            f"{found}. Name all that do, as in {choose}{odd[:1]}). If they hold counts, pass labels=[]."
        )
    obs, var, matrix = _read_counts(location, layout, transpose=found == "features")
    if told.labels is None and found == "features" and (odd := list(filter(OF_CELLS.fullmatch, var.index))):
        raise ValueError(
            f"The rows {listing(odd, 10)} of {name} seem to describe the cells. Delete them. If they hold "
            f"counts, open {choose}[])."
        )
    modality = Modality(obs, var, {"X": matrix})
    return Dataset(name, {NO_MODALITY: modality.named(name)}, format="CSV", location=location)


def _is_text(location: Location) -> bool:
    """Look at the start alone, since a binary file may have no end of line to stop at."""
    with suppress(EOFError, zlib.error, gzip.BadGzipFile), location.open_decompressed() as file:
        start = file.read(512)
        return b"\0" not in start or start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return False


def _read_counts(
    location: Location, layout: Layout, *, transpose: bool
) -> tuple[pd.DataFrame, pd.DataFrame, LazyMatrix]:
    labels, dtypes, kept = [], set(), []
    count, sample, limit = 0, np.empty(0), convert.convert_limit()
    for piece in read_pieces(location, layout):
        labels.append(piece.labels)
        dtypes.add(piece.values.dtype)
        count += len(piece.values)
        sample = np.append(sample, piece.values[: _SAMPLED_VALUES - len(sample)])
        kept.append(piece)
        if count * _VALUE_BYTES > limit:  # The file is then parsed again.
            kept.clear()
    down = _describe_rows(np.concatenate(labels), layout, location.name)
    across = pd.DataFrame(index=pd.Index(layout.names, dtype=object))
    _check_names([*down.index, *across.index], location.name)
    obs, var = (across, down) if transpose else (down, across)
    with location.open_decompressed() as file:
        compression = "gzip" if isinstance(file, gzip.GzipFile) else None
    entries = convert.Entries(
        name=location.name,
        origin=location.name,
        shape=(len(obs), len(var)),
        dtype=np.result_type(*dtypes),
        count=count,
        blocks=lambda: _blocks(kept or read_pieces(location, layout), transpose),
        encoding="csv",
        compression=compression,
    )

    @cache
    def to_rows() -> RowReader:
        matrix = convert.to_rows(entries)
        kept.clear()
        return matrix

    description = Description(entries.shape, entries.dtype, "csv", compression, count, sample)
    return obs, var, LazyMatrix(to_rows, lambda: description)


def _blocks(pieces: Iterable[Piece], transpose: bool) -> Iterator[tuple[Array, Array, Array]]:
    stop = 0
    for piece in pieces:
        start, stop = stop, stop + len(piece.sizes)
        rows = np.arange(start, stop, dtype=np.min_scalar_type(stop)).repeat(piece.sizes)
        if len(rows):
            yield (piece.columns, rows, piece.values) if transpose else (rows, piece.columns, piece.values)


def _describe_rows(labels: Array, layout: Layout, name: str) -> pd.DataFrame:
    """Return the columns that are not counts, with the one that names the rows as the index."""
    frame = with_names(pd.DataFrame(labels, dtype=object), [layout.titles[i] for i in layout.labels], name)
    if len(frame.columns) > 1 and ROW_LABELS in frame and frame[ROW_LABELS].str.fullmatch(r"\d{1,9}").all():
        del frame[ROW_LABELS]  # Row numbers.
    titles = [title for title in frame if title == ROW_LABELS or AXIS_TITLE.fullmatch(title)] or list(frame)
    if {"fov", "cell_ID"} <= set(frame):  # CosMx numbers the cells of each field of view anew.
        names = frame.pop("cell") if "cell" in frame else frame["cell_ID"] + "_" + frame["fov"]
    elif titles:
        names = frame.pop(next((title for title in titles if frame[title].is_unique), titles[0]))
    else:
        names = pd.Series(range(len(frame)))
    for title in frame:
        frame[title] = typed(
            frame[title].mask(frame[title] == ""), layout.separator, name, refuse_unclear=False
        )
    frame.index = pd.Index(list(map(plain_text, names)), dtype=object)
    return frame


def _check_names(names: list[str], name: str) -> None:
    for each in names:
        if not each or TOTAL.fullmatch(each):
            raise ValueError(
                f"{name} has a row or a column named {each!r}, which is neither a cell nor a feature. Delete "
                "it, or name it."
            )
        if "\N{REPLACEMENT CHARACTER}" in each:
            raise ValueError(f"{name} is not UTF-8, as the name {each!r} shows. Save it in that encoding.")
