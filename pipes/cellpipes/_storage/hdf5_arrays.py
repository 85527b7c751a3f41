"""Finding the bytes of an HDF5 dataset in its file."""

import array
import math
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from cellpipes._kernels.read_ranges import Bytes, Numbers
from cellpipes._storage import codecs
from cellpipes._storage.arrays import Header, StoredArray
from cellpipes._storage.chunked import ChunkedArray
from cellpipes._storage.files import File
from cellpipes._storage.plain import PlainArray

_FILTERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32000: "lzf", 32001: "blosc", 32015: "zstd"}
_MOST_CHUNKS = 1 << 26
# Chunks that cut a row into pieces smaller than this are read whole, as a read per piece would cost more.
_SMALLEST_PIECE = 2048


def _steps(dataset: Any) -> tuple[codecs.Step, ...]:
    options = dataset.id.get_create_plist()
    steps = []
    for number in range(options.get_nfilters()):
        code, _, values, label = options.get_filter(number)
        name = _FILTERS.get(code) or label.decode(errors="replace").partition(";")[0] or f"filter {code}"
        if code not in _FILTERS and name in codecs.DECODERS:
            name = f"filter {code}"
        steps.append(codecs.Step(name, values[0] if name == "shuffle" and values else 1))
    return tuple(steps)


def hdf5_header(dataset: Any, name: str) -> Header:
    names = ["gzip" if step.name == "zlib" else step.name for step in _steps(dataset)]
    compression = "+".join(name for name in names if name not in ("shuffle", "fletcher32")) or None
    chunks = dataset.chunks or tuple(max(1, size) for size in dataset.shape)
    undefined = dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
    return Header(
        name, dataset.shape, dataset.dtype, chunks, compression, 0 if undefined else dataset.fillvalue
    )


class _Chunks:
    """Each chunk's position (0 if unwritten), stored size and filter mask."""

    def __init__(self, file: File, positions: Numbers, sizes: Numbers, masks: Numbers) -> None:
        self.stored_bytes: int | None = int(sizes.sum())
        self._file = file
        self._positions, self._sizes, self._masks = positions, sizes, masks

    def fetch(self, numbers: Numbers) -> tuple[Sequence[Bytes | None], Numbers]:
        positions = self._positions[numbers]
        chunks = self._file.read_many(positions, self._sizes[numbers])
        return [c if at else None for c, at in zip(chunks, positions.tolist(), strict=True)], self._masks[
            numbers
        ]


def _list_chunks(dataset: Any, header: Header) -> Numbers:
    """Give a row of (position, size, filter mask, first index along each axis) for each written chunk."""
    found = array.array("Q")
    if dataset.chunks:
        dataset.id.chunk_iter(lambda c: found.extend((c.byte_offset, c.size, c.filter_mask, *c.chunk_offset)))
    elif size := dataset.id.get_storage_size():
        found.extend((dataset.id.get_offset(), size, 0, *[0] * len(header.shape)))
    listed = np.frombuffer(found, np.int64).reshape(-1, 3 + len(header.shape))
    return listed[((listed[:, 3:] >= 0) & (listed[:, 3:] < header.shape)).all(axis=1)]


def direct_array(dataset: Any, header: Header, file: File) -> StoredArray | None:
    """Give a reader that needs no h5py, or None if there is none that agrees with h5py."""
    options, steps = dataset.id.get_create_plist(), _steps(dataset)
    if (
        options.get_layout() not in (h5py.h5d.CHUNKED, h5py.h5d.CONTIGUOUS)
        or options.get_external_count()
        or not codecs.can_decode(steps)
        or not hasattr(dataset.id, "chunk_iter")
        or dataset.id.get_type() != h5py.h5t.py_create(header.dtype, logical=True)
    ):
        return None
    count = math.prod(header.grid)
    if count > _MOST_CHUNKS or header.shape[0] * header.row_bytes >= 2**62:
        raise ValueError(f"{header.name} claims the absurd shape {header.shape}, so it is probably corrupt.")
    listed = _list_chunks(dataset, header)
    numbers = (
        np.ravel_multi_index(tuple((listed[:, 3:] // header.chunks).T), header.grid) if len(listed) else []
    )
    if len(np.unique(numbers)) != len(numbers) or (not steps and np.any(listed[:, 1] != header.chunk_bytes)):
        raise ValueError(f"{header.name} is corrupt: its stored chunks do not fit its shape {header.shape}.")

    # Whether chunk positions include the user block depends on the version of HDF5.
    for shift in dict.fromkeys([0, dataset.file.userblock_size if dataset.chunks else 0]):
        positions, sizes, masks = (np.zeros(count, np.int64) for _ in range(3))
        positions[numbers], sizes[numbers], masks[numbers] = listed[:, 0] + shift, listed[:, 1], listed[:, 2]
        file.check_inside(listed[:, 0] + shift, listed[:, 1])
        width = header.chunk_bytes // header.chunks[0]
        reader: StoredArray
        if not steps and width >= min(header.row_bytes, _SMALLEST_PIECE):
            reader = PlainArray(header, file, positions)
        else:
            reader = ChunkedArray(header, _Chunks(file, positions, sizes, masks), steps)
        if not len(listed) or _agrees(dataset, header, file, listed[0], shift, reader):
            return reader
    return None


def _agrees(
    dataset: Any, header: Header, file: File, chunk: Numbers, shift: int, reader: StoredArray
) -> bool:
    """Compare the first written chunk with what h5py reads, as stored and as values."""
    position, size, _, *corner = chunk.tolist()
    if dataset.chunks and size <= 4 << 20:
        (stored,) = file.read_many([position + shift], [size])
        if stored.tobytes() != dataset.id.read_direct_chunk(tuple(corner))[1]:
            return False
    rows = min(header.chunks[0], max(1, (64 << 10) // header.row_bytes))
    first, last = corner[0], min(corner[0] + rows, header.shape[0])
    # Ours first: it checks the headers of a corrupt chunk, which HDF5's filter plugins trust.
    return bool(reader.read_slice(first, last).tobytes() == dataset[first:last].tobytes())
