"""Replacing each row's values by the numbers of their quantiles."""

from typing import NamedTuple

import numpy as np

from cellpipes._kernels.draws import draw, one_of
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.ranking import SortSpace, rank, sort_space
from cellpipes._types import Array

# Infinities count as this, so that the difference of any two values is finite.
_LARGEST = np.finfo(np.float64).max / 2
# Counts below this are tallied. Walking a longer tally takes as long as sorting a usual cell.
_TALLY_SIZE = 1 << 11
# Most counts are 1. With several counters for each, an addition need not wait for the one before.
_LANES = 4


class BinSpace(NamedTuple):
    """Working memory for one row."""

    # Those of its entries that are neither zero nor NaN.
    places: Array
    values: Array
    ascending: Array
    edges: Array
    # These three go by count. `below` and `up_to` are numbers of edges.
    tally: Array
    below: Array
    up_to: Array
    sort: SortSpace


def bin_space(longest: int, n_edges: int) -> BinSpace:
    """Return room for rows of up to `longest` entries."""
    (values, ascending), (below, up_to) = np.empty((2, longest)), np.empty((2, _TALLY_SIZE), np.int32)
    tally = np.empty(_TALLY_SIZE * _LANES, np.int32)
    places, edges = np.empty(longest, np.uint32), np.empty(n_edges)
    return BinSpace(places, values, ascending, edges, tally, below, up_to, sort_space(longest))


@inner_loop
def _find_edges(ascending: Array, levels: Array, edges: Array) -> None:
    """Do as `np.quantile`, with its very arithmetic: an edge that rounds onto a value changes its bin."""
    last = ascending.size - 1
    for j in range(levels.size):
        position = last * levels[j]
        before = int(position)
        low, high = ascending[before], ascending[min(before + 1, last)]
        share = position - before
        edges[j] = low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)


@inner_loop
def _count_edges(edges: Array, value: float, below: int, up_to: int) -> tuple[int, int]:
    """Return the numbers of edges below `value` and up to it, going on from those of a lower value."""
    while below < edges.size and edges[below] < value:
        below += 1
    while up_to < edges.size and edges[up_to] <= value:
        up_to += 1
    return below, up_to


@inner_loop
def _choose_bin(below: int, up_to: int, drawn: np.int64) -> np.int64:
    """A value that equals several edges gets one of their bins at random."""
    return up_to - one_of(up_to - below, drawn)


@inner_loop
def _highest_count(stored: Array) -> int:
    """Return the highest value, or -1 unless all are whole numbers that a tally has room for."""
    are_counts = True
    for k in range(stored.size):
        value = np.float64(stored[k])
        are_counts &= (value >= 0) & (value < _TALLY_SIZE) & (value == np.floor(value))
    if not are_counts:
        return -1
    highest = np.int32(0)
    for k in range(stored.size):
        highest = max(highest, np.int32(stored[k]))
    return int(highest)


@inner_loop
def _bin_by_tally(
    columns: Array,
    stored: Array,
    highest: int,
    levels: Array,
    seed: int,
    row: int,
    space: BinSpace,
    out: Array,
) -> None:
    """Counts need no sort."""
    tally = space.tally[: (highest + 1) * _LANES]
    for k in range(tally.size):
        tally[k] = 0
    for k in range(stored.size):
        tally[np.uint64(np.int32(stored[k]) * _LANES + (k & _LANES - 1))] += 1
    ascending, edges, size = space.ascending, space.edges, 0
    for count in range(1, highest + 1):
        times = 0
        for lane in range(_LANES):
            times += tally[count * _LANES + lane]
        run = ascending[size : size + times]
        for k in range(run.size):
            run[k] = count
        size += times
    _find_edges(ascending[:size], levels, edges)
    all_below, all_up_to, below, up_to = space.below, space.up_to, 0, 0
    for count in range(highest + 1):  # No edge is below 1, so zeros get the bin 0.
        below, up_to = _count_edges(edges, count, below, up_to)
        all_below[count], all_up_to[count] = below, up_to
    draws = ascending.view(np.int64)
    for k in range(stored.size):  # Apart, so that it is vectorised.
        draws[k] = draw(seed, row, np.int64(columns[k]))
    for k in range(stored.size):
        own = np.uint32(stored[k])
        out[k] = _choose_bin(all_below[own], all_up_to[own], draws[k])


@inner_loop
def _bin_by_sorting(
    columns: Array, stored: Array, levels: Array, seed: int, row: int, space: BinSpace, out: Array
) -> None:
    places, values, ascending, edges, size = space.places, space.values, space.ascending, space.edges, 0
    for k in range(stored.size):
        value = np.float64(stored[k])
        out[k], places[np.uint64(size)], values[np.uint64(size)] = value, k, value
        size += int(abs(value) > 0)
    if not size:
        return
    scores, order = space.sort.scores, space.sort.order
    for k in range(size):
        values[k] = min(max(values[k], -_LARGEST), _LARGEST)
        scores[k] = -values[k]
    rank(space.sort, size)
    for k in range(size):
        ascending[k] = values[order[k]]
    _find_edges(ascending[:size], levels, edges)
    below, up_to, previous = 0, 0, -np.inf
    for k in range(size):
        if ascending[k] != previous:
            previous = ascending[k]
            below, up_to = _count_edges(edges, previous, below, up_to)
        place = places[order[k]]
        out[place] = _choose_bin(below, up_to, draw(seed, row, np.int64(columns[place])))


@loop
def bin_rows(
    starts: Array,
    ends: Array,
    indices: Array,
    data: Array,
    levels: Array,
    seed: int,
    space: BinSpace,
    out: Array,
) -> None:
    """Write the bin of each of `data` to `out`. Zeros and NaN stay as they are."""
    for i in range(starts.size):
        columns, stored, own_out = indices[starts[i] : ends[i]], data[starts[i] : ends[i]], out[starts[i] :]
        highest = _highest_count(stored)
        if highest > 0:
            _bin_by_tally(columns, stored, highest, levels, seed, i, space, own_out)
        else:
            _bin_by_sorting(columns, stored, levels, seed, i, space, own_out)
