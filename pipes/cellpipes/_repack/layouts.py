"""Lay stacked sources out as an AnnData or a MuData."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import h5py
import numpy as np
import pandas as pd
from tqdm import tqdm

from cellpipes._catalog.features import Item, Measured, Peaks, stack_items
from cellpipes._catalog.inputs import take_modality
from cellpipes._catalog.obs_columns import stack_column
from cellpipes._catalog.open import Address
from cellpipes._catalog.pairing import Pairing, pair_tables
from cellpipes._errors import ConflictError
from cellpipes._formats.contract import NO_MODALITY, Dataset, Element, Modality
from cellpipes._formats.tables import read_names
from cellpipes._imports import scipy
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.readers import MemoryCSR
from cellpipes._types import Array
from cellpipes._write.elements import (
    NamedColumns,
    feature_maps,
    mapping,
    start_anndata,
    start_mudata,
    tag,
    write_csr,
    write_dense,
    write_maps,
    write_table,
)


@dataclass
class Writer:
    """The options of one repack, and the record of what it wrote and left out."""

    # Where each matrix to write comes from.
    chosen: dict[Address, Address]
    join: str | None
    var_names: str | None
    peaks: Peaks
    # Whether a source's features of one name are added up.
    sums: bool
    # Whether the user named the matrices, so that none may be passed over.
    strict: bool
    # It counts rows.
    bar: tqdm
    left_out: list[str]
    written: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Those of all the var tables that were read.
    var_columns: dict[str, None] = field(default_factory=dict)
    # The features of each matrix that was written.
    measured: dict[str, Measured] = field(default_factory=dict)

    def h5ad(self, file: h5py.File, datasets: list[Dataset], key: str) -> None:
        """Write one modality. A MuData's global columns come along, where it has none of that name."""
        parts = [take_modality(dataset, key) for dataset in datasets]
        self._anndata(file, key, parts, [read_names(part.obs) for part in parts])
        for origin in self._within(None).values():
            self._skip(f"the global {origin} (it needs an h5mu)", sum(part.obs.n_rows for part in parts))

    def h5mu(
        self, file: h5py.File, datasets: list[Dataset], pairings: list[Pairing], keys: list[str]
    ) -> None:
        if len(datasets) > 1:
            datasets, pairings = _apart(datasets, pairings)
        names = [np.concatenate([np.empty(0, object), *pairing.barcode_slices()]) for pairing in pairings]
        if len(datasets) > 1 and pd.Index(np.concatenate([pd.unique(own) for own in names])).has_duplicates:
            suffixes = [f"-{i}" for i in range(len(datasets))]
            self.notes.append(
                "Barcodes repeat between the sources, and an h5mu pairs cells by them, so each now ends in "
                f"its source's number, from -0 to {suffixes[-1]}."
            )
            names = [own + suffix for own, suffix in zip(names, suffixes, strict=True)]
        features = {}
        for key in keys:
            holders = [i for i, dataset in enumerate(datasets) if key in dataset.modalities]
            parts = [datasets[i].modalities[key] for i in holders]
            # An h5mu pairs only equal barcodes, so modalities that differ by "-1" get one spelling.
            own = [_in_rows_of(names[i], pairings[i].modalities[key].rows) for i in holders]
            features[key] = self._anndata(file.create_group(f"mod/{key}"), key, parts, own)

        axes = {dataset.axis for dataset in datasets}
        axis = axes.pop() if len(axes) == 1 else 0
        start_mudata(file, keys, axis)
        global_parts = [dataset.global_part for dataset in datasets if dataset.global_part is not None]
        barcodes = _index(names, global_parts)
        # A source that has a global column only in its modalities supplies it from there.
        self._table(file, "obs", barcodes, self._columns(pairings, global_parts))
        rows = [pairing.global_part and pairing.global_part.rows for pairing in pairings]
        has_gaps = any(own is not None and own.min(initial=0) < 0 for own in rows)
        for path, origin in self._within(None).items():
            if has_gaps or any(pairing.unclear_barcode is not None for pairing in pairings):
                self._skip(f"{origin} (it does not have one row for each cell)", len(barcodes))
            else:
                self._obsm(file, path, origin, global_parts, rows, barcodes)
        var_names, var_rows = feature_maps(features, axis)
        var = self._global_var(global_parts, var_names)
        self._table(file, "var", var.index, var.items())
        write_maps(file, {key: _rows_in(key, pairings) for key in keys}, var_rows)

    def _anndata(self, group: h5py.Group, key: str, parts: list[Modality], names: list[Array]) -> pd.Index:
        """Write the parts' cells one after another, and return the features' names."""
        start_anndata(group)
        barcodes = _index(names, parts)
        pairings = [pair_tables(part.name, {NO_MODALITY: part.obs}, None) for part in parts]
        self._table(group, "obs", barcodes, self._columns(pairings, parts))
        var: pd.DataFrame | None = None
        for path, origin in self._within(key).items():
            if path.startswith("obsm/"):
                self._obsm(group, path, origin, parts, [None] * len(parts), barcodes)
            elif path == "raw/X":
                raw = tag(group.create_group("raw"), "raw")
                mapping(raw, "varm")
                own = self._matrix(group, path, origin, parts, None)
                self._table(raw, "var", own.index, own.items())
            else:
                own = self._matrix(group, path, origin, parts, var)
                var = own if var is None else var
        if var is None:
            var = self._stack(list(map(_without_values, parts)))[1].features.var()
        self._table(group, "var", var.index, var.items())
        return var.index

    def _table(self, group: h5py.Group, name: str, index: pd.Index, columns: NamedColumns) -> None:
        where = f"{group.name}/{name}".removeprefix("/mod").lstrip("/")
        refused = write_table(group, name, index, columns)
        self.left_out += [f"the column {column!r} of {where} (HDF5 cannot name it)" for column in refused]

    def _columns(self, pairings: list[Pairing], parts: list[Modality]) -> NamedColumns:
        """Yield each column that any of the parts has, for the cells of `pairings`."""
        for name in dict.fromkeys(name for part in parts for name in part.obs.columns):
            try:
                if values := stack_column(pairings, name):
                    yield name, values.series
            except ConflictError as error:
                self.left_out.append(f"the column {name!r} ({str(error).rstrip('.')})")

    def _matrix(
        self, group: h5py.Group, path: str, origin: Address, parts: list[Modality], var: pd.DataFrame | None
    ) -> pd.DataFrame:
        """Write a matrix whose features must be those of `var`, if that is given, and return its own."""
        self.bar.set_description(str(origin))
        matrix, measured = self._stack([part.open(origin.path) for part in parts])
        own, self.measured[str(origin)] = measured.features.var(), measured
        if var is not None and not own.index.equals(var.index):
            raise ValueError(
                f"{origin} cannot be written as {path}: X and the layers share one var, and it has other "
                "features. Leave one of them out."
            )
        if var is None and not measured.mask().patterns.all():
            if self.join != "outer":
                raise ValueError(
                    f"Some cells of {origin} did not measure every feature, and the new file could not tell "
                    'those from measured zeros. To write them as zeros, pass join="outer". A cache folder '
                    "keeps the difference."
                )
            self.notes.append(f"In {origin}, features that a source lacks are zeros, like measured ones.")
        write_csr(group, path, matrix, self.bar.update)
        self._record(origin, path)
        return own

    def _stack(self, elements: list[Element]) -> tuple[RowReader, Measured]:
        items = []
        for element in elements:
            columns = dict.fromkeys(element.var.columns if element.var else ())
            self.var_columns |= columns
            # A source without the column is matched by its index, which may hold the same ids.
            column = self.var_names if self.var_names in columns else None
            items.append(Item(element, element.matrix.shape[0], column=column))
        return stack_items(items, self.join, self.peaks, sums=self.sums)

    def _obsm(
        self,
        group: h5py.Group,
        path: str,
        origin: Address,
        parts: list[Modality],
        rows: Sequence[Array | None],
        barcodes: pd.Index,
    ) -> None:
        """Write these rows of each part. Embeddings stay dense, and tables stay tables."""
        self.bar.set_description(str(origin))
        try:
            items = [
                Item(part.open(origin.path), part.obs.n_rows if own is None else len(own), own)
                for part, own in zip(parts, rows, strict=True)
            ]
            matrix, measured = stack_items(items, self.join)
        except (TypeError, ValueError) as error:
            if self.strict:
                raise
            self._skip(f"{origin} ({str(error).rstrip('.')})", len(barcodes))
            return
        if matrix.is_sparse:
            write_csr(group, path, matrix, self.bar.update)
        elif not origin.path.startswith("obsm/") or (names := measured.features.names()) is None:
            write_dense(group, path, matrix, self.bar.update)
        else:
            frame = pd.DataFrame(matrix.read(np.arange(len(barcodes))), columns=names)
            self._table(group, path, barcodes, frame.items())
            self.bar.update(len(barcodes))
        self._record(origin, path)

    def _global_var(self, global_parts: list[Modality], names: pd.Index) -> pd.DataFrame:
        """Describe each feature as the first source that has it does."""
        frames = []
        for part in global_parts:
            if (table := part.open_var()) is not None and table.columns:
                frames.append(table.frame())
                if frames[-1].index.equals(names):
                    return frames[-1]
        if frames and self.var_names is None and all(frame.index.is_unique for frame in frames):
            joined = pd.concat(frames)
            return joined[~joined.index.duplicated()].reindex(names)
        if frames:
            self.left_out.append("the columns of the global var (its features cannot be matched by name)")
        return pd.DataFrame(index=names)

    def _within(self, key: str | None) -> dict[str, Address]:
        return {target.path: origin for target, origin in self.chosen.items() if target.modality == key}

    def _record(self, origin: Address, path: str) -> None:
        self.written.append(str(origin) if origin.path == path else f"{origin} as {path}")

    def _skip(self, what: str, n_rows: int) -> None:
        self.left_out.append(what)
        self.bar.update(n_rows)


