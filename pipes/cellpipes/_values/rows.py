"""From rows as a storage gives them to checked, canonical or dense arrays."""

from typing import Any, NoReturn

import numpy as np

from cellpipes._kernels.gather import IRREGULAR, OUT_OF_RANGE, gather, lay_end_to_end, sort_and_sum, survey
from cellpipes._kernels.scatter import scatter
from cellpipes._runtime.resources import Resources
from cellpipes._storage.matrix import Array, RowSpans

_CACHED_OUTPUT_BYTES = 4 << 20
_BYTES_PER_PART = 16 << 20


def index_dtype(width: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if width <= np.iinfo(np.int32).max else np.int64)


def refuse_columns(spans: RowSpans, width: int, name: str) -> NoReturn:
    """Raise for the first column number that is out of range."""
    columns = np.concatenate([spans.indices[a:b] for a, b in zip(spans.starts, spans.ends, strict=True)])
    wrong = columns[(columns < 0) | (columns >= width)][0]
    raise ValueError(
        f"{name} holds the column index {wrong}, which is out of range for its {width} columns. "
        "The matrix is corrupt: write it again from its source."
    )


def canonical(spans: RowSpans, width: int, name: str, resources: Resources) -> tuple[Array, Array, Array]:
    """Give indptr, indices and data that the caller owns, with sorted rows and repeats summed."""
    starts, ends, indices, data, owned = spans
    indptr = np.empty(len(starts) + 1, np.int64)
    compact = lay_end_to_end(starts, ends, indptr)
    if owned and compact and indices.dtype == index_dtype(width):
        flags = survey(starts, ends, indices, width)
    else:
        shape = (int(indptr[-1]),)
        indices, data = resources.allocate(shape, index_dtype(width)), resources.allocate(shape, data.dtype)
        flags = gather(starts, ends, spans.indices, spans.data, width, indptr, indices, data)
    if flags & OUT_OF_RANGE:
        refuse_columns(spans, width, name)
    if flags & IRREGULAR:
        sort_and_sum(indptr, indices, data, width)
    return indptr, indices[: indptr[-1]], data[: indptr[-1]]


def fill_dense(spans: RowSpans, out: Array, name: str, resources: Resources) -> None:
    """Write the rows over `out`, whatever it holds."""
    starts, ends, indices, data, _ = spans
    large = out.nbytes > _CACHED_OUTPUT_BYTES
    if out.nbytes < 2 * _BYTES_PER_PART:
        found = [scatter(starts, ends, indices, data, out, large)]
    else:
        found = resources.split(
            lambda part: scatter(starts[part], ends[part], indices, data, out[part], large),
            len(out),
            out.nbytes // _BYTES_PER_PART,
        )
    if any(found):
        # Repeats must be summed in the stored type before the cast. This also reports a wrong column.
        indptr, indices, data = canonical(spans, out.shape[1], name, resources)
        scatter(indptr[:-1], indptr[1:], indices, data, out, large)
