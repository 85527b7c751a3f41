"""Matrices that are in memory. They are read where they lie, and never changed.

Dask arrays, dense or of sparse blocks, read through dask.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cellpipes._errors import reading
from cellpipes._imports import load_hdf5_filters, scipy
from cellpipes._matrix import checks
from cellpipes._matrix.arrays import Header, LibraryArray
from cellpipes._matrix.matrix import ReadProfile, RowReader, RowSpans, index_dtype
from cellpipes._matrix.stored import StoredDense
from cellpipes._types import Allocate, Array, Rows

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array


@dataclass
class SparseArrays:
    """The part of a scipy CSR matrix that is read."""

    shape: tuple[int, int]
    indptr: Array
    indices: Array
    data: Array


def check_sparse_arrays(source: "SparseArrays | csr_array | csc_array", lines: int, name: str) -> None:
    checks.check_lengths(source.indptr.shape, source.indices.shape, source.data.shape, lines, name)
    for part in ("indptr", "indices"):
        if getattr(source, part).dtype.kind not in "iu":
            raise TypeError(f"The {part} of {name} must hold integers, not {getattr(source, part).dtype}.")
    checks.check_indptr(source.indptr, len(source.data), name, allow_spare=True)


class MemoryCSR(RowReader):
    """Looks at the arrays of `source` anew for each read, since its owner may sort, prune or replace them."""

    is_sparse = True
    encoding = "csr"

    def __init__(self, source: "SparseArrays | csr_array", name: str) -> None:
        self.name = name
        self.shape = checks.matrix_shape(source.shape, name)
        self.dtype = checks.value_dtype(source.data.dtype, name)
        check_sparse_arrays(source, self.shape[0], name)
        self.stored_values = int(source.indptr[-1])
        size = self.stored_values * (self.dtype.itemsize + source.indices.dtype.itemsize)
        self.read_profile = ReadProfile(self.shape[0], size / max(1, self.shape[0]), in_memory=True)
        self._source = source
        self._stored_dtype = source.data.dtype

    def _spans(self, rows: Rows) -> tuple[Rows, Rows, Array, Array]:
        source = self._source
        indptr, indices, data = source.indptr, source.indices, source.data
        if (
            source.shape == self.shape
            and len(indptr) == self.shape[0] + 1
            and data.dtype == self._stored_dtype
            and indices.dtype.kind in "iu"
            and indices.shape == data.shape == (len(data),)
        ):
            starts = indptr[:-1][rows].astype(np.int64, copy=False)
            ends = indptr[1:][rows].astype(np.int64, copy=False)
            if not np.count_nonzero((starts < 0) | (ends < starts) | (ends > len(data))):
                return starts, ends, indices, data
        raise ValueError(
            f"{self.name} has changed since it was opened: its shape or type differs, or its indptr no "
            "longer fits its data and indices. Open it again to read it."
        )

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans:
        starts, ends, indices, data = self._spans(rows)
        if data.dtype == self.dtype and indices.dtype.isnative and _is_plain(data) and _is_plain(indices):
            return RowSpans(starts, ends, indices, data, owned=False)
        sizes = ends - starts
        out_ends = sizes.cumsum()
        picked = np.arange(sizes.sum()) + (ends - out_ends).repeat(sizes)
        out_indices = allocate(picked.shape, indices.dtype.newbyteorder("="))
        out_data = allocate(picked.shape, self.dtype)
        out_indices[:], out_data[:] = indices[picked], data[picked]
        return RowSpans(out_ends - sizes, out_ends, out_indices, out_data, owned=True)

    def row_sizes(self, rows: Rows) -> Rows:
        starts, ends, _, _ = self._spans(rows)
        return ends - starts


def _is_plain(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned


class MemoryDense(RowReader):
    """A masked entry is read as NaN."""

    is_sparse = False

    def __init__(self, source: Array, name: str) -> None:
        self.name = name
        self.shape = checks.matrix_shape(source.shape, name, allow_vector=True)
        self.dtype = checks.value_dtype(source.dtype, name)
        self.stored_values = source.size
        # A view of its own, whose shape stays if the owner reshapes theirs.
        self._values = np.asarray(source).reshape(self.shape)
        self._mask = None
        if np.ma.is_masked(source):
            self._mask = np.ma.getmaskarray(source).reshape(self.shape)
            self.dtype = np.result_type(self.dtype, np.float32)
        self.read_profile = ReadProfile(
            self.shape[0], self.shape[1] * self.dtype.itemsize, in_memory=not isinstance(source, np.memmap)
        )

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> Array:
        out = allocate((len(rows), self.shape[1]), self.dtype)
        # `take` would first copy the whole of any other array, and its default mode buffers the output.
        if out.size and self._values.dtype == self.dtype and _is_plain(self._values):
            if rows.min() < 0 or rows.max() >= self.shape[0]:
                raise IndexError(f"{self.name} has {self.shape[0]} rows, and one asked for is out of range.")
            self._values.take(rows, axis=0, out=out, mode="clip")
        else:
            out[...] = self._values[rows]
        if self._mask is not None:
            out[self._mask[rows]] = np.nan
        return out


def dask_matrix(array: Any, name: str) -> RowReader:
    if np.isnan(array.shape).any():
        raise ValueError(f"{name} is a dask array of unknown shape. Call its `compute_chunk_sizes()` first.")
    if scipy.sparse.issparse(array._meta):
        return DaskSparse(array, name)
    checks.value_dtype(array.dtype, name)
    header = Header(name, array.shape, array.dtype, tuple(max(1, size) for size in array.chunksize))
    return StoredDense(LibraryArray(header, partial(nullcontext, _Computing(array))))


class _Computing:
    """Computes slices on the calling thread: dask's pool does not survive a fork."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, rows: slice) -> "Array | scipy.sparse.sparray":
        load_hdf5_filters()  # An array from `read_lazy` does not show how its file is compressed.
        return self._array[rows].compute(scheduler="synchronous")


