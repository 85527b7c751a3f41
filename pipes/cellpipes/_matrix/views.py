"""Matrices that show another one with other rows or columns."""

from dataclasses import replace
from typing import Any

import numpy as np

from cellpipes._kernels.remap import fan_out_spans, remap_spans
from cellpipes._matrix.matrix import Provenance, RowReader, RowSpans, rearranged
from cellpipes._matrix.rows import index_dtype, refuse_columns
from cellpipes._types import Allocate, Array, Rows


def take_rows(matrix: RowReader, rows: Array | None) -> RowReader:
    """Make row `i` the row `rows[i]` of `matrix`, or zeros where that is -1. None keeps the rows."""
    return matrix if rows is None or is_identity(rows, matrix.shape[0]) else RowMapped(matrix, rows)


def move_columns(matrix: RowReader, targets: Array, width: int) -> RowReader:
    """Move column `c` to `targets[c]`, or drop it where that is -1. No target repeats."""
    return matrix if is_identity(targets, width) else ColumnMapped(matrix, targets, width)


def take_columns(matrix: RowReader, columns: Array) -> RowReader:
    """Make column `j` the column `columns[j]` of `matrix`. Columns may repeat."""
    distinct, first = np.unique(columns, return_index=True)
    targets = np.full(matrix.shape[1], -1, np.int32)
    targets[distinct] = first
    if len(distinct) == len(columns):
        return move_columns(matrix, targets, len(columns))
    return ColumnRepeated(matrix, targets, columns)


def is_identity(positions: Array, length: int) -> bool:
    return len(positions) == length and np.array_equal(positions, np.arange(length))


def compact(positions: Array) -> Array:
    """Halve the memory of row numbers where they allow it."""
    return positions.astype(index_dtype(positions.max(initial=0)), copy=False)


def span_buffers(size: int, width: int, dtype: np.dtype[Any], allocate: Allocate) -> tuple[Array, Array]:
    """Allocate the column numbers and the values of sparse rows."""
    return allocate((size,), index_dtype(width)), allocate((size,), dtype)


class RowMapped(RowReader):
    """Chosen rows of a matrix, among rows of zeros."""

    def __init__(self, base: RowReader, rows: Array) -> None:
        self.base, self._rows = base, compact(rows)
        self.name, self.dtype, self.is_sparse = base.name, base.dtype, base.is_sparse
        self.shape = (len(rows), base.shape[1])
        # A sparse row that is absent takes no room.
        share = np.count_nonzero(rows >= 0) / max(len(rows), 1) if base.is_sparse else 1
        row_bytes = float(base.read_profile.row_bytes * share)
        # One group that is decoded whole stays one, whatever the order of its rows.
        edges = base.read_profile.group_edges
        is_one = base.read_profile.decodes_whole_groups and edges is not None and len(edges) == 2
        edges = np.array([0, len(rows)]) if is_one and len(rows) else None
        self.read_profile = replace(base.read_profile, row_bytes=row_bytes, group_edges=edges)

    def _locate(self, rows: Rows) -> tuple[Array, Rows]:
        stored = self._rows[rows]
        present = stored >= 0
        return present, stored[present].astype(np.int64, copy=False)

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans | Array:
        present, stored = self._locate(rows)
        found = self.base.read(stored, allocate)
        if len(stored) == len(rows):
            return found
        if isinstance(found, RowSpans):
            return found._replace(starts=_spread(found.starts, present), ends=_spread(found.ends, present))
        out = allocate((len(rows), self.shape[1]), self.dtype)
        out[present] = found
        out[~present] = 0
        return out

    def row_sizes(self, rows: Rows) -> Rows:
        if not self.is_sparse:
            return np.full(len(rows), self.shape[1], np.int64)
        present, stored = self._locate(rows)
        return _spread(self.base.row_sizes(stored), present)

    def read_order(self, rows: Rows) -> Rows:
        if self.read_profile.group_edges is not None:
            return rows
        present, stored = self._locate(rows)
        return _spread(self.base.read_order(stored), present)

    def provenance(self) -> Provenance | None:
        return rearranged(self.base.provenance(), "rows", self._rows)

    def will_need(self, rows: Rows) -> None:
        self.base.will_need(self._locate(rows)[1])

    def keep_in_memory(self, rows: Rows) -> None:
        self.base.keep_in_memory(self._locate(rows)[1])


