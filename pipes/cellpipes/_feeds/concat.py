"""`concat`: each part becomes one dataset of a new catalog, which stacks them as `open` stacks files."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from cellpipes._cache.matrices import device_of
from cellpipes._catalog.catalog import DIGEST_LENGTH, Catalog, LazyMapping
from cellpipes._catalog.encoding import Column, find_labels
from cellpipes._catalog.features import FeatureMask, Item
from cellpipes._catalog.obs_columns import ObsValues
from cellpipes._catalog.open import (
    Join,
    Source,
    as_peaks,
    check_join,
    check_keys,
    join_of_each,
    obs_options,
    stack_matrices,
)
from cellpipes._catalog.pairing import AlignedTable, Pairing, open_graph
from cellpipes._errors import listing
from cellpipes._feeds import derive
from cellpipes._feeds.selection import Selection
from cellpipes._formats.contract import NO_MODALITY, Element
from cellpipes._formats.tables import ALL_ROWS, FrameTable, Table
from cellpipes._imports import pd
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import keep_rows
from cellpipes._plan.seeds import position_dtype
from cellpipes._types import Array

C = TypeVar("C")


def listed_parts(parts: Any, cells_type: type[C]) -> tuple[list[Hashable] | None, list[C]]:
    """Return a dict's keys, and the parts."""
    if isinstance(parts, (cells_type, str, set, frozenset)) or not isinstance(parts, Iterable):
        raise TypeError(f"concat() takes a list or a dict of Cells, not a {type(parts).__name__}.")
    labels, listed = (
        (list(parts), list(parts.values())) if isinstance(parts, Mapping) else (None, list(parts))
    )
    if not listed:
        raise ValueError("concat() needs at least one part.")
    for part in listed:
        if not isinstance(part, cells_type):
            raise TypeError(
                f"concat() stacks Cells, not a {type(part).__name__}. Give it what cellpipes.open() returns, "
                "before .batch()."
            )
    return labels, listed


def concat(
    given: Sequence[Selection],
    labels: list[Hashable] | None,
    join: Join,
    peaks: object,
    source: Source | None,
) -> Selection:
    """Stack the parts. `labels` are a dict's keys."""
    check_join(join)
    parts = [_Part(each, i if labels is None else labels[i]) for i, each in enumerate(given)]
    modality_of = {
        key: part.catalog.modality_of.get(key, key)
        for part in reversed(parts)
        for key in part.catalog.matrices
    }
    keys = list(dict.fromkeys(key for part in parts for key in part.catalog.matrices))
    _require_named_modalities(parts)
    _require_distinct_sources(parts)
    devices = {part.device for part in parts}
    if len(devices) > 1:
        raise ValueError(
            f"The parts are in different places: {listing(sorted(str(each or 'cpu') for each in devices))}. "
            "Call .cache(device=...) after concat(), on all cells."
        )

    columns = list(dict.fromkeys(key for part in parts for key in part.batch_columns))
    fixed = {key: _all_labels(parts, key) for key in columns if any(part.fixes(key) for part in parts)}
    unknown = "missing" if any(part.catalog.drops_unknown for part in parts) else "error"
    source = {source: labels} if isinstance(source, str) and labels is not None else source
    options = obs_options(columns, source, fixed, unknown)
    masks = any(part.catalog.present or len(part.catalog.matrices) < len(keys) for part in parts)
    check_keys(options, keys, masks=masks)

    items = {key: [part.item(key) for part in parts] for key in keys}
    stacks, measured = stack_matrices(items, join_of_each(join, modality_of), as_peaks(peaks))
    present = {key: np.concatenate([part.present(key) for part in parts]) for key in keys if masks}
    elements = LazyMapping({key: partial(_describe, parts, key) for key in keys})
    pairings = [part.pairing() for part in parts]
    catalog = Catalog(options, pairings, elements, stacks, measured, present, modality_of)
    catalog.columns |= {key: _with_own_codes(catalog.columns[key], parts, key) for key in columns}

    places = list(dict.fromkeys(part.cells.cached_where or "" for part in parts))
    stacked = Selection(catalog, catalog.n_cells, cached_where=" and ".join(places) if all(places) else None)
    # A device's kernels read only packed rows, so there the stack is packed anew.
    return derive.cache(stacked, None, device) if (device := devices.pop()) else stacked


def _require_named_modalities(parts: Sequence[_Part]) -> None:
    """Refuse an AnnData's X beside matrices of other names, since it is probably one of those."""
    for plain in (part for part in parts if "X" in part.catalog.matrices):
        for other in parts:
            if (keys := list(other.catalog.matrices)) and plain.catalog.matrices.keys().isdisjoint(keys):
                raise ValueError(
                    f"{plain.name} has the matrix 'X', but {other.name} has {listing(keys)}. Say which one "
                    f"X is: open the first with matrices={{{keys[0]!r}: 'X'}}, or the second with "
                    f"matrices={{'X': {keys[0]!r}}}."
                )


def _require_distinct_sources(parts: Sequence[_Part]) -> None:
    """Refuse to give different samples one label. Objects are named by their places in their own lists."""
    first_with: dict[tuple[str, str], Catalog] = {}
    for part in parts:
        if (key := part.catalog.path_column) is None or key in part.cells.assigned:
            continue
        for pairing in (each for each in part.catalog.pairings if not each.paths):
            if not first_with.setdefault((key, pairing.name), part.catalog).has_cells_of(part.catalog):
                raise ValueError(
                    f"Several parts have the label {pairing.name!r} in {key!r}, which would make one sample "
                    f"of them. Open each with labels of its own, as in source={{{key!r}: ['a', 'b']}}."
                )


