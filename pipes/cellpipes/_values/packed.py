"""Packed rows on the host. `_kernels/packing.py` describes their bytes."""

from typing import Any, NamedTuple

import numpy as np

from cellpipes._kernels import packing
from cellpipes._matrix.matrix import RowSpans, nonzero_spans
from cellpipes._runtime.resources import Resources
from cellpipes._types import Array, Rows
from cellpipes._values.canonical import canonical
from cellpipes._values.ranges import ValueRange


class PackedRows(NamedTuple):
    """Row `i` begins at the byte `starts[i]` of `buffer`, and has `sizes[i]` values."""

    starts: Rows
    sizes: Rows
    buffer: Array
    dtype: np.dtype[Any]


def views(buffer: Array, dtype: np.dtype[Any]) -> tuple[Array, Array, Array]:
    """Return packed bytes as the kernels take them: as words, gaps and escaped values."""
    return buffer.view(np.uint16), buffer.view(np.uint32), buffer.view(dtype)


def range_of_packed(offsets: Rows, sizes: Array, buffer: Array, dtype: np.dtype[Any]) -> ValueRange:
    """Return bounds on the values of rows that lie end to end. For counts it reads only the rows' headers."""
    _, gaps, escaped = views(buffer, dtype)
    return ValueRange.found_by(
        lambda found: packing.widen_range_of_rows(offsets, sizes, gaps, escaped, found)
    )


def pack(
    rows: RowSpans | Array, width: int, name: str, resources: Resources, offsets: Rows, buffer: Array
) -> Rows:
    """Pack rows into `buffer` from the byte `offsets[0]` on, and write where each ends to the other offsets.

    `buffer` needs room for `packing.most_bytes`. Return each row's number of values.
    """
    spans = rows if isinstance(rows, RowSpans) else nonzero_spans(rows)
    sizes, target = spans.ends - spans.starts, views(buffer, spans.data.dtype)
    if (
        packing.most_bytes(len(sizes), int(sizes.sum()), width, spans.data.itemsize)
        > len(buffer) - offsets[0]
    ):
        raise RuntimeError(f"{name} changed while it was being read. Open it again.")
    if packing.pack_rows(spans.starts, sizes, spans.indices, spans.data, width, offsets, *target):
        indptr, indices, data = canonical(spans, width, name, resources)
        sizes = np.diff(indptr)
        packing.pack_rows(indptr[:-1], sizes, indices, data, width, offsets, *target)
    return sizes
