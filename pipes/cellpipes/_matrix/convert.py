"""Sorting into rows the matrices that are not stored by row: in memory, or past a limit on disk."""

import os
import shlex
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from cellpipes._errors import changed
from cellpipes._io.local import LocalFile, release_files
from cellpipes._matrix import checks
from cellpipes._matrix.arrays import Header, PlainArray
from cellpipes._matrix.kernels import count_entries, number_runs, place_entries
from cellpipes._matrix.matrix import RowReader, index_dtype
from cellpipes._matrix.readers import MemoryCSR, SparseArrays, StoredCSR
from cellpipes._types import Allocate, Array, Rows

# The most bytes that one converted matrix may take in memory, unless CELLPIPES_CONVERT_LIMIT says otherwise.
CONVERT_LIMIT = 4 << 30
# Entries that are read at once, and that are sorted at once on disk. They bound the scratch memory.
BLOCK = 1 << 20
BAND = 1 << 22
# How the names of temporary files and folders begin.
SCRATCH_PREFIX = ".cellpipes-"
# The most that an entry of a block takes.
_ENTRY_BYTES = 24
# Position 0 would mean an unwritten chunk.
_PADDING = 64

# Within `converting_on_disk`: its folder and its limit.
_scratch: ContextVar[tuple[str | None, int]] = ContextVar("scratch", default=(None, sys.maxsize))

# Rows, columns and values. Counting needs only the rows, so the others may be functions that read them.
_Deferred: TypeAlias = Array | Callable[[], Array]
Block: TypeAlias = tuple[Array, _Deferred, _Deferred]


@dataclass(frozen=True)
class Entries:
    """A sparse matrix whose entries come in any order. `blocks` can be called more than once."""

    name: str
    # The path to give to `cellpipes repack`.
    origin: str
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    count: int
    blocks: Callable[[], Iterable[Block]]
    encoding: str
    compression: str | None

    @property
    def index_dtype(self) -> np.dtype[Any]:
        return index_dtype(self.shape[1])

    @property
    def converted_bytes(self) -> int:
        return self.count * (self.dtype.itemsize + self.index_dtype.itemsize) + 8 * self.shape[0]


def column_blocks(
    indptr: Array, read_indices: Callable[[int, int], Array], read_data: Callable[[int, int], Array]
) -> Iterator[Block]:
    """Yield the entries of a CSC matrix, from functions that slice its arrays."""

    def columns(start: int, stop: int) -> Array:
        out = np.empty(stop - start, index_dtype(len(indptr) - 1))
        number_runs(indptr.astype(np.int64, copy=False).clip(start, stop) - start, out)
        return out

    count = int(indptr[-1])
    for start in range(0, count, BLOCK):
        span = start, min(start + BLOCK, count)
        yield read_indices(*span), partial(columns, *span), partial(read_data, *span)


# Remote files are opened on many threads, but the limit leaves room for one conversion at a time.
_converting = threading.Lock()


def to_rows(entries: Entries) -> RowReader:
    """Convert to CSR, keeping repeats and explicit zeros."""
    size, limit, folder = entries.converted_bytes, convert_limit(), _scratch.get()[0]
    with _converting:
        if size <= limit:
            return in_memory(entries)
        if folder is not None:
            return _on_disk(entries, folder)
    raise ValueError(
        f"{entries.name} is stored as {entries.encoding.upper()}, which cannot be read by cell, and "
        f"converting it in memory would take {size:,} bytes, over the limit of {limit:,}. Convert it "
        f"once with `cellpipes repack {shlex.quote(entries.origin)} DST`, or raise "
        "CELLPIPES_CONVERT_LIMIT (in bytes)."
    )


def convert_limit() -> int:
    return min(users_limit(), _scratch.get()[1])


def users_limit() -> int:
    text = os.environ.get("CELLPIPES_CONVERT_LIMIT", "").strip()
    try:
        return int(float(text)) if text else CONVERT_LIMIT
    except (ValueError, OverflowError):
        raise ValueError(f"CELLPIPES_CONVERT_LIMIT must be a number of bytes, not {text!r}.") from None


@contextmanager
def converting_on_disk(folder: str | os.PathLike[str], limit: int = sys.maxsize) -> Iterator[None]:
    """Convert oversize matrices into temporary files in `folder`. They can be read until the block ends.

    `limit`, in bytes, lowers the size from which a matrix is oversize.
    """
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=os.path.abspath(folder)) as scratch:
        token = _scratch.set((scratch, limit))
        try:
            yield
        finally:
            _scratch.reset(token)
            release_files()


def in_memory(entries: Entries) -> RowReader:
    """Convert to CSR in memory, whatever the limit."""
    matrix = MemoryCSR(sort_entries(entries), entries.name)
    matrix.encoding, matrix.compression = entries.encoding, entries.compression
    matrix.converted_bytes = entries.converted_bytes
    return matrix


