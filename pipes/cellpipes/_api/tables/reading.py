"""From what `join` is given to a table of plain columns."""

from __future__ import annotations

import csv
import io
import itertools
import re
from importlib.util import find_spec
from typing import NamedTuple, TypeAlias

from cellpipes._errors import listing, reading
from cellpipes._imports import pd
from cellpipes._io.location import Location, PathOrURL, is_location
from cellpipes._io.text import LINE_OF_FIELDS, read_text

TableSource: TypeAlias = "pd.DataFrame | pd.Series | PathOrURL"

# The name of the column of row labels, which pandas and R save with none.
ROW_LABELS = ""
# What pandas and readr call that column when they read it back.
_NAMES_FOR_NO_NAME = {"Unnamed: 0", "...1"}
_PARQUET_FILE = re.compile(r".*\.(parquet|parq|pq)(\.gz|\.gzip)?", re.IGNORECASE)


class LabelTable(NamedTuple):
    """A table whose index, if it had one, is now a column."""

    frame: pd.DataFrame
    # For messages.
    name: str
    # That of a text file, whose fields are all still text. None where the columns have their own types.
    separator: str | None = None


def read_table(table: TableSource) -> LabelTable:
    if isinstance(table, pd.Series):
        if table.name is None:
            raise ValueError('The Series has no name for its column. Pass series.rename("cell_type").')
        table = table.to_frame()
    if isinstance(table, pd.DataFrame):
        return LabelTable(_index_as_columns(table, "the table"), "the table")
    if not is_location(table):
        raise TypeError(
            f"join takes a DataFrame, a Series, or a CSV, TSV or parquet file, not {type(table).__name__}."
        )
    location = Location(table)
    if _PARQUET_FILE.fullmatch(location.basename):
        return LabelTable(_index_as_columns(_read_parquet(location), location.name), location.name)
    fields, separator = _read_fields(location)
    return LabelTable(_apply_header(fields, location.name), location.name, separator)


def _read_parquet(location: Location) -> pd.DataFrame:
    if find_spec("pyarrow") is None:
        raise ImportError(
            f"Reading {location.name} needs pyarrow. Install the `parquet` extra: run "
            "`pip install '.[parquet]'` in the cellpipes folder."
        )
    from pyarrow import parquet

    with reading(location.name), location.open_decompressed() as file:
        # By default, integers with a missing value would become floats, which round large ids.
        return parquet.read_table(io.BytesIO(file.read())).to_pandas(integer_object_nulls=True)


def _read_fields(location: Location) -> tuple[pd.DataFrame, str]:
    """Return the rows that are not empty, header included, and the separator. A short row ends in NA."""
    text = io.StringIO(read_text(location), newline=None)
    line = LINE_OF_FIELDS.search(text.getvalue())
    if line is None or "\0" in line[0]:
        raise ValueError(
            f"{location.name} is not text with commas, semicolons or tabs between its fields. Save it as "
            "CSV, TSV or .parquet, with the keys and at least one more column."
        )
    separator = line["separator"]
    try:
        rows = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
        stripped = (tuple(map(str.strip, row)) for row in rows)
        columns = itertools.zip_longest(*filter(any, stripped))
        return pd.DataFrame(dict(enumerate(columns)), dtype=object), separator
    except csv.Error as error:
        raise ValueError(f"{location.name} is not valid CSV or TSV: {error}. Check its quotes.") from error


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
    return _with_names(body.where(is_filled)[kept], [header[number] for number in kept], name)


def _index_as_columns(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    index, names = frame.index, [str(title).strip() for title in frame.columns]
    if isinstance(index, pd.RangeIndex) and index.name is None:
        return _with_names(frame, names, name)
    if index.nlevels == 1:
        # Row labels that were read back as a column are the real ones, and the index only counts rows.
        if index.name is None and _NAMES_FOR_NO_NAME.intersection(names):
            return _with_names(frame.reset_index(drop=True), names, name)
        levels = [ROW_LABELS if index.name is None or index.name in names else str(index.name)]
    elif list(index.names).count(None) > 1:
        raise ValueError(
            f'The index of {name} has unnamed levels. Name them, as in .rename_axis(["file", "barcode"]).'
        )
    else:
        levels = [ROW_LABELS if level is None else str(level) for level in index.names]
    return _with_names(frame.reset_index(allow_duplicates=True), [*levels, *names], name)


def _with_names(frame: pd.DataFrame, names: list[str], name: str) -> pd.DataFrame:
    titles = pd.Index([ROW_LABELS if title in _NAMES_FOR_NO_NAME else title for title in names])
    if titles.has_duplicates:
        raise ValueError(f"Two columns of {name} are named {titles[titles.duplicated()][0]!r}. Rename one.")
    return frame.set_axis(titles, axis="columns")
