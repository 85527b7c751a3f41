"""From sparse rows as a storage gives them to checked, canonical arrays."""

from typing import NamedTuple

import numpy as np

from cellpipes._imports import scipy
from cellpipes._kernels.gather import (
    NOT_CANONICAL,
    OUT_OF_RANGE,
    check_columns,
    gather,
    lay_end_to_end,
    sort_and_sum,
)
from cellpipes._kernels.streaming import CACHED_OUTPUT_BYTES
from cellpipes._matrix.matrix import RowSpans, index_dtype, refuse_columns
from cellpipes._runtime.resources import Resources
from cellpipes._types import Array
from cellpipes._values.tensors import output_allocator

# Sorting by marking columns costs a pass over the width; it pays from one value in this many columns.
_SPARSEST_TO_MARK = 512


class CSRArrays(NamedTuple):
    """Rows that lie end to end, with sorted columns and no repeats."""

    indptr: Array
    indices: Array
    data: Array

    def spans(self) -> RowSpans:
        return RowSpans(self.indptr[:-1], self.indptr[1:], self.indices, self.data, owned=False)


def canonical(
    spans: RowSpans, width: int, name: str, resources: Resources, *, may_widen: bool = False
) -> CSRArrays:
    """Return arrays that the caller owns, with sorted rows and repeats summed.

    If a sum does not fit the values' type, they become int64 where `may_widen` allows it, and raise if not.
    """
    starts, ends, indices, data, owned = spans
    indptr = np.empty(len(starts) + 1, np.int64)
    compact = lay_end_to_end(starts, ends, indptr)
    if owned and compact and indices.dtype == index_dtype(width):
        flags = check_columns(starts, ends, indices, width)
    else:
        shape, allocate = (int(indptr[-1]),), output_allocator(resources)
        indices, data = allocate(shape, index_dtype(width)), allocate(shape, data.dtype)
        past_cache = (
            indices.nbytes + data.nbytes > CACHED_OUTPUT_BYTES and indices.dtype == spans.indices.dtype
        )
        flags = gather(starts, ends, spans.indices, spans.data, width, indptr, indices, data, past_cache)
    if flags & OUT_OF_RANGE:
        refuse_columns(spans, width, name)
    if flags & NOT_CANONICAL:
        is_narrow = data.dtype.kind in "iu" and data.itemsize < 8
        sums = _sum_repeats(
            indptr, indices, data[: indptr[-1]].astype(np.int64) if is_narrow else data, width
        )
        data[: len(sums)] = sums
        if is_narrow and (wrapped := sums[data[: len(sums)] != sums]).size:
            if not may_widen:
                raise OverflowError(
                    f"{name} lists one cell's feature several times, and the sum, {wrapped[0]}, does not fit "
                    f"its type, {data.dtype}. Save the matrix in a wider type, such as int64."
                )
            data = sums
    return CSRArrays(indptr, indices[: indptr[-1]], data[: indptr[-1]])


def _sum_repeats(indptr: Array, indices: Array, data: Array, width: int) -> Array:
    """Sort and sum, with `indptr` and `indices` changed in place. Return the new values."""
    if width * (len(indptr) - 1) <= _SPARSEST_TO_MARK * indptr[-1]:
        sort_and_sum(indptr, indices, data, np.zeros(-(-width // 64), np.uint64), np.zeros(width, data.dtype))
        return data[: indptr[-1]]
    matrix = scipy.sparse.csr_array((data, indices, indptr), (len(indptr) - 1, width), copy=True)
    matrix.sum_duplicates()
    indptr[:], indices[: matrix.nnz] = matrix.indptr, matrix.indices
    return np.asarray(matrix.data)
