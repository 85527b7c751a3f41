"""Read an obs column from the tables that have it, and join it over modalities and datasets.

`cells` and `rows` ascend and do not repeat, and None stands for all. Some cells' values have the type and the
categories of the whole column. Tables are read in slices, so strings are never all Python objects at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from cellpipes._catalog.encoding import (
    as_labels,
    exceeds_float64,
    is_numeric,
    parts,
    recode,
    unbox,
    without_unused,
)
from cellpipes._catalog.pairing import AlignedTable, Pairing, cells_by_dataset, spans_of, visit_datasets
from cellpipes._errors import ConflictError, listing
from cellpipes._formats.contract import NO_MODALITY
from cellpipes._formats.tables import ALL_ROWS, Table, row_slices
from cellpipes._imports import pd
from cellpipes._plan.seeds import position_dtype
from cellpipes._types import Array

# Numbers and codes are small, and each read of codes decodes their labels again.
_SLICES_OF_NUMBERS_AT_ONCE = 16


class ObsValues(NamedTuple):
    """A column with a default index. Its strings may be held as codes, at a byte or two each."""

    series: pd.Series
    # The stored type of such strings. `series` is then a categorical of those that occur, sorted.
    text_dtype: np.dtype[np.object_] | pd.api.extensions.ExtensionDtype | None = None

    def as_stored(self) -> pd.Series:
        if self.text_dtype is None:
            return self.series
        labels = pd.Series([*self.series.cat.categories, np.nan], dtype=self.text_dtype)
        return pd.Series(labels.array[self.series.array.codes], dtype=self.text_dtype, copy=False)

    def take(self, rows: Array, *, nullable: bool = False) -> ObsValues:
        """Pick rows, with a missing value for -1. Integers and bools are then `nullable`, to stay exact."""
        taken = _take(self.series, rows, nullable or bool((rows < 0).any()))
        taken = taken if self.text_dtype is None else without_unused(taken)
        return self._replace(series=pd.Series(taken, copy=False))


def _take(series: pd.Series, rows: Array, nullable: bool) -> Array | pd.api.extensions.ExtensionArray:
    # numpy's indexing leaves the rows as narrow as they are, where pandas' `take` widens them.
    if series.dtype == "category":
        codes = np.append(series.array.codes, np.int8(-1))[rows]
        return pd.Categorical.from_codes(codes, dtype=series.dtype)
    if not (isinstance(series.dtype, np.dtype) and is_numeric(series)):
        return series.array.take(rows, allow_fill=True)
    values: Array = series.to_numpy()[rows] if len(series) else np.zeros(len(rows), series.dtype)
    if series.dtype.kind == "f":
        values[rows < 0] = np.nan
    elif nullable:
        masked = pd.arrays.BooleanArray if series.dtype.kind == "b" else pd.arrays.IntegerArray
        return masked(values, rows < 0)
    return values


def stack_column(
    pairings: Sequence[Pairing], name: str, cells: Array | None = None, *, code_text: bool = False
) -> ObsValues | None:
    """Read a column from every dataset. It is missing for the cells of those that lack it."""

    def read(pairing: Pairing, own: Array | None) -> ObsValues | None:
        return read_column(pairing, name, own, code_text=code_text)

    pieces = list(visit_datasets(read, pairings, cells, f"reading {name}"))
    return _stack(pieces, pairings, name, cells, code_text)


def stack_all_columns(
    pairings: Sequence[Pairing], names: Sequence[str], cells: Array | None
) -> dict[str, ObsValues]:
    """Read many columns with one visit to each file, and leave out those that are in conflict."""

    def read(pairing: Pairing, own: Array | None) -> dict[str, ObsValues | None]:
        found = {}
        with pairing.opened():
            for name in names:
                with suppress(ConflictError):
                    found[name] = read_column(pairing, name, own)
        return found

    by_dataset, columns = list(visit_datasets(read, pairings, cells, "reading obs")), {}
    for name in (name for name in names if all(name in found for found in by_dataset)):
        with suppress(ConflictError):
            if stacked := _stack([found.pop(name) for found in by_dataset], pairings, name, cells, False):
                columns[name] = stacked
    return columns


def _stack(
    pieces: list[ObsValues | None],
    pairings: Sequence[Pairing],
    name: str,
    cells: Array | None,
    code_text: bool,
) -> ObsValues | None:
    real = [(piece, pairing.name) for piece, pairing in zip(pieces, pairings, strict=True) if piece]
    if not real:
        return None
    if cells is not None and len({_kind(piece) for piece, _ in real}) > 1:
        # What the column becomes then depends on the values of the other cells too.
        whole = stack_column(pairings, name, code_text=True)
        return whole and _pick(whole, cells, code_text)
    values = _concatenate([piece for piece, _ in real], [source for _, source in real], name)
    if len(real) == len(pieces):
        return values
    sizes = [each.n_cells if own is None else len(own) for each, own in cells_by_dataset(pairings, cells)]
    rows = np.full(sum(sizes), -1, position_dtype(sum(sizes)))
    rows[np.repeat([bool(piece) for piece in pieces], sizes)] = np.arange(
        len(values.series), dtype=rows.dtype
    )
    nullable = any(each.n_cells for piece, each in zip(pieces, pairings, strict=True) if not piece)
    return values.take(rows, nullable=nullable)


def _kind(piece: ObsValues) -> object:
    """Return something equal for pieces that are joined in the same way whatever their values."""
    series, text_dtype = piece
    if series.dtype == object and not holds_text(series):
        return object()
    return "numbers" if is_numeric(series) else str(series.dtype if text_dtype is None else text_dtype)


def column_names(pairing: Pairing) -> list[str]:
    """Return every name that `read_column` finds: global, bare, then with the modality."""
    tables = {key: aligned.table for key, aligned in pairing.modalities.items()}
    names = [] if pairing.global_part is None else list(pairing.global_part.table.columns)
    names += [column for table in tables.values() for column in table.columns]
    names += [
        f"{key}:{column}" for key, table in tables.items() if key != NO_MODALITY for column in table.columns
    ]
    return list(dict.fromkeys(names))


def read_column(
    pairing: Pairing, name: str, cells: Array | None = None, *, code_text: bool = False
) -> ObsValues | None:
    """Return the column's value for the dataset's cells, or None if the dataset lacks it."""

    def read(holders: list[AlignedTable], column: str) -> ObsValues:
        if len(holders) == 1:
            return _read_aligned(holders[0], column, cells, code_text)
        # The tables must agree about every cell, not only about these.
        merged = _merge(holders, column, pairing, code_text or cells is not None)
        return _pick(merged, cells, code_text)

    # The modality's own column comes before a global one of that spelling, which is a copy and may be stale.
    for key, aligned in pairing.modalities.items():
        column = name.removeprefix(f"{key}:")
        if key != NO_MODALITY and column != name and column in aligned.table.columns:
            return read([aligned], column)
    holders = [aligned for aligned in pairing.modalities.values() if name in aligned.table.columns]
    global_part = pairing.global_part
    if global_part is None or name not in global_part.table.columns:
        return read(holders, name) if holders else None
    pairing.require_clear_barcodes(f"{global_part.table.name}/{name}")
    if holders and global_part.rows is not None and (global_part.rows < 0).any():
        # Modalities know the cells that the global table lacks, if they mean the same by the name.
        with suppress(ConflictError):
            return read([global_part, *holders], name)
    return read([global_part], name)


def _pick(whole: ObsValues, cells: Array | None, code_text: bool) -> ObsValues:
    picked = whole if cells is None else whole.take(cells)
    return picked if code_text else ObsValues(picked.as_stored())


def _read_aligned(holder: AlignedTable, name: str, cells: Array | None, code_text: bool) -> ObsValues:
    table, rows = holder
    if rows is None:
        return _read_rows(table, name, cells, code_text=code_text)
    if cells is None:
        return _read_rows(table, name, None, code_text=code_text).take(rows)
    wanted = rows[cells]
    has = wanted >= 0
    distinct, places = ascending(wanted[has])
    wanted[has] = np.arange(len(distinct), dtype=wanted.dtype) if places is None else places
    return _read_rows(table, name, distinct, code_text=code_text).take(
        wanted, nullable=rows.min(initial=0) < 0
    )


def _merge(holders: list[AlignedTable], name: str, pairing: Pairing, code_text: bool) -> ObsValues:
    """Return for each cell the value that its tables agree on."""
    tables = [table for table, _ in holders]
    values = _concatenate(
        [_read_rows(table, name, None, code_text=code_text) for table in tables],
        [table.name for table in tables],
        name,
    )
    array, known = values.series.array, np.append(values.series.notna().to_numpy(), False)
    starts = np.cumsum([0, *(table.n_rows for table in tables)])
    merged = np.full(pairing.n_cells, -1, position_dtype(starts[-1]))
    for (table, rows), start in zip(holders, starts, strict=False):
        for part in parts(pairing.n_cells):
            own = np.arange(part.start, part.stop) if rows is None else rows[part]
            at, chosen = np.where(own < 0, -1, own + start), merged[part]
            both = np.flatnonzero(known[chosen] & known[at])
            if len(differing := both[np.asarray(array[chosen[both]] != array[at[both]], bool)]):
                cell = differing[0]
                barcode = next(pairing.barcode_slices(np.array([part.start + cell])))[0]
                earlier = tables[np.searchsorted(starts, chosen[cell], side="right") - 1]
                spelled = [
                    f"{key}:{name}"
                    for key, aligned in pairing.modalities.items()
                    if name in aligned.table.columns
                ]
                raise ConflictError(
                    f"The modalities disagree about {name!r}: the cell {barcode!r} has "
                    f"{array[chosen[cell]]} in {earlier.name} and {array[at[cell]]} in {table.name}. "
                    f"Name one of them: {' or '.join(map(repr, spelled))}."
                )
            merged[part] = np.where(known[chosen] | (at < 0), chosen, at)
    return values.take(merged)


def holds_text(series: pd.Series) -> bool:
    if series.dtype == object:
        return pd.api.types.infer_dtype(series) in ("string", "empty")
    return isinstance(series.dtype, pd.StringDtype) or series.dtype.kind == "U"  # The last is Arrow's.


def _concatenate(pieces: list[ObsValues], sources: list[str], name: str) -> ObsValues:
    """Join columns whose types may differ. Categories keep their order, and then follow first appearance."""
    if len(pieces) == 1:
        return pieces[0]
    pieces = [piece._replace(series=unbox(piece.series)) for piece in pieces]
    # A column with no value has whatever type its writer chose, which says nothing.
    has_values = [piece.series.notna().any() for piece in pieces]
    telling = [piece for piece, has in zip(pieces, has_values, strict=True) if has] or pieces[:1]
    if all(is_numeric(piece.series) for piece in telling):
        return ObsValues(_concatenate_numbers([piece.series for piece in pieces], name))
    if any(text is None and (own.dtype == "category" or is_numeric(own)) for own, text in telling):
        return ObsValues(_concatenate_labels([piece.series for piece in pieces], sources, name))

    filled = [
        piece if has else telling[0].take(np.full(len(piece.series), -1, np.int8))
        for piece, has in zip(pieces, has_values, strict=True)
    ]
    if any(piece.text_dtype is None for piece in filled):
        joined = pd.concat([piece.as_stored() for piece in filled], ignore_index=True)
        if joined.dtype == object:  # Missing values are spelled alike, as they are after coding.
            joined = pd.Series(np.where(joined.isna(), np.nan, joined.to_numpy()), dtype=object, copy=False)
        return ObsValues(joined)
    labels = _concatenate_labels([piece.series for piece in filled], sources, name).cat
    dtype = pd.concat([pd.Series([""], dtype=own) for own in {piece.text_dtype for piece in filled}]).dtype
    return ObsValues(labels.reorder_categories(labels.categories.sort_values()), dtype)


def _concatenate_labels(pieces: list[pd.Series], sources: list[str], name: str) -> pd.Series:
    parts = [as_labels(piece, name) for piece in pieces]
    labels = [part.categories for part in parts]
    if len({own.dtype for own in labels if own.dtype.kind == "f"}) > 1:
        # Widened as they are spelled, so that float32's 0.1 is the same label as float64's.
        labels = [
            pd.Index(own.to_numpy().astype(str).astype(np.float64)) if own.dtype == np.float32 else own
            for own in labels
        ]
    texts = [source for source, own in zip(sources, labels, strict=True) if len(own) and not is_numeric(own)]
    if texts:
        labels = [_as_text(own, source, texts[0], name) for own, source in zip(labels, sources, strict=True)]
    else:
        _common_type([own for own in labels if len(own)], name)
    union = pd.Index(list(dict.fromkeys(label for own in labels for label in own)), tupleize_cols=False)
    codes = [
        recode(part.codes, union.get_indexer(own.tolist())) for part, own in zip(parts, labels, strict=True)
    ]
    ordered = all(part.ordered and part.categories.equals(union) for part in parts)
    return pd.Series(pd.Categorical.from_codes(np.concatenate(codes), union, ordered=ordered), copy=False)


def _common_type(pieces: Sequence[pd.Series | pd.Index], name: str) -> np.dtype[Any]:
    """Return the type that holds the numbers of all pieces, or raise if it would round an integer."""
    types = {getattr(piece.dtype, "numpy_dtype", piece.dtype) for piece in pieces if is_numeric(piece)}
    dtype = np.result_type(bool, *types)
    if dtype.kind == "f" and any(exceeds_float64(pd.Series(piece)) for piece in pieces):
        raise ConflictError(
            f"The column {name!r} is stored as {listing(sorted(map(str, types)))}, and no one type holds all "
            "its integers exactly. Store it in the same type everywhere."
        )
    return dtype


def _concatenate_numbers(pieces: list[pd.Series], name: str) -> pd.Series:
    dtype = _common_type(pieces, name)
    values = np.concatenate(
        [
            piece.to_numpy(dtype, na_value=np.nan if dtype.kind == "f" else dtype.type(0))
            if is_numeric(piece)
            else np.full(len(piece), np.nan if dtype.kind == "f" else 0, dtype)
            for piece in pieces
        ]
    )
    if dtype.kind == "f" or all(isinstance(piece.dtype, np.dtype) and is_numeric(piece) for piece in pieces):
        return pd.Series(values, copy=False)
    return pd.Series(pd.array(values)).mask(np.concatenate([piece.isna().to_numpy() for piece in pieces]))


def _as_text(labels: pd.Index, source: str, text_source: str, name: str) -> pd.Index:
    """Spell whole numbers, so that donor 1 of one file is donor "1" of another."""
    if not is_numeric(labels):
        return labels
    if labels.dtype.kind != "f":
        return labels.astype(str)
    if not all(float(label).is_integer() for label in labels):
        raise ConflictError(f"The column {name!r} holds numbers in {source}, but text in {text_source}.")
    return pd.Index([str(int(label)) for label in labels], dtype=object)


def ascending(rows: Array) -> tuple[Array, Array | None]:
    """Return the distinct rows in order, and each given row's place among them if that is not its own."""
    if (rows[1:] > rows[:-1]).all():
        return rows, None
    distinct, places = np.unique(rows, return_inverse=True)
    return distinct, places


def _read_rows(table: Table, name: str, rows: Array | None, *, code_text: bool) -> ObsValues:
    """Read a column. With `code_text`, strings are held as codes."""
    with table.opened():
        if code_text:
            return _coded(_column_slices(table, name, rows)) or _read_rows(table, name, rows, code_text=False)
        return ObsValues(_joined(_column_slices(table, name, rows)))


def _joined(slices: Iterable[pd.Series]) -> pd.Series:
    first, *others = slices
    if others:
        return pd.concat([first, *others], ignore_index=True)
    return pd.Series(first.array, dtype=first.dtype, name=first.name, copy=False)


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
    for span, wanted in spans_of(slices, rows, table.n_rows):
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
