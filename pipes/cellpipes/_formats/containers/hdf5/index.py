"""A dataset's index of chunks, of any of HDF5's kinds, as a tree of blocks.

Each kind has functions that parse a block's bytes into the chunks and the further blocks that it lists. The
caller reads the blocks: all of a local index, and of a remote one only those that lead to wanted chunks.
"""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from cellpipes._formats.containers.hdf5 import kernels, walker
from cellpipes._formats.containers.hdf5.walker import NODE_HEAD, NOWHERE, UNSUPPORTED, Layout, Walker, require
from cellpipes._matrix.arrays import Header
from cellpipes._types import Bytes, Numbers

# The table of this many chunks takes 1.5 GiB.
MOST_CHUNKS = 1 << 26
_NO_CHUNKS = np.empty((0, 4), np.int64)
# What a node of a version 1 B-tree has room for by default.
_USUAL_ENTRIES = 64
# Blocks of the newer kinds start with a signature, a version and a type, and end in a checksum. Those of an
# array also have the address of its header.
_HEAD, _ARRAY_HEAD, _CHECKSUM, _ADDRESS = 6, 14, walker.CHECKSUM_BYTES, 8
_FIXED = struct.Struct("<BBqq")
_EXTENSIBLE = struct.Struct("<6B48xq")

# Rows of (number, address, stored size, filter mask), and further blocks. Any other chunk is unwritten.
_Contents: TypeAlias = tuple[Numbers, Sequence["Block"]]


class Block(NamedTuple):
    """The `size` bytes at `address`, which tell of the chunks `first:stop` in row-major order."""

    first: int
    stop: int
    address: int
    size: int
    # It must be picklable.
    parse: Callable[["Block", bytes], _Contents]