def _all_labels(parts: Sequence[_Part], key: str) -> pd.Index:
    first, *others = [labels for part in parts if (labels := part.cells.categories.get(key)) is not None]
    for labels in others:
        if len(new := labels[find_labels(first, labels) < 0]):
            first = first.append(new)
    return first


def _with_own_codes(stacked: Column, parts: Sequence[_Part], key: str) -> Column:
    """Keep the codes if all parts agree on them, and keep the -1 of a label that a part has left out."""
    own = [part.coded_column(key) for part in parts]
    labels = own[0].categories if own[0] else None
    if labels is not None and all(each and labels.equals(each.categories) for each in own):
        return Column(np.concatenate([each.values for each in own if each]), labels)
    if stacked.categories is None:
        return stacked
    are_hidden = [
        each.values < 0 if each else np.zeros(p.n_rows, bool) for each, p in zip(own, parts, strict=True)
    ]
    return replace(stacked, values=np.where(np.concatenate(are_hidden), -1, stacked.values))


def _describe(parts: Sequence[_Part], key: str) -> str:
    """Return what a checkpoint holds of a matrix: each part's own description of it, and its rows."""
    identities = [part.cells.identity() for part in parts]
    text = "\n".join(f"{each.get(f'matrix {key}')} {each['cells']} {each['rows']}" for each in identities)
    return f"{len(parts)} parts, {hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]}"


class _Part(Table):
    """Some cells as a dataset. As a table, it is their obs."""

    def __init__(self, cells: Selection, label: Hashable) -> None:
        if cells.catalog is None:
            raise TypeError(
                f"concat() needs cells from cellpipes.open, and part {label!r} is a dataset of your own. "
                "Stack datasets with torch.utils.data.ConcatDataset."
            )
        self.cells, self.catalog, self.n_rows = cells, cells.catalog, len(cells)
        first, *others = self.catalog.pairings
        self.name = first.name + f" and {len(others)} more" * bool(others)
        self._title = f"part {label!r} ({self.name})"
        self.batch_columns = list(dict.fromkeys([*self.catalog.columns, *cells.assigned]))
        self.columns = list(dict.fromkeys([*self.catalog.obs_names(), *cells.assigned]))
        self.device = next(filter(None, map(device_of, self.catalog.matrices.values())), None)
        # A column is read in many slices, and some are merged from whole tables for each.
        self._last_read: tuple[str, ObsValues] | None = None

    def names(self, rows: slice = ALL_ROWS) -> pd.Index:
        return replace(self.cells, rows=self.cells.rows_at(np.arange(*rows.indices(self.n_rows)))).barcodes()

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        last = self._last_read
        if last is None or last[0] != name:
            last = self._last_read = name, self.cells.values(name)
        return last[1]._replace(series=last[1].series.iloc[rows].reset_index(drop=True)).as_stored()

    @contextmanager
    def opened(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._last_read = None

    def fixes(self, key: str) -> bool:
        return key in self.cells.categories and self.catalog.fixed_labels(key) is not None

    def coded_column(self, key: str) -> Column | None:
        if key not in self.cells.categories:
            return None
        if key in self.cells.assigned:
            return self.cells.assigned[key][1]
        return replace(self.catalog.columns[key], values=self.cells.pick(self.catalog.columns[key].values))

    def present(self, key: str) -> Array:
        if key in self.catalog.present:
            return np.asarray(self.cells.pick(self.catalog.present[key]))
        return np.full(self.n_rows, key in self.catalog.matrices)

    def item(self, key: str) -> Item:
        if key not in self.catalog.matrices:
            return Item(None, self.n_rows)
        var = self.catalog.var[key]
        is_unnamed = var.index.equals(pd.RangeIndex(len(var)))
        table = None if is_unnamed else FrameTable(var, f"{key!r} of {self._title}")
        element = Element(keep_rows(self.catalog.matrices[key], self.cells.rows), table)
        return Item(element, self.n_rows, measured=partial(self._measured, key))

    def _measured(self, key: str) -> tuple[FeatureMask, Array]:
        rows = self.cells.rows_at(np.arange(self.n_rows))
        return self.catalog.measured[key], self.catalog.measured_rows[key].runs.at(rows)

    def pairing(self) -> Pairing:
        """Return the part as one dataset. Its modalities' columns are among its own, under their prefixes."""
        pairings = self.catalog.pairings
        no_columns = AlignedTable(FrameTable(pd.DataFrame(index=pd.RangeIndex(self.n_rows)), self.name), None)
        tables = {
            NO_MODALITY: AlignedTable(self, None),
            **{key: no_columns for each in pairings for key in each.modalities if key != NO_MODALITY},
        }
        graphs = {
            key: {
                name: partial(self._graph, f"{key}/obsp/{name}")
                for each in pairings
                for name in each.graphs.get(key, ())
            }
            for key in tables
        }
        paths = tuple(path for each in pairings for path in each.paths)
        return Pairing(self.name, self.n_rows, tables, graphs=graphs, paths=paths)

    def _graph(self, path: str) -> RowReader:
        """Return a graph among these cells alone. An edge to a repeated cell leads to its first copy."""
        positions = np.arange(self.n_rows)
        targets = np.full(self.cells.n_rows, -1, position_dtype(self.n_rows))
        targets[self.cells.rows_at(positions)[::-1]] = positions[::-1]
        return keep_rows(open_graph(self.catalog.pairings, path, targets, self.n_rows), self.cells.rows)
