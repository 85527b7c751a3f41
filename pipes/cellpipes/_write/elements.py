"""The elements of an AnnData or a MuData, in HDF5 or zarr: a table by columns, and a matrix by slabs of rows.

anndata's own writers take these whole, and may store strings in encodings that older readers lack.
"""

import errno
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

import anndata
import h5py
import numpy as np
import pandas as pd
import zarr
from anndata.io import write_elem

from cellpipes._catalog.obs_columns import holds_text
from cellpipes._formats.tables import as_names
from cellpipes._matrix.matrix import RowReader, RowSpans, index_dtype, nonzero_spans
from cellpipes._obs.results import writable
from cellpipes._runtime.resources import DEFAULT_RESOURCES
from cellpipes._types import Array, Rows
from cellpipes._values.canonical import canonical

# Values that are in memory at once.
SLAB = 1 << 22
# A slab grows up to this to span a stored chunk, which would otherwise be decoded again and again.
_LARGEST_SLAB = 1 << 25
# Values in a chunk. HDF5 needs chunks only where a length is not known in advance. In zarr, each is a file.
_HDF5_CHUNK, _ZARR_CHUNK = 1 << 16, 1 << 19
# The most values that 32-bit offsets can address.
NARROW_OFFSETS = np.iinfo(np.int32).max
# An h5mu starts with a block of text, without which mudata warns.
_MUDATA_HEADER = "MuData (format-version=0.1.0;creator=cellpipes;creator-version={})"
_MUDATA_HEADER_BYTES = 512

# Of h5py or zarr.
Group: TypeAlias = Any
NamedColumns = Iterable[tuple[str, pd.Series]]
# Called with the number of rows that have just been written.
Advance = Callable[[int], object]


@contextmanager
def new_store(draft: Path, *, is_mudata: bool, is_zarr: bool = False) -> Iterator[Group]:
    """Yield the root of a new HDF5 file or zarr store."""
    if is_zarr:
        # The format that anndata itself writes. From its 0.13, the setting is deprecated.
        form: Any = anndata.settings.zarr_write_format if version("anndata").startswith("0.12.") else 3
        # A chunk of zeros that was left out could not be told from one that was lost.
        with zarr.config.set({"array.write_empty_chunks": True}):
            yield zarr.open_group(draft, mode="w-", zarr_format=form)
        return
    with _new_hdf5(draft, _MUDATA_HEADER_BYTES if is_mudata else 0) as file:
        yield file
    if is_mudata:
        with draft.open("r+b") as header:
            header.write(_MUDATA_HEADER.format(version("cellpipes")).encode())


@contextmanager
def _new_hdf5(draft: Path, header_bytes: int) -> Iterator[h5py.File]:
    """Create a file whose failed writes raise at once.

    HDF5 would otherwise hold values back until a dataset is dropped. If the disk is full by then, h5py can
    only print the error, and the process crashes later.
    """
    creation, access = h5py.h5p.create(h5py.h5p.FILE_CREATE), h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    creation.set_userblock(header_bytes)
    access.set_cache(0, 0, 0, 0)
    access.set_sieve_buf_size(0)
    file = h5py.File(h5py.h5f.create(os.fsencode(draft), h5py.h5f.ACC_EXCL, creation, access))
    try:
        yield file
    except BaseException as error:
        with suppress(Exception):
            os.truncate(draft, 0)  # Closing writes too, and needs room.
            file.close()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, os.strerror(error.errno), str(draft.parent.parent)) from error
        raise
    file.close()


def tag(node: Group, encoding: str, version: str = "0.1.0") -> Group:
    node.attrs.update({"encoding-type": encoding, "encoding-version": version})
    return node


def mapping(parent: Group, name: str) -> Group:
    return tag(parent.require_group(name), "dict")


def start_anndata(group: Group) -> None:
    tag(group, "anndata")
    for name in ("layers", "obsm", "obsp", "uns", "varm", "varp"):
        mapping(group, name)