class ChunkIndex:
    """It fills in a table with three rows: each chunk's position (0 if unwritten), size and filter mask.

    `most_columns` is the width to which a matrix may grow, or None for any.
    """

    def __init__(
        self, file: Walker, header: Header, layout: Layout, is_filtered: bool, most_columns: int | None
    ) -> None:
        self.header, self.base, self._room = header, file.base, file.size
        self._plain_size = 0 if is_filtered else header.chunk_bytes
        kind, (down, self._across) = layout.index_kind, (*header.grid, 1)[:2]
        across = self._across
        if kind in (walker.IMPLICIT, walker.FIXED_ARRAY, walker.EXTENSIBLE_ARRAY) and len(header.shape) == 2:
            # These number the chunks as if the matrix were that wide, or by column if it has no limit.
            require(most_columns is not None)
            across = -(-(most_columns or 0) // header.chunks[1])
        require(down * across <= MOST_CHUNKS)
        self._grid, self._tree = (down, across), None
        if kind == walker.BTREE:
            height, width = (*header.chunks, 1)[:2]
            self._tree = _BTree(len(header.shape) + 3, height, width, across)
            size, parse = self._tree.node_size(_USUAL_ENTRIES), partial(self._tree.parse, None)
        elif kind in _ROOTS:
            fields, parse_root = _ROOTS[kind]
            size, parse = _HEAD + fields.size + _CHECKSUM, partial(parse_root, header)
        else:
            chunk_size = header.chunk_bytes if layout.size is None else layout.size
            size, parse = 0, partial(_parse_run, chunk_size, layout.mask)
        self.root = Block(0, down * across, layout.address, size, parse)
        # Whether there are blocks to read, which number the chunks as the header does.
        self.can_be_read_in_part = size > 0 and layout.address != NOWHERE and across == self._across

    def read_whole(self, file: Walker) -> Numbers:
        root, table = self.root, np.zeros((3, self.root.stop), np.int64)
        if self._tree:  # All of its leaves as one block, which is quicker for the files of a long list.
            root = Block(0, root.stop, root.address, 0, partial(self._tree.parse_leaves, file))
        blocks = [root] if root.stop and root.address != NOWHERE else []
        for block in blocks:
            stored = file.read(block.address, self.size_of(block)) if block.size else b""
            blocks += self.enter(block, stored, table)
        if self._grid[1] == self._across:
            return table
        return np.ascontiguousarray(table.reshape(3, *self._grid)[:, :, : self._across]).reshape(3, -1)

    def size_of(self, block: Block) -> int:
        """Return how much to read. A node's size is a guess, which may reach past the end of the file."""
        if not 0 < block.address < self._room or not 0 <= block.size <= kernels.MOST_BYTES:
            raise self._corrupt(block, "it is not within the file, which may be truncated.")
        return min(block.size, self._room - block.address)

    def enter(self, block: Block, stored: bytes, table: Numbers) -> Sequence[Block]:
        """Put the chunks that a block lists into the table, and return the blocks that it leads to."""
        first, stop = block[:2]
        try:
            chunks, children = block.parse(block, stored)
        except UNSUPPORTED as error:
            raise self._corrupt(block, str(error)) from error
        if not kernels.enter_chunks(chunks, first, stop, self.base, self._room, self._plain_size, table):
            raise self._corrupt(block, "a chunk is out of order, of a wrong size, or beyond the file's end.")
        if children and not all(first <= child.first < child.stop <= stop for child in children):
            raise self._corrupt(block, "its entries are out of order.")
        return children

    def _corrupt(self, block: Block, fault: str) -> ValueError:
        return ValueError(
            f"The index of chunks of {self.header.name} is corrupt at byte {block.address:,}: {fault}"
        )


def _parse_run(size: int, mask: int, block: Block, _: bytes) -> _Contents:
    """List chunks of one size that follow each other, and so need no index."""
    return np.arange(block.stop)[:, None] * (1, size, 0, 0) + (0, block.address, size, mask), ()


class _BTree(NamedTuple):
    """The version 1 B-tree: the index of every chunked dataset, unless a writer asks for a newer format."""

    entry_words: int
    # Of a chunk.
    height: int
    width: int
    across: int

    def node_size(self, n_entries: int) -> int:
        return NODE_HEAD + 8 * self.entry_words * n_entries

    def _chunks(self, stored: bytes, *, is_leaf: bool) -> Numbers:
        entries = np.frombuffer(stored, "<i8").reshape(-1, self.entry_words)
        return kernels.number_chunks(entries, self.height, self.width, self.across, is_leaf)

    def parse_leaves(self, file: Walker, root: Block, _: bytes) -> _Contents:
        entries = file.leaves(root.address, walker.CHUNK_NODE, 8 * self.entry_words)
        return self._chunks(entries, is_leaf=True), ()

    def parse(self, expected_level: int | None, node: Block, stored: bytes) -> _Contents:
        level, count = walker.node_head(stored, walker.CHUNK_NODE, expected_level)
        if self.node_size(count) > node.size:
            return _NO_CHUNKS, [node._replace(size=self.node_size(count))]
        require(len(stored) >= self.node_size(count), "the file ends within a node.")
        chunks = self._chunks(stored[NODE_HEAD : self.node_size(count)], is_leaf=level == 0)
        if level == 0:
            return chunks, ()
        # An entry's corner is where its child's range starts.
        numbers, addresses = chunks.T[:2].tolist()
        ranges = zip([node.first, *numbers[1:]], [*numbers[1:], node.stop], addresses, strict=True)
        size, parse = self.node_size(_USUAL_ENTRIES), partial(self.parse, level - 1)
        return _NO_CHUNKS, [Block(first, stop, address, size, parse) for first, stop, address in ranges]


# The kinds that `libver="latest"` gives: a fixed array, an extensible one if one axis has no limit, and a
# version 2 B-tree if two have none.


def _body(stored: bytes, signature: bytes, head: int) -> Bytes:
    """Return what lies between a block's head and its checksum."""
    return np.frombuffer(walker.checked(stored, signature), np.uint8)[head:]


def _integers(columns: Bytes) -> Numbers:
    padded = np.zeros((len(columns), 8), np.uint8)
    padded[:, : columns.shape[1]] = columns
    return padded.view("<i8")[:, 0]


def _listed(numbers: Numbers, entries: Bytes, chunk_bytes: int) -> Numbers:
    """Read rows that hold a chunk's address, and then its stored size and filter mask if it is filtered."""
    addresses = _integers(entries[:, :_ADDRESS])
    sizes, masks = np.full(len(entries), chunk_bytes), np.zeros(len(entries), np.int64)
    if entries.shape[1] > _ADDRESS:
        sizes, masks = _integers(entries[:, _ADDRESS:-4]), _integers(entries[:, -4:])
    return np.stack([numbers, addresses, sizes, masks], axis=1).compress(addresses != NOWHERE, axis=0)


def _within(block: Block, children: Iterable[Block]) -> list[Block]:
    """Leave out what is unwritten, and the room that an array has for chunks beyond the dataset's end."""
    used = (each for each in children if each.address != NOWHERE and each.first < block.stop)
    return [each._replace(stop=min(each.stop, block.stop)) for each in used]


class _Array(NamedTuple):
    """How a fixed or extensible array stores its entries."""

    entry_size: int
    in_page: int
    chunk_bytes: int

    def chunks(self, block: Block, stored: Bytes) -> Numbers:
        entries = stored.reshape(-1, self.entry_size)[: block.stop - block.first]
        return _listed(block.first + np.arange(len(entries)), entries, self.chunk_bytes)

    def block(self, first: int, count: int, address: int, signature: bytes = b"", head: int = 0) -> Block:
        """Return the block, or by default the page, that lists `count` chunks after `head` bytes."""
        size = head + count * self.entry_size + _CHECKSUM
        return Block(first, first + count, address, size, partial(self._parse, signature, head))

    def _parse(self, signature: bytes, head: int, block: Block, stored: bytes) -> _Contents:
        return self.chunks(block, _body(stored, signature, head)), ()

    def pages(self, first: int, count: int, address: int, are_written: Bytes) -> Iterator[Block]:
        """Return the pages, from `address` on, of a block that lists too many chunks for one."""
        for page, start in enumerate(range(0, count, self.in_page)):
            if are_written[page]:
                at = address + start * self.entry_size + page * _CHECKSUM
                yield self.block(first + start, min(self.in_page, count - start), at)


def _parse_fixed(header: Header, block: Block, stored: bytes) -> _Contents:
    entry_size, page_bits, count, address = _FIXED.unpack(_body(stored, b"FAHD\0", _HEAD).data)
    array = _Array(entry_size, 1 << page_bits, header.chunk_bytes)
    if count <= array.in_page:
        return _NO_CHUNKS, _within(block, [array.block(0, count, address, b"FADB\0", _ARRAY_HEAD)])
    size = _ARRAY_HEAD + -(-count // (8 * array.in_page)) + _CHECKSUM  # It has a bit for each page.
    return _NO_CHUNKS, _within(block, [Block(0, count, address, size, partial(_parse_paged, array, count))])


def _parse_paged(array: _Array, count: int, block: Block, stored: bytes) -> _Contents:
    are_written = np.unpackbits(_body(stored, b"FADB\0", _ARRAY_HEAD))
    return _NO_CHUNKS, _within(block, array.pages(0, count, block.address + block.size, are_written))


class _Group(NamedTuple):
    """An extensible array's data blocks of one size. From group to group, size and number double in turn."""

    array: _Array
    # Of data and secondary blocks, whose head also holds their offset in the array.
    head: int
    first: int
    n_blocks: int
    in_block: int

    @property
    def n_pages(self) -> int:
        return self.in_block // self.array.in_page if self.in_block > self.array.in_page else 0

    def secondary_block(self, address: int) -> Block:
        size = self.head + (-(-self.n_pages // 8) + _ADDRESS) * self.n_blocks + _CHECKSUM
        return Block(self.first, self.first + self.n_blocks * self.in_block, address, size, self._parse)

    def _parse(self, block: Block, stored: bytes) -> _Contents:
        bitmap, addresses = np.split(_body(stored, b"EASB\0", self.head), [-_ADDRESS * self.n_blocks])
        blocks = self.data_blocks(np.frombuffer(addresses, "<i8").tolist(), np.unpackbits(bitmap))
        return _NO_CHUNKS, _within(block, blocks)

    def data_blocks(self, addresses: Iterable[int], are_written: Bytes) -> Iterator[Block]:
        for number, address in enumerate(itertools.islice(addresses, self.n_blocks)):
            first = self.first + number * self.in_block
            if not self.n_pages:
                yield self.array.block(first, self.in_block, address, b"EADB\0", self.head)
            elif address != NOWHERE:
                start = address + self.head + _CHECKSUM
                yield from self.array.pages(first, self.in_block, start, are_written[number * self.n_pages :])


def _parse_extensible(header: Header, block: Block, stored: bytes) -> _Contents:
    fields = _EXTENSIBLE.unpack(_body(stored, b"EAHD\0", _HEAD).data)
    entry_size, bits, n_own_chunks, least_in_block, least_blocks, page_bits, address = fields
    array, head = _Array(entry_size, 1 << page_bits, header.chunk_bytes), _ARRAY_HEAD + -(-bits // 8)
    groups, first = [], n_own_chunks
    for number in range(bits - least_in_block.bit_length() + 2):
        groups.append(_Group(array, head, first, 1 << number // 2, least_in_block << (number + 1) // 2))
        first += groups[-1].n_blocks * groups[-1].in_block
    cut = 2 * (least_blocks.bit_length() - 1)
    n_addresses = sum(group.n_blocks for group in groups[:cut]) + len(groups[cut:])
    size = _ARRAY_HEAD + n_own_chunks * entry_size + _ADDRESS * n_addresses + _CHECKSUM
    parse = partial(_parse_index_block, groups[:cut], groups[cut:])
    return _NO_CHUNKS, _within(block, [Block(0, block.stop, address, size, parse)])


def _parse_index_block(own: list[_Group], further: list[_Group], block: Block, stored: bytes) -> _Contents:
    """It lists a few chunks, the data blocks of the first groups, and a secondary block for each other."""
    array, _, n_own_chunks, _, _ = (own + further)[0]
    entries, rest = np.split(_body(stored, b"EAIB\0", _ARRAY_HEAD), [n_own_chunks * array.entry_size])
    addresses = iter(np.frombuffer(rest, "<i8").tolist())
    children = [each for group in own for each in group.data_blocks(addresses, np.empty(0, np.uint8))]
    children += [group.secondary_block(address) for group, address in zip(further, addresses, strict=True)]
    return array.chunks(block, entries), _within(block, children)


class _BTree2(NamedTuple):
    """A node has records, which end in a chunk's place in the grid, and a pointer around each of them."""

    header: Header
    record_size: int
    # A pointer has its child's address and number of records, and then a total that is not needed here.
    count_size: int
    # By level, from the leaves up.
    pointer_sizes: list[int]

    def node(self, level: int, first: int, stop: int, address: int, count: int) -> Block:
        size = _HEAD + count * self.record_size + (count + 1) * self.pointer_sizes[level] + _CHECKSUM
        return Block(first, stop, address, size, partial(self._parse, level, count))

    def _parse(self, level: int, count: int, node: Block, stored: bytes) -> _Contents:
        body, end = _body(stored, b"BTIN\0" if level else b"BTLF\0", _HEAD), count * self.record_size
        records, pointers = body[:end].reshape(count, self.record_size), body[end:].reshape(count + 1, -1)
        places = _integers(records[:, -16:-8]), _integers(records[:, -8:])
        numbers = np.asarray(np.ravel_multi_index(places, self.header.grid))
        chunks = _listed(numbers, records[:, :-16], self.header.chunk_bytes)
        if level == 0:
            return chunks, ()
        addresses, counts = pointers[:, :_ADDRESS], pointers[:, _ADDRESS : _ADDRESS + self.count_size]
        ranges = np.append(node.first, numbers + 1), np.append(numbers, node.stop)
        children = np.stack([*ranges, _integers(addresses), _integers(counts)], axis=1).tolist()
        return chunks, [self.node(level - 1, *child) for child in children]


def _parse_btree_2(header: Header, block: Block, stored: bytes) -> _Contents:
    node_size, record_size, depth, address, count = walker.BTREE_2_FIELDS.unpack(
        _body(stored, b"BTHD\0", _HEAD).data
    )
    # Each count has just the bytes that its largest value needs.
    room = node_size - _HEAD - _CHECKSUM
    most_below = room // record_size
    count_size, pointer_sizes = -(-most_below.bit_length() // 8), [0]
    for level in range(depth):
        pointer_sizes.append(_ADDRESS + count_size + (-(-most_below.bit_length() // 8) if level else 0))
        most = (room - pointer_sizes[-1]) // (record_size + pointer_sizes[-1])
        most_below = (most + 1) * most_below + most
    tree = _BTree2(header, record_size, count_size, pointer_sizes)
    return _NO_CHUNKS, _within(block, [tree.node(depth, 0, block.stop, address, count)])


# The fields of each kind's first block, and its parser.
_ROOTS = {
    walker.FIXED_ARRAY: (_FIXED, _parse_fixed),
    walker.EXTENSIBLE_ARRAY: (_EXTENSIBLE, _parse_extensible),
    walker.BTREE_2: (walker.BTREE_2_FIELDS, _parse_btree_2),
}
