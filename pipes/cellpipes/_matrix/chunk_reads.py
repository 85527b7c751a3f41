"""Sharing out the reading of many rows, and what it costs where chunks are decoded whole."""

import itertools
from collections.abc import Sequence

import numpy as np

from cellpipes._errors import warn
from cellpipes._matrix.matrix import RowReader
from cellpipes._types import Rows

# Large enough that the calls for a part cost little, and small enough to hold one for each thread.
_PART_BYTES = 8 << 20
# A chunk at a part's edge is decoded twice.
_LEAST_CHUNKS_IN_PART = 8
# A row group is read in steps of this size, as it may take gigabytes.
_STEP_BYTES = 32 << 20
# Where every step decodes the whole group again, they are fewer.
_WHOLE_STEP_BYTES = 512 << 20
# Blocks of the default shuffle decode under twice what they deliver.
_WASTEFUL_RATIO = 5
# Of groups that are decoded whole, they decode up to about four times as much.
_WASTEFUL_RATIO_OF_WHOLE = 10
# Waste is mentioned from half the matrix on, but always from the larger size and never below the smaller.
_LEAST_WASTE_BYTES, _AMPLE_WASTE_BYTES = 1 << 20, 64 << 20


def divide(matrix: RowReader, keys: Rows) -> list[slice]:
    """Cut rows, given by their sorted `read_order`, at the widest gaps, so that few parts share a chunk."""
    read_profile = matrix.read_profile
    if read_profile.group_edges is not None:
        # Whole groups, and a large one by itself.
        together = max(int(_PART_BYTES / max(read_profile.chunk_rows * read_profile.row_bytes, 1.0)), 1)
        starts = np.unique(keys.searchsorted(read_profile.group_edges))[:-1:together].tolist()
        return [slice(start, stop) for start, stop in itertools.pairwise([*starts, len(keys)])]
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


def in_steps(matrix: RowReader, n_rows: int) -> list[slice]:
    """Cut one of the parts of `divide` into reads that take little memory, to be made one after another."""
    read_profile = matrix.read_profile
    if read_profile.group_edges is None:
        return [slice(0, n_rows)]
    step_bytes = _WHOLE_STEP_BYTES if read_profile.decodes_whole_groups else _STEP_BYTES
    n_steps = min(max(round(n_rows * read_profile.row_bytes / step_bytes), 1), max(n_rows, 1))
    return [slice(n_rows * step // n_steps, n_rows * (step + 1) // n_steps) for step in range(n_steps)]


def stack_group_edges(parts: Sequence[RowReader | None], offsets: Rows) -> Rows | None:
    """Return the row groups of stacked matrices. Those that have none are cut as finely as the others."""
    known = [None if part is None else part.read_profile.group_edges for part in parts]
    sizes = [np.diff(edges) for edges in known if edges is not None]
    if not sizes:
        return None
    usual = int(np.concatenate(sizes).mean())
    starts = [
        np.arange(start, stop, usual) if edges is None else start + edges[:-1]
        for edges, (start, stop) in zip(known, itertools.pairwise(offsets), strict=True)
    ]
    return np.concatenate([*starts, offsets[-1:]])


class WasteWatch:
    """Warns, once, when reads have decoded many times the bytes that they delivered."""

    def __init__(self) -> None:
        self._decoded = self._delivered = 0.0
        self._has_warned = False
        # By matrix: the row up to which each row group has been read, or -1.
        self._reached: dict[str, Rows] = {}

    def add(self, matrix: RowReader, rows: Rows) -> None:
        """Count one read of these rows together."""
        read_profile = matrix.read_profile
        if self._has_warned or read_profile.chunk_rows <= 1 or not len(rows):
            return
        self._decoded += self._rows_decoded(matrix, np.sort(matrix.read_order(rows))) * read_profile.row_bytes
        self._delivered += len(rows) * read_profile.row_bytes
        enough = np.clip(matrix.shape[0] * read_profile.row_bytes / 2, _LEAST_WASTE_BYTES, _AMPLE_WASTE_BYTES)
        ratio = _WASTEFUL_RATIO_OF_WHOLE if read_profile.decodes_whole_groups else _WASTEFUL_RATIO
        if self._decoded >= max(enough, ratio * self._delivered):
            self._has_warned = True
            warn(
                f"Reading these cells decodes about {self._decoded / self._delivered:,.0f} times the bytes "
                f"that it delivers, because {matrix.name} is stored in chunks of about "
                f"{read_profile.chunk_rows:,.0f} rows. If you read them more than once, call .cache() on "
                "them, before any .shuffle() or .sample()."
            )

    def _rows_decoded(self, matrix: RowReader, keys: Rows) -> float:
        chunk_rows, edges = matrix.read_profile.chunk_rows, matrix.read_profile.group_edges
        if edges is None or matrix.read_profile.restart_rows:
            chunk_rows = matrix.read_profile.restart_rows or chunk_rows
            # A row brings in a chunk of its own, unless the row before it has brought in part of that.
            return float(min(chunk_rows + np.minimum(np.diff(keys), chunk_rows).sum(), matrix.shape[0]))
        bounds = keys.searchsorted(edges)
        groups = np.flatnonzero(np.diff(bounds))
        if matrix.read_profile.decodes_whole_groups:
            return float(np.diff(edges)[groups].sum())
        firsts, ends = keys[bounds[groups]], keys[bounds[groups + 1] - 1] + 1
        reached = self._reached.setdefault(f"{matrix.name} {len(edges)}", np.full(len(edges), -1))
        # A group goes on from where it was left, or else starts again. The first way into it is not counted,
        # since a shuffle that then reads on wastes nothing more.
        before = reached[groups]
        starts = np.select([before < 0, before <= firsts], [firsts, before], edges[groups])
        reached[groups] = ends
        return float((ends - starts).sum())