def start_mudata(root: Group, modalities: list[str], axis: int) -> None:
    tag(root, "MuData").attrs.update({"axis": axis, "encoder": "cellpipes"})
    root.require_group("mod").attrs["mod-order"] = modalities
    for name in ("obsm", "obsp", "uns", "varp"):
        mapping(root, name)


def feature_maps(features: dict[str, pd.Index], axis: int) -> tuple[pd.Index, dict[str, Array]]:
    """Return the names of a MuData's features, and the row of each in every modality, or -1."""
    names = pd.Index(np.concatenate([own.to_numpy(object) for own in features.values()]), dtype=object)
    # Features of one name are one feature where the modalities share that axis.
    merges = axis != 0 and all(own.is_unique for own in features.values())
    places, distinct = pd.factorize(names) if merges else (np.arange(len(names)), names)
    maps, start = {}, 0
    for key, own in features.items():
        maps[key] = np.full(len(distinct), -1)
        maps[key][places[start : start + len(own)]] = np.arange(len(own))
        start += len(own)
    return distinct, maps


def write_maps(root: Group, obs_rows: Mapping[str, Array], var_rows: Mapping[str, Array]) -> None:
    """Write the row that each cell and each feature of a MuData has in every modality, or -1."""
    for table, maps in (("obs", obs_rows), ("var", var_rows)):
        for key, own in maps.items():
            write_elem(mapping(root, f"{table}map"), key, (own + 1).astype(np.uint32))
            write_elem(mapping(root, f"{table}m"), key, own >= 0)


def write_table(parent: Group, name: str, index: pd.Index, columns: NamedColumns) -> list[str]:
    """Write one column at a time, and return the names of those that the store has no place for."""
    group = parent.create_group(name)
    written, refused = [], []
    for column, values in columns:
        if _is_free(group, column):
            above, _, last = column.rpartition("/")
            write_elem(group.require_group(above) if above else group, last, storable(values))
            written.append(column)
        else:
            refused.append(column)
    key = index.name if isinstance(index.name, str) and _is_free(group, index.name) else "_index"
    write_elem(group, key, as_names(index))
    order = np.array(written, h5py.string_dtype()) if isinstance(group, h5py.Group) else written
    # Only now, since the newest anndata keeps the column order of a table that it writes into.
    tag(group, "dataframe", "0.2.0").attrs.update({"_index": key, "column-order": order})
    return refused


def storable(column: pd.Series) -> Any:
    """Return the values with text as objects, since older anndata cannot read pandas' own type for it."""
    return as_names(column) if holds_text(column) and not column.hasnans else writable(column, object)


def _is_free(group: Group, name: str) -> bool:
    """Return whether the name can be written. A slash makes a subgroup, unless a column is in the way."""
    parts = name.split("/")
    if name == "_index" or {"", "."} & set(parts):
        return False
    above = (group.get("/".join(parts[:end])) for end in range(1, len(parts)))
    return not any(node is not None and "encoding-type" in node.attrs for node in above) and name not in group


