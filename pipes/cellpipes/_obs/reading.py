"""From what `join` is given to a table of plain columns."""

from __future__ import annotations

import io
import re
from importlib.util import find_spec
from typing import NamedTuple, TypeAlias

from cellpipes._errors import reading
from cellpipes._formats import text_tables
from cellpipes._formats.text_tables import NAMES_FOR_NO_NAME, ROW_LABELS, with_names
from cellpipes._imports import pd
from cellpipes._io.location import Location, PathOrURL, is_location

TableSource: TypeAlias = "pd.DataFrame | pd.Series | PathOrURL"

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
    frame, separator = text_tables.read_table(location)
    return LabelTable(frame, location.name, separator)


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


def _index_as_columns(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    index, names = frame.index, [str(title).strip() for title in frame.columns]
    if isinstance(index, pd.RangeIndex) and index.name is None:
        return with_names(frame, names, name)
    if index.nlevels == 1:
        # Row labels that were read back as a column are the real ones, and the index only counts rows.
        if index.name is None and NAMES_FOR_NO_NAME.intersection(names):
            return with_names(frame.reset_index(drop=True), names, name)
        levels = [ROW_LABELS if index.name is None or index.name in names else str(index.name)]
    elif list(index.names).count(None) > 1:
        raise ValueError(
            f'The index of {name} has unnamed levels. Name them, as in .rename_axis(["file", "barcode"]).'
        )
    else:
        levels = [ROW_LABELS if level is None else str(level) for level in index.names]
    return with_names(frame.reset_index(allow_duplicates=True), [*levels, *names], name)
