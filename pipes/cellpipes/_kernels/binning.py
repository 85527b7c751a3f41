"""Replacing each row's values by the numbers of their quantiles."""

import numpy as np

from cellpipes._kernels.draws import draw, one_of
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.ranking import SortSpace, rank
from cellpipes._types import Array

# Infinities count as this, so that the difference of any two values is finite.
_LARGEST = np.finfo(np.float64).max / 2


@inner_loop
def _find_edges(values: Array, order: Array, levels: Array, edges: Array) -> None:
    """Do as `np.quantile`, with its very arithmetic: an edge that rounds onto a value changes its bin."""
    last = order.size - 1
    for j in range(levels.size):
        position = last * levels[j]
        before = int(position)
        low, high = values[order[before]], values[order[min(before + 1, last)]]
        share = position - before
        edges[j] = low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)


@loop
def bin_rows(
    starts: Array,
    ends: Array,
    indices: Array,
    data: Array,
    levels: Array,
    seed: int,
    places: Array,
    values: Array,
    edges: Array,
    space: SortSpace,
    out: Array,
) -> None:
    """Write the bin of each of `data` to `out`. Zeros and NaN stay as they are.

    `places` (uint32) and `values` (float64) need room for the longest row, and `edges` for the `levels`.
    """
    for i in range(starts.size):
        columns, stored, own_out = indices[starts[i] : ends[i]], data[starts[i] : ends[i]], out[starts[i] :]
        size = 0
        for k in range(stored.size):
            value = np.float64(stored[k])
            own_out[k], places[np.uint64(size)], values[np.uint64(size)] = value, k, value
            size += abs(value) > 0
        if not size:
            continue
        for k in range(size):
            values[k] = min(max(values[k], -_LARGEST), _LARGEST)
            space.scores[k] = -values[k]
        rank(space, size)
        order = space.order[:size]
        _find_edges(values, order, levels, edges)
        below, up_to, previous = 0, 0, -np.inf
        for entry in order:
            if values[entry] != previous:
                previous = values[entry]
                while below < edges.size and edges[below] < previous:
                    below += 1
                while up_to < edges.size and edges[up_to] <= previous:
                    up_to += 1
            # A value that equals several edges gets one of their bins at random.
            place = places[entry]
            own_out[place] = up_to - one_of(up_to - below, draw(seed, i, np.int64(columns[place])))