def _spread(values: Rows, present: Array) -> Rows:
    out = np.zeros(len(present), np.int64)
    out[present] = values
    return out


class ColumnMapped(RowReader):
    """A matrix with columns moved, dropped, or added as zeros."""

    # The most columns that one stored value goes to.
    copies = 1

    def __init__(self, base: RowReader, targets: Array, width: int) -> None:
        self.base, self._targets = base, targets
        self.name, self.dtype, self.is_sparse = base.name, base.dtype, base.is_sparse
        self.shape = (base.shape[0], width)
        self.read_profile = base.read_profile
        if not base.is_sparse:
            self.read_profile = replace(base.read_profile, row_bytes=float(width * base.dtype.itemsize))
            kept = np.flatnonzero(targets >= 0)
            self._sources = np.full(width, -1, np.int32)
            self._sources[targets[kept]] = kept

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans | Array:
        found = self.base.read(rows, allocate)
        if not isinstance(found, RowSpans):
            out = allocate((len(rows), self.shape[1]), self.dtype)
            if found.size:
                np.take(found, self._sources, axis=1, out=out, mode="clip")
            out[:, self._sources < 0] = 0
            return out
        size = int((found.ends - found.starts).sum()) * self.copies
        indices, data = span_buffers(size, self.shape[1], self.dtype, allocate)
        bounds = np.zeros(len(rows) + 1, np.int64)
        end = self.write(found, bounds[1:], indices, data, 0)
        return RowSpans(bounds[:-1], bounds[1:], indices[:end], data[:end], owned=True)

    def write(self, found: RowSpans, ends: Rows, indices: Array, data: Array, at: int) -> int:
        """Write rows that were read from `base` to the arrays from `at` on, and return where they end."""
        end = remap_spans(*found[:4], self._targets, ends, indices, data, at)
        if end < 0:
            refuse_columns(found, self.base.shape[1], self.base.name)
        return end

    def row_sizes(self, rows: Rows) -> Rows:
        if not self.is_sparse:
            return np.full(len(rows), self.shape[1], np.int64)
        return self.base.row_sizes(rows) * self.copies

    def read_order(self, rows: Rows) -> Rows:
        return self.base.read_order(rows)

    def provenance(self) -> Provenance | None:
        return rearranged(self.base.provenance(), f"to {self.shape[1]} columns", self._targets)

    def will_need(self, rows: Rows) -> None:
        self.base.will_need(rows)

    def keep_in_memory(self, rows: Rows) -> None:
        self.base.keep_in_memory(rows)


class ColumnRepeated(ColumnMapped):
    """Chosen columns of a matrix, some more than once, as in `adata[:, [0, 0, 1]]`."""

    def __init__(self, base: RowReader, targets: Array, columns: Array) -> None:
        super().__init__(base, targets, len(columns))
        self._sources = columns.astype(np.int32)
        self.copies = int(np.bincount(columns).max())
        order = np.argsort(columns, kind="stable")
        same = np.diff(columns[order]) == 0
        # For each column, the next one with the same source, or -1.
        self._twins = np.full(len(columns), -1, np.int32)
        self._twins[order[:-1][same]] = order[1:][same]

    def provenance(self) -> Provenance | None:
        return rearranged(self.base.provenance(), "from columns", self._sources)

    def write(self, found: RowSpans, ends: Rows, indices: Array, data: Array, at: int) -> int:
        end = fan_out_spans(*found[:4], self._targets, self._twins, ends, indices, data, at)
        if end < 0:
            refuse_columns(found, self.base.shape[1], self.base.name)
        return end
