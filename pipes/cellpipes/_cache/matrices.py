"""Matrices of packed rows. Each has the shape, type and row numbers of its source, and some of its rows."""

import os
from abc import abstractmethod
from typing import NamedTuple

import numpy as np
import torch

from cellpipes._io.local import GuardedMap, LocalFile
from cellpipes._matrix.arrays import Header, PlainArray
from cellpipes._matrix.matrix import Provenance, ReadProfile, RowReader, RowSpans, for_a_copy
from cellpipes._packed import codec
from cellpipes._packed.rows import PackedRows
from cellpipes._rowpass.numba_pass import fill_dense, run_pass
from cellpipes._rowpass.plan import RowPass
from cellpipes._runtime.resources import Resources
from cellpipes._types import Allocate, Array, Rows
from cellpipes._values.canonical import CSRArrays
from cellpipes._values.ranges import ValueRange

_BYTE = np.dtype(np.uint8)
_REMEDY = "Call .cache() again to build it anew."


class Directory(NamedTuple):
    """Where the packed rows are, by ascending row. `starts` is int64, and the others are uint32."""

    starts: Array
    n_bytes: Array
    # The number of values.
    sizes: Array
    checksums: Array

    @classmethod
    def empty(cls, n_rows: int) -> "Directory":
        return cls(np.zeros(n_rows, np.int64), *(np.zeros(n_rows, np.uint32) for _ in range(3)))


class PackedMatrix(RowReader):
    """`rows` are the sorted, distinct rows of `source` that it holds, or None for all."""

    encoding = "packed"

    def __init__(
        self, source: RowReader, rows: Rows | None, directory: Directory, *, in_memory: bool
    ) -> None:
        self.name, self.shape, self.dtype = source.name, source.shape, source.dtype
        self.is_sparse = source.is_sparse
        self.stored_values = int(directory.sizes.sum(dtype=np.int64))
        self.packed_bytes = int(directory.n_bytes.sum(dtype=np.int64))
        sparse_bytes = self.stored_values * (self.dtype.itemsize + 4) / max(len(directory.sizes), 1)
        row_bytes = sparse_bytes if self.is_sparse else self.shape[1] * self.dtype.itemsize
        self.read_profile = ReadProfile(self.shape[0], row_bytes, in_memory=in_memory)
        self.directory = directory
        self._rows = rows
        self._provenance = for_a_copy(source.provenance())

    def slots(self, rows: Rows) -> Rows:
        """Return the rows' places in the directory."""
        return rows if self._rows is None else self._rows.searchsorted(rows)

    def offsets(self, slots: Rows, start: int = 0) -> Rows:
        """Return the bounds that the rows would have, end to end from the byte `start` on."""
        offsets = np.empty(len(slots) + 1, np.int64)
        offsets[0], offsets[1:] = start, self.directory.n_bytes[slots]
        return offsets.cumsum(out=offsets)

    @abstractmethod
    def copy_into(self, slots: Rows, offsets: Rows, buffer: Array) -> None:
        """Copy the packed rows to their `offsets` in `buffer`."""

    def read_packed(self, rows: Rows, allocate: Allocate) -> PackedRows:
        slots = self.slots(rows)
        offsets = self.offsets(slots)
        buffer = allocate((int(offsets[-1]),), _BYTE)
        self.copy_into(slots, offsets, buffer)
        return PackedRows(offsets[:-1], self.directory.sizes[slots].astype(np.int64), buffer, self.dtype)

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans | Array:
        packed, resources = self.read_packed(rows, allocate), Resources(allocate)
        unpacking = RowPass(self.shape[1], False, self.dtype)
        if self.is_sparse:
            arrays, _ = run_pass(unpacking, packed, self.name, resources)
            assert isinstance(arrays, CSRArrays)
            return arrays.spans()._replace(owned=True)
        out = allocate((len(rows), self.shape[1]), self.dtype)
        fill_dense(unpacking, packed, out, False, self.name, resources)
        return out

    def row_sizes(self, rows: Rows) -> Rows:
        if not self.is_sparse:
            return np.full(len(rows), self.shape[1], np.int64)
        return self.directory.sizes[self.slots(rows)].astype(np.int64)

    def provenance(self) -> Provenance | None:
        return self._provenance


