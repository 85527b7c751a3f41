"""An index of chunks as a tree of blocks, of which only those that lead to wanted chunks are read.

HDF5 lists an index by reading its blocks one after another. They are scattered among the chunks, so that
takes a round trip for every few MB of the file.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cellpipes._formats.hdf5.unwritten import unfinished
from cellpipes._io.file import File
from cellpipes._io.remote.client import IN_FLIGHT
from cellpipes._matrix.arrays import Header
from cellpipes._types import Bytes, Numbers

# HDF5's address of what has not been written, as a signed number.
NOWHERE = -1
NO_CHUNKS = np.empty((0, 4), np.int64)


class Contents(NamedTuple):
    """What a block leads to. A chunk in its range that is neither here nor in a child is unwritten."""

    # Rows of (number, address, stored size, filter mask).
    chunks: Numbers = NO_CHUNKS
    children: Sequence["Block"] = ()


class Block(NamedTuple):
    """The `size` bytes at `address`, which tell of the chunks `first:stop` in row-major order."""

    first: int
    stop: int
    address: int
    size: int
    # Raises ValueError for what it does not account for. It must be picklable.
    parse: Callable[["Block", Bytes], Contents]


class Tree(NamedTuple):
    file: File
    header: Header
    root: Block
    # The place in the file that addresses count from.
    base: int
    is_filtered: bool


class ChunkIndex:
    """A `ChunkSource`. Threads share it with no lock: at worst, two of them read the same block."""

    stored_bytes: int | None = None

    def __init__(self, tree: Tree, fills_gaps: bool) -> None:
        self._tree = tree
        self._fills_gaps = fills_gaps
        count = tree.root.stop
        # Of the chunks that have been found. The position of an unwritten one is 0.
        self.positions, self.sizes, self.masks = (np.zeros(count, np.int64) for _ in range(3))
        # For each chunk, the key in `_blocks` of the block to read next; 0 once it has been found.
        self._next = np.ones(count, np.int64)
        self._blocks, self._keys = {1: tree.root}, itertools.count(2)

    def __reduce__(self) -> tuple[object, ...]:
        # A spawned worker would get the tables in memory that it cannot write to.
        return ChunkIndex, (self._tree, self._fills_gaps)

    def fetch(self, numbers: Numbers) -> tuple[Sequence[Bytes | None], Numbers]:
        self.find(numbers)
        positions = self.positions[numbers]
        chunks = self._tree.file.read_many(positions, self.sizes[numbers])
        written = [chunk if at else None for chunk, at in zip(chunks, positions, strict=True)]
        return written, self.masks[numbers]

    def find(self, numbers: Numbers, *, ahead: bool = True) -> None:
        """Fill in the tables for these chunks, with one round of concurrent requests for each level."""
        file, header, _, base, _ = self._tree
        while keys := self._unread(numbers):
            if ahead and len(keys) < IN_FLIGHT:
                # The same round trip brings what reading in order will need next.
                last = max((self._blocks[key] for key in keys), key=lambda block: block.first)
                end = last.stop + (IN_FLIGHT - len(keys)) * (last.stop - last.first)
                keys = list(dict.fromkeys(keys + self._unread(slice(last.stop, end))))[:IN_FLIGHT]
            blocks = [self._blocks[key] for key in keys]
            starts = np.array([block.address for block in blocks]) + base
            sizes = np.minimum([block.size for block in blocks], file.size - starts)
            for block, stored in zip(blocks, file.read_many(starts, sizes), strict=True):
                try:
                    self._enter(block, block.parse(block, stored))
                except ValueError as error:
                    raise ValueError(f"The index of chunks of {header.name} is corrupt: {error}") from error
        if not self._fills_gaps and not self.positions[numbers].all():
            raise unfinished(header.name)

    def _unread(self, numbers: Numbers | slice) -> list[int]:
        keys = self._next[numbers]
        return np.unique(keys[keys != 0]).tolist()  # type: ignore[no-any-return]

    def _enter(self, block: Block, contents: Contents) -> None:
        file, header, _, base, is_filtered = self._tree
        stop = min(block.stop, len(self._next))
        numbers, addresses, sizes, masks = contents.chunks[contents.chunks[:, 0] < len(self._next)].T
        if np.any((numbers < block.first) | (numbers >= stop) | (addresses <= 0)):
            raise ValueError("a chunk is listed out of its place.")
        if not is_filtered and np.any(sizes != header.chunk_bytes):
            raise ValueError("an uncompressed chunk has the wrong size.")
        file.check_inside(addresses + base, sizes)
        self.positions[numbers], self.sizes[numbers], self.masks[numbers] = addresses + base, sizes, masks
        keys = np.zeros(stop - block.first, np.int64)
        for child in contents.children:
            if not block.first <= child.first < child.stop <= block.stop or child.address <= 0:
                raise ValueError("a block is listed out of its place.")
            key = next(self._keys)
            self._blocks[key] = child
            keys[child.first - block.first : child.stop - block.first] = key
        self._next[block.first : stop] = keys  # Last, as it tells other threads that the rest is there.
