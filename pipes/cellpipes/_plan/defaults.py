"""What `block="auto"` and `window="auto"` choose. They look at the data, never at the machine."""

import numpy as np

from cellpipes._plan.order import MOST_LANES
from cellpipes._plan.profile import Access, ReadProfile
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
# How often an epoch may decode a group that is decoded whole, for the sake of mixing more of them.
_MOST_DECODES = 4
# Groups so large that a window would mix fewer than this are decoded more often still.
_FEWEST_LANES = 16


def followed_groups(profile: ReadProfile) -> Rows | None:
    """Return the edges of the row groups, if the blocks of a shuffle are to follow them."""
    return profile.group_edges if profile.n_groups >= _FEWEST_GROUPS else None


def choose_block(profile: ReadProfile, window: int | None = None) -> int:
    """Return the shortest run of rows that reads fast."""
    if (edges := followed_groups(profile)) is not None:
        if profile.access is Access.IN_WHOLE_GROUPS:
            return _whole_group_block(edges, window or profile.rows_in(_GROUPED_WINDOW_BYTES))
        return _group_block(profile, edges, window)
    if profile.access is not Access.BY_ROW:
        # A run also decodes parts of the chunks at its ends, so it should span a few.
        wanted = max(16, int(3 * profile.chunk_rows))
    elif not profile.in_memory and profile.n_rows > profile.rows_in(_CACHEABLE_BYTES):
        wanted = _PLAIN_FILE_BLOCK
    else:
        return 1
    room = window or profile.rows_in(_LARGEST_WINDOW_BYTES)
    block = max(1, min(wanted, room // _FEWEST_BLOCKS, profile.n_rows // _BLOCKS_IN_SMALL_DATA))
    return 1 << (block.bit_length() - 1)


def _group_block(profile: ReadProfile, edges: Rows, window: int | None) -> int:
    # The size of the group that the middle cell is in, were they sorted: files end in short groups.
    cells, sizes = profile.n_rows, np.sort(np.diff(edges))
    group = int(sizes[sizes.cumsum().searchsorted(cells / 2)])
    room = window or profile.rows_in(_GROUPED_WINDOW_BYTES)
    # Data that fits in one window is decoded once whatever the block, and short ones mix each rank's share.
    if cells > room >= _FEWEST_WHOLE_GROUPS * group and group > 1:
        return group
    if cells > room and profile.restart_rows:  # Each block is paid for, so the largest window is worth it.
        return max(min(group, room // MOST_LANES), min(2, room))
    room = window or max(profile.rows_in(_USUAL_WINDOW_BYTES), cells if cells <= room else 0)
    return max(min(group, room // MOST_LANES, cells // _BLOCKS_IN_SMALL_DATA), min(2, room))


def _whole_group_block(edges: Rows, room: int) -> int:
    """A window can take all of a few groups, which is faster, or a part of many, which mixes better."""
    cells, group = int(edges[-1]), _usual_size(edges)
    if cells <= min(room, MOST_LANES * group):
        block = cells // _BLOCKS_IN_SMALL_DATA
    else:
        block = min(max(room // MOST_LANES, -(-group // _MOST_DECODES)), group, room // _FEWEST_LANES)
    return max(block, min(2, room))


def _usual_size(edges: Rows) -> int:
    """Return the mean size of a cell's group."""
    sizes = np.diff(edges).astype(np.float64)
    return int(np.ceil((sizes**2).sum() / max(sizes.sum(), 1)))


def choose_window(profile: ReadProfile, block: int) -> int:
    """Return the number of cells to read, and for blocks to mix, at a time."""
    usual = profile.rows_in(_USUAL_WINDOW_BYTES)
    if block == 1:
        return max(1, min(usual, _UNMIXED_WINDOW))
    if not profile.n_groups:
        return block * min(max(usual // block, _FEWEST_BLOCKS), _MOST_BLOCKS)
    cells, room, edges = profile.n_rows, profile.rows_in(_GROUPED_WINDOW_BYTES), followed_groups(profile)
    # A window holds whole batches, so one of just the cells' number would leave a few for a second.
    if edges is not None and profile.access is Access.IN_WHOLE_GROUPS:
        enough = min(room, MOST_LANES * max(_usual_size(edges), block))
        return max(2 * cells if cells <= enough else enough, block)
    if edges is None or cells <= room:
        return max(min(room, 2 * cells), block)
    return block * max(min(max(usual // block, MOST_LANES), _MOST_BLOCKS, room // block), 1)


def choose_stored_window(profile: ReadProfile) -> int:
    """Return the number of cells to read at a time in stored order, where a few chunks' worth is enough."""
    if profile.n_groups:
        wanted = max(4096, _STORED_GROUPS * profile.n_rows // profile.n_groups)
        return max(1, min(wanted, profile.rows_in(_LARGEST_WINDOW_BYTES)))
    return max(1, min(max(4096, int(4 * profile.chunk_rows)), profile.rows_in(_USUAL_WINDOW_BYTES)))
