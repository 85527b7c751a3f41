"""The one description of how storage is read, and the sizes of blocks, windows and parts that follow from it.

These look at the data and never at the machine, since `block="auto"` and `window="auto"` decide the order.
"""

import enum
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from cellpipes._errors import warn
from cellpipes._plan.order import MOST_LANES
from cellpipes._runtime import kept
from cellpipes._types import Array, Rows

# The `restart_rows` of groups in which any row costs as much as all of them.
WHOLE_GROUP = math.inf

# Large enough that the calls for a part cost little, and small enough to hold one for each thread.
_PART_BYTES = 8 << 20
# A chunk at a part's edge is decoded twice.
_LEAST_CHUNKS_IN_PART = 8
# A row group is read in steps of this size, as it may take gigabytes.
_STEP_BYTES = 32 << 20
# Where every step decodes the whole group again, they are fewer.
_WHOLE_STEP_BYTES = 512 << 20
# The default shuffle decodes under twice what it delivers, or up to about four times as much of whole groups.
_WASTEFUL_RATIO, _WASTEFUL_RATIO_OF_WHOLE = 5, 10
# Waste is mentioned from half the matrix on, but always from the larger size and never below the smaller.
_LEAST_WASTE_BYTES, _AMPLE_WASTE_BYTES = 1 << 20, 64 << 20

# Up to this size, a plain file is expected to stay in the page cache.
_CACHEABLE_BYTES = 8 << 30
# Past it, rows come from the disk, and a run of this many shares the cost of a seek.
_PLAIN_FILE_BLOCK = 32
# From this decoded size on, a cache folder is shuffled in blocks. Its counts then take `_CACHEABLE_BYTES`.
_LARGE_FOLDER_BYTES = 4 * _CACHEABLE_BYTES
# The most decoded bytes of such a block. A disk reads runs of 64 KB, packed, nearly as fast as a whole file.
_FOLDER_BLOCK_BYTES = 384 << 10
# Its window has this many blocks. A batch of 256 then mixes to 98% even if each block has a label of its own.
_FOLDER_BLOCKS = 2048
# Decoded bytes of a window. A loader holds two: one that it serves, and one that it reads.
_USUAL_WINDOW_BYTES = 256 << 20
_LARGEST_WINDOW_BYTES = 512 << 20
# Blocks in a window. A batch of 256 mixes well if each of its cells can come from another block.
_FEWEST_BLOCKS, _MOST_BLOCKS = 256, 1024
# Blocks in the first window of a remote file. Each takes up to five requests, and they mix 10 labels to 96%.
_FIRST_BLOCKS = 24
# Its full windows make up for that one. With this many blocks, the epoch still mixes 200 labels to 98%.
_FEWEST_LATER_BLOCKS = 384
# Small data gets shorter blocks, so that it has at least this many to shuffle.
_BLOCKS_IN_SMALL_DATA = 1024
# With blocks of one row, a window mixes nothing, and only lets rows be read in sorted order.
_UNMIXED_WINDOW = 16384
# The most that a window of whole row groups takes. It holds 128 groups of 1,000 cells with 1,500 values each.
GROUPED_WINDOW_BYTES = 3 << 29
# With room for fewer whole row groups than this, a window takes a part of each of many.
_FEWEST_WHOLE_GROUPS = 64
# Fewer row groups than this mix badly if each is read from front to back, so all are read for every window.
_FEWEST_GROUPS = 12
# Row groups that are read at a time in stored order. Each keeps one thread busy.
_STORED_GROUPS = 16
# Groups that are decoded whole are files, and often have one label each. This many mix 14 labels to 98%,
# in any order of the files and however their sizes vary.
_WHOLE_GROUP_LANES = 176
# How often an epoch may decode such a group, for the sake of mixing more of them.
_MOST_DECODES = 4
# Groups so large that a window would mix fewer than this are decoded more often still.
_FEWEST_LANES = 16


class Access(enum.Enum):
    # A single row is cheap to read: from memory, an uncompressed file or a cache.
    BY_ROW = enum.auto()
    # Chunks of rows are decoded or fetched whole, as from compressed and remote files.
    IN_CHUNKS = enum.auto()
    # Each group of rows is decoded from front to back, as in parquet.
    IN_GROUPS = enum.auto()
    # Each group is decoded whole for any of its rows, as a CSC file is.
    IN_WHOLE_GROUPS = enum.auto()


