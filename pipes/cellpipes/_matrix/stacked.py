"""Matrices one below another, as one."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from cellpipes._kernels.remap import columns_fit, copy_spans
from cellpipes._matrix.chunk_reads import stack_group_edges
from cellpipes._matrix.matrix import Provenance, ReadProfile, RowReader, RowSpans, rearranged
from cellpipes._matrix.rows import nonzero_spans, refuse_columns
from cellpipes._matrix.views import ColumnMapped, span_buffers
from cellpipes._types import Allocate, Array, Rows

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
