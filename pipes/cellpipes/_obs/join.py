"""`Cells.join`: read a table, and take its columns with a value for each cell."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from cellpipes._catalog.encoding import as_labels, find_labels, is_numeric, recode, unbox
from cellpipes._errors import listing, reading, warn
from cellpipes._feeds.selection import Selection
from cellpipes._formats import text_tables
from cellpipes._formats.text_header import MISSING_NUMBERS
from cellpipes._formats.text_tables import NAMES_FOR_NO_NAME, ROW_LABELS, TOTAL, plain_text, typed, with_names
from cellpipes._imports import pd, require
from cellpipes._io.location import Location, PathOrURL, is_location
from cellpipes._obs.assign import known_labels, labels_in_use, require_known_labels
from cellpipes._obs.matching import BARCODE, BARCODE_TITLE, LabelTable, Match, match, require_same_files
from cellpipes._types import Array

TableSource: TypeAlias = "pd.DataFrame | pd.Series | PathOrURL"
Keys: TypeAlias = str | Sequence[str] | Mapping[str, str] | None

_PARQUET_FILE = re.compile(r".*\.(parquet|parq|pq)(\.gz|\.gzip)?", re.IGNORECASE)
_TEXT = ("string", "bytes")


def joined_columns(
    selection: Selection, source: TableSource, on: Keys
) -> dict[str, pd.api.extensions.ExtensionArray | Array]:
    """Return each column of the table but its keys, in the order of the cells."""
    keys = _as_keys(on)
    table = _read_table(source, keys)
    if on is None and isinstance(source, pd.DataFrame | pd.Series) and selection.has_barcodes(source.index):
        # As with a result of `qc`. Barcodes may then repeat.
        require_same_files(selection, table)
        width = source.shape[1] if isinstance(source, pd.DataFrame) else 1
        rows, used = np.arange(len(selection)), list(table.frame.columns[:-width])
    else:
        found = match(selection, table, keys)
        _check_header(selection, table, found)
        _check_repeats(selection, table, found)
        _check_coverage(selection, table, found)
        rows, used = found.rows, list(found.columns.values())
        _empty_remarks(table, found)
    names = [name for name in table.frame.columns if name not in (*used, ROW_LABELS)]
    if not names:
        raise ValueError(f"There is no column to add: {table.name} has only the keys {listing(used)}.")
    # A table of these cells alone says nothing of the labels that other cells have.
    is_own = BARCODE in keys and selection.is_split and len(np.unique(rows[rows >= 0])) == len(table.frame)
    columns = {}
    for name in names:
        column = _values(selection, table, name)
        columns[name] = taken = _take(column, rows, name, is_text=table.separator is not None)
        if is_own and isinstance(taken, pd.Categorical) and table.frame[name].dtype != "category":
            require_known_labels(selection, name, taken.categories)
    return columns


def _as_keys(on: Keys) -> dict[str, str | None]:
    """Return the table's column for each key, or None where it goes by the key's own name."""
    names = [BARCODE] if on is None else [on] if isinstance(on, str) else list(on)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f'on= takes names of obs columns, as in on=["file", "barcode"], not {on!r}.')
    return {name: on[name] if isinstance(on, Mapping) else None for name in names}


def _titles(keys: Mapping[str, str | None]) -> re.Pattern[str]:
    """Return a pattern for the names that the keys' columns may have."""
    names = [re.escape(title or key) for key, title in keys.items()]
    return re.compile("|".join(names + [BARCODE_TITLE.pattern] * (BARCODE in keys)), re.IGNORECASE)


def _read_table(table: TableSource, keys: Mapping[str, str | None]) -> LabelTable:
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
    frame, separator = text_tables.read_table(location, _titles(keys))
    return LabelTable(frame, location.name, separator)


def _read_parquet(location: Location) -> pd.DataFrame:
    require("pyarrow", "parquet", f"Reading {location.name}")
    from pyarrow import parquet

    with reading(location.name), location.open_decompressed() as file:
        # By default, integers with a missing value would become floats, which round large ids.
        return parquet.read_table(io.BytesIO(file.read())).to_pandas(integer_object_nulls=True)


