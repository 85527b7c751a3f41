"""Matrices of packed rows. Each has the shape, type and row numbers of its source, and some of its rows."""

import itertools
import os
import threading
import weakref
from abc import abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cellpipes._io.local import LocalFile
from cellpipes._matrix.arrays import Header, PlainArray
from cellpipes._matrix.matrix import Provenance, RowReader, RowSpans, for_a_copy
from cellpipes._packed import codec
from cellpipes._packed.rows import BYTE, PackedRows, ShipmentWriter, ShippedRows, range_of_packed
from cellpipes._plan.profile import ReadProfile
from cellpipes._rowpass.numba_pass import fill_dense, unpack
from cellpipes._rowpass.plan import RowPass
from cellpipes._runtime.machine import format_bytes
from cellpipes._runtime.resources import Resources
from cellpipes._types import Allocate, Array, Rows
from cellpipes._values.ranges import ValueRange

# As a cache's device: the GPU that the loader uses, which is not known until it runs.
ANY_GPU = torch.device("cuda")
KEEP_LESS = "keep less, with .select() or .subset() before .cache()"
# Bounds the host memory that an upload takes.
_UPLOAD_BYTES = 64 << 20
# Several threads may find that a cache must be uploaded, or read it. Metal aborts if two call it at once.
_DEVICE_LOCK = threading.RLock()
_REMEDY = "Call .cache() again to build it anew."


class Directory(NamedTuple):
    """Where the packed rows are, by ascending row. `starts` is int64, and the next three are uint32."""

    starts: Array
    n_bytes: Array
    # The number of values.
    sizes: Array
    checksums: Array
    # What `RowReader.read_with_sums` gave for each row.
    sums: Array

    @classmethod
    def empty(cls, n_rows: int, n_sums: int) -> "Directory":
        counts = (np.zeros(n_rows, np.uint32) for _ in range(3))
        return cls._make([np.zeros(n_rows, np.int64), *counts, np.zeros((n_rows, n_sums))])


class PackedMatrix(RowReader):
    """`rows` are the sorted, distinct rows of `source` that it holds, or None for all."""

    encoding = "packed"
    # Where it is, unless that is the host's memory.
    folder: Path | None = None
    device: torch.device | None = None

    def __init__(
        self, source: RowReader, rows: Rows | None, directory: Directory, *, in_memory: bool
    ) -> None:
        self.name, self.shape, self.dtype = source.name, source.shape, source.dtype
        self.is_sparse, self.n_sums = source.is_sparse, source.n_sums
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
        buffer = allocate((int(offsets[-1]),), BYTE)
        self.copy_into(slots, offsets, buffer)
        return PackedRows(offsets[:-1], self.directory.sizes[slots].astype(np.int64), buffer, self.dtype)

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans | Array:
        return self.unpacked(self.read_packed(rows, allocate), allocate)

    def unpacked(self, packed: PackedRows, allocate: Allocate) -> RowSpans | Array:
        resources = Resources(allocate)
        if self.is_sparse:
            return unpack(packed, self.shape[1], resources).spans()._replace(owned=True)
        out = allocate((len(packed.sizes), self.shape[1]), self.dtype)
        fill_dense(RowPass(self.shape[1], False, self.dtype), packed, out, False, self.name, resources)
        return out

    def read_with_sums(self, rows: Rows, allocate: Allocate) -> tuple[RowSpans | Array, Array]:
        return self.read(rows, allocate), self.directory.sums[self.slots(rows)]

    def bytes_to_ship(self, slots: Rows) -> int:
        return int(self.directory.n_bytes[slots].sum(dtype=np.int64))

    def ship(self, slots: Rows, writer: ShipmentWriter, gpu: int | None, held: object) -> ShippedRows:
        """Add rows to a shipment, which may be for the CUDA GPU `gpu`. A window may have `held` them."""
        offsets = self.offsets(slots, writer.end)
        writer.make_room(offsets[-1] - offsets[0])
        if isinstance(held, PackedRows):
            codec.copy_rows(held.starts, offsets, held.buffer.view(np.uint64), writer.buffer.view(np.uint64))
        else:
            self.copy_into(slots, offsets, writer.buffer)
        return writer.keep_rows(offsets, self.directory.sizes.take(slots), self.dtype)

    def without_upload(self) -> "PackedMatrix":
        """Return a cache of the same rows that can be used without filling a device."""
        return self

    def row_sizes(self, rows: Rows) -> Rows:
        if not self.is_sparse:
            return np.full(len(rows), self.shape[1], np.int64)
        return self.directory.sizes[self.slots(rows)].astype(np.int64)

    def provenance(self) -> Provenance | None:
        return self._provenance


def as_cache(matrix: RowReader) -> PackedMatrix | None:
    return matrix if isinstance(matrix, PackedMatrix) else None


