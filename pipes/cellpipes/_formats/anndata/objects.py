"""AnnData and MuData objects: in memory, backed, lazy or views, and the matrices that they hold."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anndata.abc
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import zarr
from anndata import AnnData
from zarr.storage import LocalStore, ZipStore

from cellpipes._errors import reading
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.hdf5.chunks import hdf5_header
from cellpipes._formats.containers.hdf5.file import HDF5Container, is_handle_of, snapshot_local_file
from cellpipes._formats.containers.hdf5.guards import load_filters_of
from cellpipes._formats.containers.matrices import SparseGroup, SparsePart, element_matrix
from cellpipes._formats.containers.missing_chunks import ZarrFiles, check_end, check_written, may_fill
from cellpipes._formats.containers.nodes import is_group
from cellpipes._formats.containers.zarr.backends import FolderBackend, ZipBackend, find_metadata
from cellpipes._formats.containers.zarr.store import ZarrContainer, is_stored, watching, zarr_header
from cellpipes._formats.contract import (
    DEFAULT_OPTIONS,
    NO_MODALITY,
    Dataset,
    Element,
    Modality,
    OpenOptions,
    frame_element,
)
from cellpipes._formats.tables import ALL_ROWS, FrameTable, Table, as_names
from cellpipes._imports import load_hdf5_filters
from cellpipes._io.local import release_files
from cellpipes._io.location import Location
from cellpipes._io.remote.client import IN_FLIGHT
from cellpipes._matrix import checks, convert
from cellpipes._matrix.arrays import LibraryArray, StoredArray
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.readers import MemoryCSR, MemoryDense, SparseArrays, check_sparse_arrays, dask_matrix
from cellpipes._matrix.views import take_columns, take_rows
from cellpipes._types import Array

if TYPE_CHECKING:
    from anndata.experimental.backed import Dataset2D
    from mudata import MuData


def read(data: "AnnData | MuData", name: str, options: OpenOptions) -> Dataset:
    if not hasattr(data, "mod"):
        return Dataset(name, {NO_MODALITY: _read_anndata(data, name, options)}, paths=_files_of(data))
    modalities: dict[str, Modality] = {}
    for key, adata in data.mod.items():
        if hasattr(adata, "mod"):
            raise ValueError(f"{name}:mod/{key} is itself a MuData. Open that one instead.")
        modalities[key] = _read_anndata(adata, f"{name}:mod/{key}", options)
    paths = tuple(path for adata in data.mod.values() for path in _files_of(adata))
    return Dataset(name, modalities, _read_global_part(data, name, options), int(data.axis), paths=paths)


def _files_of(adata: AnnData) -> tuple[str, ...]:
    """Return the local files and stores that a backed or lazy object reads its matrices from."""
    whole = adata._adata_ref if adata.is_view else adata
    if whole.isbacked:
        return (os.path.abspath(whole.filename),)
    paths = []
    for value in (whole.X, *whole.layers.values(), *whole.obsm.values()):
        for node in (
            _dask_sources(value) if hasattr(value, "__dask_graph__") else [getattr(value, "group", value)]
        ):
            if isinstance(node, h5py.HLObject) and node.id.valid:  # A closed one is refused later.
                paths.append(node.file.filename)
            elif isinstance(node, zarr.Array | zarr.Group) and isinstance(node.store, LocalStore):
                paths.append(node.store.root)
    return tuple(map(os.path.abspath, paths))


def _read_anndata(adata: AnnData, name: str, options: OpenOptions) -> Modality:
    """A view's matrices are read through its parent, since asking the view would copy them."""
    whole = adata._adata_ref if adata.is_view else adata
    var = partial(_table, adata.var, f"{name}:var")

    def open_element(path: str) -> Element:
        (kind, _, key), where = path.partition("/"), f"{name}:{path}"
        features: Table | None
        if kind == "obsm":
            matrix, features = _obsm_element(whole.obsm[key], where, options)[:2]
        elif kind == "raw":
            matrix = as_matrix(whole.raw.X, where, options)
            features = _table(whole.raw.var, f"{name}:raw/var")
        else:
            matrix = as_matrix(whole.X if kind == "X" else whole.layers[key], where, options)
            features = var()
            if adata.is_view:
                matrix = take_columns(matrix, _positions(adata._vidx, matrix.shape[1]))
        if adata.is_view:
            matrix = take_rows(matrix, _positions(adata._oidx, matrix.shape[0]))
        return Element(matrix, features)

    has_x = ("X" in whole.file if whole.file.is_open else True) if whole.isbacked else whole.X is not None
    paths = [
        *(["X"] if has_x else []),
        *(f"layers/{key}" for key in whole.layers if key is not None),
        *(["raw/X"] if whole.raw is not None else []),
        *(f"obsm/{key}" for key in whole.obsm),
    ]
    matrices = {path: partial(open_element, path) for path in paths}
    rows = _positions(adata._oidx, whole.n_obs) if adata.is_view and whole.obsp else None
    graphs = _graphs(whole.obsp, name, options, rows)
    return Modality(_table(adata.obs, f"{name}:obs"), var, matrices, graphs=graphs, name=name)


