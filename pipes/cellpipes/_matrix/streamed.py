"""A CSC matrix that is converted only when its rows are read."""

from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from cellpipes._errors import changed
from cellpipes._kernels.transpose import count_rows, place_entries
from cellpipes._matrix import checks, convert
from cellpipes._matrix.arrays import StoredArray
from cellpipes._matrix.matrix import Provenance, ReadProfile, RowReader, RowSpans, for_a_copy
from cellpipes._matrix.rows import index_dtype
from cellpipes._types import Allocate, Array, Rows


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
        firsts, sizes = range(0, count, convert.BLOCK), np.zeros(n_rows, np.int64)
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
            convert.check_range(rows, len(sizes), "cell", self.name)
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
    return array.read_slice(first, min(first + convert.BLOCK, array.header.shape[0]))
