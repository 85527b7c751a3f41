"""Find the bytes of an HDF5 dataset in its file."""

import array
import io
import math
from collections.abc import Sequence
from functools import cache

import h5py
import numpy as np

from cellpipes._io.file import File
from cellpipes._matrix import codecs
from cellpipes._matrix.arrays import ChunkedArray, Header, PlainArray, StoredArray
from cellpipes._types import Array, Bytes, Numbers

_FILTERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32000: "lzf", 32001: "blosc", 32015: "zstd"}
# By the number in the seventh of the filter's values.
_BLOSC_COMPRESSORS = dict(enumerate(("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")))
# The filter mask of a chunk that skipped every step.
_NO_FILTER = -1
# The table of this many chunks takes 1.5 GiB.
MOST_CHUNKS = 1 << 26
# Chunks that cut a row into pieces smaller than this are read whole, as a read per piece would cost more.
_SMALLEST_PIECE = 2048


def codecs_of(dataset: h5py.Dataset) -> tuple[codecs.Codec, ...]:
    options = dataset.id.get_create_plist()
    steps = []
    for number in range(options.get_nfilters()):
        code, _, values, label = options.get_filter(number)
        name = _FILTERS.get(code) or label.decode(errors="replace").partition(";")[0] or f"filter {code}"
        if code not in _FILTERS and name in codecs.DECODERS:
            name = f"filter {code}"
        if name == "blosc" and len(values) > 6:
            name = codecs.blosc_codec(_BLOSC_COMPRESSORS.get(values[6], str(values[6])))
        steps.append(codecs.Codec(name, values[0] if name == "shuffle" and values else 1))
    return tuple(steps)


def hdf5_header(dataset: h5py.Dataset, name: str) -> Header:
    names = ["gzip" if step.name == "zlib" else step.name for step in codecs_of(dataset)]
    compression = "+".join(name for name in names if name not in ("shuffle", "fletcher32")) or None
    chunks = dataset.chunks or tuple(max(1, size) for size in dataset.shape)
    options = dataset.id.get_create_plist()
    undefined = (
        options.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
        or options.get_fill_time() == h5py.h5d.FILL_TIME_NEVER
    )
    return Header(
        name, dataset.shape, dataset.dtype, chunks, compression, 0 if undefined else dataset.fillvalue
    )


class ListedChunks:
    """Each chunk's position (0 if unwritten), stored size and filter mask."""

    def __init__(self, file: File, positions: Numbers, sizes: Numbers, masks: Numbers) -> None:
        self.stored_bytes: int | None = int(sizes.sum())
        self._file = file
        self._positions, self._sizes, self._masks = positions, sizes, masks

    def fetch(self, numbers: Numbers) -> tuple[Sequence[Bytes | None], Numbers]:
        positions = self._positions[numbers]
        chunks = self._file.read_many(positions, self._sizes[numbers])
        written = [chunk if at else None for chunk, at in zip(chunks, positions.tolist(), strict=True)]
        return written, self._masks[numbers]


def _list_chunks(dataset: h5py.Dataset, header: Header) -> Numbers:
    """Return a row of (position, size, filter mask, first index along each axis) for each written chunk."""
    found = array.array("Q")
    if dataset.chunks:
        dataset.id.chunk_iter(lambda c: found.extend((c.byte_offset, c.size, c.filter_mask, *c.chunk_offset)))
    elif size := dataset.id.get_storage_size():
        found.extend((dataset.id.get_offset(), size, 0, *[0] * len(header.shape)))
    listed = np.frombuffer(found, np.int64).reshape(-1, 3 + len(header.shape))
    if dataset.chunks and dataset.file.userblock_size and not _positions_count_the_user_block():
        listed[:, 0] += dataset.file.userblock_size
    return listed


@cache
def _positions_count_the_user_block() -> bool:
    """Ask this version of HDF5 with a file of our own: in a real one, zeros can match at either place."""
    mark, stream, positions = b"a chunk", io.BytesIO(), []
    with h5py.File(stream, "w", userblock_size=512) as file:
        dataset = file.create_dataset("probe", data=np.frombuffer(mark, np.uint8), chunks=(len(mark),))
        file.flush()
        dataset.id.chunk_iter(lambda chunk: positions.append(chunk.byte_offset))
    return stream.getvalue().startswith(mark, positions[0])


def can_read_around_h5py(dataset: h5py.Dataset, header: Header, steps: tuple[codecs.Codec, ...]) -> bool:
    options = dataset.id.get_create_plist()
    return bool(
        options.get_layout() in (h5py.h5d.CHUNKED, h5py.h5d.CONTIGUOUS)
        and not options.get_external_count()
        and codecs.can_decode(steps)
        and hasattr(dataset.id, "chunk_iter")
        and dataset.id.get_type() == h5py.h5t.py_create(header.dtype, logical=True)
    )


def is_read_in_pieces(header: Header, steps: tuple[codecs.Codec, ...]) -> bool:
    """Return whether rows are best copied out of their chunks, rather than the chunks read whole."""
    return not steps and header.chunk_bytes // header.chunks[0] >= min(header.row_bytes, _SMALLEST_PIECE)