def _read_global_part(mdata: "MuData", name: str, options: OpenOptions) -> Modality:
    matrices = {
        f"obsm/{key}": partial(_obsm_element, value, f"{name}:obsm/{key}", options)
        for key, value in mdata.obsm.items()
    }
    graphs = _graphs(mdata.obsp, name, options)
    return Modality(_table(mdata.obs, f"{name}:obs"), None, matrices, graphs=graphs, name=name)


def _graphs(
    obsp: Mapping[str, object], name: str, options: OpenOptions, rows: Array | None = None
) -> dict[str, Callable[[], RowReader]]:
    """Return the graphs that an object has now. A view has its parent's, and its `rows` in them."""
    return {key: partial(_open_graph, obsp[key], f"{name}:obsp/{key}", options, rows) for key in obsp}


def _open_graph(value: object, name: str, options: OpenOptions, rows: Array | None) -> RowReader:
    graph = as_matrix(value, name, options)
    return graph if rows is None else take_rows(take_columns(graph, rows), rows)


def _table(frame: "pd.DataFrame | Dataset2D", name: str) -> Table:
    return FrameTable(frame, name) if isinstance(frame, pd.DataFrame) else _LazyTable(frame, name)


def _obsm_element(value: Any, name: str, options: OpenOptions) -> Element:
    if isinstance(value, pd.DataFrame):
        return frame_element(value, name)
    if hasattr(value, "columns"):  # A lazy frame, whose columns do not show how they are compressed.
        load_hdf5_filters()
        return frame_element(value.to_memory(), name)
    return Element(as_matrix(value[:, None] if len(value.shape) == 1 else value, name, options), None)


def _positions(index: slice | Array, length: int) -> Array:
    """Resolve a view's slice, mask or positions."""
    if isinstance(index, slice):
        return np.arange(*index.indices(length))
    return np.ravel(np.arange(length)[np.asarray(index)])


class _LazyTable(Table):
    """The obs or var of an AnnData from `read_lazy`."""

    def __init__(self, frame: "Dataset2D", name: str) -> None:
        load_hdf5_filters()  # A lazy column does not show how it is compressed.
        self._frame = frame
        self.name, self.n_rows = name, frame.shape[0]
        index = getattr(frame, "true_index_dim", None)
        self.columns = [str(column) for column in frame.columns if column != index]

    def names(self, rows: slice = ALL_ROWS) -> Array:
        # Without `load_annotation_index`, `.index` holds row numbers.
        return as_names(getattr(self._frame, "true_index", self._frame.index)[rows])

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        return self._frame[[name]].to_memory()[name].iloc[rows].reset_index(drop=True)

    def chunk_rows(self) -> int:
        return self.n_rows  # `true_index` reads all of the names.

    def __reduce__(self) -> tuple[type[FrameTable], tuple[pd.DataFrame, str]]:
        # Its columns refer to open files.
        return FrameTable, (self.frame(), self.name)


def as_matrix(value: object, name: str, options: OpenOptions = DEFAULT_OPTIONS) -> RowReader:
    """Wrap an array, a sparse matrix, or a backed or lazy one of either. The value is never changed."""
    if isinstance(value, np.ndarray):
        return MemoryDense(value, name)
    if scipy.sparse.issparse(value):
        return _from_scipy(value, name)
    if isinstance(value, anndata.abc.CSRDataset | anndata.abc.CSCDataset):
        return _from_node(value.group, name, options)
    if isinstance(value, h5py.Dataset | h5py.Group | zarr.Array | zarr.Group):
        return _from_node(value, name, options)
    if isinstance(value, pd.DataFrame):
        return frame_element(value, name).matrix
    if hasattr(value, "__dask_graph__") and hasattr(value, "chunksize"):
        if not options.fills_gaps:
            for node in _dask_sources(value):  # dask reads a lost chunk as zeros.
                _check_stored(node, name)
        return dask_matrix(value, name)
    raise TypeError(
        f"{name} is a {type(value).__name__}, but a matrix must be a numpy, scipy, h5py, zarr or dask "
        "array, or a DataFrame of numbers."
    )


