"""Sharing out the reading of many rows, and what it costs where chunks are decoded whole."""

import itertools
import warnings

import numpy as np

from cellpipes._matrix.matrix import Matrix
from cellpipes._types import Rows

# Large enough that the calls for a part cost little, and small enough to hold one for each thread.
_PART_BYTES = 8 << 20
# A chunk at a part's edge is decoded twice.
_LEAST_CHUNKS_IN_PART = 8
# Blocks of the default shuffle decode under twice what they deliver.
_WASTEFUL_RATIO = 5
# Waste is mentioned from half the matrix on, but always from the larger size and never below the smaller.
_LEAST_WASTE_BYTES, _AMPLE_WASTE_BYTES = 1 << 20, 64 << 20


def divide(matrix: Matrix, keys: Rows) -> list[slice]:
    """Cut rows, given by their sorted `read_order`, at the widest gaps, so that few parts share a chunk."""
    read_profile = matrix.read_profile
    length = max(
        int(_PART_BYTES / max(read_profile.row_bytes, 1.0)),
        int(_LEAST_CHUNKS_IN_PART * read_profile.chunk_rows),
        4,
    )
    edges = [0]
    while len(keys) - edges[-1] > length * 3 // 2:
        first = edges[-1] + length * 3 // 4
        edges.append(first + 1 + int(np.argmax(np.diff(keys[first : first + length // 2 + 1]))))
    return [slice(start, stop) for start, stop in itertools.pairwise([*edges, len(keys)])]


class WasteWatch:
    """Warns, once, when reads have decoded many times the bytes that they delivered."""

    def __init__(self) -> None:
        self._decoded = self._delivered = 0.0
        self._has_warned = False

    def add(self, matrix: Matrix, rows: Rows) -> None:
        """Count one read of these rows together."""
        read_profile = matrix.read_profile
        if self._has_warned or read_profile.chunk_rows <= 1 or not len(rows):
            return
        # A row brings in a chunk of its own, unless the row before it has brought in part of that.
        gaps = np.diff(np.sort(matrix.read_order(rows)))
        decoded = min(
            read_profile.chunk_rows + np.minimum(gaps, read_profile.chunk_rows).sum(), matrix.shape[0]
        )
        self._decoded += decoded * read_profile.row_bytes
        self._delivered += len(rows) * read_profile.row_bytes
        enough = np.clip(matrix.shape[0] * read_profile.row_bytes / 2, _LEAST_WASTE_BYTES, _AMPLE_WASTE_BYTES)
        if self._decoded >= max(enough, _WASTEFUL_RATIO * self._delivered):
            self._has_warned = True
            warnings.warn(
                f"Reading these cells decodes about {self._decoded / self._delivered:,.0f} times the bytes "
                f"that it delivers, because {matrix.name} is stored in chunks of about "
                f"{read_profile.chunk_rows:,.0f} rows. If you read them more than once, call .cache() on "
                "them, before any .shuffle() or .sample().",
                stacklevel=1,
            )
