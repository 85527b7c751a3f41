"""Find an obs column in a dataset's tables, and join it over modalities and datasets."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from cellpipes._catalog.encoding import as_labels, exceeds_float64, is_numeric, unbox
from cellpipes._catalog.pairing import AlignedTable, Pairing
from cellpipes._errors import ConflictError, listing
from cellpipes._formats.dataset import NO_MODALITY
from cellpipes._imports import pd
from cellpipes._types import Array


def column_names(pairing: Pairing) -> list[str]:
    """Return every name that `read_column` finds: global, bare, then with the modality."""
    tables = {key: aligned.table for key, aligned in pairing.modalities.items()}
    names = [] if pairing.global_part is None else list(pairing.global_part.table.columns)
    names += [column for table in tables.values() for column in table.columns]
    names += [
        f"{key}:{column}" for key, table in tables.items() if key != NO_MODALITY for column in table.columns
    ]
    return list(dict.fromkeys(names))


def read_column(pairing: Pairing, name: str) -> pd.Series | None:
    """Return the column's value for each of the dataset's cells, or None if the dataset lacks it."""
    # The modality's own column comes before a global one of that spelling, which is a copy and may be stale.
    for key, aligned in pairing.modalities.items():
        column = name.removeprefix(f"{key}:")
        if key != NO_MODALITY and column != name and column in aligned.table.columns:
            return _merge([aligned], column, pairing)
    holders = [aligned for aligned in pairing.modalities.values() if name in aligned.table.columns]
    global_part = pairing.global_part
    if global_part is None or name not in global_part.table.columns:
        return _merge(holders, name, pairing) if holders else None
    if pairing.unclear_barcode is not None:
        raise ConflictError(
            f"{global_part.table.name}/{name} cannot be matched to the cells, since the barcode "
            f"{pairing.unclear_barcode!r} repeats. Make the barcodes unique, or name a modality's column."
        )
    if holders and global_part.rows is not None and (global_part.rows < 0).any():
        # Modalities know the cells that the global table lacks, if they mean the same by the name.
        with suppress(ConflictError):
            return _merge([global_part, *holders], name, pairing)
    return _merge([global_part], name, pairing)


def _merge(holders: list[AlignedTable], name: str, pairing: Pairing) -> pd.Series:
    """Return for each cell the value that its tables agree on."""
    pieces = [table.column(name) for table, _ in holders]
    if len(holders) == 1:
        rows = holders[0].rows
        return pieces[0] if rows is None else _take(pieces[0], rows)
    values = concatenate(pieces, [table.name for table, _ in holders], name)
    known = np.append(values.notna().to_numpy(), False)
    codes = pd.factorize(values)[0]
    starts = np.cumsum([0, *map(len, pieces)])
    chosen = np.full(pairing.n_cells, -1)
    for (table, rows), start in zip(holders, starts, strict=False):
        at = np.arange(pairing.n_cells) + start if rows is None else np.where(rows < 0, -1, rows + start)
        both = np.flatnonzero(known[chosen] & known[at])
        if len(differing := both[codes[chosen[both]] != codes[at[both]]]):
            cell = differing[0]
            earlier = holders[np.searchsorted(starts, chosen[cell], side="right") - 1].table
            spelled = [
                f"{key}:{name}"
                for key, aligned in pairing.modalities.items()
                if name in aligned.table.columns
            ]
            raise ConflictError(
                f"The modalities disagree about {name!r}: the cell {pairing.barcodes()[cell]!r} has "
                f"{values.iloc[chosen[cell]]} in {earlier.name} and {values.iloc[at[cell]]} in {table.name}. "
                f"Name one of them: {' or '.join(map(repr, spelled))}."
            )
        chosen = np.where(known[chosen] | (at < 0), chosen, at)
    return _take(values, chosen)


def _take(series: pd.Series, rows: Array) -> pd.Series:
    """Pick rows, with a missing value for -1 that costs integers no precision."""
    if (rows < 0).any() and isinstance(series.dtype, np.dtype) and series.dtype.kind in "biu":
        series = pd.Series(pd.array(series.to_numpy()))
    return pd.Series(series.array.take(rows, allow_fill=True))


def stack_column(pairings: Sequence[Pairing], name: str) -> pd.Series | None:
    """Read a column from every dataset. It is missing for the cells of those that lack it."""
    return _stack([read_column(pairing, name) for pairing in pairings], pairings, name)


def stack_all_columns(pairings: Sequence[Pairing], names: Iterable[str]) -> dict[str, pd.Series]:
    """Read many columns with one visit to each file, and leave out those that are in conflict."""
    pieces: dict[str, list[pd.Series | None]] = {name: [] for name in names}
    for pairing in pairings:
        with pairing.opened():
            for name in list(pieces):
                try:
                    pieces[name].append(read_column(pairing, name))
                except ConflictError:
                    del pieces[name]
    columns = {}
    for name in list(pieces):
        with suppress(ConflictError):
            columns[name] = _stack(pieces.pop(name), pairings, name)
    return columns


def _stack(pieces: list[pd.Series | None], pairings: Sequence[Pairing], name: str) -> pd.Series | None:
    real = [
        (piece, pairing.name) for piece, pairing in zip(pieces, pairings, strict=True) if piece is not None
    ]
    if not real:
        return None
    values = concatenate([piece for piece, _ in real], [source for _, source in real], name)
    if len(real) == len(pieces):
        return values
    has = np.repeat([piece is not None for piece in pieces], [pairing.n_cells for pairing in pairings])
    return _take(values, np.where(has, np.cumsum(has) - 1, -1))


def concatenate(pieces: list[pd.Series], sources: list[str], name: str) -> pd.Series:
    """Join columns whose types may differ. Categories keep their order, and then follow first appearance."""
    if len(pieces) == 1:
        return pieces[0]
    pieces = [unbox(piece) for piece in pieces]
    # A column with no value has whatever type its writer chose, which says nothing.
    telling = [piece for piece in pieces if piece.notna().any()] or pieces[:1]
    if all(is_numeric(piece) for piece in telling):
        return _concatenate_numbers(pieces, name)
    if all(piece.dtype != "category" and not is_numeric(piece) for piece in telling):
        blank = telling[0].iloc[:0]
        filled = [piece if piece.notna().any() else _take(blank, np.full(len(piece), -1)) for piece in pieces]
        return pd.concat(filled, ignore_index=True)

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
    union = pd.Index(list(dict.fromkeys(label for own in labels for label in own)), tupleize_cols=False)
    dtype = np.min_scalar_type(-1 - len(union))
    codes = [
        np.append(union.get_indexer(own.tolist()), -1).astype(dtype)[part.codes]
        for part, own in zip(parts, labels, strict=True)
    ]
    ordered = all(part.ordered and part.categories.equals(union) for part in parts)
    return pd.Series(pd.Categorical.from_codes(np.concatenate(codes), union, ordered=ordered))


def _concatenate_numbers(pieces: list[pd.Series], name: str) -> pd.Series:
    types = {getattr(piece.dtype, "numpy_dtype", piece.dtype) for piece in pieces if is_numeric(piece)}
    dtype = np.result_type(*types)
    if dtype.kind == "f" and any(map(exceeds_float64, pieces)):
        raise ConflictError(
            f"The column {name!r} is stored as {listing(sorted(map(str, types)))}, and no one type holds all "
            "its integers exactly. Store it in the same type everywhere."
        )
    values = np.concatenate(
        [
            piece.to_numpy(dtype, na_value=np.nan if dtype.kind == "f" else dtype.type(0))
            if is_numeric(piece)
            else np.full(len(piece), np.nan if dtype.kind == "f" else 0, dtype)
            for piece in pieces
        ]
    )
    if dtype.kind == "f" or all(isinstance(piece.dtype, np.dtype) and is_numeric(piece) for piece in pieces):
        return pd.Series(values)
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
