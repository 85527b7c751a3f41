"""The shuffle window: a read cache for storage that is decoded in chunks.

The plan alone fixes each batch's rows. A window's rows are read once, in stored order and by all threads
or workers, into buffers that they share.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cellpipes._engine.stage import Executor, Future, JobContext
from cellpipes._matrix.matrix import DenseRows, RowReader, RowSpans, copy_rows, index_dtype
from cellpipes._plan.profile import Access
from cellpipes._types import Array, Rows

# The share of a buffer that is kept for rows beyond the guess of their part's size.
_SPARE_SHARE = 1 / 16


class _Filled(NamedTuple):
    """What a job has read."""

    seconds: float
    # The values in each sparse row. Rows lie end to end in the part's room, as far as they fit.
    sizes: Rows
    # The columns and values of the remaining rows, in pieces.
    overflow: Sequence[tuple[Array, Array]]


class _CachedRows:
    """One matrix's rows in a window."""

    def __init__(self, matrix: RowReader, rows: Rows, executor: Executor) -> None:
        distinct, inverse = np.unique(rows, return_inverse=True)
        keys = matrix.read_order(distinct)
        order = np.argsort(keys, kind="stable")
        self.rows = distinct[order]
        self.slots = np.argsort(order)[inverse]
        self.parts = matrix.read_profile.divide(keys[order])
        self._executor, self._group_edges = executor, matrix.read_profile.group_edges
        width = matrix.shape[1]
        self.indices: Array | None = None
        if matrix.is_sparse:
            self._rooms = np.concatenate([[0], np.cumsum(matrix.row_sizes(self.rows))])
            self._used = int(self._rooms[-1])
            self._starts, self._ends = np.empty((2, len(distinct)), np.int64)
            size = self._used + int(self._used * _SPARE_SHARE * matrix.guesses_sizes)
            narrowest = np.dtype(np.uint16) if width <= 1 << 16 else index_dtype(width)
            self.indices = executor.allocate((size,), narrowest)
            self.values = executor.allocate((size,), matrix.dtype)
        else:
            self.values = executor.allocate((len(distinct), width), matrix.dtype)

    def submit(self, key: str, part: slice) -> Future:
        rows = self.rows[part]
        job: tuple[Any, ...] = _fill, key, rows, None, self.values[part]
        if self.indices is not None:
            room = slice(self._rooms[part.start], self._rooms[part.stop])
            job = _fill, key, rows, self.indices[room], self.values[room]
        if self._group_edges is None:
            return self._executor.submit(*job)
        # The process that has read the start of a row group can go on from there.
        return self._executor.submit_to(int(self._group_edges.searchsorted(rows[0], side="right")), *job)

    def settle(self, results: Sequence[_Filled]) -> None:
        """Note where the rows of each part are, and move those that overflowed to the spare room."""
        if self.indices is None:
            return
        needed = self._used + sum(len(data) for filled in results for _, data in filled.overflow)
        if needed > len(self.values):
            self.indices, self.values = self._grown(self.indices, needed), self._grown(self.values, needed)
        for part, (_, sizes, overflow) in zip(self.parts, results, strict=True):
            ends = self._rooms[part.start] + sizes.cumsum()
            is_outside = ends > self._rooms[part.stop]
            ends[is_outside] = self._used + sizes[is_outside].cumsum()
            self._starts[part], self._ends[part] = ends - sizes, ends
            for indices, data in overflow:
                spare = slice(self._used, self._used + len(data))
                self.indices[spare], self.values[spare], self._used = indices, data, spare.stop

    def _grown(self, buffer: Array, size: int) -> Array:
        grown = self._executor.allocate((size,), buffer.dtype)
        grown[: self._used] = buffer[: self._used]
        return grown

    def take(self, cells: slice) -> RowSpans | DenseRows:
        slots = self.slots[cells]
        if self.indices is None:
            return DenseRows(self.values, slots)
        return RowSpans(self._starts[slots], self._ends[slots], self.indices, self.values, owned=False)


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


def _read_ahead(context: JobContext, key: str, rows: Rows) -> None:
    context.feed_data.matrices[key].will_need(rows)


class WindowRows:
    """The rows of one window's batches, laid end to end, for the matrices that need a cache."""

    def __init__(self, matrices: Mapping[str, RowReader], rows: Rows, executor: Executor) -> None:
        self._cached: dict[str, _CachedRows] = {}
        self._hints: list[Future] = []
        for key, matrix in matrices.items():
            if matrix.read_profile.access is not Access.BY_ROW:
                self._cached[key] = _CachedRows(matrix, rows, executor)
            elif not matrix.read_profile.in_memory:
                self._hints.append(executor.submit(_read_ahead, key, rows))
        self._jobs = [(key, part) for key, cached in self._cached.items() for part in cached.parts]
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

    def take(self, cells: slice) -> dict[str, RowSpans | DenseRows]:
        return {key: cached.take(cells) for key, cached in self._cached.items()}

    def cancel(self) -> None:
        for task in (*self._started, *self._hints):
            task.cancel()
