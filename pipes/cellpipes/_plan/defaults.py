"""What `block="auto"` and `window="auto"` choose. They look at the data, never at the machine."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class ReadCost:
    """What reading a selection costs, over all its matrices."""

    cells: int
    row_bytes: float = 0.0
    # Rows in a unit that is decoded whole, or 0 if single rows are cheap.
    chunk_rows: float = 0.0
    on_disk: bool = False

    def cells_in(self, n_bytes: int) -> int:
        return int(n_bytes / max(self.row_bytes, 1.0))


def choose_block(cost: ReadCost, window: int | None = None) -> int:
    """Return the shortest run of rows that reads fast."""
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


def choose_window(cost: ReadCost, block: int) -> int:
    """Return the number of cells to read, and for blocks to mix, at a time."""
    usual = cost.cells_in(_USUAL_WINDOW_BYTES)
    if block == 1:
        return max(1, min(usual, _UNMIXED_WINDOW))
    return block * min(max(usual // block, _FEWEST_BLOCKS), _MOST_BLOCKS)


def choose_stored_window(cost: ReadCost) -> int:
    """Return the number of cells to read at a time in stored order, where a few chunks' worth is enough."""
    return max(1, min(max(4096, int(4 * cost.chunk_rows)), cost.cells_in(_USUAL_WINDOW_BYTES)))
