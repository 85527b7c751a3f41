"""Readers that take a dataset's values straight from its file. h5py lets one thread read at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from cellpipes._formats.containers.hdf5 import index, walker
from cellpipes._formats.containers.hdf5.index import Block, ChunkIndex
from cellpipes._formats.containers.matrices import SparsePart
from cellpipes._formats.containers.missing_chunks import unfinished
from cellpipes._imports import h5py
from cellpipes._io.file import File
from cellpipes._io.local import LocalFile
from cellpipes._io.remote.client import IN_FLIGHT
from cellpipes._kernels.read_ranges import locate
from cellpipes._matrix.arrays import ChunkedArray, Header, PlainArray, StoredArray, split_runs
from cellpipes._matrix.codecs import Codec, can_decode
from cellpipes._types import Bytes, Numbers, Rows

# The index of this many chunks takes a request or two to read whole.
_FEW_CHUNKS = 64
# Chunks that cut a row into pieces smaller than this are read whole, as a read per piece would cost more.
_SMALLEST_PIECE = 2048
# About how much of a dataset is compared with what h5py reads.
_COMPARED_BYTES = 64 << 10


def direct_array(
    dataset: h5py.Dataset, header: Header, file: File, part: SparsePart | None, may_fill: bool
) -> StoredArray | None:
    """Return a reader that needs no h5py, or None if only h5py knows how the dataset is stored."""
    steps, settings = _codecs_of(dataset), dataset.file.id.get_create_plist()
    is_plain_type = dataset.id.get_type() == h5py.h5t.py_create(header.dtype, logical=True)
    if dataset.external or not (is_plain_type and can_decode(steps) and settings.get_sizes() == (8, 8)):
        return None
    count = math.prod(header.grid)
    is_hollow = count > index.MOST_CHUNKS and dataset.id.get_storage_size() < count
    if is_hollow or header.shape[0] * header.row_bytes >= 2**62:
        raise ValueError(f"{header.name} claims the absurd shape {header.shape}, so it is probably corrupt.")
    # Not `h5o.get_info`, which reads the whole index to measure it.
    address = h5py.h5g.get_objinfo(dataset.id).objno[0]
    with file.open() as stream:
        source = walker.Walker(file, stream, settings.get_userblock())
        try:
            layout = walker.layout_of(dict(source.messages(address))[walker.LAYOUT])
            found = ChunkIndex(source, header, layout, bool(steps), dataset.maxshape[-1])
        except walker.UNSUPPORTED:
            return None
        if is_found_lazily(file, found):
            chunks = remote_chunks(file, found, part, may_fill)
        else:
            chunks = ListedChunks(file, found.read_whole(source))
            if not may_fill and not chunks.table[0].all():
                raise unfinished(header.name)
    array = chunks.reader(header, steps)
    rows = min(header.shape[0], header.chunks[0], max(1, _COMPARED_BYTES // max(1, header.row_bytes)))
    # Ours reads first: it checks the headers of a corrupt chunk, which HDF5's filter plugins trust.
    if chunks.table[0, :1].any() and array.read_slice(0, rows).tobytes() != dataset[:rows].tobytes():
        return None
    return array


def is_found_lazily(file: File, chunk_index: ChunkIndex) -> bool:
    is_long = chunk_index.root.stop > _FEW_CHUNKS
    return is_long and chunk_index.can_be_read_in_part and not isinstance(file, LocalFile)


def remote_chunks(
    file: File, chunk_index: ChunkIndex, part: SparsePart | None, may_fill: bool
) -> ListedChunks:
    """Return the chunks, with only the first and last branch of their index read."""
    chunks, count = _RemoteChunks(file, chunk_index, may_fill), chunk_index.root.stop
    # An indptr is read whole at once, after a check of the room that it takes.
    is_whole = part is not None and part.role == "indptr"
    chunks.find(np.arange(count) if is_whole else np.array([0, count - 1]), ahead=False)
    chunks.stored_bytes = int(chunks.table[1].sum()) if is_whole else None
    return chunks


def hdf5_header(dataset: h5py.Dataset, name: str) -> Header:
    settings = dataset.id.get_create_plist()
    has_no_fill = (
        settings.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
        or settings.get_fill_time() == h5py.h5d.FILL_TIME_NEVER
    )
    chunks = dataset.chunks or tuple(max(1, size) for size in dataset.shape)
    compression, fill = walker.compression_of(_codecs_of(dataset)), 0 if has_no_fill else dataset.fillvalue
    return Header(name, dataset.shape, dataset.dtype, chunks, compression, fill)


def _codecs_of(dataset: h5py.Dataset) -> tuple[Codec, ...]:
    settings = dataset.id.get_create_plist()
    return tuple(
        walker.codec_of(code, values, label.decode(errors="replace").partition(";")[0])
        for code, _, values, label in map(settings.get_filter, range(settings.get_nfilters()))
    )


class ListedChunks:
    """A `ChunkSource` with the table that a `ChunkIndex` has filled in."""

    def __init__(self, file: File, table: Numbers) -> None:
        self.file, self.table, self.version = file, table, file.version
        self.stored_bytes: int | None = int(table[1].sum())

    def fetch(self, numbers: Numbers) -> tuple[Sequence[Bytes | None], Numbers]:
        positions, sizes, masks = self.table[:, numbers]
        chunks = self.file.read_many(positions, sizes)
        return [chunk if at else None for chunk, at in zip(chunks, positions.tolist(), strict=True)], masks

    def reader(self, header: Header, steps: tuple[Codec, ...]) -> StoredArray:
        piece = header.chunk_bytes // header.chunks[0]
        is_read_in_pieces = not steps and piece >= min(header.row_bytes, _SMALLEST_PIECE)
        array = self._plain_array(header) if is_read_in_pieces else ChunkedArray(header, self, steps)
        array.version = self.version
        return array

    def _plain_array(self, header: Header) -> StoredArray:
        return PlainArray(header, self.file, self.table[0].copy())  # A view would keep the whole table.


class _RemoteChunks(ListedChunks):
    """Reads only those blocks of the index that lead to wanted chunks, and many at once.

    The blocks are scattered among the chunks, so reading them one after another takes a round trip for every
    few MB of the file. Threads share this with no lock: at worst, two of them read the same block.
    """

    def __init__(self, file: File, chunk_index: ChunkIndex, may_fill: bool) -> None:
        super().__init__(file, np.zeros((3, chunk_index.root.stop), np.int64))
        self._index, self._may_fill, self.stored_bytes = chunk_index, may_fill, None
        # It finds a gap only by reading, so a cache that has filled one must not stand in for it.
        self.version = file.version and file.version + " filled" * may_fill
        # For each chunk, the key in `_blocks` of the block to read next; 0 once there is none.
        self._next = np.ones(chunk_index.root.stop, np.int64)
        self._blocks, self._keys = {1: chunk_index.root}, itertools.count(2)

    def __reduce__(self) -> tuple[object, ...]:
        # A spawned worker would get the tables in memory that it cannot write to.
        return _RemoteChunks, (self.file, self._index, self._may_fill)

    def fetch(self, numbers: Numbers) -> tuple[Sequence[Bytes | None], Numbers]:
        self.find(numbers)
        return super().fetch(numbers)

    def _plain_array(self, header: Header) -> StoredArray:
        return _RemotePlainArray(header, self)

    def find(self, numbers: Numbers, *, ahead: bool = True) -> None:
        """Fill in the table for these chunks, with one round of concurrent requests for each level."""
        while keys := self._unread(numbers):
            spans = sorted(self._blocks[key][:2] for key in keys)
            is_in_order = all(stop == first for (_, stop), (first, _) in itertools.pairwise(spans))
            if ahead and is_in_order and len(keys) < IN_FLIGHT:
                # The same round trip brings what reading in order will need next.
                first, stop = spans[-1]
                end = stop + (IN_FLIGHT - len(keys)) * (stop - first)
                keys = list(dict.fromkeys(keys + self._unread(slice(stop, end))))[:IN_FLIGHT]
            blocks = [self._blocks[key] for key in keys]
            sizes = [self._index.size_of(block) for block in blocks]
            starts = [self._index.base + block.address for block in blocks]
            for block, stored in zip(blocks, self.file.read_many(starts, sizes), strict=True):
                self._enter(block, stored.tobytes())

    def _unread(self, numbers: Numbers | slice) -> list[int]:
        keys = self._next[numbers]
        return np.unique(keys[keys != 0]).tolist()  # type: ignore[no-any-return]

    def _enter(self, block: Block, stored: bytes) -> None:
        keys = np.zeros(block.stop - block.first, np.int64)
        for child in self._index.enter(block, stored, self.table):
            keys[child.first - block.first : child.stop - block.first] = key = next(self._keys)
            self._blocks[key] = child
        if not self._may_fill and not (keys | self.table[0, block.first : block.stop]).all():
            raise unfinished(self._index.header.name)
        self._next[block.first : block.stop] = keys  # Last, as it tells other threads that the rest is there.


class _RemotePlainArray(PlainArray):
    def __init__(self, header: Header, chunks: _RemoteChunks) -> None:
        super().__init__(header, chunks.file, np.empty(0, np.int64))
        self._chunks, self.stored_bytes = chunks, chunks.stored_bytes

    def _locate(self, starts: Rows, ends: Rows) -> Numbers:
        across = math.prod(self.header.grid[1:])
        bands = split_runs(starts, ends, self.header.chunks[0])[:, :1]
        self._chunks.find((bands * across + np.arange(across)).ravel())
        return locate(starts, ends, self._chunks.table[0], self._layout[1])
