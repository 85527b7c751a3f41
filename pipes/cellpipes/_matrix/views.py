"""Matrices that show another one with other rows or columns.

Matrices one below another, as one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from cellpipes._matrix.chunk_reads import stack_group_edges
from cellpipes._matrix.kernels import columns_fit, copy_spans, fan_out_spans, remap_spans
from cellpipes._matrix.matrix import (
    Provenance,
    ReadProfile,
    RowReader,
    RowSpans,
    index_dtype,
    nonzero_spans,
    rearranged,
    refuse_columns,
)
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


# With more parts than this, the calls that each part costs outweigh a batch: read many batches at a time.
_MANY_PARTS = 8
# A part's own sort keys stay below 2 to this power.
_ORDER_BITS = 40


def stack(parts: Sequence[RowReader | None], lengths: Sequence[int]) -> RowReader:
    """Put matrices of one width below each other. None stands for rows of zeros."""
    return parts[0] if len(parts) == 1 and parts[0] is not None else Stacked(parts, lengths)


class Stacked(RowReader):
    """Sparse if any part is, and of a type that holds the values of all."""

    def __init__(self, parts: Sequence[RowReader | None], lengths: Sequence[int]) -> None:
        self.parts = list(parts)
        self._offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        real = [part for part in parts if part is not None]
        self.name = real[0].name + (f" and {len(real) - 1} more" if len(real) > 1 else "")
        self.shape = (int(self._offsets[-1]), real[0].shape[1])
        self.dtype = np.result_type(*{part.dtype for part in real})
        self.is_sparse = any(part.is_sparse for part in real)
        self._in_stored_order = all(_is_in_stored_order(part) for part in real)
        self.read_profile = self._profile(real)

    def _profile(self, real: list[RowReader]) -> ReadProfile:
        n_rows = max(self.shape[0], 1)
        if self.is_sparse:
            row_bytes = sum(part.read_profile.row_bytes * part.shape[0] for part in real) / n_rows
        else:
            row_bytes = self.shape[1] * self.dtype.itemsize
        chunk_rows = sum(part.read_profile.chunk_rows * part.shape[0] for part in real) / n_rows
        if chunk_rows > 0 or len(real) > _MANY_PARTS:
            chunk_rows = max(chunk_rows, 1)
        return ReadProfile(
            float(row_bytes),
            float(chunk_rows),
            all(part.read_profile.in_memory for part in real),
            any(part.read_profile.guesses_sizes for part in real),
            stack_group_edges(self.parts, self._offsets) if self._in_stored_order else None,
            max(part.read_profile.restart_rows for part in real),
            any(part.read_profile.decodes_whole_groups for part in real),
        )

    def _split(self, rows: Rows) -> Iterator[tuple[RowReader, Rows, Rows]]:
        """Yield each part that has some of `rows`, their positions in `rows`, and its numbers for them."""
        if not len(rows):
            return
        owners = np.searchsorted(self._offsets, rows, side="right") - 1
        order = np.argsort(owners, kind="stable")
        owners = owners[order]
        local = rows[order] - self._offsets[owners]
        for start, end in pairwise([0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(rows)]):
            if (part := self.parts[owners[start]]) is not None:
                yield part, order[start:end], local[start:end]

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans | Array:
        groups = list(self._split(rows))
        if len(groups) == 1:
            part, _, local = groups[0]
            if len(local) == len(rows) and (part.dtype, part.is_sparse) == (self.dtype, self.is_sparse):
                found = part.read(local, allocate)
                # Checked here, since only here is it known which file to blame.
                if isinstance(found, RowSpans) and not columns_fit(*found[:3], self.shape[1]):
                    refuse_columns(found, self.shape[1], part.name)
                return found
        if self.is_sparse:
            return self._read_sparse(groups, len(rows), allocate)
        out = allocate((len(rows), self.shape[1]), self.dtype)
        absent = np.ones(len(rows), bool)
        for part, positions, local in groups:
            out[positions] = part.read(local)
            absent[positions] = False
        out[absent] = 0
        return out

    def _read_sparse(
        self, groups: list[tuple[RowReader, Rows, Rows]], n_rows: int, allocate: Allocate
    ) -> RowSpans:
        # Parts are copied one at a time, so that each read finds the memory of the last one free and cached.
        # Those whose size only a read shows are read first.
        early = {i: _to_spans(part, local) for i, (part, _, local) in enumerate(groups) if _hides_sizes(part)}
        size = sum(int((found.ends - found.starts).sum()) for found in early.values())
        size += sum(int(part.row_sizes(local).sum()) for part, _, local in groups if not _hides_sizes(part))
        indices, data = span_buffers(size, self.shape[1], self.dtype, allocate)
        starts, ends = np.zeros(n_rows, np.int64), np.zeros(n_rows, np.int64)
        at = 0
        for i, (part, positions, local) in enumerate(groups):
            bounds = np.full(len(local) + 1, at, np.int64)
            if i not in early and isinstance(part, ColumnMapped):
                found = _to_spans(part.base, local)
                _check_room(part, found, (size - at) // part.copies)
                at = part.write(found, bounds[1:], indices, data, at)
            else:
                found = early.pop(i) if i in early else _to_spans(part, local)
                _check_room(part, found, size - at)
                at = copy_spans(*found[:4], self.shape[1], bounds[1:], indices, data, at)
                if at < 0:
                    refuse_columns(found, self.shape[1], part.name)
            starts[positions], ends[positions] = bounds[:-1], bounds[1:]
        return RowSpans(starts, ends, indices[:at], data[:at], owned=True)

    def row_sizes(self, rows: Rows) -> Rows:
        if not self.is_sparse:
            return np.full(len(rows), self.shape[1], np.int64)
        sizes = np.zeros(len(rows), np.int64)
        for part, positions, local in self._split(rows):
            sizes[positions] = part.row_sizes(local)
        return sizes

    def read_order(self, rows: Rows) -> Rows:
        if self._in_stored_order:
            return rows
        keys = (np.searchsorted(self._offsets, rows, side="right").astype(np.int64) - 1) << _ORDER_BITS
        for part, positions, local in self._split(rows):
            keys[positions] += part.read_order(local)
        return keys

    def provenance(self) -> Provenance | None:
        pairs: Provenance = []
        for part in self.parts:
            found = [("", "zeros")] if part is None else part.provenance()
            if found is None:
                return None
            pairs += found
        return rearranged(pairs, "stacked", self._offsets)

    def will_need(self, rows: Rows) -> None:
        if not self.read_profile.in_memory:
            for part, _, local in self._split(rows):
                part.will_need(local)

    def keep_in_memory(self, rows: Rows) -> None:
        for part, _, local in self._split(rows):
            part.keep_in_memory(local)


def _is_in_stored_order(matrix: RowReader) -> bool:
    if isinstance(matrix, ColumnMapped):
        return _is_in_stored_order(matrix.base)
    return type(matrix).read_order is RowReader.read_order or matrix.read_profile.group_edges is not None


def _hides_sizes(matrix: RowReader) -> bool:
    return not matrix.is_sparse or matrix.read_profile.guesses_sizes


def _to_spans(matrix: RowReader, rows: Rows) -> RowSpans:
    found = matrix.read(rows)
    return found if isinstance(found, RowSpans) else nonzero_spans(found)


def _check_room(part: RowReader, found: RowSpans, room: int) -> None:
    if (found.ends - found.starts).sum() > room:
        raise RuntimeError(f"{part.name} changed while it was being read. Open it again.")
