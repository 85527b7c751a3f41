"""The shuffle window: a read cache for storage that is decoded in chunks, or that is slow to seek in.

The plan alone fixes each batch's rows. A window's rows are read once, in stored order and by all threads
or workers, into buffers that they share.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cellpipes._cache.matrices import FileCache
from cellpipes._engine.stage import Executor, Future, JobContext
from cellpipes._matrix.matrix import DenseRows, RowReader, RowSpans, copy_rows, index_dtype
from cellpipes._packed import codec
from cellpipes._packed.rows import BYTE, PackedRows, pack_apart
from cellpipes._plan import profile
from cellpipes._plan.profile import Access
from cellpipes._runtime.machine import PHYSICAL_MEMORY
from cellpipes._runtime.resources import DEFAULT_RESOURCES, Resources
from cellpipes._stages.readers import HeldRows
from cellpipes._types import Array, Rows

# The share of a buffer that is kept for rows beyond the guess of their part's size.
_SPARE_SHARE = 1 / 16
# Packed counts take a quarter of their decoded bytes. This leaves room for the few large ones.
_PACKED_SHARE = 0.28
_SAMPLED_ROWS = 256
# A smaller cache file stays in the page cache and is mapped, so its rows are quick to copy one by one.
_LARGE_FILE_BYTES = PHYSICAL_MEMORY // 2
# The disk works on this many of a cache's parts, of about 2 MB each, ahead of the one that is being copied.
_PARTS_AHEAD = 8


class _Filled(NamedTuple):
    """What a job has read."""

    seconds: float
    # Of each sparse or packed row. Rows lie end to end in the part's room, as far as they fit.
    lengths: Rows
    # The remaining rows in pieces, each with an array for each buffer.
    overflow: Sequence[Sequence[Array]] = ()
    # The values in each packed row.
    sizes: Rows | None = None


class _Holder(ABC):
    """One matrix's rows in a window."""

    def __init__(self, matrix: RowReader, rows: Rows, executor: Executor) -> None:
        distinct, inverse = np.unique(rows, return_inverse=True)
        keys = matrix.read_order(distinct)
        order = np.argsort(keys, kind="stable")
        self.rows = distinct[order]
        self.slots = np.argsort(order)[inverse]
        self.parts = matrix.read_profile.divide(keys[order])
        self._matrix, self._executor = matrix, executor
        self._allocate()

    @abstractmethod
    def _allocate(self) -> None: ...

    @abstractmethod
    def _job(self, key: str, number: int) -> tuple[Any, ...]:
        """Return the function that reads a part, and its arguments."""

    @abstractmethod
    def take(self, cells: slice) -> HeldRows: ...

    def settle(self, results: Sequence[_Filled]) -> None:  # noqa: B027
        """Take note of what the jobs have read."""

    def submit(self, key: str, number: int) -> Future:
        job, edges = self._job(key, number), self._matrix.read_profile.group_edges
        if edges is None:
            return self._executor.submit(*job)
        # The process that has read the start of a row group can go on from there.
        first = self.rows[self.parts[number].start]
        return self._executor.submit_to(int(edges.searchsorted(first, side="right")), *job)


class _DenseHolder(_Holder):
    def _allocate(self) -> None:
        self._values = self._executor.allocate((len(self.rows), self._matrix.shape[1]), self._matrix.dtype)

    def _job(self, key: str, number: int) -> tuple[Any, ...]:
        return _fill, key, self.rows[self.parts[number]], None, self._values[self.parts[number]]

    def take(self, cells: slice) -> HeldRows:
        return DenseRows(self._values, self.slots[cells])


class _RaggedHolder(_Holder):
    """Rows of unequal lengths. Each part has its own room in every buffer."""

    def _make_room(self, lengths: Rows, *dtypes: np.dtype[Any], is_guess: bool) -> None:
        self._rooms = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        self._used = int(self._rooms[-1])
        self._starts, self._ends = np.empty((2, len(self.rows)), np.int64)
        spare = int(self._used * _SPARE_SHARE * is_guess) // codec.ALIGNMENT * codec.ALIGNMENT
        self._buffers = [self._executor.allocate((self._used + spare,), dtype) for dtype in dtypes]

    def _rows_and_room(self, number: int) -> list[Array]:
        part = self.parts[number]
        room = slice(self._rooms[part.start], self._rooms[part.stop])
        return [self.rows[part], *(buffer[room] for buffer in self._buffers)]

    def settle(self, results: Sequence[_Filled]) -> None:
        """Note where the rows of each part are, and move those that overflowed to the spare room."""
        needed = self._used + sum(len(pieces[0]) for filled in results for pieces in filled.overflow)
        if needed > len(self._buffers[0]):
            self._buffers = [self._grown(buffer, needed) for buffer in self._buffers]
        for part, (_, lengths, overflow, _) in zip(self.parts, results, strict=True):
            ends = self._rooms[part.start] + lengths.cumsum()
            is_outside = ends > self._rooms[part.stop]
            ends[is_outside] = self._used + lengths[is_outside].cumsum()
            self._starts[part], self._ends[part] = ends - lengths, ends
            for pieces in overflow:
                for buffer, piece in zip(self._buffers, pieces, strict=True):
                    buffer[self._used : self._used + len(piece)] = piece
                self._used += len(pieces[0])

    def _grown(self, buffer: Array, size: int) -> Array:
        grown = self._executor.allocate((size,), buffer.dtype)
        grown[: self._used] = buffer[: self._used]
        return grown


