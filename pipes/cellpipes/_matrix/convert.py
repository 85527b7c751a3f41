"""Sorting into rows the matrices that are not stored by row: in memory, or past a limit on disk.

A CSC matrix that is converted only when its rows are read.
"""

import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeAlias

import numpy as np

from cellpipes._errors import changed
from cellpipes._io.local import LocalFile, release_files
from cellpipes._matrix import checks
from cellpipes._matrix.arrays import Header, PlainArray, StoredArray
from cellpipes._matrix.kernels import claim_slots, count_rows, place_entries
from cellpipes._matrix.matrix import Provenance, ReadProfile, RowReader, RowSpans, for_a_copy, index_dtype
from cellpipes._matrix.memory import MemoryCSR, SparseArrays
from cellpipes._matrix.stored import StoredCSR
from cellpipes._types import Allocate, Array, Rows

# The most bytes that one converted matrix may take in memory, unless CELLPIPES_CONVERT_LIMIT says otherwise.
CONVERT_LIMIT = 4 << 30
# Entries that are read at once, and that are sorted at once on disk. They bound the scratch memory.
BLOCK = 1 << 20
BAND = 1 << 22
# How the names of temporary files and folders begin.
SCRATCH_PREFIX = ".cellpipes-"
# Position 0 would mean an unwritten chunk.
_PADDING = 64

# Within `converting_on_disk`: its folder and its limit.
_scratch: ContextVar[tuple[str | None, int]] = ContextVar("scratch", default=(None, sys.maxsize))

# Rows, columns and values.
Block: TypeAlias = tuple[Array, Array, Array]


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


def convert_limit() -> int:
    return min(_users_limit(), _scratch.get()[1])


def fits_limit(matrix: RowReader) -> bool:
    """Return whether all rows of a matrix may be in memory at once."""
    return matrix.read_profile.row_bytes * matrix.shape[0] <= _users_limit()


def _users_limit() -> int:
    text = os.environ.get("CELLPIPES_CONVERT_LIMIT", "").strip()
    try:
        return int(float(text)) if text else CONVERT_LIMIT
    except (ValueError, OverflowError):
        raise ValueError(f"CELLPIPES_CONVERT_LIMIT must be a number of bytes, not {text!r}.") from None


def to_rows(entries: Entries) -> RowReader:
    """Convert to CSR, keeping repeats and explicit zeros."""
    size, limit, folder = entries.converted_bytes, convert_limit(), _scratch.get()[0]
    matrix: RowReader
    if size <= limit:
        matrix = in_memory(entries)
    elif folder is not None:
        matrix = _on_disk(entries, folder)
    else:
        raise ValueError(
            f"{entries.name} is stored as {entries.encoding.upper()}, which cannot be read by cell, and "
            f"converting it in memory would take {size:,} bytes, over the limit of {limit:,}. Convert it "
            f"once with `cellpipes repack {shlex.quote(entries.origin)} DST`, or raise "
            "CELLPIPES_CONVERT_LIMIT (in bytes)."
        )
    matrix.encoding, matrix.compression = entries.encoding, entries.compression
    return matrix


def column_blocks(
    indptr: Array, read_indices: Callable[[int, int], Array], read_data: Callable[[int, int], Array]
) -> Iterator[Block]:
    """Yield the entries of a CSC matrix, from functions that slice its arrays."""
    count = int(indptr[-1])
    for start in range(0, count, BLOCK):
        stop = min(start + BLOCK, count)
        sizes = np.diff(indptr.clip(start, stop)).astype(np.int64)
        yield read_indices(start, stop), np.arange(len(sizes)).repeat(sizes), read_data(start, stop)


def check_range(positions: Array, size: int, axis: str, name: str) -> None:
    if len(positions) and (positions.min() < 0 or positions.max() >= size):
        worst = positions.min() if positions.min() < 0 else positions.max()
        raise ValueError(f"{name} is corrupt: the {axis} index {worst} is out of range for {size} {axis}s.")


