"""Read a remote dataset through its `ChunkIndex`."""

import math

import h5py
import numpy as np

from cellpipes._formats.containers.hdf5 import chunks
from cellpipes._formats.containers.hdf5.index import ChunkIndex, find_tree
from cellpipes._formats.containers.matrices import SparsePart
from cellpipes._io.file import File
from cellpipes._kernels.read_ranges import locate
from cellpipes._matrix.arrays import ChunkedArray, Header, PlainArray, StoredArray, split_runs
from cellpipes._types import Numbers, Rows

# HDF5 lists this many chunks with a request or two.
_FEW_CHUNKS = 64


class _IndexedPlainArray(PlainArray):
    def __init__(self, header: Header, file: File, index: ChunkIndex) -> None:
        super().__init__(header, file, np.empty(0, np.int64))
        self.stored_bytes = index.stored_bytes
        self._index = index

    def _locate(self, starts: Rows, ends: Rows) -> Numbers:
        across = math.prod(self.header.grid[1:])
        bands = split_runs(starts, ends, self.header.chunks[0])[:, :1]
        self._index.find((bands * across + np.arange(across)).ravel())
        return locate(starts, ends, self._index.positions, self._layout[1])


def indexed_array(
    dataset: h5py.Dataset, header: Header, file: File, part: SparsePart | None, *, fills_gaps: bool
) -> StoredArray | None:
    """Return a reader that finds chunks as it needs them, or None if they must be listed beforehand."""
    count, steps = math.prod(header.grid), chunks.codecs_of(dataset)
    if not _FEW_CHUNKS < count <= chunks.MOST_CHUNKS or header.shape[0] * header.row_bytes >= 2**62:
        return None
    if not chunks.can_read_around_h5py(dataset, header, steps):
        return None
    tree = find_tree(dataset, header, file)
    if tree is None:
        return None
    index, ends = ChunkIndex(tree, fills_gaps), np.array([0, count - 1])
    # An indptr is read whole at once, after a check of the room that it takes.
    is_whole = part is not None and part.role == "indptr"
    try:
        index.find(np.arange(count) if is_whole else ends, ahead=False)
    except ValueError:  # HDF5 decides whether it is damaged.
        return None
    index.stored_bytes = int(index.sizes.sum()) if is_whole else None
    is_plain = chunks.is_read_in_pieces(header, steps)
    reader = _IndexedPlainArray(header, file, index) if is_plain else ChunkedArray(header, index, steps)
    found = np.flatnonzero(index.positions)
    if not len(found):
        return None
    first, last = (_as_listed(index, header, number) for number in found[[0, -1]])
    if not chunks.agrees(dataset, header, file, first, reader) or not chunks.is_in_place(dataset, file, last):
        return None
    return reader


def _as_listed(index: ChunkIndex, header: Header, number: int) -> Numbers:
    corner = np.multiply(np.unravel_index(number, header.grid), header.chunks)
    return np.array([index.positions[number], index.sizes[number], index.masks[number], *corner])
