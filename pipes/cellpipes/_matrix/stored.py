"""Matrices that are read in place from stored arrays."""

import numpy as np

from cellpipes._errors import reading
from cellpipes._io.local import LocalFile
from cellpipes._matrix import checks
from cellpipes._matrix.arrays import PlainArray, StoredArray, read_together
from cellpipes._matrix.matrix import Provenance, ReadProfile, RowReader, RowSpans, rearranged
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