def _checked(entries: Entries) -> Iterator[Block]:
    for rows, columns, values in entries.blocks():
        for positions, size, axis in zip((rows, columns), entries.shape, ("cell", "feature"), strict=True):
            checks.check_whole(positions, entries.name)
            check_range(positions, size, axis, entries.name)
        yield np.require(rows, np.int64, ["C", "W"]), columns, values


def _count(entries: Entries, blocks: Iterable[Block]) -> Rows:
    checks.check_fits(16 * entries.shape[0], "its indptr", entries.name)
    indptr = np.zeros(entries.shape[0] + 1, np.int64)
    for rows, _, _ in blocks:
        claim_slots(rows, indptr[1:])
    return np.cumsum(indptr, out=indptr)


def in_memory(entries: Entries) -> RowReader:
    """Count the entries of each row, then read them again and put each in its place."""
    indptr = _count(entries, _checked(entries))
    checks.check_fits(entries.converted_bytes // 2, "half of it", entries.name)
    indices, data = np.empty(indptr[-1], entries.index_dtype), np.empty(indptr[-1], entries.dtype)
    cursors = indptr[:-1].copy()
    for rows, columns, values in _checked(entries):
        slots = claim_slots(rows, cursors)
        indices[slots], data[slots] = columns, values
    if not np.array_equal(cursors, indptr[1:]):
        raise changed(entries.name, "it was written to")
    return MemoryCSR(SparseArrays(entries.shape, indptr, indices, data), entries.name)


def _on_disk(entries: Entries, folder: str) -> RowReader:
    """Deal the entries into bands of rows that fit in memory, then sort each band."""
    indptr = _count(entries, _checked(entries))
    total = int(indptr[-1])
    edges = np.unique(np.append(indptr.searchsorted(np.arange(0, total, BAND)), [0, entries.shape[0]]))
    record = np.dtype([("row", np.uint32), ("column", entries.index_dtype), ("value", entries.dtype)])
    places = {"column": _PADDING, "value": _PADDING + total * entries.index_dtype.itemsize}
    descriptor, path = tempfile.mkstemp(prefix=SCRATCH_PREFIX, dir=folder)
    with open(descriptor, "wb") as out, tempfile.TemporaryFile(dir=folder) as dealt:
        _deal(entries, edges, indptr, record, dealt)
        for top, bottom in pairwise(edges.tolist()):
            first, last = int(indptr[top]), int(indptr[bottom])
            dealt.seek(first * record.itemsize)
            band = np.frombuffer(dealt.read((last - first) * record.itemsize), record)
            slots = claim_slots(band["row"].astype(np.int64) - top, indptr[top:bottom] - first)
            for field, place in places.items():
                ordered = np.empty(len(band), record[field])
                ordered[slots] = band[field]
                out.seek(place + first * ordered.itemsize)
                out.write(ordered.data)
    file = LocalFile(path)
    indices, data = (
        PlainArray(Header(entries.name, (total,), record[field], (max(1, total),)), file, np.array([place]))
        for field, place in places.items()
    )
    return StoredCSR(entries.name, entries.shape, indptr, indices, data)


def _deal(entries: Entries, edges: Rows, indptr: Rows, record: np.dtype[Any], dealt: BinaryIO) -> None:
    cursors = indptr[edges[:-1]]
    for rows, columns, values in _checked(entries):
        bands = edges.searchsorted(rows, side="right") - 1
        counts = np.bincount(bands, minlength=len(cursors))
        ends = counts.cumsum()
        slots = claim_slots(bands, ends - counts)
        block = np.empty(len(rows), record)
        block["row"][slots], block["column"][slots], block["value"][slots] = rows, columns, values
        for band in np.flatnonzero(counts):
            dealt.seek(int(cursors[band]) * record.itemsize)
            dealt.write(block[ends[band] - counts[band] : ends[band]].tobytes())
        cursors += counts
    if not np.array_equal(cursors, indptr[edges[1:]]):
        raise changed(entries.name, "it was written to")


class Columns(NamedTuple):
    """The arrays of a CSC matrix. `indptr` has been checked."""

    indptr: Rows
    indices: StoredArray
    data: StoredArray


class ColumnSource(Protocol):
    """Opens the arrays anew for each read: for 35,000 files, the indptrs alone would take 10 GB."""

    def open(self) -> Columns: ...

    def provenance(self) -> Provenance | None: ...


class StreamedCSC(RowReader):
    """Every read goes through all the values, and keeps those of its rows. It is thus one row group."""

    is_sparse = True
    encoding = "csc"

    def __init__(
        self, name: str, shape: tuple[int, int], dtype: np.dtype[Any], count: int, source: ColumnSource
    ) -> None:
        self.name, self.shape, self.dtype, self.stored_values = name, shape, dtype, count
        self._source = source
        # All rows, once `keep_in_memory` has converted them.
        self._kept: RowSpans | None = None
        self.read_profile = ReadProfile(
            count * (dtype.itemsize + index_dtype(shape[1]).itemsize) / shape[0],
            float(shape[0]),
            guesses_sizes=True,
            group_edges=np.array([0, shape[0]]),
            decodes_whole_groups=True,
        )

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans:
        if not len(rows):
            return RowSpans(rows, rows, np.empty(0, np.int32), np.empty(0, self.dtype), owned=False)
        found = self._kept or self._convert(rows, allocate)
        return found._replace(starts=found.starts[rows], ends=found.ends[rows])

    def _convert(self, rows: Rows | slice, allocate: Allocate) -> RowSpans:
        """Return spans for all rows, of which those not among `rows` are empty."""
        indptr, stored_rows, stored_values = self._source.open()
        count, n_rows = self.stored_values, self.shape[0]
        if (len(indptr) - 1, indptr[-1]) != (self.shape[1], count) or self.dtype != checks.value_dtype(
            stored_values.header.dtype, self.name
        ):
            raise changed(self.name, "its shape or type differs")
        # The row numbers are kept between counting and placing, so that they are decoded once.
        firsts, sizes = range(0, count, BLOCK), np.zeros(n_rows, np.int64)
        blocks = [self._count(_read_block(stored_rows, first), sizes) for first in firsts]
        is_wanted = np.zeros(n_rows, bool)
        is_wanted[rows] = True
        sizes *= is_wanted
        ends = sizes.cumsum()
        starts, total = ends - sizes, int(ends[-1])
        cursors = np.where(is_wanted, starts, -1)
        columns, data = allocate((total,), index_dtype(self.shape[1])), allocate((total,), self.dtype)
        for first in firsts:
            values = _read_block(stored_values, first).astype(self.dtype, copy=False)
            place_entries(indptr, first, blocks.pop(0), values, cursors, columns, data)
        return RowSpans(starts, ends, columns, data, owned=True)

    def _count(self, stored: Array, sizes: Rows) -> Array:
        checks.check_whole(stored, self.name)
        rows = stored.astype(checks.stored_index_dtype(stored.dtype, self.name), copy=False)
        if not count_rows(rows, sizes):
            check_range(rows, len(sizes), "cell", self.name)
        return rows.astype(np.uint16) if len(sizes) <= 1 << 16 else rows

    def keep_in_memory(self, rows: Rows) -> None:
        if self._kept is None and len(rows):
            self._kept = self._convert(slice(None), np.empty)._replace(owned=False)

    def row_sizes(self, rows: Rows) -> Rows:
        return np.full(len(rows), -(-self.stored_values // self.shape[0]), np.int64)

    def provenance(self) -> Provenance | None:
        return self._provenance

    @cached_property
    def _provenance(self) -> Provenance | None:
        return for_a_copy(self._source.provenance())


def _read_block(array: StoredArray, first: int) -> Array:
    return array.read_slice(first, min(first + BLOCK, array.header.shape[0]))
