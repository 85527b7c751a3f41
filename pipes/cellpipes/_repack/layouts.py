"""Lay stacked sources out as an AnnData or as a MuData.

Write one modality of several sources as one AnnData.

What a MuData has beside its modalities: the global tables, and the maps from them to each modality.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from tqdm import tqdm

from cellpipes._catalog.features import Features, Item, Measured, join_features
from cellpipes._catalog.obs_columns import stack_column
from cellpipes._catalog.open import Address
from cellpipes._catalog.pairing import AlignedTable, Pairing
from cellpipes._errors import ConflictError, choices
from cellpipes._formats.contract import NO_MODALITY, Dataset, Element, Modality
from cellpipes._formats.tables import read_names
from cellpipes._imports import scipy
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.readers import MemoryCSR
from cellpipes._matrix.views import stack, take_rows
from cellpipes._repack.elements import mapping, tag, write_array, write_csr, write_dense, write_table
from cellpipes._types import Array

NamedColumns = Iterable[tuple[str, pd.Series]]


@dataclass
class Writer:
    """The options of one repack, and the record of what it wrote and left out."""

    join: str | None
    var_names: str | None
    # Whether the user named the matrices, so that none may be passed over.
    strict: bool
    # It counts rows.
    bar: tqdm
    written: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _matched_by_column: bool = False
    _var_columns: list[str] = field(default_factory=list)

    def anndata(
        self,
        group: h5py.Group,
        parts: Sequence[Modality],
        matrices: dict[str, Address],
        barcodes: pd.Index,
        columns: NamedColumns,
    ) -> pd.Index:
        """Write the parts' cells one after another, and return the features' names."""
        tag(group, "anndata")
        for name in ("layers", "obsm", "obsp", "uns", "varm", "varp"):
            mapping(group, name)
        self.table(group, "obs", barcodes, columns)
        var: pd.DataFrame | None = None
        for path, origin in matrices.items():
            if path.startswith("obsm/"):
                self.obsm(group, path, origin, parts, [None] * len(parts), barcodes)
            elif path == "raw/X":
                raw = tag(group.create_group("raw"), "raw")
                mapping(raw, "varm")
                own = self._matrix(group, path, origin, parts, None)
                self.table(raw, "var", own.index, own.items())
            else:
                own = self._matrix(group, path, origin, parts, var)
                var = own if var is None else var
        if var is None:
            features, _ = self._joined([_without_values(part) for part in parts])
            var = features.var()
        self.table(group, "var", var.index, var.items())
        return var.index

    def table(self, group: h5py.Group, name: str, index: pd.Index, columns: NamedColumns) -> None:
        where = f"{group.name}/{name}".removeprefix("/mod").lstrip("/")
        refused = write_table(group, name, index, columns)
        self.left_out += [f"the column {column!r} of {where} (HDF5 cannot name it)" for column in refused]

    def columns(self, pairings: Sequence[Pairing], names: Iterable[str]) -> Iterator[tuple[str, pd.Series]]:
        for name in dict.fromkeys(names):
            try:
                if values := stack_column(pairings, name):
                    yield name, values.series
            except ConflictError as error:
                self.left_out.append(f"the column {name!r} ({str(error).rstrip('.')})")

    def own_columns(self, parts: Sequence[Modality]) -> Iterator[tuple[str, pd.Series]]:
        pairings = [
            Pairing(part.name, part.obs.n_rows, {NO_MODALITY: AlignedTable(part.obs, None)}) for part in parts
        ]
        return self.columns(pairings, (name for part in parts for name in part.obs.columns))

    def obsm(
        self,
        group: h5py.Group,
        path: str,
        origin: Address,
        parts: Sequence[Modality],
        rows: Sequence[Array | None],
        barcodes: pd.Index,
    ) -> None:
        """Write these rows of each part. Embeddings stay dense, and tables stay tables."""
        self.bar.set_description(str(origin))
        try:
            elements = [part.open(origin.path) for part in parts]
            features, moved = join_features(elements, [None] * len(parts), self.join)
        except (TypeError, ValueError) as error:
            if self.strict:
                raise
            self.left_out.append(f"{origin} ({str(error).rstrip('.')})")
            self.bar.update(len(barcodes))
            return
        matrix = _stacked([each and take_rows(each, at) for each, at in zip(moved, rows, strict=True)])
        if matrix.is_sparse:
            write_csr(group, path, matrix, self.bar.update)
        elif not origin.path.startswith("obsm/") or (names := features.names()) is None:
            write_dense(group, path, matrix, self.bar.update)
        else:
            frame = pd.DataFrame(matrix.read(np.arange(len(barcodes))), columns=names)
            self.table(group, path, barcodes, frame.items())
            self.bar.update(len(barcodes))
        self._record(origin, path)

    def check_var_names(self) -> None:
        if self.var_names is not None and not self._matched_by_column:
            known = dict.fromkeys(self._var_columns)
            raise KeyError(f"There is no var column {self.var_names!r}. {choices(self.var_names, known)}")

    def _matrix(
        self,
        group: h5py.Group,
        path: str,
        origin: Address,
        parts: Sequence[Modality],
        var: pd.DataFrame | None,
    ) -> pd.DataFrame:
        """Write a matrix whose features must be those of `var`, if that is given, and return its own."""
        self.bar.set_description(str(origin))
        elements = [part.open(origin.path) for part in parts]
        features, moved = self._joined(elements)
        own = features.var()
        if var is not None and not own.index.equals(var.index):
            raise ValueError(
                f"{origin} cannot be written as {path}: X and the layers share one var, and it has other "
                "features. Leave one of them out."
            )
        items = [Item(element.matrix.shape[0], element.measured) for element in elements]
        if var is None and not Measured(features, items).mask().patterns.all():
            if self.join != "outer":
                raise ValueError(
                    f"Some cells of {origin} did not measure every feature, and the new file could not tell "
                    'those from measured zeros. To write them as zeros, pass join="outer". A cache folder '
                    "keeps the difference."
                )
            self.notes.append(f"In {origin}, features that a source lacks are zeros, like measured ones.")
        write_csr(group, path, _stacked(moved), self.bar.update)
        self._record(origin, path)
        return own

    def _joined(self, elements: list[Element]) -> tuple[Features, list[RowReader | None]]:
        known = [[] if each.var is None else each.var.columns for each in elements]
        # A source without the column is matched by its index, which may hold the same ids.
        columns = [self.var_names if self.var_names in own else None for own in known]
        self._matched_by_column |= any(columns)
        self._var_columns += known[0]
        return join_features(elements, columns, self.join)

    def _record(self, origin: Address, path: str) -> None:
        self.written.append(str(origin) if origin.path == path else f"{origin} as {path}")


def _stacked(parts: Sequence[RowReader | None]) -> RowReader:
    return stack(parts, [part.shape[0] for part in parts if part is not None])


def _without_values(part: Modality) -> Element:
    """Stand in for X where none is written, so that the features can be joined all the same."""
    if (var := part.open_var()) is None:
        raise ValueError(f"{part.name} has no var, so its features are unknown.")
    return Element(MemoryCSR(scipy.sparse.csr_array((part.obs.n_rows, var.n_rows)), part.name), var)


def _within(chosen: dict[Address, Address], key: str | None) -> dict[str, Address]:
    return {target.path: origin for target, origin in chosen.items() if target.modality == key}


def _index(names: Sequence[Array], suffixes: Sequence[str], titles: set[str | None]) -> pd.Index:
    joined = np.concatenate([own + end if end else own for own, end in zip(names, suffixes, strict=True)])
    return pd.Index(joined, dtype=object, name=titles.pop() if len(titles) == 1 else None)


def write_anndata(
    writer: Writer,
    file: h5py.File,
    datasets: list[Dataset],
    pairings: list[Pairing],
    chosen: dict[Address, Address],
    keys: list[str],
) -> None:
    (key,) = keys
    parts = [dataset.modalities[key] for dataset in datasets]
    tables = [part.obs for part in parts]
    barcodes = _index([read_names(t) for t in tables], [""] * len(parts), {t.index_name for t in tables})
    # A MuData's global columns come along, where the modality has none of that name.
    alone = [pairing.cells_of(key) for pairing in pairings]
    names = dict.fromkeys(name for table in tables for name in table.columns)
    global_part = [name for each in alone if each.global_part for name in each.global_part.table.columns]
    names |= dict.fromkeys([name for name in global_part if name.removeprefix(f"{key}:") not in names])
    columns = chain.from_iterable(
        writer.columns(
            [
                replace(p, global_part=None) if name in t.columns else p
                for p, t in zip(alone, tables, strict=True)
            ],
            [name],
        )
        for name in names
    )
    writer.anndata(file, parts, _within(chosen, key), barcodes, columns)
    for origin in _within(chosen, None).values():
        writer.left_out.append(f"the global {origin} (it needs an h5mu)")
        writer.bar.update(len(barcodes))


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


def write_mudata(
    writer: Writer,
    file: h5py.File,
    datasets: list[Dataset],
    pairings: list[Pairing],
    chosen: dict[Address, Address],
    keys: list[str],
) -> None:
    if len(datasets) > 1:
        datasets, pairings = _apart(datasets, pairings)
    names = [pairing.barcodes() for pairing in pairings]
    suffixes = [""] * len(datasets)
    if len(datasets) > 1 and pd.Index(np.concatenate([pd.unique(own) for own in names])).has_duplicates:
        suffixes = [f"-{i}" for i in range(len(datasets))]
        writer.notes.append(
            "Barcodes repeat between the sources, and an h5mu pairs cells by them, so each now ends in its "
            f"source's number, from -0 to {suffixes[-1]}."
        )
    features = {}
    for key in keys:
        parts = [dataset.modalities[key] for dataset in datasets if key in dataset.modalities]
        ends = [end for dataset, end in zip(datasets, suffixes, strict=True) if key in dataset.modalities]
        index = _index(
            [read_names(part.obs) for part in parts], ends, {part.obs.index_name for part in parts}
        )
        group = file.create_group(f"mod/{key}")
        features[key] = writer.anndata(group, parts, _within(chosen, key), index, writer.own_columns(parts))

    barcodes = _index(
        names, suffixes, {dataset.global_part.obs.index_name for dataset in datasets if dataset.global_part}
    )
    writer.table(file, "obs", barcodes, global_columns(writer, pairings))
    mapping(file, "obsm")
    global_part = [dataset.global_part for dataset in datasets if dataset.global_part is not None]
    rows = [pairing.global_part and pairing.global_part.rows for pairing in pairings]
    for path, origin in _within(chosen, None).items():
        if any(p.unclear_barcode is not None for p in pairings) or any(
            r is not None and r.min(initial=0) < 0 for r in rows
        ):
            writer.left_out.append(f"{origin} (it does not have one row for each cell)")
            writer.bar.update(len(barcodes))
        else:
            writer.obsm(file, path, origin, global_part, rows, barcodes)
    axes = {dataset.axis for dataset in datasets}
    obs_rows = {key: rows_in(key, pairings) for key in keys}
    write_frame(writer, file, datasets, obs_rows, features, axes.pop() if len(axes) == 1 else 0)


HEADER_BYTES = 512


def write_header(path: Path, version: str) -> None:
    """Fill the user block, without which mudata warns."""
    with path.open("r+b") as file:
        file.write(f"MuData (format-version=0.1.0;creator=cellpipes;creator-version={version})".encode())


def rows_in(modality: str, pairings: Sequence[Pairing]) -> Array:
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


def global_columns(writer: Writer, pairings: Sequence[Pairing]) -> Iterator[tuple[str, pd.Series]]:
    """Return the global columns. A source that has one only in its modalities supplies it from there."""
    return writer.columns(
        pairings, (n for each in pairings if each.global_part for n in each.global_part.table.columns)
    )


def write_frame(
    writer: Writer,
    file: h5py.File,
    datasets: Sequence[Dataset],
    obs_rows: dict[str, Array],
    features: dict[str, pd.Index],
    axis: int,
) -> None:
    """Write the attributes, the global var, and the maps and masks of both axes."""
    tag(file, "MuData").attrs.update({"axis": axis, "encoder": "cellpipes"})
    file["mod"].attrs["mod-order"] = list(features)
    for name in ("obsp", "uns", "varp"):
        mapping(file, name)

    names = pd.Index(np.concatenate([own.to_numpy(object) for own in features.values()]), dtype=object)
    # Features of one name are one feature where the modalities share that axis.
    merges = axis != 0 and all(own.is_unique for own in features.values())
    places, distinct = pd.factorize(names) if merges else (np.arange(len(names)), names)
    var_rows, start = {}, 0
    for key, own in features.items():
        var_rows[key] = np.full(len(distinct), -1)
        var_rows[key][places[start : start + len(own)]] = np.arange(len(own))
        start += len(own)
    var = _global_var(writer, datasets, distinct)
    writer.table(file, "var", var.index, var.items())

    for table, maps in (("obs", obs_rows), ("var", var_rows)):
        for key, rows in maps.items():
            write_array(mapping(file, f"{table}map"), key, (rows + 1).astype(np.uint32))
            write_array(mapping(file, f"{table}m"), key, rows >= 0)


def _global_var(writer: Writer, datasets: Sequence[Dataset], names: pd.Index) -> pd.DataFrame:
    """Describe each feature as the first source that has it does."""
    frames = []
    for dataset in datasets:
        table = dataset.global_part.open_var() if dataset.global_part else None
        if table is not None and table.columns:
            frame = table.frame()
            if frame.index.equals(names):
                return frame
            frames.append(frame)
    if not frames:
        return pd.DataFrame(index=names)
    if writer.var_names is not None or not all(frame.index.is_unique for frame in frames):
        writer.left_out.append("the columns of the global var (its features cannot be matched by name)")
        return pd.DataFrame(index=names)
    joined = pd.concat(frames)
    return joined[~joined.index.duplicated()].reindex(names)
