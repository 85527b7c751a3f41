"""The shuffle window: a read cache for storage that is decoded in chunks.

The plan alone fixes each batch's rows. A window's rows are read once, in stored order and by the whole
crew, into buffers that the crew shares.
"""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from cellpipes._engine.feed import Crew
from cellpipes._engine.stage import Pending, Program
from cellpipes._kernels.gather import OUT_OF_RANGE, gather
from cellpipes._matrix.chunk_reads import divide
from cellpipes._matrix.matrix import DenseRows, Matrix, RowSpans
from cellpipes._matrix.rows import index_dtype, refuse_columns
from cellpipes._types import Array, Rows


class _Shelf:
    """One matrix's rows in a window."""

    def __init__(self, matrix: Matrix, rows: Rows, crew: Crew) -> None:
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
            self.indices = crew.allocate((int(self.offsets[-1]),), narrowest)
            self.values = crew.allocate((int(self.offsets[-1]),), matrix.dtype)
        else:
            self.values = crew.allocate((len(distinct), width), matrix.dtype)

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


def _fill_dense(program: Program, key: str, rows: Rows, out: Array) -> tuple[None, float]:
    began = time.perf_counter()
    out[:] = program.source.matrices[key].read(rows, program.resources.allocate)
    return None, time.perf_counter() - began


def _fill_sparse(
    program: Program, key: str, rows: Rows, offsets: Rows, indices: Array, data: Array
) -> tuple[Rows, float]:
    began = time.perf_counter()
    matrix = program.source.matrices[key]
    spans = matrix.read(rows, program.resources.allocate)
    sizes = spans.ends - spans.starts
    if (sizes > np.diff(offsets)).any():
        raise RuntimeError(f"{matrix.name} changed while it was being read.")
    flags = gather(
        spans.starts, spans.ends, spans.indices, spans.data, matrix.shape[1], offsets, indices, data
    )
    if flags & OUT_OF_RANGE:
        refuse_columns(spans, matrix.shape[1], matrix.name)
    return sizes, time.perf_counter() - began


def _read_ahead(program: Program, key: str, rows: Rows) -> None:
    program.source.matrices[key].will_need(rows)


class WindowCache:
    """The rows of one window's batches, laid end to end, for the matrices that need a cache."""

    def __init__(self, matrices: Mapping[str, Matrix], rows: Rows, crew: Crew) -> None:
        self._crew = crew
        self._shelves: dict[str, _Shelf] = {}
        self._hints: list[Pending] = []
        for key, matrix in matrices.items():
            if matrix.layout.chunk_rows > 0:
                self._shelves[key] = _Shelf(matrix, rows, crew)
            elif not matrix.layout.in_memory:
                self._hints.append(crew.submit(_read_ahead, key, rows))
        self._jobs = [(key, part) for key, shelf in self._shelves.items() for part in shelf.parts]
        self._started: list[Pending] = []

    @property
    def holds_rows(self) -> bool:
        return bool(self._shelves)

    def start(self, share: float) -> None:
        """Have this share of the reading under way."""
        for key, part in self._jobs[len(self._started) : int(share * len(self._jobs)) + 1]:
            self._started.append(self._crew.submit(*self._shelves[key].job(key, part)))

    def finish(self) -> float:
        """Wait until all is read, and give the seconds that the crew spent."""
        self.start(1.0)
        spent = 0.0
        for (key, part), task in zip(self._jobs, self._started, strict=True):
            sizes, seconds = task.result()
            spent += seconds
            if sizes is not None:
                self._shelves[key].ends[part] = self._shelves[key].offsets[part] + sizes
        return spent

    def take(self, cells: slice) -> dict[str, RowSpans | DenseRows]:
        return {key: shelf.take(cells) for key, shelf in self._shelves.items()}

    def cancel(self) -> None:
        for task in (*self._started, *self._hints):
            task.cancel()
