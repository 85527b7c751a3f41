"""soma_joinids: the keys by which SOMA joins tables and matrices. They may have gaps."""

from typing import TypeAlias

import numpy as np

from cellpipes._types import Array, Rows

# Ascending and distinct. A range stands for ids with no gaps, which then take no memory.
JoinIds: TypeAlias = range | Array


def as_joinids(values: Array, name: str) -> JoinIds:
    ids = values if (values[1:] > values[:-1]).all() else np.sort(values)
    if (repeats := ids[1:] == ids[:-1]).any():
        raise ValueError(f"{name} repeats the soma_joinid {ids[repeats.argmax()]}, which must be unique.")
    if not len(ids) or not has_gaps(ids):
        return range(ids[0], ids[-1] + 1) if len(ids) else range(0)
    return ids.astype(np.int32 if ids[-1] < 1 << 31 else np.int64)


def has_gaps(ids: JoinIds) -> bool:
    return span(ids) > len(ids)


def span(ids: JoinIds) -> int:
    return int(ids[-1]) - int(ids[0]) + 1


def bounds(ids: JoinIds) -> slice:
    """Return the slice that covers the ids. SOMA's slices include their end."""
    return slice(int(ids[0]), int(ids[-1]))


def take(ids: JoinIds, rows: Rows | slice) -> Array:
    if not isinstance(ids, range):
        return ids[rows].astype(np.int64)
    return ids.start + (np.arange(*rows.indices(len(ids))) if isinstance(rows, slice) else rows)


def count_by_tile(ids: JoinIds, tile: int) -> Rows:
    """Return the number of ids in each tile that has any."""
    if isinstance(ids, range):
        starts = np.arange(tile - ids.start % tile, len(ids), tile)
    else:
        starts = np.flatnonzero(np.diff(ids // np.int64(tile))) + 1
    return np.diff([0, *starts, len(ids)])


def positions(ids: JoinIds, found: Array) -> Array:
    """Return the position in `ids` of each of `found`, or -1. There is at least one id."""
    first, size = int(ids[0]), span(ids)
    if not has_gaps(ids):
        places = found - first if first else found
        is_inside = not len(places) or (places.min() >= 0 and places.max() < size)
        return places if is_inside else np.where((places >= 0) & (places < size), places, -1)
    assert not isinstance(ids, range)
    if size <= 4 * len(found):  # A table is then worth filling. Its two ends stand for all that is outside.
        table = np.full(size + 2, -1, np.int32)
        table[ids - first + 1] = np.arange(len(ids))
        return table.take(found - (first - 1), mode="clip")
    places = np.minimum(ids.searchsorted(found), len(ids) - 1)
    return np.where(ids[places] == found, places, -1)
