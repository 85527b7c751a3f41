"""Sparse and dense rows as matrices return them: their index type, their errors, and conversions."""

from typing import NoReturn

import numpy as np

from cellpipes._matrix.matrix import RowSpans
from cellpipes._types import Array


def index_dtype(width: int) -> np.dtype[np.signedinteger]:
    """Return the narrower of the two index types that holds numbers up to `width`."""
    return np.dtype(np.int32 if width < 1 << 31 else np.int64)


def refuse_columns(spans: RowSpans, width: int, name: str) -> NoReturn:
    """Raise for the first column number that is out of range."""
    columns = np.concatenate([spans.indices[a:b] for a, b in zip(spans.starts, spans.ends, strict=True)])
    wrong = columns[(columns < 0) | (columns >= width)][0]
    raise ValueError(
        f"{name} holds the column index {wrong}, which is out of range for its {width} columns. "
        "The matrix is corrupt: write it again from its source."
    )


def nonzero_spans(rows: Array) -> RowSpans:
    """Return dense rows as sparse ones. Negative zeros are kept, so that nothing is lost."""
    (n_rows, width), values = rows.shape, rows.reshape(-1)
    is_stored = values.view(f"u{rows.itemsize}") != 0
    indptr = np.arange(n_rows + 1) * width
    if is_stored.all():  # As scaled values and embeddings are. This is several times as fast.
        columns, values = np.tile(np.arange(width, dtype=index_dtype(width)), n_rows), values.copy()
    else:
        places = np.flatnonzero(is_stored)
        indptr = places.searchsorted(indptr)
        columns, values = (places % width).astype(index_dtype(width)), values[places]
    return RowSpans(indptr[:-1], indptr[1:], columns, values, owned=True)
