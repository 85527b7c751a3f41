"""Row readers over stored arrays, arrays in memory and dask arrays. All read in place, and change nothing."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cellpipes._errors import reading
from cellpipes._imports import load_hdf5_filters, scipy
from cellpipes._io.local import LocalFile
from cellpipes._matrix import checks
from cellpipes._matrix.arrays import Header, LibraryArray, PlainArray, StoredArray, read_together
from cellpipes._matrix.matrix import Provenance, RowReader, RowSpans, rearranged
from cellpipes._plan.profile import ReadProfile
from cellpipes._types import Allocate, Array, Rows


def _read_as(array: StoredArray, starts: Rows, ends: Rows, out: Array) -> None:
    """Read into `out`, whose type may differ from the stored one."""
    stored = out if out.dtype == array.header.dtype else np.empty(out.shape, array.header.dtype)
    with reading(array.header.name):
        array.read_into(starts, ends, stored)
    if stored is not out:
        if out.dtype.kind != "f":
            checks.check_whole(stored, array.header.name)
        out[...] = stored


def provenance_of(*arrays: StoredArray) -> Provenance | None:
    pairs = [(array.header.name, array.version) for array in arrays if array.version is not None]
    return pairs if len(pairs) == len(arrays) else None


def read_indptr(indptr: StoredArray, values: int, name: str) -> Rows:
    """Read and check the whole of an indptr."""
    header = indptr.header
    checks.stored_index_dtype(header.dtype, header.name)
    size = header.shape[0] * 8
    # No real indptr of over 256 MB compresses ten thousandfold.
    if indptr.stored_bytes is not None and size > max(256 << 20, 10_000 * indptr.stored_bytes):
        raise ValueError(
            f"{name} claims an absurd size, so it is probably corrupt: its indptr has {header.shape[0]:,} "
            f"entries, but takes only {indptr.stored_bytes:,} bytes."
        )
    checks.check_fits(size, "its indptr", name)
    stored = indptr.read_slice(0, header.shape[0])
    checks.check_whole(stored, header.name)
    checks.check_indptr(stored, values, name)
    return stored.astype(np.int64, copy=False)


class StoredCSR(RowReader):
    """Keeps `indptr`, which has been checked, in memory. Rows come back to back, in the order asked for."""

    is_sparse = True
    encoding = "csr"

    def __init__(
        self, name: str, shape: tuple[int, int], indptr: Rows, indices: StoredArray, data: StoredArray
    ) -> None:
        self.name = name
        self.shape = shape
        self.dtype = checks.value_dtype(data.header.dtype, name)
        self.compression = data.header.compression or indices.header.compression
        self.stored_values, self.keeps = int(indptr[-1]), data.keeps or indices.keeps
        self._indptr = indptr
        self._indices = indices
        self._data = data
        self._index_dtype = checks.stored_index_dtype(indices.header.dtype, indices.header.name)
        self._value_bytes = self.dtype.itemsize + self._index_dtype.itemsize

        per_row = self.stored_values / max(1, shape[0])
        unit = max(indices.unit_rows, data.unit_rows)
        chunk_rows = min(unit / per_row, shape[0]) if per_row else 0.0
        self.read_profile = ReadProfile(shape[0], per_row * self._value_bytes, chunk_rows)

        self._together: tuple[LocalFile, tuple[PlainArray, PlainArray]] | None = None
        if (
            isinstance(indices, PlainArray)
            and isinstance(data, PlainArray)
            and isinstance(data.file, LocalFile)
            and indices.file is data.file
            and (indices.header.dtype, data.header.dtype) == (self._index_dtype, self.dtype)
        ):
            self._together = data.file, (indices, data)

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans:
        starts, ends = self._indptr[:-1][rows], self._indptr[1:][rows]
        sizes = ends - starts
        out_ends = sizes.cumsum()
        total = int(out_ends[-1]) if len(rows) else 0
        checks.check_fits(total * self._value_bytes, "the rows asked for", self.name)
        indices, data = allocate((total,), self._index_dtype), allocate((total,), self.dtype)
        if self._together:
            try:
                read_together(*self._together, starts, ends, (indices, data))
            except Exception as error:
                error.add_note(f"While reading {self.name}.")
                raise
        elif total:
            _read_as(self._indices, starts, ends, indices)
            _read_as(self._data, starts, ends, data)
        return RowSpans(out_ends - sizes, out_ends, indices, data, owned=True)

    def row_sizes(self, rows: Rows) -> Rows:
        return self._indptr[1:][rows] - self._indptr[:-1][rows]

    def provenance(self) -> Provenance | None:
        return rearranged(provenance_of(self._indices, self._data), "indptr", self._indptr)

    def will_need(self, rows: Rows) -> None:
        if not self.read_profile.chunk_rows:
            starts, ends = self._indptr[:-1][rows], self._indptr[1:][rows]
            self._indices.will_need(starts, ends)
            self._data.will_need(starts, ends)


class StoredDense(RowReader):
    is_sparse = False

    def __init__(self, array: StoredArray) -> None:
        header = array.header
        self.name = header.name
        self.shape = checks.matrix_shape(header.shape, self.name, allow_vector=True)
        self.dtype = checks.value_dtype(header.dtype, self.name)
        checks.check_fits(header.row_bytes, "one row", self.name)
        self.compression, self.keeps = header.compression, array.keeps
        self.stored_values = self.shape[0] * self.shape[1]
        self.read_profile = ReadProfile(
            self.shape[0], self.shape[1] * self.dtype.itemsize, float(min(array.unit_rows, self.shape[0]))
        )
        self._array = array

    def _runs(self, rows: Rows) -> tuple[Rows, Rows]:
        starts = np.array(rows, np.int64)
        # Kernels look these up unchecked. As unsigned numbers, negative ones are too large as well.
        if len(starts) and starts.view(np.uint64).max() >= self.shape[0]:
            raise IndexError(f"{self.name} has {self.shape[0]} rows, and one asked for is out of range.")
        return starts, starts + 1

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> Array:
        checks.check_fits(len(rows) * int(self.read_profile.row_bytes), "the rows asked for", self.name)
        out = allocate((len(rows), self.shape[1]), self.dtype)
        if out.size:
            _read_as(self._array, *self._runs(rows), out)
        return out

    def provenance(self) -> Provenance | None:
        return provenance_of(self._array)

    def will_need(self, rows: Rows) -> None:
        self._array.will_need(*self._runs(rows))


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
        return _DaskSparse(array, name)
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


class _DaskSparse(RowReader):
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
        per_row = float(np.diff(self._compute(0).indptr).mean()) if self.shape[0] else 0.0
        self.stored_values = round(per_row * self.shape[0])  # An estimate, from the first block.
        self.read_profile = ReadProfile(
            self.shape[0], per_row * (self.dtype.itemsize + 4), self.shape[0] / max(1, len(self._edges) - 1)
        )

    def _compute(self, block: int) -> "csr_array":
        top, bottom = self._edges[block : block + 2].tolist()
        with reading(self.name):
            part: Any = self._array[top:bottom]
            if getattr(part, "format", None) == "csc":  # scipy's conversion would write out of bounds.
                check_sparse_arrays(part, part.shape[1], self.name)
                checks.check_positions(part.indices[: part.indptr[-1]], part.shape[0], "cell", self.name)
            part = scipy.sparse.csr_array(part)
        check_sparse_arrays(part, bottom - top, self.name)
        self._sizes[top:bottom] = np.diff(part.indptr)
        return part

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans:
        distinct, slots = np.unique(rows, return_inverse=True)
        blocks = self._edges.searchsorted(distinct, side="right") - 1
        pieces = [
            self._compute(b)[distinct[blocks == b] - self._edges[b]] for b in np.unique(blocks).tolist()
        ]
        no_rows = scipy.sparse.csr_array((0, self.shape[1]), dtype=self.dtype)
        found = scipy.sparse.vstack([no_rows, *pieces], format="csr", dtype=self.dtype)
        indptr = found.indptr.astype(np.int64)
        return RowSpans(indptr[slots], indptr[slots + 1], found.indices, found.data, owned=False)

    def row_sizes(self, rows: Rows) -> Rows:
        for block in np.unique(self._edges.searchsorted(rows[self._sizes[rows] < 0], side="right") - 1):
            self._compute(int(block))
        return self._sizes[rows]