def _index_as_columns(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    index, names = frame.index, [plain_text(title).strip() for title in frame.columns]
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


def _empty_remarks(table: LabelTable, found: Match) -> None:
    """Empty a file's rows of units, totals and footnotes, whose text would add classes."""
    if table.separator is None:
        return
    is_spare = np.ones(len(table.frame), bool)
    is_spare[found.rows[found.rows >= 0]] = False
    keys = table.frame.loc[is_spare, next(iter(found.columns.values()))]
    remarks = keys.index[keys.isna() | keys.str.fullmatch(TOTAL).isin([True])]
    if len(remarks):
        table.frame.loc[remarks] = np.nan


def _respelled(column: pd.Series, known: pd.Index | None) -> pd.Series:
    """Give labels that look alike one spelling: that of the `known` labels, or else the plain one."""
    if pd.api.types.infer_dtype(column.cat.categories if column.dtype == "category" else column) not in _TEXT:
        return column
    labels = as_labels(column, str(column.name))
    usual = {plain_text(label): label for label in (() if known is None else known) if isinstance(label, str)}
    spelled = [
        label if known is not None and label in known else usual.get(plain_text(label), plain_text(label))
        for label in labels.categories
    ]
    if spelled == list(labels.categories):
        return column
    codes, names = pd.factorize(np.array(spelled, object))
    merged = pd.Series(pd.Categorical.from_codes(recode(labels.codes, codes), names, labels.ordered))
    return (merged if column.dtype == "category" else merged.astype(object)).rename(column.name)


def _values(selection: Selection, table: LabelTable, name: str) -> pd.Series:
    """Return a column of the table. Numbers that are labels of the column which it replaces stay labels."""
    known = labels_in_use(selection, name)
    column = _respelled(table.frame[name], known)
    if table.separator is not None:
        # A file does not tell the clusters "0", "1" and "2" from numbers, but the stored column does.
        if known is None and (stored := known_labels(selection, name)) is not None:
            known = stored if pd.to_numeric(stored.astype(object), errors="coerce").notna().all() else None
        if known is not None and not is_numeric(known) and column.isin(known).any():
            # A word for a missing value is a label only if it was one before.
            return column.mask(column.isin(MISSING_NUMBERS) & ~column.isin(known))
        column = typed(column, table.separator, table.name, refuse_unclear=True)
    if is_numeric(column := unbox(column)) and known is not None:
        labels = as_labels(column, name)
        if (find_labels(known, labels.categories) >= 0).any():
            return pd.Series(labels)
    return column


def _take(
    column: pd.Series, rows: Array, name: str, *, is_text: bool
) -> pd.api.extensions.ExtensionArray | Array:
    if column.dtype.kind in "mM":  # A batch cannot hold dates. They become labels, as from a CSV file.
        column = column.astype(str).where(column.notna())
    if not is_numeric(column):
        # Coded from the whole table, so that each part of a split gets the same codes.
        return as_labels(column, name).take(rows, allow_fill=True)
    if column.dtype.kind == "f":
        return column.array.take(rows, allow_fill=True)
    is_plain = is_text or isinstance(column.dtype, np.dtype)
    values = pd.array(column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array)
    taken = values.take(rows, allow_fill=True)
    # Batches hold nullable integers as floats, so they are nullable only if they need to be.
    return taken.to_numpy(taken.dtype.numpy_dtype) if is_plain and not taken.isna().any() else taken


def _check_header(selection: Selection, table: LabelTable, found: Match) -> None:
    """Refuse a text file whose first line is a cell's row or a title, or that has a second header."""
    if table.separator is None:
        return
    key = BARCODE if BARCODE in found.columns else next(iter(found.columns))
    title = found.columns[key]
    spellings = [title, f"{title}-1", title.removesuffix("-1")]
    if key == BARCODE and any(own.isin(spellings).any() for own in selection.barcode_slices()):
        raise ValueError(
            f"The first line of {table.name} has the barcode {title!r}, so it is not a header. Add a line "
            "that names the columns."
        )
    spare = table.frame[~np.isin(found.codes.rows, found.codes.cells[found.rows >= 0])]
    is_header = spare[title].str.fullmatch(_titles({key: title or None})).isin([True])
    # Below a title, a header that leaves the keys' column unnamed is the first row, with no key.
    is_header |= spare[title].isna() & (spare.index == 0) & (title == ROW_LABELS)
    if is_header.any():
        raise ValueError(
            f"The row {listing(spare[is_header].iloc[0].dropna(), 8)} of {table.name} looks like a header. "
            "The header must come once. Delete any other, and any lines above the first."
        )


def _check_repeats(selection: Selection, table: LabelTable, found: Match) -> None:
    if not found.n_matched:
        return
    advice = (
        'If barcodes repeat between files, open them with source="file", and join on=["file", "barcode"].'
    )
    rows = found.codes.rows
    if len(repeats := np.flatnonzero(pd.Index(rows).duplicated() & (rows >= 0))):
        raise ValueError(
            f"The key {_row_key(table, found, repeats[0])} repeats in {table.name}, which needs one row for "
            f"each key. {advice if list(found.columns) == [BARCODE] else ''}".strip()
        )
    if BARCODE in found.columns:
        # A subset may hold one cell many times, which is no repeat.
        matched = np.flatnonzero(found.rows >= 0)
        matched = matched[~pd.Index(selection.rows_at(matched)).duplicated()]
        if len(repeats := matched[pd.Index(found.rows[matched]).duplicated()]):
            raise ValueError(
                f"The key {_cell_key(selection, found, repeats[0])} repeats among the cells, so it is "
                f"unclear which of them {table.name} means. {advice}"
            )


def _check_coverage(selection: Selection, table: LabelTable, found: Match) -> None:
    lacking = np.flatnonzero(found.rows < 0)
    if not len(lacking):
        return
    spare = np.flatnonzero(~np.isin(found.codes.rows, found.codes.cells))
    examples = f"A cell with no row has the key {_cell_key(selection, found, lacking[0])}"
    if len(spare):
        titles = listing(title or "the index" for title in found.columns.values())
        examples += f", and a row with no cell has {_row_key(table, found, spare[0])}, in {titles}"
    if not found.n_matched:
        raise ValueError(f"No cell matches a row of {table.name}. {examples}.{found.note}")
    # Rounded down, so that a few missing cells do not read as 100%.
    share = found.n_matched * 1000 // len(selection) / 10
    warn(
        f"Only {found.n_matched} of {len(selection)} cells ({share}%) match a row of {table.name}. The "
        f"others get missing values. {examples}.{found.note}"
    )


def _cell_key(selection: Selection, found: Match, position: int) -> str:
    cell = selection.take(np.array([position]))
    return _spell(
        [pd.Series(cell.barcodes()) if key == BARCODE else cell.series(key) for key in found.columns], 0
    )


def _row_key(table: LabelTable, found: Match, row: int) -> str:
    return _spell([table.frame[column] for column in found.columns.values()], row)


def _spell(columns: list[pd.Series], position: int) -> str:
    values = tuple(column.iloc[[position]].tolist()[0] for column in columns)
    return repr(values if len(values) > 1 else values[0])