def device_of(matrix: RowReader) -> torch.device | None:
    """Return the device on which a matrix is cached, if there is one."""
    return matrix.device if isinstance(matrix, PackedMatrix) else None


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
        self.file, self.folder, self._is_damaged = file, Path(file.name).parent, False
        header = Header(file.name, (self.packed_bytes,), BYTE, (max(self.packed_bytes, 1),))
        self._bytes = PlainArray(header, file, np.array([position]))
        file.prefers_map = True

    def _runs(self, slots: Rows) -> tuple[Rows, Rows]:
        starts = self.directory.starts[slots]
        return starts, starts + self.directory.n_bytes[slots]

    def copy_into(self, slots: Rows, offsets: Rows, buffer: Array) -> None:
        found = np.empty(len(slots), np.uint32)
        try:
            if len(slots):
                self._bytes.read_into(*self._runs(slots), buffer[offsets[0] : offsets[-1]])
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
    """Pipes decode its rows where they lie. Only making another cache from it reads them on the host.

    With `ANY_GPU`, the rows stay in `host` until a loader runs, and then follow the loaders' GPU. Lightning
    sets each rank's GPU only after the user's script has made the cache.
    """

    def __init__(self, host: PackedMatrix, rows: Rows | None, device: torch.device) -> None:
        slots = host.slots(np.arange(host.shape[0]) if rows is None else rows)
        directory = Directory(host.offsets(slots)[:-1], *(column[slots] for column in host.directory[1:]))
        super().__init__(host, rows, directory, in_memory=True)
        # The rows on the device. Until the upload: the cache that has them, and their slots in it.
        self._source: tuple[PackedMatrix, Rows] | torch.Tensor = host, slots
        self._known = ValueRange(0, 0, 1)
        # A copy on an earlier GPU lasts while jobs use it, so that two loaders do not move it to and fro.
        self._copies: dict[torch.device, weakref.ref[torch.Tensor]] = {}
        self.device = device if device == ANY_GPU else self._buffer_on(device).device

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copies": {}}

    def without_upload(self) -> PackedMatrix:
        return self if isinstance(source := self._source, torch.Tensor) else source[0]

    def bytes_to_ship(self, slots: Rows) -> int:
        return 0

    def ship(self, slots: Rows, writer: ShipmentWriter, gpu: int | None, held: object) -> ShippedRows:
        buffer = self._buffer_on(torch.device(f"cuda:{gpu}")) if self.device == ANY_GPU else self._source
        assert isinstance(buffer, torch.Tensor)
        return ShippedRows(
            self.directory.starts.take(slots), self.directory.sizes.take(slots), self._known, buffer
        )

    def copy_into(self, slots: Rows, offsets: Rows, buffer: Array) -> None:
        if not isinstance(source := self._source, torch.Tensor):
            source[0].copy_into(source[1][slots], offsets, buffer)
            return
        first, last = offsets[0] // codec.ALIGNMENT, offsets[-1] // codec.ALIGNMENT
        shifts = (self.directory.starts[slots] - offsets[:-1]) // codec.ALIGNMENT
        places = torch.from_numpy(np.arange(first, last) + shifts.repeat(np.diff(offsets) // codec.ALIGNMENT))
        with _DEVICE_LOCK:
            buffer.view(np.int64)[first:last] = (
                source.view(torch.int64)[places.to(source.device)].cpu().numpy()
            )

    def _buffer_on(self, device: torch.device) -> torch.Tensor:
        with _DEVICE_LOCK:
            buffer = self._copies[device]() if device in self._copies else None
            if buffer is None:
                self._source = buffer = self._upload(device)
                self._copies[device] = weakref.ref(buffer)
                if len(self._copies) > 1:
                    torch.cuda.empty_cache()  # The GPU that it has left may be another rank's.
            return buffer

    def _upload(self, device: torch.device) -> torch.Tensor:
        try:
            with torch.inference_mode(False):
                buffer = torch.empty(self.packed_bytes, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            raise no_device_room(f"The cells of {self.name}", self.packed_bytes, device) from None
        offsets, sizes = np.append(self.directory.starts, self.packed_bytes), self.directory.sizes
        edges = np.unique([*offsets.searchsorted(np.arange(0, offsets[-1], _UPLOAD_BYTES)), len(sizes)])
        for start, stop in itertools.pairwise(edges.tolist()):
            own = offsets[start : stop + 1] - offsets[start]
            piece = PackedRows(
                own[:-1], sizes[start:stop].astype(np.int64), np.empty(own[-1], BYTE), self.dtype
            )
            self.copy_into(np.arange(start, stop), own, piece.buffer)
            if (
                self.dtype == np.uint64
                and (most := unpack(piece, self.shape[1]).data.max(initial=0)) >= 1 << 63
            ):
                raise OverflowError(f"{self.name} holds {most}, and a device has no integer type that large.")
            self._known = self._known.union(range_of_packed(own, sizes[start:stop], piece.buffer, self.dtype))
            buffer[offsets[start] : offsets[stop]].copy_(torch.from_numpy(piece.buffer))
        return buffer


def free_on(device: torch.device) -> int:
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def no_device_room(cells: str, needed: int, device: torch.device) -> MemoryError:
    return MemoryError(
        f"{cells} need about {format_bytes(needed)} in a cache, and {device} has "
        f"{format_bytes(free_on(device))} free. Cache them in host memory with .cache(), or on disk with "
        f'.cache("folder"), and add .to("{device}") to the pipe. Or {KEEP_LESS}.'
    )
