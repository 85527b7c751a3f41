"""Find an obs column in a dataset's tables, and join it over modalities and datasets.

`cells` ascend and do not repeat, and None stands for all of them. Some cells' values have the type and the
categories of the whole column.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from cellpipes._catalog.encoding import is_numeric, parts
from cellpipes._catalog.obs_values import ObsValues, ascending, concatenate, holds_text, read_rows
from cellpipes._catalog.pairing import AlignedTable, Pairing, cells_by_dataset
from cellpipes._errors import ConflictError
from cellpipes._formats.contract import NO_MODALITY
from cellpipes._plan.seeds import position_dtype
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
        return read_rows(table, name, cells, code_text=code_text)
    if cells is None:
        return read_rows(table, name, None, code_text=code_text).take(rows)
    wanted = rows[cells]
    has = wanted >= 0
    distinct, places = ascending(wanted[has])
    wanted[has] = np.arange(len(distinct), dtype=wanted.dtype) if places is None else places
    return read_rows(table, name, distinct, code_text=code_text).take(
        wanted, nullable=rows.min(initial=0) < 0
    )


def _merge(holders: list[AlignedTable], name: str, pairing: Pairing, code_text: bool) -> ObsValues:
    """Return for each cell the value that its tables agree on."""
    tables = [table for table, _ in holders]
    values = concatenate(
        [read_rows(table, name, None, code_text=code_text) for table in tables],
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


def stack_column(
    pairings: Sequence[Pairing], name: str, cells: Array | None = None, *, code_text: bool = False
) -> ObsValues | None:
    """Read a column from every dataset. It is missing for the cells of those that lack it."""
    pieces = [
        read_column(pairing, name, own, code_text=code_text)
        for pairing, own in cells_by_dataset(pairings, cells)
    ]
    return _stack(pieces, pairings, name, cells, code_text)


def stack_all_columns(
    pairings: Sequence[Pairing], names: Iterable[str], cells: Array | None
) -> dict[str, ObsValues]:
    """Read many columns with one visit to each file, and leave out those that are in conflict."""
    pieces: dict[str, list[ObsValues | None]] = {name: [] for name in names}
    for pairing, own in cells_by_dataset(pairings, cells):
        with pairing.opened():
            for name in list(pieces):
                try:
                    pieces[name].append(read_column(pairing, name, own))
                except ConflictError:
                    del pieces[name]
    columns = {}
    for name in list(pieces):
        with suppress(ConflictError):
            if stacked := _stack(pieces.pop(name), pairings, name, cells, False):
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
    values = concatenate([piece for piece, _ in real], [source for _, source in real], name)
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