def sort_entries(
    entries: Entries, wanted: Rows | slice = slice(None), allocate: Allocate = np.empty
) -> SparseArrays:
    """Count the entries of each row, and then put each in its place. Rows that are not wanted stay empty."""
    checks.check_fits(entries.converted_bytes // 2, "half of it", entries.name)
    # Decoding and parsing are slow, so the blocks are kept between the two passes where there is room.
    # Those of CSC hold only their rows, for which even `repack` has room.
    limit = users_limit() if entries.encoding == "csc" else convert_limit()
    has_room = entries.converted_bytes + _ENTRY_BYTES * entries.count <= limit
    blocks = list(_checked(entries)) if has_room else []
    indptr = _count(entries, blocks or _checked(entries), wanted)
    cursors = np.full(entries.shape[0], -1)
    cursors[wanted] = indptr[:-1][wanted]
    size = (int(indptr[-1]),)
    indices, data = allocate(size, entries.index_dtype), allocate(size, entries.dtype)
    for block in blocks or _checked(entries):
        place_entries(*_complete(entries, block), cursors, indices, data)
    if not np.array_equal(cursors[wanted], indptr[1:][wanted]):
        raise changed(entries.name, "it was written to")
    return SparseArrays(entries.shape, indptr, indices, data)


def _checked(entries: Entries) -> Iterator[Block]:
    """Yield the blocks with their rows checked, in a narrow unsigned type."""
    dtype = np.uint16 if entries.shape[0] <= 1 << 16 else np.uint32
    for rows, columns, values in entries.blocks():
        checks.check_positions(rows, entries.shape[0], "cell", entries.name)
        yield rows.astype(dtype), columns, values


def _complete(entries: Entries, block: Block) -> tuple[Array, Array, Array]:
    """Read and check the rest of a block."""
    rows, columns, values = (part() if callable(part) else part for part in block)
    if not callable(block[1]):  # Those of `column_blocks` are counted off, and cannot be out of range.
        checks.check_positions(columns, entries.shape[1], "feature", entries.name)
    columns = np.require(columns, entries.index_dtype, ["C", "A", "W"])
    return rows, columns, np.require(values, entries.dtype, ["C", "A", "W"])


def _count(entries: Entries, blocks: Iterable[Block], wanted: Rows | slice = slice(None)) -> Rows:
    """Return the indptr of the wanted rows."""
    checks.check_fits(24 * entries.shape[0], "its indptr", entries.name)
    sizes, indptr = np.zeros(entries.shape[0], np.int64), np.zeros(entries.shape[0] + 1, np.int64)
    for rows, _, _ in blocks:
        count_entries(rows, sizes)
    indptr[1:][wanted] = sizes[wanted]
    return np.cumsum(indptr, out=indptr)


def _on_disk(entries: Entries, folder: str) -> RowReader:
    """Deal the entries into bands of rows that fit in memory, then sort each band."""
    indptr = _count(entries, _checked(entries))
    total, dtypes = int(indptr[-1]), (entries.index_dtype, entries.dtype)
    edges = np.unique(np.append(indptr.searchsorted(np.arange(0, total, BAND)), [0, entries.shape[0]]))
    record = np.dtype([("row", np.uint32), ("column", dtypes[0]), ("value", dtypes[1])])
    places = _PADDING, _PADDING + total * dtypes[0].itemsize
    descriptor, path = tempfile.mkstemp(prefix=SCRATCH_PREFIX, dir=folder)
    with open(descriptor, "wb") as out, tempfile.TemporaryFile(dir=folder) as dealt:
        _deal(entries, edges, indptr, record, dealt)
        for top, bottom in pairwise(edges.tolist()):
            first, last = int(indptr[top]), int(indptr[bottom])
            dealt.seek(first * record.itemsize)
            band = np.frombuffer(dealt.read((last - first) * record.itemsize), record)
            ordered = [np.empty(len(band), dtype) for dtype in dtypes]
            fields = band["row"] - top, band["column"].copy(), band["value"].copy()
            place_entries(*fields, indptr[top:bottom] - first, *ordered)
            for array, place in zip(ordered, places, strict=True):
                out.seek(place + first * array.itemsize)
                out.write(array.data)
    file = LocalFile(path)
    indices, data = (
        PlainArray(Header(entries.name, (total,), dtype, (max(1, total),)), file, np.array([place]))
        for dtype, place in zip(dtypes, places, strict=True)
    )
    matrix = StoredCSR(entries.name, entries.shape, indptr, indices, data)
    matrix.encoding, matrix.compression = entries.encoding, entries.compression
    return matrix


def _deal(entries: Entries, edges: Rows, indptr: Rows, record: np.dtype[Any], dealt: BinaryIO) -> None:
    cursors = indptr[edges[:-1]]
    for block in _checked(entries):
        # In a narrow type, a stable sort takes linear time.
        bands = (edges.searchsorted(block[0], side="right") - 1).astype(np.min_scalar_type(len(edges)))
        order, counts = bands.argsort(kind="stable"), np.bincount(bands, minlength=len(cursors))
        records = np.rec.fromarrays([part[order] for part in _complete(entries, block)], record)
        for band, end in zip(np.flatnonzero(counts), counts[counts > 0].cumsum(), strict=True):
            dealt.seek(int(cursors[band]) * record.itemsize)
            dealt.write(records[end - counts[band] : end].tobytes())
        cursors += counts
    if not np.array_equal(cursors, indptr[edges[1:]]):
        raise changed(entries.name, "it was written to")
