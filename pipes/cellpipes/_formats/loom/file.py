"""A loom file as `anndata.io.read_loom` shows it."""

from __future__ import annotations

import html
import math
import re
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from cellpipes._formats.contract import Modality
from cellpipes._formats.hdf5_file import HDF5File
from cellpipes._formats.loom.matrix import LoomMatrix
from cellpipes._formats.tables import Table
from cellpipes._imports import h5py, pd
from cellpipes._io.location import Location
from cellpipes._types import Array

# The specification names no index. These are the customs of loompy, anndata, loomR and LoomExperiment,
# and then the ids that Geneformer and Cell Ranger's conversions have.
_INDEX_NAMES = {
    "col_attrs": ("CellID", "obs_names", "cell_names", "colnames"),
    "row_attrs": ("Gene", "var_names", "gene_names", "rownames", "ensembl_id", "Accession"),
}
_ENTITY = re.compile(r"&#?\w+;")


def read(source: object) -> Modality | None:
    file = HDF5File.at(source) if isinstance(source, Location) else None
    if file is None:
        return None
    with file.root() as root:
        has_attributes = "row_attrs" in root or "col_attrs" in root
        if not has_attributes or not isinstance(root.get("matrix"), h5py.Dataset):
            return None
        if len(root["matrix"].shape or ()) != 2:
            raise ValueError(f"{source}:matrix has the shape {root['matrix'].shape}, not genes by cells.")
        n_genes, n_cells = root["matrix"].shape
        by_cell, by_gene = _datasets(root, "col_attrs"), _datasets(root, "row_attrs")
        _check_axis(source, "col_attrs", by_cell, n_cells)
        _check_axis(source, "row_attrs", by_gene, n_genes)
        obs, var = (
            _Attributes(file, "col_attrs", by_cell, n_cells),
            _Attributes(file, "row_attrs", by_gene, n_genes),
        )
        paths = {f"layers/{name}": f"layers/{name}" for name in _datasets(root, "layers")}
        obsm = [name for name, node in by_cell.items() if not _is_column(node) and _holds_numbers(node)]
        unread = [
            f"col_attrs/{name}" for name in by_cell if not _is_column(by_cell[name]) and name not in obsm
        ]
        unread += [f"row_attrs/{name}" for name in by_gene if not _is_column(by_gene[name])]
        unread += [name for name in ("col_graphs", "row_graphs") if len(root.get(name, ()))]
    # For velocyto's files, whose main matrix is the sum of the layers, anndata takes the spliced counts as X.
    main = (
        {"X": "layers/spliced", "layers/matrix": "matrix"} if "layers/spliced" in paths else {"X": "matrix"}
    )
    matrices = {key: partial(_open_layer, file, path, key == "X") for key, path in (main | paths).items()}
    embeddings = {f"obsm/{name}": partial(_read_obsm, file, f"col_attrs/{name}") for name in obsm}
    return Modality(obs, var, {**matrices, **embeddings}, unread=unread)


def _datasets(root: h5py.File, group: str) -> dict[str, h5py.Dataset]:
    members = root[group].items() if isinstance(root.get(group), h5py.Group) else ()
    return {name: node for name, node in members if isinstance(node, h5py.Dataset) and node.shape}


def _check_axis(source: object, group: str, nodes: dict[str, h5py.Dataset], length: int) -> None:
    """With no index to read, nothing else would show that a matrix was written as cells by genes."""
    if nodes and all(len(node) != length for node in nodes.values()):
        name, node = next(iter(nodes.items()))
        raise ValueError(
            f"{source}: {group}/{name} has {len(node)} values, but the matrix has {length}. A loom matrix "
            "must be genes by cells."
        )


def _is_column(node: h5py.Dataset) -> bool:
    return math.prod(node.shape[1:]) == 1 and not node.dtype.names


def _holds_numbers(node: h5py.Dataset) -> bool:
    """SCope and pySCENIC store a table of numbers as one array with named fields."""
    types = [node.dtype[name] for name in node.dtype.names] if node.dtype.names else [node.dtype]
    return all(dtype.kind in "biuf" for dtype in types)


def _open_layer(file: HDF5File, path: str, as_float32: bool) -> LoomMatrix:
    return LoomMatrix(file.matrix(path), as_float32=as_float32)


def _read_obsm(file: HDF5File, path: str) -> Array:
    values = file.read(path)
    values = structured_to_unstructured(values) if values.dtype.names else values
    return values.reshape(len(values), math.prod(values.shape[1:]))


class _Attributes(Table):
    """The attributes of one axis that have one value for each cell or gene."""

    def __init__(self, file: HDF5File, group: str, nodes: dict[str, h5py.Dataset], n_rows: int) -> None:
        self._file, self._group, self.n_rows = file, group, n_rows
        self._lengths = {name: len(node) for name, node in nodes.items() if _is_column(node)}
        self._index = next((name for name in _INDEX_NAMES[group] if name in self._lengths), None)
        # anndata takes only loompy's own as the index, and shows the others as columns.
        self.index_name = self._index if self._index == _INDEX_NAMES[group][0] else None
        self.columns = [name for name in self._lengths if name != self.index_name]

    def names(self, rows: slice = slice(None)) -> Array:
        names = (
            np.arange(*rows.indices(self.n_rows)) if self._index is None else self._read(self._index, rows)
        )
        return names if names.dtype == object else names.astype(str).astype(object)

    def column(self, name: str, rows: slice = slice(None)) -> pd.Series:
        return pd.Series(self._read(name, rows))

    def opened(self) -> AbstractContextManager[object]:
        return self._file.root()

    def _read(self, name: str, rows: slice) -> Array:
        path = f"{self._group}/{name}"
        if self._lengths[name] != self.n_rows:
            raise ValueError(
                f"{self.name}: {path} has {self._lengths[name]} values, but the matrix has {self.n_rows}."
            )
        values = self._file.read(path, rows).ravel()
        if values.dtype != object or "&" not in "".join(values):
            return values
        # Version 2 holds only ASCII, and spells other characters as XML entities.
        return np.array([_ENTITY.sub(lambda found: html.unescape(found[0]), text) for text in values], object)