def direct_array(dataset: h5py.Dataset, header: Header, file: File) -> StoredArray | None:
    """Return a reader that needs no h5py, or None if there is none that agrees with h5py."""
    steps = codecs_of(dataset)
    if not can_read_around_h5py(dataset, header, steps):
        return None
    count = math.prod(header.grid)
    if count > MOST_CHUNKS and dataset.id.get_storage_size() >= count:
        return None  # The chunks are there, but a table of them would take gigabytes.
    if count > MOST_CHUNKS or header.shape[0] * header.row_bytes >= 2**62:
        raise ValueError(f"{header.name} claims the absurd shape {header.shape}, so it is probably corrupt.")
    listed = _list_chunks(dataset, header)
    file.check_inside(listed[:, 0], listed[:, 1])
    if not _corners_are_true(dataset, header, file, listed):
        return None
    numbers = (
        np.ravel_multi_index(tuple((listed[:, 3:] // header.chunks).T), header.grid) if len(listed) else []
    )
    if len(np.unique(numbers)) != len(numbers) or (not steps and np.any(listed[:, 1] != header.chunk_bytes)):
        raise ValueError(f"{header.name} is corrupt: its stored chunks do not fit its shape {header.shape}.")
    if steps:
        listed[_unfiltered_edges(dataset, header, file, listed, steps), 2] = _NO_FILTER

    positions, sizes, masks = (np.zeros(count, np.int64) for _ in range(3))
    positions[numbers], sizes[numbers], masks[numbers] = listed[:, :3].T
    reader: StoredArray
    if is_read_in_pieces(header, steps):
        reader = PlainArray(header, file, positions)
    else:
        reader = ChunkedArray(header, ListedChunks(file, positions, sizes, masks), steps)
    return reader if not len(listed) or agrees(dataset, header, file, listed[0], reader) else None


def _corners_are_true(dataset: h5py.Dataset, header: Header, file: File, listed: Numbers) -> bool:
    """Return whether the chunks belong where they are listed.

    Where only the last axis is unlimited, HDF5 can list all chunks along the first row. The last of them is
    then listed at a place that has none.
    """
    corners = listed[:, 3:]
    if np.any((corners < 0) | (corners >= header.shape) | (corners % header.chunks != 0)):
        return False
    sampled = [*listed[1:2], *listed[2:][-1:]] if None in dataset.maxshape[1:] else []
    return all(_is_found_by_hdf5(dataset, file, chunk) for chunk in sampled)


def _is_found_by_hdf5(dataset: h5py.Dataset, file: File, chunk: Numbers) -> bool:
    """Return whether looking up a listed chunk's corner, as a read does, leads to the same bytes."""
    position, size, _, *corner = chunk.tolist()
    try:
        _, found = dataset.id.read_direct_chunk(tuple(corner))
    except RuntimeError:  # There is no chunk.
        return False
    return bool(file.read_many([position], [size])[0].tobytes() == found)


def _unfiltered_edges(
    dataset: h5py.Dataset, header: Header, file: File, listed: Numbers, steps: tuple[codecs.Codec, ...]
) -> Numbers:
    """Return the rows of `listed` that HDF5's option not to filter partial chunks has left as they were.

    Neither h5py nor the filter masks show the option. It holds for all such chunks or none, so the first
    whose values tell the two readings apart decides.
    """
    edges: Numbers = np.flatnonzero((listed[:, 3:] + header.chunks > header.shape).any(axis=1))
    if np.any(listed[edges, 1] != header.chunk_bytes):
        return edges[:0]
    for position, size, mask, *corner in listed[edges].tolist():
        (stored,) = file.read_many([position], [size])
        values = dataset[tuple(slice(at, at + n) for at, n in zip(corner, header.chunks, strict=True))]
        if not _holds(stored, header, values):
            return edges[:0]
        try:
            decoded = codecs.decode(stored, steps, size, mask)
        except Exception:  # Each decoder has errors of its own.
            break
        if not _holds(decoded, header, values):
            break
    return edges


def _holds(chunk: Bytes, header: Header, values: Array) -> bool:
    """Return whether a whole chunk starts with `values` along each axis."""
    inside = chunk.view(header.dtype).reshape(header.chunks)[tuple(map(slice, values.shape))]
    return inside.tobytes() == values.tobytes()


def is_in_place(dataset: h5py.Dataset, file: File, chunk: Numbers) -> bool:
    """Return whether HDF5 finds the same bytes for a listed chunk. A large one costs too much to compare."""
    return bool(chunk[1] > 4 << 20) or _is_found_by_hdf5(dataset, file, chunk)


def agrees(dataset: h5py.Dataset, header: Header, file: File, chunk: Numbers, reader: StoredArray) -> bool:
    """Compare the first written chunk with what h5py reads, as stored and as values."""
    if dataset.chunks and not is_in_place(dataset, file, chunk):
        return False
    rows = min(header.chunks[0], max(1, (64 << 10) // header.row_bytes))
    first = int(chunk[3])
    last = min(first + rows, header.shape[0])
    # Ours first: it checks the headers of a corrupt chunk, which HDF5's filter plugins trust.
    return bool(reader.read_slice(first, last).tobytes() == dataset[first:last].tobytes())
