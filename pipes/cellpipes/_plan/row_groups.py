"""The shuffle for storage whose rows lie in groups that are each decoded from their start.

The groups are shared among lanes, each of which covers one stretch of the rows and visits its groups in a
random order. All lanes advance together, a block at a time and at speeds that make them end together. Any run
of the order thus holds the stretches in their true shares, and each group is read from front to back.
"""

import numpy as np

from cellpipes._plan.seeds import golden_points, position_dtype
from cellpipes._types import Array, Rows

# A lane keeps a row group open. This many mix 14 labels to 98% even if each group has one, in random order.
MOST_LANES = 128
# Bounds scratch memory.
_BLOCKS_AT_ONCE = 1 << 12


def shuffle_row_groups(edges: Rows, block: int, window: int, random: np.random.RandomState) -> Array:
    """Return the positions below `edges[-1]`, in blocks of about `block` that never cross an edge."""
    sizes = np.diff(edges)
    lanes = _share_among_lanes(edges, min(max(window // block, 1), MOST_LANES))
    groups = random.permutation(len(sizes))
    groups = groups[np.argsort(lanes[groups], kind="stable")]

    # The blocks, lane by lane. A group is cut into equal ones, or is one itself.
    cuts = np.maximum((sizes + block // 2) // block, 1)
    group = np.repeat(groups, cuts[groups])
    number = _count_within(cuts[groups])
    offsets = sizes[group] * number // cuts[group]
    starts, lengths = edges[group] + offsets, sizes[group] * (number + 1) // cuts[group] - offsets

    # A lane starts partway into its first group and reads that group's head last. Otherwise, where all
    # groups are sorted alike, the lanes would all be at the same label.
    lane = lanes[group]
    firsts = lane.searchsorted(np.arange(lanes[-1] + 1))
    skipped = (_shares(len(firsts), random) * cuts[group[firsts]]).astype(np.int64)
    before = lengths.cumsum() - lengths
    lane_cells = np.add.reduceat(lengths, firsts)[lane]
    done = (before - before[firsts + skipped][lane]) % lane_cells
    # Each lane has its own moment within a block's time, so that a short run is spread evenly too.
    times = (done + _shares(len(firsts), random)[lane] * lengths) / lane_cells
    order = np.argsort(times, kind="stable")
    return _expand(starts[order], lengths[order])


def _share_among_lanes(edges: Rows, most: int) -> Rows:
    """Return each group's lane: runs of groups, with about as many cells in each."""
    if len(edges) - 1 <= most:
        return np.arange(len(edges) - 1)
    return np.unique((edges[:-1] + edges[1:]) * most // (2 * edges[-1]), return_inverse=True)[1]


def _shares(count: int, random: np.random.RandomState) -> Array:
    """Return evenly spread numbers from 0 up to 1."""
    return (golden_points(count, random) >> np.uint64(32)) / (1 << 32)


def _count_within(lengths: Rows) -> Rows:
    """Count from 0 within each of some runs."""
    return np.asarray(np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths))


def _expand(starts: Rows, lengths: Rows) -> Array:
    count = int(lengths.sum())
    sequence, at = np.empty(count, position_dtype(count)), 0
    for first in range(0, len(starts), _BLOCKS_AT_ONCE):
        some = slice(first, first + _BLOCKS_AT_ONCE)
        positions = np.repeat(starts[some], lengths[some]) + _count_within(lengths[some])
        sequence[at : at + len(positions)] = positions
        at += len(positions)
    return sequence