class _SparseHolder(_RaggedHolder):
    def _allocate(self) -> None:
        matrix, width = self._matrix, self._matrix.shape[1]
        narrowest = np.dtype(np.uint16) if width <= 1 << 16 else index_dtype(width)
        self._make_room(matrix.row_sizes(self.rows), narrowest, matrix.dtype, is_guess=matrix.guesses_sizes)

    def _job(self, key: str, number: int) -> tuple[Any, ...]:
        return _fill, key, *self._rows_and_room(number)

    def take(self, cells: slice) -> HeldRows:
        slots, (indices, values) = self.slots[cells], self._buffers
        return RowSpans(self._starts[slots], self._ends[slots], indices, values, owned=False)


class _PackingHolder(_RaggedHolder):
    """Packs rows as a cache would, so that a window of counts holds several times as many."""

    def _allocate(self) -> None:
        decoded = self._matrix.row_sizes(self.rows) * (self._matrix.dtype.itemsize + 4)
        words = np.ceil(decoded * _PACKED_SHARE / codec.ALIGNMENT).astype(np.int64)
        self._make_room(words * codec.ALIGNMENT, BYTE, is_guess=True)

    def _job(self, key: str, number: int) -> tuple[Any, ...]:
        return _fill_packed, key, *self._rows_and_room(number)

    def settle(self, results: Sequence[_Filled]) -> None:
        super().settle(results)
        self._sizes = np.concatenate([each.sizes for each in results if each.sizes is not None])

    def take(self, cells: slice) -> HeldRows:
        slots = self.slots[cells]
        return PackedRows(self._starts[slots], self._sizes[slots], self._buffers[0], self._matrix.dtype)


class _CacheHolder(_PackingHolder):
    """Reads each block of a cache file with one call, which is much faster than one for each row."""

    _matrix: FileCache

    def _allocate(self) -> None:
        self._make_room(self._matrix.directory.n_bytes[self._matrix.slots(self.rows)], BYTE, is_guess=False)

    def _job(self, key: str, number: int) -> tuple[Any, ...]:
        ahead = self.parts[number + _PARTS_AHEAD if number else 0 : number + _PARTS_AHEAD + 1]
        hinted = self.rows[ahead[0].start : ahead[-1].stop] if ahead else self.rows[:0]
        return _fill_from_cache, key, hinted, *self._rows_and_room(number)


def _fill(context: JobContext, key: str, rows: Rows, indices: Array | None, data: Array) -> _Filled:
    """Read rows into their part's room. A dense matrix has no `indices`."""
    began = time.perf_counter()
    matrix = context.feed_data.matrices[key]
    sizes, overflow = np.zeros(len(rows), np.int64), []
    for step in matrix.read_profile.in_steps(len(rows)):
        found = matrix.read(rows[step], context.resources.allocate)
        if indices is None:
            data[step] = found
            continue
        sizes[step] = found.ends - found.starts
        offsets = sizes[: step.start].sum() + np.concatenate([[0], sizes[step].cumsum()])
        n_inside = int(offsets[1:].searchsorted(len(data), side="right"))
        copy_rows(matrix, found.part(slice(n_inside)), offsets, indices, data)
        if n_inside < len(found.starts):
            if not matrix.guesses_sizes:
                raise RuntimeError(f"{matrix.name} changed while it was being read.")
            offsets = offsets[n_inside:] - offsets[n_inside]
            overflow.append((np.empty(offsets[-1], indices.dtype), np.empty(offsets[-1], data.dtype)))
            copy_rows(matrix, found.part(slice(n_inside, None)), offsets, *overflow[-1])
    return _Filled(time.perf_counter() - began, sizes, overflow)


def _packed(matrix: RowReader, rows: Rows, resources: Resources) -> tuple[Rows, Rows, Array]:
    """Return the offsets, the numbers of values, and the bytes of some sparse rows."""
    return pack_apart(matrix.read(rows, resources.allocate), matrix.shape[1], matrix.name, resources)


