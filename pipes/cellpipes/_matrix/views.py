"""Matrices that show others: with other rows, with other columns, or one below another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from cellpipes._kernels.gather import OUT_OF_RANGE, check_columns
from cellpipes._matrix.columns import ColumnMap
from cellpipes._matrix.matrix import (
    Provenance,
    RowReader,
    RowSpans,
    copy_rows,
    index_dtype,
    nonzero_spans,
    rearranged,
    refuse_columns,
)
from cellpipes._plan.profile import Access, ReadProfile
from cellpipes._types import Allocate, Array, Rows

# With more parts than this, the calls that each part costs outweigh a batch: read many batches at a time.
_MANY_PARTS = 8
# Callers size their reads of a dense matrix by its new columns, so the wide rows are read in such steps.
_DENSE_STEP_BYTES = 64 << 20
# A part's own sort keys stay below 2 to this power.
_ORDER_BITS = 40


def take_rows(matrix: RowReader, rows: Array | None) -> RowReader:
    """Make row `i` the row `rows[i]` of `matrix`, or zeros where that is -1. None keeps the rows."""
    return matrix if rows is None or is_identity(rows, matrix.shape[0]) else RowMapped(matrix, rows)


def keep_rows(matrix: RowReader, rows: Array | None) -> RowReader:
    """Do as `take_rows` for a user's subset. If its rows ascend, it is shuffled and read as the matrix is."""
    if rows is None or is_identity(rows, matrix.shape[0]) or (rows[1:] < rows[:-1]).any():
        return take_rows(matrix, rows)
    return _RowsInOrder(matrix, rows, matrix.read_profile.of_rows(rows))


def blank_rows(matrix: RowReader, is_blank: Array) -> RowReader:
    """Put zeros in the place of some rows."""
    return _RowsInOrder(matrix, np.where(is_blank, -1, np.arange(len(is_blank))), matrix.read_profile)


def map_columns(matrix: RowReader, columns: ColumnMap) -> RowReader:
    """Give a matrix new columns. Maps that follow each other become one, so that rows are copied once."""
    if columns.bounds is None and is_identity(columns.targets, columns.width):
        return matrix
    if type(matrix) is ColumnMapped:
        both = matrix.columns.then(columns)
        return ColumnMapped(matrix.base, both, columns.dtype_for(matrix.dtype))
    return ColumnMapped(matrix, columns)


def move_columns(matrix: RowReader, targets: Array, width: int) -> RowReader:
    """Move column `c` to `targets[c]`, or drop it where that is -1."""
    return map_columns(matrix, ColumnMap(targets, width))


def take_columns(matrix: RowReader, columns: Array) -> RowReader:
    """Make column `j` the column `columns[j]` of `matrix`. Columns may repeat."""
    return map_columns(matrix, ColumnMap.taking(columns, matrix.shape[1]))


def stack(parts: Sequence[RowReader | None], lengths: Sequence[int]) -> RowReader:
    """Put matrices of one width below each other. None stands for rows of zeros."""
    return parts[0] if len(parts) == 1 and parts[0] is not None else Stacked(parts, lengths)


def is_identity(positions: Array, length: int) -> bool:
    return len(positions) == length and np.array_equal(positions, np.arange(length))


def compact(positions: Array) -> Array:
    """Halve the memory of row numbers where they allow it."""
    return positions.astype(index_dtype(positions.max(initial=0)), copy=False)


class _View(RowReader):
    """Is like its base in all that a subclass does not change."""

    def __init__(self, base: RowReader) -> None:
        self.base, self.name, self.shape, self.dtype = base, base.name, base.shape, base.dtype
        self.is_sparse, self.read_profile = base.is_sparse, base.read_profile
        self.guesses_sizes, self.is_in_stored_order = base.guesses_sizes, base.is_in_stored_order

    def read_order(self, rows: Rows) -> Rows:
        return self.base.read_order(rows)

    def will_need(self, rows: Rows) -> None:
        self.base.will_need(rows)

    def sources(self) -> Iterator[RowReader]:
        return self.base.sources()


class RowMapped(_View):
    """Chosen rows of a matrix, among rows of zeros."""

    def __init__(self, base: RowReader, rows: Array) -> None:
        super().__init__(base)
        self._rows, self.shape, profile = compact(rows), (len(rows), base.shape[1]), base.read_profile
        # A sparse row that is absent takes no room.
        share = np.count_nonzero(rows >= 0) / max(len(rows), 1) if base.is_sparse else 1
        # One group that is decoded whole stays one, whatever the order of its rows.
        is_one_group = profile.access is Access.IN_WHOLE_GROUPS and profile.n_groups == 1 and len(rows) > 0
        edges = np.array([0, len(rows)]) if is_one_group else None
        row_bytes, self.is_in_stored_order = float(profile.row_bytes * share), is_one_group
        self.read_profile = replace(profile, n_rows=len(rows), row_bytes=row_bytes, group_edges=edges)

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
            return super().row_sizes(rows)
        present, stored = self._locate(rows)
        return _spread(self.base.row_sizes(stored), present)

    def read_order(self, rows: Rows) -> Rows:
        if self.is_in_stored_order:
            return rows
        present, stored = self._locate(rows)
        return _spread(self.base.read_order(stored), present)

    def provenance(self) -> Provenance | None:
        return rearranged(self.base.provenance(), "rows", self._rows)

    def will_need(self, rows: Rows) -> None:
        self.base.will_need(self._locate(rows)[1])


class _RowsInOrder(RowMapped):
    """Its rows ascend, so its base's row groups are still runs of them."""

    def __init__(self, base: RowReader, rows: Array, profile: ReadProfile) -> None:
        super().__init__(base, rows)
        self.read_profile = profile if len(rows) else replace(profile, group_edges=None)
        self.is_in_stored_order = base.is_in_stored_order


