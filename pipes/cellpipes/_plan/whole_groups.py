"""Blocks and windows for row groups that are decoded whole for any of their rows, as CSC files are.

A window of fixed size can take all of a few groups, or a part of each of many, which are then decoded again
for their other parts. The first is faster, and the second mixes better.
"""

import numpy as np

from cellpipes._plan.order import Order
from cellpipes._plan.row_groups import MOST_LANES
from cellpipes._types import Rows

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


def choose_block(edges: Rows, room: int) -> int:
    """Return the block for a window of at most `room` cells."""
    cells, group = int(edges[-1]), usual_size(edges)
    if cells <= min(room, MOST_LANES * group):
        block = cells // _BLOCKS_IN_ONE_WINDOW
    else:
        block = min(max(room // MOST_LANES, -(-group // MOST_DECODES)), group, room // _FEWEST_LANES)
    return max(block, min(2, room))


def choose_window(edges: Rows, room: int, block: int) -> int:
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