def _fill_packed(context: JobContext, key: str, rows: Rows, room: Array) -> _Filled:
    began, matrix = time.perf_counter(), context.feed_data.matrices[key]
    (lengths, sizes), overflow = np.zeros((2, len(rows)), np.int64), []
    for step in matrix.read_profile.in_steps(len(rows)):
        offsets, sizes[step], buffer = _packed(matrix, rows[step], context.resources)
        at, lengths[step] = int(lengths.sum()), np.diff(offsets)
        inside = offsets[offsets[1:].searchsorted(len(room) - at, side="right")]
        room[at : at + inside] = buffer[:inside]
        if inside < offsets[-1]:
            overflow.append([buffer[inside : offsets[-1]].copy()])
    return _Filled(time.perf_counter() - began, lengths, overflow, sizes)


def _fill_from_cache(context: JobContext, key: str, hinted: Rows, rows: Rows, room: Array) -> _Filled:
    began, cache = time.perf_counter(), context.feed_data.matrices[key]
    if len(hinted):
        cache.will_need(hinted)
    slots = cache.slots(rows)
    cache.copy_into(slots, offsets := cache.offsets(slots), room)
    sizes = cache.directory.sizes[slots].astype(np.int64)
    return _Filled(time.perf_counter() - began, np.diff(offsets), (), sizes)


def _may_pack(matrix: RowReader) -> bool:
    """Only where a larger window spares whole decodes is packing worth its time."""
    return matrix.is_sparse and matrix.read_profile.access is Access.IN_WHOLE_GROUPS


def held_share(matrices: Iterable[RowReader], first: int) -> float:
    """Return the share of their decoded size that rows take in a large window, from a few at `first`."""
    sizes, shares = [], []
    for matrix in matrices:
        share, own = 1.0, matrix.read_profile
        if _may_pack(matrix) and own.group_edges is not None:
            end = own.group_edges[own.group_edges.searchsorted(first, side="right")]
            rows = np.arange(first, min(first + _SAMPLED_ROWS, end))
            offsets, counts, _ = _packed(matrix, rows, DEFAULT_RESOURCES)
            if offsets[-1] <= _PACKED_SHARE * counts.sum() * (matrix.dtype.itemsize + 4):
                share = _PACKED_SHARE
        sizes.append(max(own.row_bytes, 1.0))
        shares.append(share)
    return float(np.average(shares, weights=sizes))


def _is_read_in_blocks(matrix: RowReader, rows: Rows) -> bool:
    """Return whether these are shuffled runs of a large cache file, and few enough to hold."""
    if (
        not isinstance(matrix, FileCache)
        or matrix.file.size <= _LARGE_FILE_BYTES
        or (np.diff(rows) > 0).all()
    ):
        return False
    slots = matrix.slots(np.sort(rows))
    has_runs = 2 * np.count_nonzero(np.diff(slots) == 1) >= len(slots)
    return bool(has_runs) and matrix.bytes_to_ship(slots) <= profile.GROUPED_WINDOW_BYTES


def _read_ahead(context: JobContext, key: str, rows: Rows) -> None:
    context.feed_data.matrices[key].will_need(rows)


class WindowRows:
    """The rows of one window's batches, laid end to end, for the matrices that need a cache."""

    def __init__(self, matrices: Mapping[str, RowReader], rows: Rows, executor: Executor) -> None:
        self._cached: dict[str, _Holder] = {}
        self._hints: list[Future] = []
        n_bytes = len(rows) * sum(matrix.read_profile.row_bytes for matrix in matrices.values())
        for key, matrix in matrices.items():
            if _may_pack(matrix) and n_bytes > profile.GROUPED_WINDOW_BYTES:
                self._cached[key] = _PackingHolder(matrix, rows, executor)
            elif matrix.read_profile.access is not Access.BY_ROW:
                self._cached[key] = (_SparseHolder if matrix.is_sparse else _DenseHolder)(
                    matrix, rows, executor
                )
            elif _is_read_in_blocks(matrix, rows):
                self._cached[key] = _CacheHolder(matrix, rows, executor)
            elif not matrix.read_profile.in_memory:
                self._hints.append(executor.submit(_read_ahead, key, rows))
        self._jobs = [
            (key, part) for key, cached in self._cached.items() for part in range(len(cached.parts))
        ]
        self._started: list[Future] = []

    @property
    def holds_rows(self) -> bool:
        return bool(self._cached)

    def start(self, share: float) -> None:
        """Have this share of the reading under way."""
        for key, part in self._jobs[len(self._started) : int(share * len(self._jobs)) + 1]:
            self._started.append(self._cached[key].submit(key, part))

    def finish(self) -> float:
        """Wait until all is read, and return the seconds that the executor spent."""
        self.start(1.0)
        spent, tasks = 0.0, iter(self._started)
        for cached in self._cached.values():
            results: list[_Filled] = [next(tasks).result() for _ in cached.parts]
            cached.settle(results)
            spent += sum(filled.seconds for filled in results)
        return spent

    def take(self, cells: slice) -> dict[str, HeldRows]:
        return {key: cached.take(cells) for key, cached in self._cached.items()}

    def cancel(self) -> None:
        for task in (*self._started, *self._hints):
            task.cancel()
