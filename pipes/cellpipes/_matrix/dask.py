"""Dask arrays, dense or of sparse blocks, read through dask."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from cellpipes._errors import reading
from cellpipes._imports import load_hdf5_filters
from cellpipes._matrix import checks
from cellpipes._matrix.arrays import Header, LibraryArray
from cellpipes._matrix.matrix import ReadProfile, RowReader, RowSpans
from cellpipes._matrix.memory import MemoryCSR, check_sparse_arrays
from cellpipes._matrix.rows import index_dtype
from cellpipes._matrix.stored import StoredDense
from cellpipes._types import Allocate, Array, Rows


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
            per_row * (self.dtype.itemsize + 4), self.shape[0] / max(1, len(self._edges) - 1)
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


def _check_csc(matrix: scipy.sparse.csc_array, name: str) -> None:
    """Check what scipy's conversion to CSR relies on, and would write out of bounds without."""
    check_sparse_arrays(matrix, matrix.shape[1], name)
    used = matrix.indices[: matrix.indptr[-1]]
    if len(used) and (used.min() < 0 or used.max() >= matrix.shape[0]):
        raise ValueError(f"{name} is corrupt: a cell index is out of range for {matrix.shape[0]} cells.")