def _spread(values: Rows, present: Array) -> Rows:
    out = np.zeros(len(present), np.int64)
    out[present] = values
    return out


class ColumnMapped(_View):
    """A matrix with columns moved, dropped, repeated, summed, or added as zeros."""

    def __init__(self, base: RowReader, columns: ColumnMap, dtype: np.dtype[Any] | None = None) -> None:
        super().__init__(base)
        self.columns, self.shape = columns, (base.shape[0], columns.width)
        self.dtype = columns.dtype_for(base.dtype) if dtype is None else dtype
        self.guesses_sizes |= base.is_sparse and columns.bounds is not None
        growth = columns.growth * (self.dtype.itemsize + 4) / (base.dtype.itemsize + 4)
        dense_bytes = float(columns.width * self.dtype.itemsize)
        row_bytes = base.read_profile.row_bytes * growth if base.is_sparse else dense_bytes
        self.read_profile = replace(base.read_profile, row_bytes=row_bytes)

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans | Array:
        step = max(self.base.read_profile.rows_in(_DENSE_STEP_BYTES), 1)
        if self.is_sparse or len(rows) <= step:
            return self.mapped(self.base.read(rows, allocate), allocate)
        out = allocate((len(rows), self.shape[1]), self.dtype)
        for start in range(0, len(rows), step):
            out[start : start + step] = self.mapped(self.base.read(rows[start : start + step]), np.empty)
        return out

    def mapped(self, found: RowSpans | Array, allocate: Allocate) -> RowSpans | Array:
        """Return rows that were read from `base`, with their new columns."""
        return self.columns.apply(found, self.dtype, self.base.name, allocate)

    def row_sizes(self, rows: Rows) -> Rows:
        if not self.is_sparse:
            return super().row_sizes(rows)
        sizes = self.base.row_sizes(rows)
        return sizes if self.columns.bounds is None else np.ceil(sizes * self.columns.growth).astype(np.int64)

    def provenance(self) -> Provenance | None:
        how = f"{self.base.shape[1]} to {self.shape[1]} columns"
        return rearranged(self.base.provenance(), how, self.columns.numbers())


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
        self.guesses_sizes = any(part.guesses_sizes for part in real)
        self.is_in_stored_order = all(part.is_in_stored_order for part in real)
        profiles, n_rows = [part.read_profile for part in real], max(self.shape[0], 1)
        row_bytes = sum(each.n_bytes for each in profiles) / n_rows
        chunk_rows = sum(each.chunk_rows * each.n_rows for each in profiles) / n_rows
        self.read_profile = ReadProfile(
            self.shape[0],
            float(row_bytes if self.is_sparse else self.shape[1] * self.dtype.itemsize),
            float(max(chunk_rows, 1) if chunk_rows or len(real) > _MANY_PARTS else 0),
            self._group_edges() if self.is_in_stored_order else None,
            max(each.restart_rows for each in profiles),
            all(each.in_memory for each in profiles),
        )

    def _group_edges(self) -> Rows | None:
        """Return the parts' row groups. Parts that have none are cut as finely as the others."""
        known = [None if part is None else part.read_profile.group_edges for part in self.parts]
        sizes = [np.diff(edges) for edges in known if edges is not None]
        if not sizes:
            return None
        usual = int(np.concatenate(sizes).mean())
        starts = [
            np.arange(start, stop, usual) if edges is None else start + edges[:-1]
            for edges, (start, stop) in zip(known, pairwise(self._offsets), strict=True)
        ]
        return np.concatenate([*starts, self._offsets[-1:]])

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
                if isinstance(found, RowSpans) and check_columns(*found[:3], self.shape[1]) & OUT_OF_RANGE:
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
        indices, data = allocate((size,), index_dtype(self.shape[1])), allocate((size,), self.dtype)
        starts, ends = np.zeros(n_rows, np.int64), np.zeros(n_rows, np.int64)
        at = 0
        for i, (part, positions, local) in enumerate(groups):
            # A part whose columns move is copied only once: they are renumbered on the way.
            mapped = part if i not in early and isinstance(part, ColumnMapped) else None
            found = early.pop(i) if i in early else _to_spans(mapped.base if mapped else part, local)
            bounds = np.concatenate([[at], found.ends - found.starts]).cumsum()
            if bounds[-1] > size:
                raise RuntimeError(f"{part.name} changed while it was being read. Open it again.")
            if mapped:
                mapped.columns.write(found, bounds, indices, data, mapped.name)
            else:
                copy_rows(part, found, bounds, indices, data)
            starts[positions], ends[positions], at = bounds[:-1], bounds[1:], bounds[-1]
        return RowSpans(starts, ends, indices[:at], data[:at], owned=True)

    def row_sizes(self, rows: Rows) -> Rows:
        if not self.is_sparse:
            return super().row_sizes(rows)
        sizes = np.zeros(len(rows), np.int64)
        for part, positions, local in self._split(rows):
            sizes[positions] = part.row_sizes(local)
        return sizes

    def read_order(self, rows: Rows) -> Rows:
        if self.is_in_stored_order:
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

    def sources(self) -> Iterator[RowReader]:
        return (source for part in self.parts if part is not None for source in part.sources())


def _hides_sizes(matrix: RowReader) -> bool:
    return not matrix.is_sparse or matrix.guesses_sizes


def _to_spans(matrix: RowReader, rows: Rows) -> RowSpans:
    found = matrix.read(rows)
    return found if isinstance(found, RowSpans) else nonzero_spans(found)
