"""What `block="auto"` and `window="auto"` choose. They look at the data, never at the machine.

Blocks and windows for row groups that are decoded whole for any of their rows, as CSC files are.

A window of fixed size can take all of a few groups, or a part of each of many, which are then decoded again
for their other parts. The first is faster, and the second mixes better.
"""

from dataclasses import dataclass, field

import numpy as np

from cellpipes._plan.order import MOST_LANES, Order
from cellpipes._types import Rows

# Up to this size, a plain file is expected to stay in the page cache.
_CACHEABLE_BYTES = 8 << 30
# Past it, rows come from the disk, and a run of this many shares the cost of a seek.
_PLAIN_FILE_BLOCK = 32
# Decoded bytes of a window. A loader holds two: one that it serves, and one that it reads.
_USUAL_WINDOW_BYTES = 256 << 20
_LARGEST_WINDOW_BYTES = 512 << 20
# Blocks in a window. A batch of 256 mixes well if each of its cells can come from another block.
_FEWEST_BLOCKS, _MOST_BLOCKS = 256, 1024
# Small data gets shorter blocks, so that it has at least this many to shuffle.
_BLOCKS_IN_SMALL_DATA = 1024
# With blocks of one row, a window mixes nothing, and only lets rows be read in sorted order.
_UNMIXED_WINDOW = 16384
# The most that a window of whole row groups takes. It holds 128 groups of 1,000 cells with 1,500 values each.
_GROUPED_WINDOW_BYTES = 3 << 29
# With room for fewer whole row groups than this, a window takes a part of each of many.
_FEWEST_WHOLE_GROUPS = 64
# Fewer row groups than this mix badly if each is read from front to back, so all are read for every window.
_FEWEST_GROUPS = 12
# Row groups that are read at a time in stored order. Each keeps one thread busy.
_STORED_GROUPS = 16


@dataclass(frozen=True)
class ReadCost:
    """What reading a selection costs, over all its matrices."""

    cells: int
    row_bytes: float = 0.0
    # Rows in a unit that is decoded whole, or 0 if single rows are cheap.
    chunk_rows: float = 0.0
    on_disk: bool = False
    # The edges of the row groups that hold the cells, counted in these cells in stored order.
    group_edges: Rows | None = field(default=None, compare=False, repr=False)
    # Rows that each read of part of a row group decodes in vain.
    restart_rows: float = 0.0
    # True if any row of a group costs as much as all of them.
    decodes_whole_groups: bool = False

    @property
    def n_groups(self) -> int:
        return 0 if self.group_edges is None else len(self.group_edges) - 1

    def cells_in(self, n_bytes: int) -> int:
        return int(n_bytes / max(self.row_bytes, 1.0))