@dataclass(frozen=True, eq=False)
class ReadProfile:
    """How some rows are read: its `access`, and the sizes that go with that."""

    n_rows: int
    # Mean bytes of a decoded row.
    row_bytes: float
    # Mean rows in a chunk or a group. Above 0, a loader reads a window of many batches at a time.
    chunk_rows: float = 0.0
    # Every group's first row, then the number of rows. No group is empty, and the rows are in stored order.
    group_edges: Rows | None = field(default=None, repr=False)
    # Rows that a read of part of a group decodes in vain; 0 if it goes on where the last one stopped.
    restart_rows: float = 0.0
    in_memory: bool = False
    is_cached: bool = False
    # The share of its decoded bytes that a row takes in a large window.
    held_share: float = 1.0

    @property
    def access(self) -> Access:
        if self.group_edges is None:
            return Access.IN_CHUNKS if self.chunk_rows else Access.BY_ROW
        return Access.IN_WHOLE_GROUPS if self.restart_rows == WHOLE_GROUP else Access.IN_GROUPS

    @property
    def n_groups(self) -> int:
        return 0 if self.group_edges is None else len(self.group_edges) - 1

    @property
    def n_bytes(self) -> float:
        return self.n_rows * self.row_bytes

    def rows_in(self, n_bytes: int) -> int:
        return int(n_bytes / max(self.row_bytes, 1.0))

    def as_cached(self) -> Self:
        """A cache's rows are small and whole, so all but very large folders shuffle as memory does."""
        return replace(self, in_memory=self.in_memory or self.n_bytes < _LARGE_FOLDER_BYTES, is_cached=True)

    def of_rows(self, rows: Array | None) -> Self:
        """Return the profile of some rows, counted in stored order. None stands for all."""
        if rows is None:
            return self
        edges = self.group_edges
        if edges is not None:
            edges = np.unique(np.sort(rows).searchsorted(edges.astype(rows.dtype)))
        return replace(self, n_rows=len(rows), group_edges=edges)

    def divide(self, keys: Rows) -> list[slice]:
        """Cut rows, given by their sorted `read_order`, into parts for threads. Few parts share a chunk."""
        if self.group_edges is not None:
            # Whole groups, and a large one by itself.
            together = max(int(_PART_BYTES / max(self.chunk_rows * self.row_bytes, 1.0)), 1)
            starts = np.unique(keys.searchsorted(self.group_edges))[:-1:together].tolist()
        else:
            length = max(self.rows_in(_PART_BYTES), int(_LEAST_CHUNKS_IN_PART * self.chunk_rows), 4)
            starts = [0]
            while len(keys) - starts[-1] > length * 3 // 2:
                first = starts[-1] + length * 3 // 4  # Cut at the widest gap near the length.
                starts.append(first + 1 + int(np.argmax(np.diff(keys[first : first + length // 2 + 1]))))
        return [slice(start, stop) for start, stop in itertools.pairwise([*starts, len(keys)])]

    def in_steps(self, n_rows: int) -> list[slice]:
        """Cut one part into reads that take little memory, to be made one after another."""
        if self.group_edges is None:
            return [slice(0, n_rows)]
        step_bytes = _WHOLE_STEP_BYTES if self.access is Access.IN_WHOLE_GROUPS else _STEP_BYTES
        n_steps = min(max(round(n_rows * self.row_bytes / step_bytes), 1), max(n_rows, 1))
        return [slice(n_rows * step // n_steps, n_rows * (step + 1) // n_steps) for step in range(n_steps)]


def side_by_side(profiles: Sequence[ReadProfile], n_rows: int) -> ReadProfile:
    """Return the profile of matrices that are read together. The heaviest of the chunked ones decides it."""
    chunked = [each for each in profiles if each.chunk_rows]
    heaviest = max(chunked, key=lambda each: each.row_bytes, default=ReadProfile(n_rows, 0.0))
    row_bytes = sum(each.row_bytes for each in profiles)
    return replace(heaviest, row_bytes=row_bytes, in_memory=all(each.in_memory for each in profiles))


def followed_groups(profile: ReadProfile) -> Rows | None:
    """Return the edges of the row groups, if the blocks of a shuffle are to follow them."""
    return profile.group_edges if profile.n_groups >= _FEWEST_GROUPS else None


def choose_lanes(profile: ReadProfile) -> int:
    """Return how many row groups a shuffle reads side by side."""
    return _WHOLE_GROUP_LANES if profile.access is Access.IN_WHOLE_GROUPS else MOST_LANES


def _grouped_room(profile: ReadProfile) -> int:
    return profile.rows_in(int(GROUPED_WINDOW_BYTES / profile.held_share))


def choose_block(profile: ReadProfile, window: int | None = None) -> int:
    """Return the shortest run of rows that reads fast."""
    if (edges := followed_groups(profile)) is not None:
        if profile.access is Access.IN_WHOLE_GROUPS:
            return _whole_group_block(edges, window or _grouped_room(profile))
        return _group_block(profile, edges, window)
    if profile.access is not Access.BY_ROW:
        # A run also decodes parts of the chunks at its ends, so it should span a few.
        wanted = max(16, int(3 * profile.chunk_rows))
    elif profile.is_cached and not profile.in_memory:
        wanted = profile.rows_in(_FOLDER_BLOCK_BYTES)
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
    room = window or profile.rows_in(GROUPED_WINDOW_BYTES)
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
    if cells <= min(room, _WHOLE_GROUP_LANES * group):
        block = cells // _BLOCKS_IN_SMALL_DATA
    else:
        block = max(room // _WHOLE_GROUP_LANES, -(-group // _MOST_DECODES))
        block = min(block, group, room // _FEWEST_LANES)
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
    if profile.is_cached and not profile.in_memory:
        fitting = profile.rows_in(_FOLDER_BLOCKS * _FOLDER_BLOCK_BYTES) // block
        return block * min(max(fitting, _FEWEST_BLOCKS), _FOLDER_BLOCKS)
    if not profile.n_groups:
        return block * min(max(usual // block, _FEWEST_BLOCKS), _MOST_BLOCKS)
    cells, room, edges = profile.n_rows, _grouped_room(profile), followed_groups(profile)
    # A window holds whole batches, so one of just the cells' number would leave a few for a second.
    if edges is not None and profile.access is Access.IN_WHOLE_GROUPS:
        enough = min(room, _WHOLE_GROUP_LANES * max(_usual_size(edges), block))
        return max(2 * cells if cells <= enough else enough, block)
    if edges is None or cells <= room:
        return max(min(room, 2 * cells), block)
    return block * max(min(max(usual // block, MOST_LANES), _MOST_BLOCKS, room // block), 1)


def choose_remote_windows(profile: ReadProfile, block: int) -> tuple[int, int]:
    """Return the cells in a window of remote data, and in a small first one, or 0 if that spares little."""
    window = choose_window(profile, block)
    is_fetched = block > 1 and profile.access is Access.IN_CHUNKS and not profile.is_cached
    # Where a window needs all of the chunks, each further window would fetch them again.
    if not is_fetched or profile.n_rows <= profile.chunk_rows * (window // block):
        return window, 0
    return max(window, _FEWEST_LATER_BLOCKS * block), _FIRST_BLOCKS * block


def choose_stored_window(profile: ReadProfile) -> int:
    """Return the number of cells to read at a time in stored order, where a few chunks' worth is enough."""
    if profile.n_groups:
        wanted = max(4096, _STORED_GROUPS * profile.n_rows // profile.n_groups)
        return max(1, min(wanted, profile.rows_in(_LARGEST_WINDOW_BYTES)))
    return max(1, min(max(4096, int(4 * profile.chunk_rows)), profile.rows_in(_USUAL_WINDOW_BYTES)))


class WasteWatch:
    """Warns, once, when reads have decoded many times the bytes that they delivered."""

    def __init__(self) -> None:
        self._decoded = self._delivered = 0.0
        self._has_warned = False
        # By matrix: the row up to which each row group has been read, or -1.
        self._reached: dict[str, Rows] = {}

    def watches(self, profile: ReadProfile) -> bool:
        is_kept = profile.restart_rows == WHOLE_GROUP and profile.n_bytes <= kept.LARGEST
        return profile.chunk_rows > 1 and not is_kept and not self._has_warned

    def add(self, name: str, profile: ReadProfile, keys: Rows) -> None:
        """Count one read of some rows of the matrix `name`, given by their `read_order`."""
        self._decoded += self._rows_decoded(name, profile, np.sort(keys)) * profile.row_bytes
        self._delivered += len(keys) * profile.row_bytes
        enough = np.clip(profile.n_bytes / 2, _LEAST_WASTE_BYTES, _AMPLE_WASTE_BYTES)
        ratio = _WASTEFUL_RATIO_OF_WHOLE if profile.restart_rows == WHOLE_GROUP else _WASTEFUL_RATIO
        if self._decoded >= max(enough, ratio * self._delivered):
            self._has_warned = True
            warn(
                f"Reading these cells decodes about {self._decoded / self._delivered:,.0f} times the bytes "
                f"that it delivers, because {name} is stored in chunks of about {profile.chunk_rows:,.0f} "
                "rows. If you read them more than once, call .cache() on them, before any .shuffle() or "
                ".sample()."
            )

    def _rows_decoded(self, name: str, profile: ReadProfile, keys: Rows) -> float:
        edges, restarts = profile.group_edges, 0 < profile.restart_rows < WHOLE_GROUP
        if edges is None or restarts:
            chunk_rows = profile.restart_rows if restarts else profile.chunk_rows
            # A row brings in a chunk of its own, unless the row before it has brought in part of that.
            return float(min(chunk_rows + np.minimum(np.diff(keys), chunk_rows).sum(), profile.n_rows))
        bounds = keys.searchsorted(edges)
        groups = np.flatnonzero(np.diff(bounds))
        if profile.access is Access.IN_WHOLE_GROUPS:
            return float(np.diff(edges)[groups].sum())
        firsts, ends = keys[bounds[groups]], keys[bounds[groups + 1] - 1] + 1
        reached = self._reached.setdefault(f"{name} {len(edges)}", np.full(len(edges), -1))
        # A group goes on from where it was left, or else starts again. The first way into it is not counted,
        # since a shuffle that then reads on wastes nothing more.
        before = reached[groups]
        starts = np.select([before < 0, before <= firsts], [firsts, before], edges[groups])
        reached[groups] = ends
        return float((ends - starts).sum())