class MemoryCache(PackedMatrix):
    def __init__(self, source: RowReader, rows: Rows | None, directory: Directory, buffer: Array) -> None:
        super().__init__(source, rows, directory, in_memory=True)
        self._buffer = buffer

    def copy_into(self, slots: Rows, offsets: Rows, buffer: Array) -> None:
        starts = self.directory.starts[slots]
        codec.copy_rows(starts, offsets, self._buffer.view(np.uint64), buffer.view(np.uint64))

    def read_packed(self, rows: Rows, allocate: Allocate) -> PackedRows:
        slots, directory = self.slots(rows), self.directory
        return PackedRows(
            directory.starts[slots], directory.sizes[slots].astype(np.int64), self._buffer, self.dtype
        )


class FileCache(PackedMatrix):
    """Reads each row as one range, and checks it, since the kernels that unpack it trust it."""

    def __init__(
        self, source: RowReader, rows: Rows | None, directory: Directory, file: LocalFile, position: int
    ) -> None:
        super().__init__(source, rows, directory, in_memory=False)
        self.file, self._is_damaged = file, False
        header = Header(file.name, (self.packed_bytes,), _BYTE, (max(self.packed_bytes, 1),))
        self._bytes = PlainArray(header, file, np.array([position]))
        self._map, self._position = GuardedMap(file), position

    def _runs(self, slots: Rows) -> tuple[Rows, Rows]:
        starts = self.directory.starts[slots]
        return starts, starts + self.directory.n_bytes[slots]

    def copy_into(self, slots: Rows, offsets: Rows, buffer: Array) -> None:
        found = np.empty(len(slots), np.uint32)
        try:
            (starts, ends), target = self._runs(slots), buffer[offsets[0] : offsets[-1]]
            if self._map.copy(starts + self._position, ends - starts, target):
                self.file.check()
            elif len(slots):
                self._bytes.read_into(starts, ends, target)
            codec.checksum_rows(offsets, buffer.view(np.uint32), found)
            if (found != self.directory.checksums[slots]).any():
                self._is_damaged = True
                os.remove(self.file.name)  # Or the next run would take it for whole.
        except (OSError, ValueError) as error:
            if not self._is_damaged:
                error.add_note(f"That file is a cache of {self.name}. {_REMEDY}")
                raise
        if self._is_damaged:
            raise OSError(f"{self.file.name}, a cache of {self.name}, is damaged. {_REMEDY}")

    def will_need(self, rows: Rows) -> None:
        self._bytes.will_need(*self._runs(self.slots(rows)))


class DeviceCache(PackedMatrix):
    """Pipes decode `buffer` where it lies. Only making another cache from this one reads it on the host."""

    def __init__(
        self,
        source: RowReader,
        rows: Rows | None,
        directory: Directory,
        buffer: torch.Tensor,
        known: ValueRange | None = None,
    ) -> None:
        super().__init__(source, rows, directory, in_memory=True)
        self.buffer, self.known = buffer, known

    def copy_into(self, slots: Rows, offsets: Rows, buffer: Array) -> None:
        first, last = offsets[0] // codec.ALIGNMENT, offsets[-1] // codec.ALIGNMENT
        shifts = (self.directory.starts[slots] - offsets[:-1]) // codec.ALIGNMENT
        places = np.arange(first, last) + shifts.repeat(np.diff(offsets) // codec.ALIGNMENT)
        taken = self.buffer.view(torch.int64)[torch.from_numpy(places).to(self.buffer.device)]
        buffer.view(np.int64)[first:last] = taken.cpu().numpy()