class ArrayWriter:
    """An array that is written from front to back, at least a chunk at a time. Its length may be unknown."""

    def __init__(
        self, parent: Group, name: str, row_shape: tuple[int, ...], dtype: np.dtype[Any], length: int | None
    ) -> None:
        self._parent, self._name, self._length = parent, name, length
        self._is_hdf5 = isinstance(parent, h5py.Group)
        chunk = _HDF5_CHUNK if self._is_hdf5 else _ZARR_CHUNK
        self._chunk_rows = max(chunk // max(math.prod(row_shape), 1), 1)
        self._no_rows = np.empty((0, *row_shape), dtype)
        self._array: Any = None
        self._waiting: list[Array] = []
        self._given = self._written = 0

    def append(self, rows: Array) -> None:
        self._given += len(rows)
        is_due = self._given - self._written >= self._chunk_rows
        self._waiting.append(rows if is_due else rows.copy())  # Their owner may use them again.
        if is_due:
            self._flush()

    def close(self) -> None:
        self._flush()
        tag(self._array, "array", "0.2.0")

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        rows = waiting[0] if len(waiting) == 1 else np.concatenate([self._no_rows, *waiting])
        if self._array is None:
            self._array = self._create()
        if self._length is None:
            self._array.resize((self._given, *rows.shape[1:]))
        if rows.size:
            self._array[self._written : self._given] = rows
        self._written = self._given

    def _create(self) -> Any:
        """Create the array once its first chunk is at hand, so that a short one gets a short chunk."""
        row_shape, dtype = self._no_rows.shape[1:], self._no_rows.dtype
        shape = (self._length or 0, *row_shape)
        chunks = tuple(max(size, 1) for size in (min(self._given, self._chunk_rows), *row_shape))
        if not self._is_hdf5:
            return self._parent.create_array(self._name, shape=shape, dtype=dtype, chunks=chunks)
        growing = {"maxshape": (None, *row_shape), "chunks": chunks} if self._length is None else {}
        return self._parent.create_dataset(self._name, shape, dtype, **growing)


class CSRWriter:
    """A sparse matrix that is written from its first row to its last."""

    def __init__(self, parent: Group, name: str, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        self._group = tag(parent.create_group(name), "csr_matrix")
        self._group.attrs["shape"] = [int(size) for size in shape]
        self._index_dtype = index_dtype(shape[1])
        self._indices = ArrayWriter(self._group, "indices", (), self._index_dtype, None)
        self._data = ArrayWriter(self._group, "data", (), dtype, None)
        self._indptr, self._n_rows = np.zeros(shape[0] + 1, np.int64), 0

    def append(self, rows: Any) -> None:
        """Add rows that have `indptr`, `indices` and `data`, with sorted columns and no repeats."""
        start, self._n_rows = self._n_rows, self._n_rows + len(rows.indptr) - 1
        self._indptr[start + 1 : self._n_rows + 1] = self._indptr[start] + rows.indptr[1:]
        self._indices.append(rows.indices)
        self._data.append(rows.data)

    def close(self) -> None:
        is_narrow = self._indptr[-1] <= NARROW_OFFSETS and self._index_dtype == np.int32
        offsets = self._indptr.astype(np.int32) if is_narrow else self._indptr
        indptr = ArrayWriter(self._group, "indptr", (), offsets.dtype, len(offsets))
        indptr.append(offsets)
        for part in (self._indices, self._data, indptr):
            part.close()


def write_csr(parent: Group, name: str, matrix: RowReader, advance: Advance = lambda _: None) -> None:
    """Write rows with sorted columns and repeats summed."""
    writer = CSRWriter(parent, name, matrix.shape, matrix.dtype)
    for rows in _slabs(matrix, matrix.row_sizes(np.arange(matrix.shape[0]))):
        found = matrix.read(rows)
        spans = found if isinstance(found, RowSpans) else nonzero_spans(found)
        writer.append(canonical(spans, matrix.shape[1], matrix.name, DEFAULT_RESOURCES))
        advance(len(rows))
    writer.close()


def write_dense(parent: Group, name: str, matrix: RowReader, advance: Advance = lambda _: None) -> None:
    writer = ArrayWriter(parent, name, matrix.shape[1:], matrix.dtype, matrix.shape[0])
    for rows in _slabs(matrix, np.full(matrix.shape[0], matrix.shape[1])):
        writer.append(np.asarray(matrix.read(rows)))
        advance(len(rows))
    writer.close()


def _slabs(matrix: RowReader, sizes: Rows) -> Iterator[Rows]:
    # Each row counts for one more, so that a slab of empty rows ends too.
    ends = np.cumsum(sizes + 1)
    if not len(ends):
        return
    size = int(max(SLAB, min(matrix.read_profile.chunk_rows * ends[-1] / len(ends), _LARGEST_SLAB)))
    edges = np.unique([0, *ends.searchsorted(np.arange(size, ends[-1], size), side="right"), len(ends)])
    for start, stop in pairwise(edges):
        yield np.arange(start, stop)
