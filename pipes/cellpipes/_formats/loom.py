"""loom files, versions 2 and 3, as `anndata.io.read_loom` shows them."""

from __future__ import annotations

import html
import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise

import numpy as np

from cellpipes._formats.contract import Matrix, Modality
from cellpipes._formats.hdf5_file import HDF5File
from cellpipes._formats.tables import ALL_ROWS, Table
from cellpipes._imports import h5py, pd, scipy
from cellpipes._io.location import Location
from cellpipes._kernels.lists import nonzeros
from cellpipes._types import Array, Rows

# The specification names no index. These are the customs of loompy, anndata, loomR and LoomExperiment,
# and then the ids that Geneformer and Cell Ranger's conversions have.
_INDEX_NAMES = {
    "col_attrs": ("CellID", "obs_names", "cell_names", "colnames"),
    "row_attrs": ("Gene", "var_names", "gene_names", "rownames", "ensembl_id", "Accession"),
}
_ENTITY = re.compile(r"&#?\w+;")
# Cells that one read covers, at least. In a file with no chunks, each gene costs a seek for them.
_BAND_CELLS = 256
# Values that are decoded at once. They are still in the CPU cache when their zeros are dropped.
_STRIP_VALUES = 1 << 20


def read(source: Location) -> Modality | None:
    if (file := HDF5File.at(source)) is None:
        return None
    with file.root() as root:
        has_attributes = "row_attrs" in root or "col_attrs" in root
        if not has_attributes or not isinstance(root.get("matrix"), h5py.Dataset):
            return None
        if len(root["matrix"].shape or ()) != 2:
            raise ValueError(f"{source}:matrix has the shape {root['matrix'].shape}, not genes by cells.")
        n_genes, n_cells = root["matrix"].shape
        obs = _Attributes(file, "col_attrs", n_cells, source.name)
        var = _Attributes(file, "row_attrs", n_genes, source.name)
        paths = {f"layers/{name}": f"layers/{name}" for name in _datasets(root, "layers")}
        obsm = [name for name in obs.wider if _holds_numbers(root["col_attrs"][name])]
        unread = [f"col_attrs/{name}" for name in obs.wider if name not in obsm]
        unread += [f"row_attrs/{name}" for name in var.wider]
        unread += [name for name in ("col_graphs", "row_graphs") if len(root.get(name, ()))]
    # For velocyto's files, whose main matrix is the sum of the layers, anndata takes the spliced counts as X.
    main = (
        {"X": "layers/spliced", "layers/matrix": "matrix"} if "layers/spliced" in paths else {"X": "matrix"}
    )
    matrices = {key: partial(_Layer, file, path, key == "X") for key, path in (main | paths).items()}
    embeddings = {f"obsm/{name}": partial(_read_obsm, file, f"col_attrs/{name}") for name in obsm}
    return Modality(obs, var, {**matrices, **embeddings}, unread=unread)


def _datasets(root: h5py.File, group: str) -> dict[str, h5py.Dataset]:
    members = root[group].items() if isinstance(root.get(group), h5py.Group) else ()
    return {name: node for name, node in members if isinstance(node, h5py.Dataset) and node.shape}


def _holds_numbers(node: h5py.Dataset) -> bool:
    """SCope and pySCENIC store a table of numbers as one array with named fields."""
    if not node.dtype.names:
        return bool(node.dtype.kind in "biuf")
    return node.size == len(node) and all(node.dtype[name].kind in "biuf" for name in node.dtype.names)


def _read_obsm(file: HDF5File, path: str) -> Array | pd.DataFrame:
    values = file.read(path)
    if values.dtype.names:
        return pd.DataFrame(values.astype(values.dtype.newbyteorder("=")).reshape(len(values)))
    return values.reshape(len(values), math.prod(values.shape[1:]))


class _Attributes(Table):
    """The attributes of one axis that have one value for each cell or gene."""

    def __init__(self, file: HDF5File, group: str, n_rows: int, source: str) -> None:
        self._file, self._group, self.n_rows = file, group, n_rows
        with file.root() as root:
            nodes = _datasets(root, group)
            # With no index to read, nothing else would show that a matrix was written as cells by genes.
            if nodes and all(len(node) != n_rows for node in nodes.values()):
                name, node = next(iter(nodes.items()))
                raise ValueError(
                    f"{source}: {group}/{name} has {len(node)} values, but the matrix has {n_rows}. A loom "
                    "matrix must be genes by cells."
                )
            # The attributes with several values for each.
            self.wider = [
                key for key, node in nodes.items() if math.prod(node.shape[1:]) != 1 or node.dtype.names
            ]
            self._lengths = {name: len(node) for name, node in nodes.items() if name not in self.wider}
        self._index = next((name for name in _INDEX_NAMES[group] if name in self._lengths), None)
        # anndata takes only loompy's own as the index, and shows the others as columns.
        self.index_name = self._index if self._index == _INDEX_NAMES[group][0] else None
        self.columns = [name for name in self._lengths if name != self.index_name]

    def names(self, rows: slice = ALL_ROWS) -> Array:
        names = self._read(self._index, rows) if self._index else np.arange(*rows.indices(self.n_rows))
        return names if names.dtype == object else names.astype(str).astype(object)

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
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


class _Layer(Matrix):
    """A layer, which is dense and genes by cells, as sparse rows of cells."""

    layout = "dense"

    def __init__(self, file: HDF5File, path: str, as_float32: bool) -> None:
        self._stored = stored = file.matrix(path)
        self.shape = stored.shape[1], stored.shape[0]
        self.dtype = stored.dtype.newbyteorder("=")
        if as_float32 or self.dtype == np.float16:  # scipy has no float16.
            self.dtype = np.dtype(np.float32)
        self._chunk_genes, self._chunk_cells = stored.chunks or (1, _BAND_CELLS)
        self.chunk_rows = min(self._chunk_cells, self.shape[0])
        self.compression, self.version = stored.compression, stored.version

    def read(self, rows: Rows) -> scipy.sparse.csr_array:
        if not self.shape[1]:
            return scipy.sparse.csr_array((len(rows), 0), dtype=self.dtype)
        return scipy.sparse.vstack([self._read_band(cells) for cells in self._bands(rows)], "csr")

    def _bands(self, rows: Rows) -> Iterator[Rows]:
        """Group the rows by runs of neighbouring chunks, so that each chunk is decoded once."""
        chunks = rows // self._chunk_cells
        bands = chunks // max(1, _BAND_CELLS // self._chunk_cells)
        cuts = np.flatnonzero((np.diff(chunks) > 1) | (np.diff(bands) > 0)) + 1
        return (rows[start:stop] for start, stop in pairwise([0, *cuts, len(rows)]))

    def _read_band(self, cells: Rows) -> scipy.sparse.csr_array:
        span, n_genes = range(cells[0], cells[-1] + 1), self.shape[1]
        height = max(1, _STRIP_VALUES // (max(len(span), self._chunk_cells) * self._chunk_genes))
        edges = [*range(0, n_genes, height * self._chunk_genes), n_genes]
        strips = []
        for top, bottom in pairwise(edges):
            values = self._stored.read(range(top, bottom), span)
            strips.append(nonzeros(values if len(cells) == len(span) else values.take(cells - cells[0], 1)))
        counts, positions, data = (np.concatenate(part) for part in zip(*strips, strict=True))
        indptr = np.append(0, counts.cumsum()).astype(np.int32 if len(data) < 1 << 31 else np.int64)
        by_gene = (data.astype(self.dtype, copy=False), positions, indptr)
        return scipy.sparse.csc_array(by_gene, shape=(len(cells), n_genes)).tocsr()
