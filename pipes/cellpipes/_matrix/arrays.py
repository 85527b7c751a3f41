"""Stored arrays of one or two dimensions, read by runs of rows: uncompressed, in chunks, or by a library."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from cellpipes._errors import reading
from cellpipes._io.file import File
from cellpipes._io.local import LocalFile
from cellpipes._kernels import read_ranges
from cellpipes._matrix import codecs
from cellpipes._matrix.checks import check_fits
from cellpipes._matrix.codecs import native_decoder
from cellpipes._matrix.kernels import decode_runs
from cellpipes._matrix.matrix import Version
from cellpipes._runtime.machine import PHYSICAL_MEMORY
from cellpipes._types import Array, Bytes, Numbers, Rows

# What a remote request should bring at least, to be worth its round trip.
_REMOTE_UNIT = 256 << 10
# A file up to this size is brought into the system's cache whole, a step at each read that misses it.
_SMALL_FILE = min(PHYSICAL_MEMORY // 4, 4 << 30)
_READ_AHEAD_STEP = 16 << 20
# Runs that are probed, with a system call each, to learn whether a read would miss the cache.
_SAMPLED_RUNS = 16
# Chunks are fetched in groups that decode to about this much, which bounds the scratch memory.
_GROUP_BYTES = 16 << 20


@dataclass(frozen=True)
class Header:
    """What a file says about an array."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # The array's own shape, if it is not chunked.
    chunks: tuple[int, ...]
    compression: str | None = None
    # What an unwritten chunk holds.
    fill: float | np.generic = 0

    def __post_init__(self) -> None:
        if len(self.chunks) != len(self.shape) or min(self.chunks, default=1) < 1:
            raise ValueError(
                f"{self.name} is corrupt: it has the shape {self.shape} and chunks of {self.chunks}."
            )

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(-(-size // chunk) for size, chunk in zip(self.shape, self.chunks, strict=True))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def fill_bytes(self) -> Array:
        return np.array([self.fill], self.dtype).view(np.uint8)


class StoredArray(ABC):
    header: Header
    # Rows in the unit that is decoded or fetched whole; 0 if a single row is cheap to read.
    unit_rows: float = 0.0
    # Bytes that the array takes in its file, where that is known.
    stored_bytes: int | None = None
    # Differs once the array has been written again. None if nothing would show that.
    version: Version | None = None
    # What reading it keeps within the shared budget of memory, for people to read.
    keeps: str | None = None

    @abstractmethod
    def read_into(self, starts: Rows, ends: Rows, out: Array) -> None:
        """Put rows `starts[i]:ends[i]`, which are in range, one run after another into `out`.

        `out` is C-contiguous, not empty, of just that size, and of the stored type.
        """

    def will_need(self, starts: Rows, ends: Rows) -> None:  # noqa: B027
        """Take the hint that these runs are about to be read."""

    def read_slice(self, start: int, stop: int) -> Array:
        header = self.header
        check_fits((stop - start) * header.row_bytes, "reading it", header.name)
        out = np.empty((stop - start, *header.shape[1:]), header.dtype)
        if out.size:
            with reading(header.name):
                self.read_into(np.array([start]), np.array([stop]), out)
        return out


def split_runs(starts: Rows, ends: Rows, height: int) -> Rows:
    """Cut runs where bands of `height` rows meet, joining those that follow each other.

    Returns rows of (band, first row within it, row in the output, number of rows), sorted by band.
    """
    filled = ends > starts
    starts, ends = starts[filled], ends[filled]
    apart = np.flatnonzero(starts[1:] != ends[:-1])
    starts, ends = starts[np.append(0, apart + 1)], ends[np.append(apart, -1)]
    first = starts // height
    counts = (ends - 1) // height - first + 1
    bands = np.arange(counts.sum()) + (first - counts.cumsum() + counts).repeat(counts)
    low = np.maximum(starts.repeat(counts) - bands * height, 0)
    lengths = np.minimum(ends.repeat(counts) - bands * height, height) - low
    pieces: Rows = np.stack([bands, low, lengths.cumsum() - lengths, lengths], axis=1)
    order: Rows = bands.argsort(kind="stable")
    return pieces[order]


class LibraryArray(StoredArray):
    """Read through h5py, zarr or dask: slower, but right for every filter and layout."""

    def __init__(self, header: Header, opener: Callable[[], AbstractContextManager[Any]]) -> None:
        self.header = header
        self._opener = opener
        few_megabytes = max(1, (4 << 20) // max(1, header.row_bytes))
        unchunked = header.chunks == header.shape and not header.compression
        self._height = min(header.chunks[0], few_megabytes) if unchunked else header.chunks[0]
        self.unit_rows = self._height

    def read_into(self, starts: Rows, ends: Rows, out: Array) -> None:
        pieces = split_runs(starts, ends, self._height)
        with self._opener() as array:
            for band in np.split(pieces, np.flatnonzero(np.diff(pieces[:, 0])) + 1):
                top = int(band[0, 0]) * self._height
                first, last = int(band[:, 1].min()), int((band[:, 1] + band[:, 3]).max())
                values = np.asarray(array[top + first : top + last]).reshape(last - first, *out.shape[1:])
                for _, low, target, length in band.tolist():
                    out[target : target + length] = values[low - first : low - first + length]


class PlainArray(StoredArray):
    """`positions` holds each chunk's place in `file`, inside it, or 0 for an unwritten chunk."""

    def __init__(self, header: Header, file: File, positions: Numbers) -> None:
        self.header = header
        self.file = file
        self.stored_bytes = int(np.count_nonzero(positions)) * header.chunk_bytes
        height = header.chunks[0]
        geometry = np.array([height, header.chunk_bytes // height, header.row_bytes], np.int64)
        self._layout = positions, geometry, header.fill_bytes
        # Rows before this one have been read ahead. Threads may race for it, which only repeats advice.
        self._ahead = 0
        if not isinstance(file, LocalFile):
            self.unit_rows = max(1.0, _REMOTE_UNIT / max(1, header.row_bytes))

    def _locate(self, starts: Rows, ends: Rows) -> Numbers:
        return read_ranges.locate(starts, ends, *self._layout[:2])

    def read_into(self, starts: Rows, ends: Rows, out: Array) -> None:
        if isinstance(self.file, LocalFile):
            read_together(self.file, [self], starts, ends, [out])
        else:
            self._read_through_file(starts, ends, out)

    def _read_through_file(self, starts: Rows, ends: Rows, out: Array) -> None:
        ranges = self._locate(starts, ends)
        written = ranges[:, 0] != read_ranges.UNWRITTEN
        if not written.all():
            out[...] = self.header.fill
        self.file.read_into(ranges[written], out.reshape(-1).view(np.uint8))

    def will_need(self, starts: Rows, ends: Rows) -> None:
        file = self.file
        if not isinstance(file, LocalFile) or not self.header.row_bytes:
            return
        step = len(starts) // _SAMPLED_RUNS + 1
        descriptor = file.borrow()
        try:
            if file.advice(descriptor) == read_ranges.ON_MISS:
                sample = self._locate(starts[::step].copy(), ends[::step].copy())
                if read_ranges.any_uncached(descriptor, sample, 1):
                    order = starts.argsort()
                    read_ranges.advise(descriptor, self._locate(starts[order], ends[order]))
        finally:
            file.give_back(descriptor)

    def _read_ahead(self, descriptor: int) -> None:
        start = self._ahead
        if self.file.size <= _SMALL_FILE and start < self.header.shape[0]:
            self._ahead = stop = min(
                self.header.shape[0], start + _READ_AHEAD_STEP // self.header.row_bytes + 1
            )
            read_ranges.advise(descriptor, self._locate(np.array([start]), np.array([stop])))


def read_together(
    file: LocalFile, arrays: Sequence[PlainArray], starts: Rows, ends: Rows, outs: Sequence[Array]
) -> None:
    """Read the same runs of several arrays of `file` in one kernel call. This is the hot path."""
    jobs = [(*array._layout, out.reshape(-1).view(np.uint8)) for array, out in zip(arrays, outs, strict=True)]
    descriptor = file.borrow()
    try:
        mapping = file.map_for(descriptor, len(starts))
        ways = file.advice(descriptor), mapping.address if mapping else 0
        if len(jobs) > 1:
            outcome = read_ranges.read_rows(descriptor, starts, ends, *ways, *jobs)
        else:  # This spares compiling `read_rows` for a second number of arrays.
            ranges, (*_, fill, out) = arrays[0]._locate(starts, ends), jobs[0]
            outcome = read_ranges.read_ranges(descriptor, ranges, out, fill, *ways)
        if outcome == read_ranges.COLD:
            for array in arrays:
                array._read_ahead(descriptor)
    finally:
        file.give_back(descriptor)
    if outcome == read_ranges.FAILED:
        for array, out in zip(arrays, outs, strict=True):
            array._read_through_file(starts, ends, out)
    file.check()


class ChunkSource(Protocol):
    stored_bytes: int | None

    def fetch(self, numbers: Numbers) -> tuple[Sequence[Bytes | None], Numbers]:
        """Return the chunks as stored, None for an unwritten one, and a mask of the codecs each skipped."""


class ChunkedArray(StoredArray):
    def __init__(self, header: Header, source: ChunkSource, steps: tuple[codecs.Codec, ...]) -> None:
        check_fits(header.chunk_bytes, "one chunk", header.name)
        self.header = header
        self.unit_rows = min(header.chunks[0], max(1, header.shape[0]))
        self.stored_bytes = source.stored_bytes
        self._source = source
        self._codecs = steps
        self._across = header.grid[1] if len(header.grid) == 2 else 1
        # Of a chunk, in rows and bytes.
        self._shape = header.chunks[0], header.chunk_bytes // header.chunks[0]

    def read_into(self, starts: Rows, ends: Rows, out: Array) -> None:
        self._read_across(starts, ends, range(self._across), out)

    def read_rectangle(self, rows: range, columns: range) -> Array:
        """Read some columns of a matrix's rows, and decode no chunk that lacks them."""
        width = self.header.chunks[1]
        across = range(columns.start // width, -(-columns.stop // width))
        left = across.start * width
        out = np.empty((len(rows), columns.stop - left), self.header.dtype)
        self._read_across(np.array([rows.start]), np.array([rows.stop]), across, out)
        return out[:, columns.start - left :]

    def _read_across(self, starts: Rows, ends: Rows, across: range, out: Array) -> None:
        """Read from these columns of chunks. `out` may end within the last."""
        header = self.header
        pieces = split_runs(starts, ends, header.chunks[0])
        edges = np.concatenate([[0], np.flatnonzero(np.diff(pieces[:, 0])) + 1, [len(pieces)]])
        numbers = (pieces[edges[:-1], :1] * self._across + np.arange(across.start, across.stop)).ravel()
        # As `decode_runs` takes them.
        table = np.zeros((len(numbers), 5), np.int64)
        table[:, 2] = (numbers % self._across - across.start) * self._shape[1]
        table[:, 3], table[:, 4] = edges[:-1].repeat(len(across)), edges[1:].repeat(len(across))
        target = out.reshape(len(out), -1).view(np.uint8)
        group = max(1, _GROUP_BYTES // header.chunk_bytes)
        for first in range(0, len(numbers), group):
            self._read_group(numbers[first : first + group], table[first : first + group], pieces, target)

    def _read_group(self, numbers: Numbers, table: Numbers, pieces: Numbers, target: Bytes) -> None:
        chunks, masks = self._source.fetch(numbers)
        left_over = np.arange(len(numbers))
        if decoder := native_decoder(self._codecs):
            table[:, :2] = [(0, 0) if chunk is None else (chunk.ctypes.data, len(chunk)) for chunk in chunks]
            table[masks != 0, 0] = 0
            done = np.zeros(len(numbers), np.bool_)
            scratch = np.empty(self.header.chunk_bytes * (2 if decoder.shuffled else 1), np.uint8)
            decode_runs(*decoder, self._shape, table, pieces, target, scratch, done)
            left_over = left_over[~done]
        # Unwritten, unusual and corrupt chunks.
        for i in left_over.tolist():
            values = self._decode(int(numbers[i]), chunks[i], int(masks[i]))
            left, first, last = table[i, 2:].tolist()
            columns = target[:, left : left + self._shape[1]]
            for _, low, row, length in pieces[first:last].tolist():
                columns[row : row + length] = values[low : low + length, : columns.shape[1]]

    def _decode(self, number: int, chunk: Bytes | None, mask: int) -> Bytes:
        header = self.header
        if chunk is None:
            return np.broadcast_to(np.resize(header.fill_bytes, self._shape[1]), self._shape)
        try:
            return codecs.decode(chunk, self._codecs, header.chunk_bytes, mask).reshape(self._shape)
        except Exception as error:
            raise ValueError(f"Chunk {number} of {header.name} is corrupt: {error}") from error