def _from_scipy(value: scipy.sparse.sparray, name: str) -> RowReader:
    if value.ndim == 1:
        value = value.tocoo().reshape(-1, 1)
    shape = checks.matrix_shape(value.shape, name)
    dtype = checks.value_dtype(value.dtype, name)
    if value.format == "csr":
        # A subclass, such as anndata's view, would drag its parent along when pickled.
        plain = type(value) in (scipy.sparse.csr_matrix, scipy.sparse.csr_array)
        return MemoryCSR(
            value if plain else SparseArrays(shape, value.indptr, value.indices, value.data), name
        )
    blocks: Callable[[], Iterable[convert.Block]]
    if value.format == "csc":
        check_sparse_arrays(value, shape[1], name)
        count = int(value.indptr[-1])
        blocks = partial(
            convert.column_blocks, value.indptr, lambda a, b: value.indices[a:b], lambda a, b: value.data[a:b]
        )
    else:
        entries = value.tocoo()
        count, blocks = entries.nnz, lambda: [(entries.row, entries.col, entries.data)]
    # No limit applies: the copy is no larger than what the user already holds.
    return convert.in_memory(convert.Entries(name, name, shape, dtype, count, blocks, value.format, None))


def _from_node(node: Any, name: str, options: OpenOptions) -> RowReader:
    if isinstance(node, h5py.HLObject) and not node.id.valid:
        raise ValueError(
            f"{name} is in an HDF5 file that has been closed. Open the file again, or pass its path."
        )
    try:
        with reading(name):
            container = (_hdf5_home if isinstance(node, h5py.HLObject) else _zarr_home)(node, options)
            if container is None:
                return element_matrix(node, name, "SRC", partial(_held_array, options=options))
            name = f"{name} ({container.name}:{node.name.strip('/')})"
            return element_matrix(node, name, container.name, container.open_array)
    finally:
        release_files()


def _hdf5_home(node: h5py.HLObject, options: OpenOptions) -> Container | None:
    path = os.path.abspath(node.file.filename)
    if node.name is None or not is_handle_of(node.file.id, path):
        return None
    return HDF5Container(snapshot_local_file(path), options)


def _zarr_home(node: "zarr.Array[Any] | zarr.Group", options: OpenOptions) -> Container | None:
    store = node.store_path.store
    if isinstance(store, LocalStore):
        folder = Location(store.root)
        marker = find_metadata(folder / node.path)
        return ZarrContainer(FolderBackend(folder.name), marker, options) if marker else None
    if isinstance(store, ZipStore) and store.read_only and store.path is not None:
        file = Location(store.path).file()
        backend = ZipBackend.open(file, find_top=False)
        return ZarrContainer(backend, file, options) if backend else None
    return None


def _held_array(node: Any, name: str, part: SparsePart | None, options: OpenOptions) -> StoredArray:
    """Read through the user's own handle, where no file can be found behind it."""
    if not isinstance(node, h5py.Dataset):
        files = ZarrFiles(node, name, part, options.fills_gaps)
        check = partial(files.check_missing, exists=partial(is_stored, node))
        return LibraryArray(zarr_header(node, name), partial(watching, node, check))
    load_filters_of(node)
    array = LibraryArray(hdf5_header(node, name), partial(nullcontext, node))
    if not may_fill(part, options.fills_gaps):
        check_written(node, name)
        check_end(array, part)
    return array


def _dask_sources(array: Any) -> Iterator[Any]:
    """Yield the stored arrays and groups behind a dask array, as from `read_lazy`."""
    constants: list[object] = []
    for layer in getattr(array.dask, "layers", {}).values():
        constants += getattr(layer, "mapping", {}).values()
        constants += [value for value, index in getattr(layer, "indices", ()) if index is None]
    for value in constants:
        # anndata binds its reader to a backed matrix, or to an HDF5 file's path and an element.
        match value.args if isinstance(value, partial) else (value,):
            case (anndata.abc.CSRDataset() | anndata.abc.CSCDataset() as backed, *_):
                yield backed.group
            case (zarr.Array() | h5py.Dataset() as node, *_):
                yield node
            case (Path() as path, str(element)) if h5py.is_hdf5(path):
                with h5py.File(path, "r") as file:
                    if element in file:
                        yield file[element]


def _check_stored(node: Any, name: str, part: SparsePart | None = None) -> None:
    if is_group(node):
        group = SparseGroup(node, name)
        for role, array in group.arrays.items():
            part = group.part(role)
            if not part.is_all_zeros:
                _check_stored(array, f"{name}/{role}", part)
    elif isinstance(node, h5py.Dataset):
        check_written(node, name)
    elif node.ndim in (1, 2):
        files = ZarrFiles(node, name, part)

        def first_stored(band: int) -> str | None:
            return next(filter(partial(is_stored, node), files.keys([band])), None)

        with ThreadPoolExecutor(IN_FLIGHT) as threads:
            files.check_listing(filter(None, threads.map(first_stored, range(files.grid[0]))))
