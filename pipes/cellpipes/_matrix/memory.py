"""Matrices that are in memory. They are read where they lie, and never changed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cellpipes._matrix import checks
from cellpipes._matrix.matrix import ReadProfile, RowReader, RowSpans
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
        self.read_profile = ReadProfile(size / max(1, self.shape[0]), in_memory=True)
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
            self.shape[1] * self.dtype.itemsize, in_memory=not isinstance(source, np.memmap)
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

    def row_sizes(self, rows: Rows) -> Rows:
        return np.full(len(rows), self.shape[1], np.int64)