def choose_block(cost: ReadCost, window: int | None = None) -> int:
    """Return the shortest run of rows that reads fast."""
    if (edges := followed_groups(cost)) is not None:
        if cost.decodes_whole_groups:
            return _whole_group_block(edges, window or cost.cells_in(_GROUPED_WINDOW_BYTES))
        return _choose_group_block(cost, edges, window)
    if cost.chunk_rows > 0:
        # A run also decodes parts of the chunks at its ends, so it should span a few.
        wanted = max(16, int(3 * cost.chunk_rows))
    elif cost.on_disk and cost.cells > cost.cells_in(_CACHEABLE_BYTES):
        wanted = _PLAIN_FILE_BLOCK
    else:
        return 1
    room = window or cost.cells_in(_LARGEST_WINDOW_BYTES)
    block = max(1, min(wanted, room // _FEWEST_BLOCKS, cost.cells // _BLOCKS_IN_SMALL_DATA))
    return 1 << (block.bit_length() - 1)


def followed_groups(cost: ReadCost) -> Rows | None:
    """Return the edges of the row groups, if the blocks of a shuffle are to follow them."""
    return cost.group_edges if cost.n_groups >= _FEWEST_GROUPS else None


def _choose_group_block(cost: ReadCost, edges: Rows, window: int | None) -> int:
    # The size of the group that the middle cell is in, were they sorted: files end in short groups.
    sizes = np.sort(np.diff(edges))
    group = int(sizes[sizes.cumsum().searchsorted(cost.cells / 2)])
    room = window or cost.cells_in(_GROUPED_WINDOW_BYTES)
    # Data that fits in one window is decoded once whatever the block, and short ones mix each rank's share.
    if cost.cells > room >= _FEWEST_WHOLE_GROUPS * group and group > 1:
        return group
    if cost.cells > room and cost.restart_rows:  # Each block is paid for, so the largest window is worth it.
        return max(min(group, room // MOST_LANES), min(2, room))
    room = window or max(cost.cells_in(_USUAL_WINDOW_BYTES), cost.cells if cost.cells <= room else 0)
    return max(min(group, room // MOST_LANES, cost.cells // _BLOCKS_IN_SMALL_DATA), min(2, room))


def choose_window(cost: ReadCost, block: int) -> int:
    """Return the number of cells to read, and for blocks to mix, at a time."""
    usual = cost.cells_in(_USUAL_WINDOW_BYTES)
    if block == 1:
        return max(1, min(usual, _UNMIXED_WINDOW))
    if cost.n_groups:
        room = cost.cells_in(_GROUPED_WINDOW_BYTES)
        if cost.decodes_whole_groups and (edges := followed_groups(cost)) is not None:
            return _whole_group_window(edges, room, block)
        if cost.cells <= room or followed_groups(cost) is None:
            # A window holds whole batches, so one of just the cells' number would leave a few for a second.
            return max(min(room, 2 * cost.cells), block)
        return block * max(min(max(usual // block, MOST_LANES), _MOST_BLOCKS, room // block), 1)
    return block * min(max(usual // block, _FEWEST_BLOCKS), _MOST_BLOCKS)


def choose_stored_window(cost: ReadCost) -> int:
    """Return the number of cells to read at a time in stored order, where a few chunks' worth is enough."""
    if cost.n_groups:
        wanted = max(4096, _STORED_GROUPS * cost.cells // cost.n_groups)
        return max(1, min(wanted, cost.cells_in(_LARGEST_WINDOW_BYTES)))
    return max(1, min(max(4096, int(4 * cost.chunk_rows)), cost.cells_in(_USUAL_WINDOW_BYTES)))


# How often the default shuffle may decode a group in an epoch, for the sake of mixing more of them.
MOST_DECODES = 4
# Groups so large that a window would mix fewer than this are decoded more often still.
_FEWEST_LANES = 16
# Data that fits in one window is cut into this many blocks, which mix each rank's share.
_BLOCKS_IN_ONE_WINDOW = 1024


def usual_size(edges: Rows) -> int:
    """Return the mean size of a cell's group."""
    sizes = np.diff(edges).astype(np.float64)
    return int(np.ceil((sizes**2).sum() / max(sizes.sum(), 1)))


def _whole_group_block(edges: Rows, room: int) -> int:
    """Return the block for a window of at most `room` cells."""
    cells, group = int(edges[-1]), usual_size(edges)
    if cells <= min(room, MOST_LANES * group):
        block = cells // _BLOCKS_IN_ONE_WINDOW
    else:
        block = min(max(room // MOST_LANES, -(-group // MOST_DECODES)), group, room // _FEWEST_LANES)
    return max(block, min(2, room))


def _whole_group_window(edges: Rows, room: int, block: int) -> int:
    """Return a window that does not grow with the number of groups."""
    cells, enough = int(edges[-1]), min(room, MOST_LANES * max(usual_size(edges), block))
    # A window holds whole batches, so one of just the cells' number would leave a few for a second.
    return max(2 * cells if cells <= enough else enough, block)


def is_scattered(order: Order, edges: Rows, *, is_sorted: bool, has_groups: bool) -> bool:
    """Return whether an epoch in this order would decode each group more often than the default does."""
    n_groups = len(edges) - 1
    if has_groups or (order.kind == "stored" and not is_sorted):
        visited = n_groups
    elif order.kind == "stored":
        return False
    else:
        lanes = n_groups if order.group_edges is None else MOST_LANES
        visited = min(max(order.window // order.block, 1), lanes, n_groups)
    # The margin is for the rounding of blocks.
    return visited * usual_size(edges) > 1.5 * MOST_DECODES * order.window