class DaskSparse(RowReader):
    """The sizes of a block's rows are unknown until it is computed, which asking for them may do."""

    is_sparse = True

    def __init__(self, array: Any, name: str) -> None:
        self.name = name
        self.shape = checks.matrix_shape(array.shape, name)
        self.dtype = checks.value_dtype(array.dtype, name)
        self.encoding = array._meta.format
        self._array = _Computing(array)
        self._edges = np.unique(np.cumsum([0, *array.chunks[0]]))
        self._sizes = np.full(self.shape[0], -1, np.int64)
        per_row = (
            float(self._compute(0).row_sizes(np.arange(self._edges[1])).mean()) if self.shape[0] else 0.0
        )
        self.stored_values = round(per_row * self.shape[0])  # An estimate, from the first block.
        self.read_profile = ReadProfile(
            self.shape[0], per_row * (self.dtype.itemsize + 4), self.shape[0] / max(1, len(self._edges) - 1)
        )

    def _compute(self, block: int) -> MemoryCSR:
        top, bottom = self._edges[block : block + 2].tolist()
        with reading(self.name):
            part = self._array[top:bottom]
            if getattr(part, "format", None) == "csc":
                _check_csc(part, self.name)
            part = scipy.sparse.csr_array(part)
        self._sizes[top:bottom] = np.diff(part.indptr)
        return MemoryCSR(part, self.name)

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans:
        blocks = self._edges.searchsorted(rows, side="right") - 1
        found = {}
        for block in np.unique(blocks).tolist():
            picked = np.flatnonzero(blocks == block)
            starts, ends, indices, data, _ = self._compute(block).read(rows[picked] - self._edges[block])
            for at, start, end in zip(picked.tolist(), starts.tolist(), ends.tolist(), strict=True):
                found[at] = indices[start:end].copy(), data[start:end].copy()
        sizes = self._sizes[rows]
        out_ends, total = sizes.cumsum(), (int(sizes.sum()),)
        out_indices = allocate(total, index_dtype(self.shape[1]))
        out_data = allocate(total, self.dtype)
        for at, (indices, data) in found.items():
            span = slice(out_ends[at] - sizes[at], out_ends[at])
            out_indices[span], out_data[span] = indices, data
        return RowSpans(out_ends - sizes, out_ends, out_indices, out_data, owned=True)

    def row_sizes(self, rows: Rows) -> Rows:
        for block in np.unique(self._edges.searchsorted(rows[self._sizes[rows] < 0], side="right") - 1):
            self._compute(int(block))
        return self._sizes[rows]


def _check_csc(matrix: "scipy.sparse.csc_array", name: str) -> None:
    """Check what scipy's conversion to CSR relies on, and would write out of bounds without."""
    check_sparse_arrays(matrix, matrix.shape[1], name)
    used = matrix.indices[: matrix.indptr[-1]]
    if len(used) and (used.min() < 0 or used.max() >= matrix.shape[0]):
        raise ValueError(f"{name} is corrupt: a cell index is out of range for {matrix.shape[0]} cells.")
