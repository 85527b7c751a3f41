"""The order in which an epoch visits positions."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from cellpipes._plan.rotation import Rotation
from cellpipes._plan.seeds import golden_points, permutation, position_dtype, stream
from cellpipes._types import Array, Rows

# Checkpoints name this version. A change to any order needs a new one, and the old one kept.
PLAN_VERSION = 1

# Bounds scratch memory. Weighted draws are shuffled in parts of this size, so it is part of the order.
_DRAWS_AT_ONCE = 1 << 20
# A lane keeps a row group open. This many mix 14 labels to 98% even if each group has one, in random order.
MOST_LANES = 128
# Bounds scratch memory.
_BLOCKS_AT_ONCE = 1 << 12


@dataclass(frozen=True, eq=False)
class Order:
    """How positions are visited: as stored, shuffled, or drawn."""

    kind: Literal["stored", "shuffle", "sample"] = "stored"
    seed: int = 0
    block: int = 1
    # Cells that are read together. They are mixed if `block` is above 1; otherwise it affects speed alone.
    window: int = 4096
    # The settings that the user left to us. A checkpoint's or rank 0's values replace them.
    automatic: frozenset[str] = frozenset()
    draws: int = 0
    cumulative_weights: Array | None = field(default=None, repr=False)
    # In their place, for draws without replacement.
    rotation: Rotation | None = field(default=None, repr=False)
    # The positions by ascending row, where that is not their own order: blocks are runs of this.
    by_row: Array | None = field(default=None, repr=False)
    # The edges of the storage's row groups among those positions, if blocks are to lie within them.
    group_edges: Array | None = field(default=None, repr=False)
    # The most of those groups that are read side by side.
    lanes: int = MOST_LANES
    # Above 0, the first epoch may start with a window of this many cells, so that its first batch comes soon.
    first_window: int = 0

    @property
    def mixes(self) -> bool:
        return self.block > 1

    def length(self, count: int) -> int:
        """Return the number of cells in an epoch over `count` positions."""
        return self.draws if self.kind == "sample" else count

    def sequence(self, count: int, epoch: int) -> Array:
        """Return the epoch's positions, before they are shared among ranks and mixed within windows."""
        if self.kind == "stored":
            return np.arange(count, dtype=position_dtype(count))
        if self.kind == "shuffle" and not self.mixes:
            return permutation(count, self.kind, self.seed, epoch)
        if self.rotation is not None:
            return self.rotation.sequence(self.draws, self.seed, epoch)
        random = stream(self.kind, self.seed, epoch)
        if self.kind == "sample":
            return _draw(count, self.draws, self.cumulative_weights, random)
        if self.group_edges is None:
            sequence = _shuffle_blocks(count, min(self.block, max(count, 1)), self.window, random)
        else:
            n_lanes = min(max(self.window // self.block, 1), self.lanes)
            sequence = _shuffle_row_groups(self.group_edges, self.block, n_lanes, random)
        return sequence if self.by_row is None else self.by_row[sequence]


def _shuffle_blocks(count: int, block: int, window: int, random: np.random.RandomState) -> Array:
    """Order the blocks so that every run of them is spread evenly over the rows.

    The rows are cut into as many strata as a window has blocks, and the strata take turns to give a
    random block of theirs. A window of a sorted file then holds each group in its true share.
    """
    shift = int(random.randint(block, dtype=np.int64))  # Blocks hold other cells each epoch.
    n_blocks = -(-(count + shift) // block)
    if count == 0:
        return np.empty(0, position_dtype(count))
    n_strata = min(max(window // block, 1), n_blocks)
    stratum = np.arange(n_blocks) * n_strata // n_blocks
    shuffled = random.permutation(n_blocks)
    shuffled = shuffled[np.argsort(stratum[shuffled], kind="stable")]
    round_number = np.arange(n_blocks) - np.searchsorted(stratum, np.arange(n_strata))[stratum]

    # Turns in golden-ratio order spread even a short run, such as one rank's share of a small file.
    turn = np.argsort(golden_points(n_strata, random))
    blocks = shuffled[np.argsort(round_number * n_strata + turn[stratum])]

    edges = np.clip(np.arange(n_blocks + 1) * block - shift, 0, count)  # The first and last blocks overhang.
    return _expand(edges[blocks], np.diff(edges)[blocks])


def _draw(count: int, draws: int, cumulative_weights: Array | None, random: np.random.RandomState) -> Array:
    sequence = np.empty(draws, position_dtype(count))
    for start in range(0, draws, _DRAWS_AT_ONCE):
        part = sequence[start : start + _DRAWS_AT_ONCE]
        if cumulative_weights is None:
            part[:] = random.randint(count, size=len(part), dtype=np.int64)
            continue
        # Searching in ascending order is many times faster on a large table.
        total = cumulative_weights[-1]
        points = np.minimum(np.sort(random.random_sample(len(part))) * total, np.nextafter(total, 0))
        part[:] = np.searchsorted(cumulative_weights, points, side="right")
        random.shuffle(part)
    return sequence


def _shuffle_row_groups(edges: Rows, block: int, n_lanes: int, random: np.random.RandomState) -> Array:
    """Return the positions below `edges[-1]`, in blocks of about `block` that never cross an edge.

    The groups are shared among lanes, each of which covers one stretch of the rows and visits its groups in a
    random order. All lanes advance together, a block at a time and at speeds that make them end together. Any
    run of the order thus holds the stretches in their true shares, and each group is read from front to back.
    """
    sizes = np.diff(edges)
    lanes = _share_among_lanes(edges, n_lanes)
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
    """Return the positions in these runs, which together hold each position once."""
    count = int(lengths.sum())
    sequence, at = np.empty(count, position_dtype(count)), 0
    for first in range(0, len(starts), _BLOCKS_AT_ONCE):
        some = slice(first, first + _BLOCKS_AT_ONCE)
        positions = np.repeat(starts[some], lengths[some]) + _count_within(lengths[some])
        sequence[at : at + len(positions)] = positions
        at += len(positions)
    return sequence
