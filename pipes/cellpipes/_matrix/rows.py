"""Sparse and dense rows as matrices return them: their index type, their errors, and conversions."""

from typing import Any, NoReturn

import numpy as np

from cellpipes._matrix.matrix import RowSpans
from cellpipes._types import Array


def index_dtype(width: int) -> np.dtype[Any]:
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
    stored = rows.view(f"u{rows.itemsize}") != 0
    indptr = np.concatenate([[0], np.count_nonzero(stored, axis=1).cumsum()])
    columns = np.broadcast_to(np.arange(rows.shape[1], dtype=np.int32), rows.shape)[stored]
    return RowSpans(indptr[:-1], indptr[1:], columns, rows[stored], owned=True)
