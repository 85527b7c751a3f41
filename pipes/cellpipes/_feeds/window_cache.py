"""The shuffle window: a read cache for storage that is decoded in chunks.

The plan alone fixes each batch's rows. A window's rows are read once, in stored order and by all threads
or workers, into buffers that they share.
"""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from cellpipes._engine.feed import Executor
from cellpipes._engine.stage import Future, JobContext
from cellpipes._kernels.gather import OUT_OF_RANGE, gather
from cellpipes._matrix.chunk_reads import divide
from cellpipes._matrix.matrix import DenseRows, Matrix, RowSpans
from cellpipes._matrix.rows import index_dtype, refuse_columns
from cellpipes._types import Array, Rows


class _CachedRows:
    """One matrix's rows in a window."""

    def __init__(self, matrix: Matrix, rows: Rows, executor: Executor) -> None:
        distinct, inverse = np.unique(rows, return_inverse=True)
        keys = matrix.read_order(distinct)
        order = np.argsort(keys, kind="stable")
        self.rows = distinct[order]
        self.slots = np.argsort(order)[inverse]
        self.parts = divide(matrix, keys[order])
        width = matrix.shape[1]
        self.indices: Array | None = None
        if matrix.is_sparse:
            self.offsets = np.concatenate([[0], np.cumsum(matrix.row_sizes(self.rows))])
            self.ends = np.empty(len(distinct), np.int64)
            narrowest = np.dtype(np.uint16) if width <= 1 << 16 else index_dtype(width)
            self.indices = executor.allocate((int(self.offsets[-1]),), narrowest)
            self.values = executor.allocate((int(self.offsets[-1]),), matrix.dtype)
        else:
            self.values = executor.allocate((len(distinct), width), matrix.dtype)

    def job(self, key: str, part: slice) -> tuple[Any, ...]:
        if self.indices is None:
            return _fill_dense, key, self.rows[part], self.values[part]
        offsets = self.offsets[part.start : part.stop + 1]
        room = slice(offsets[0], offsets[-1])
        return _fill_sparse, key, self.rows[part], offsets - offsets[0], self.indices[room], self.values[room]

    def take(self, cells: slice) -> RowSpans | DenseRows:
        slots = self.slots[cells]
        if self.indices is None:
            return DenseRows(self.values, slots)
        return RowSpans(self.offsets[slots], self.ends[slots], self.indices, self.values, owned=False)


def _fill_dense(context: JobContext, key: str, rows: Rows, out: Array) -> tuple[None, float]:
    began = time.perf_counter()
    out[:] = context.feed_data.matrices[key].read(rows, context.resources.allocate)
    return None, time.perf_counter() - began


def _fill_sparse(
    context: JobContext, key: str, rows: Rows, offsets: Rows, indices: Array, data: Array
) -> tuple[Rows, float]:
    began = time.perf_counter()
    matrix = context.feed_data.matrices[key]
    spans = matrix.read(rows, context.resources.allocate)
    sizes = spans.ends - spans.starts
    if (sizes > np.diff(offsets)).any():
        raise RuntimeError(f"{matrix.name} changed while it was being read.")
    flags = gather(
        spans.starts, spans.ends, spans.indices, spans.data, matrix.shape[1], offsets, indices, data
    )
    if flags & OUT_OF_RANGE:
        refuse_columns(spans, matrix.shape[1], matrix.name)
    return sizes, time.perf_counter() - began


def _read_ahead(context: JobContext, key: str, rows: Rows) -> None:
    context.feed_data.matrices[key].will_need(rows)


class WindowCache:
    """The rows of one window's batches, laid end to end, for the matrices that need a cache."""

    def __init__(self, matrices: Mapping[str, Matrix], rows: Rows, executor: Executor) -> None:
        self._executor = executor
        self._cached: dict[str, _CachedRows] = {}
        self._hints: list[Future] = []
        for key, matrix in matrices.items():
            if matrix.read_profile.chunk_rows > 0:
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
            self._started.append(self._executor.submit(*self._cached[key].job(key, part)))

    def finish(self) -> float:
        """Wait until all is read, and return the seconds that the executor spent."""
        self.start(1.0)
        spent = 0.0
        for (key, part), task in zip(self._jobs, self._started, strict=True):
            sizes, seconds = task.result()
            spent += seconds
            if sizes is not None:
                self._cached[key].ends[part] = self._cached[key].offsets[part] + sizes
        return spent

    def take(self, cells: slice) -> dict[str, RowSpans | DenseRows]:
        return {key: cached.take(cells) for key, cached in self._cached.items()}

    def cancel(self) -> None:
        for task in (*self._started, *self._hints):
            task.cancel()