def _without_values(part: Modality) -> Element:
    """Stand in for X where none is written, so that the features can be joined all the same."""
    if (var := part.open_var()) is None:
        raise ValueError(f"{part.name} has no var, so its features are unknown.")
    return Element(MemoryCSR(scipy.sparse.csr_array((part.obs.n_rows, var.n_rows)), part.name), var)


def _in_rows_of(by_cell: Array, rows: Array | None) -> Array:
    """Return the values of a modality's cells, in its own order. `rows` has each cell's row, or -1."""
    return by_cell if rows is None else by_cell[np.argsort(rows)[np.count_nonzero(rows < 0) :]]


def _index(names: list[Array], parts: list[Modality]) -> pd.Index:
    """Join barcodes, under the title that all the parts have for them."""
    titles = {part.obs.index_name for part in parts}
    return pd.Index(np.concatenate(names), dtype=object, name=titles.pop() if len(titles) == 1 else None)


def _apart(datasets: list[Dataset], pairings: list[Pairing]) -> tuple[list[Dataset], list[Pairing]]:
    """Make a source of each modality whose cells are not those of others that have the same barcodes."""
    sources = []
    for dataset, pairing in zip(datasets, pairings, strict=True):
        n_rows = sum(own.obs.n_rows for own in dataset.modalities.values())
        if dataset.axis == 1 and n_rows == pairing.n_cells:
            sources += [
                (replace(dataset, modalities={key: own}), pairing.cells_of(key))
                for key, own in dataset.modalities.items()
            ]
        else:
            sources.append((dataset, pairing))
    return [dataset for dataset, _ in sources], [pairing for _, pairing in sources]


def _rows_in(modality: str, pairings: Sequence[Pairing]) -> Array:
    """Return each cell's row in the stacked modality, or -1."""
    found, start = [], 0
    for pairing in pairings:
        if modality not in pairing.modalities:
            found.append(np.full(pairing.n_cells, -1))
            continue
        table, rows = pairing.modalities[modality]
        rows = np.arange(pairing.n_cells) if rows is None else rows.astype(np.int64)
        found.append(np.where(rows < 0, -1, rows + start))
        start += table.n_rows
    return np.concatenate(found)
