"""An index of chunks as a tree of blocks, of which only those that lead to wanted chunks are read.

HDF5 lists an index by reading its blocks one after another. They are scattered among the chunks, so that
takes a round trip for every few MB of the file.

Find the root of a dataset's chunk index in its object header, which h5py does not show.

The version 1 B-tree: the index of every chunked dataset, unless a writer asks for a newer format.

The indexes that `libver="latest"` gives: a fixed array, or an extensible one if rows can be added.
"""

import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple

import h5py
import numpy as np

from cellpipes._formats.containers.hdf5.unwritten import unfinished
from cellpipes._imports import LazyModule
from cellpipes._io.file import File
from cellpipes._io.remote.client import IN_FLIGHT
from cellpipes._matrix.arrays import Header
from cellpipes._types import Bytes, Numbers

# HDF5's address of what has not been written, as a signed number.
NOWHERE = -1
NO_CHUNKS = np.empty((0, 4), np.int64)


class Contents(NamedTuple):
    """What a block leads to. A chunk in its range that is neither here nor in a child is unwritten."""

    # Rows of (number, address, stored size, filter mask).
    chunks: Numbers = NO_CHUNKS
    children: Sequence["Block"] = ()


class Block(NamedTuple):
    """The `size` bytes at `address`, which tell of the chunks `first:stop` in row-major order."""

    first: int
    stop: int
    address: int
    size: int
    # Raises ValueError for what it does not account for. It must be picklable.
    parse: Callable[["Block", Bytes], Contents]


class Tree(NamedTuple):
    file: File
    header: Header
    root: Block
    # The place in the file that addresses count from.
    base: int
    is_filtered: bool


class ChunkIndex:
    """A `ChunkSource`. Threads share it with no lock: at worst, two of them read the same block."""

    stored_bytes: int | None = None

    def __init__(self, tree: Tree, fills_gaps: bool) -> None:
        self._tree = tree
        self._fills_gaps = fills_gaps
        count = tree.root.stop
        # Of the chunks that have been found. The position of an unwritten one is 0.
        self.positions, self.sizes, self.masks = (np.zeros(count, np.int64) for _ in range(3))
        # For each chunk, the key in `_blocks` of the block to read next; 0 once it has been found.
        self._next = np.ones(count, np.int64)
        self._blocks, self._keys = {1: tree.root}, itertools.count(2)

    def __reduce__(self) -> tuple[object, ...]:
        # A spawned worker would get the tables in memory that it cannot write to.
        return ChunkIndex, (self._tree, self._fills_gaps)

    def fetch(self, numbers: Numbers) -> tuple[Sequence[Bytes | None], Numbers]:
        self.find(numbers)
        positions = self.positions[numbers]
        chunks = self._tree.file.read_many(positions, self.sizes[numbers])
        written = [chunk if at else None for chunk, at in zip(chunks, positions, strict=True)]
        return written, self.masks[numbers]

    def find(self, numbers: Numbers, *, ahead: bool = True) -> None:
        """Fill in the tables for these chunks, with one round of concurrent requests for each level."""
        file, header, _, base, _ = self._tree
        while keys := self._unread(numbers):
            if ahead and len(keys) < IN_FLIGHT:
                # The same round trip brings what reading in order will need next.
                last = max((self._blocks[key] for key in keys), key=lambda block: block.first)
                end = last.stop + (IN_FLIGHT - len(keys)) * (last.stop - last.first)
                keys = list(dict.fromkeys(keys + self._unread(slice(last.stop, end))))[:IN_FLIGHT]
            blocks = [self._blocks[key] for key in keys]
            starts = np.array([block.address for block in blocks]) + base
            sizes = np.minimum([block.size for block in blocks], file.size - starts)
            for block, stored in zip(blocks, file.read_many(starts, sizes), strict=True):
                try:
                    self._enter(block, block.parse(block, stored))
                except ValueError as error:
                    raise ValueError(f"The index of chunks of {header.name} is corrupt: {error}") from error
        if not self._fills_gaps and not self.positions[numbers].all():
            raise unfinished(header.name)

    def _unread(self, numbers: Numbers | slice) -> list[int]:
        keys = self._next[numbers]
        return np.unique(keys[keys != 0]).tolist()  # type: ignore[no-any-return]

    def _enter(self, block: Block, contents: Contents) -> None:
        file, header, _, base, is_filtered = self._tree
        stop = min(block.stop, len(self._next))
        numbers, addresses, sizes, masks = contents.chunks[contents.chunks[:, 0] < len(self._next)].T
        if np.any((numbers < block.first) | (numbers >= stop) | (addresses <= 0)):
            raise ValueError("a chunk is listed out of its place.")
        if not is_filtered and np.any(sizes != header.chunk_bytes):
            raise ValueError("an uncompressed chunk has the wrong size.")
        file.check_inside(addresses + base, sizes)
        self.positions[numbers], self.sizes[numbers], self.masks[numbers] = addresses + base, sizes, masks
        keys = np.zeros(stop - block.first, np.int64)
        for child in contents.children:
            if not block.first <= child.first < child.stop <= block.stop or child.address <= 0:
                raise ValueError("a block is listed out of its place.")
            key = next(self._keys)
            self._blocks[key] = child
            keys[child.first - block.first : child.stop - block.first] = key
        self._next[block.first : stop] = keys  # Last, as it tells other threads that the rest is there.


# Types of message.
_LAYOUT, _CONTINUATION = 0x08, 0x10
_CHUNKED = 2


def find_tree(dataset: h5py.Dataset, header: Header, file: File) -> Tree | None:
    """Return the index, or None if it is empty or of a kind that is not read here."""
    options = dataset.file.id.get_create_plist()
    if options.get_sizes() != (8, 8):
        return None
    base = options.get_userblock()
    # Not `h5o.get_info`, which reads the whole index to measure it.
    address = h5py.h5g.get_objinfo(dataset.id).objno[0]
    with file.open() as stream:
        message = next((body for kind, body in _messages(stream, base, address) if kind == _LAYOUT), b"\0\0")
    version, kind = message[:2]
    if kind == _CHUNKED and version == 3:
        make_root, at = root_node, 3
    elif kind == _CHUNKED and version in (4, 5):
        flags, axes, axis_bytes = message[2:5]
        at = 5 + axes * axis_bytes
        # A flag leaves partial chunks unfiltered. Room for more columns changes how chunks are numbered.
        if flags or message[at] not in _ARRAYS or dataset.maxshape[1:] != dataset.shape[1:]:
            return None
        make_root, parameter_bytes = _ARRAYS[message[at]]
        at += 1 + parameter_bytes
    else:
        return None
    (address,) = struct.unpack_from("<q", message, at)
    if address == NOWHERE:
        return None
    root = make_root(header, address, math.prod(header.grid))
    return Tree(file, header, root, base, dataset.id.get_create_plist().get_nfilters() > 0)


def _messages(stream: BinaryIO, base: int, address: int) -> Iterator[tuple[int, bytes]]:
    """Yield the type and body of each message of an object header. HDF5 has read it, so it is sound."""

    def read(start: int, size: int) -> bytes:
        stream.seek(base + start)
        return stream.read(size)

    prefix = read(address, 34)
    if is_version_2 := prefix.startswith(b"OHDR"):
        # The flags tell of optional fields: four times, two limits, and each message's place in order.
        flags = prefix[5]
        at, width = 6 + 16 * bool(flags & 0x20) + 4 * bool(flags & 0x10), 1 << (flags & 3)
        pieces = [(address + at + width, int.from_bytes(prefix[at : at + width], "little"))]
        head = struct.Struct("<BH3x" if flags & 0x04 else "<BHx")
    else:
        pieces, head = [(address + 16, int.from_bytes(prefix[8:12], "little"))], struct.Struct("<HH4x")
    while pieces:
        piece = read(*pieces.pop())
        while len(piece) >= head.size:
            kind, size = head.unpack_from(piece)
            body, piece = piece[head.size : head.size + size], piece[head.size + size :]
            if kind == _CONTINUATION:
                start, size = struct.unpack_from("<qq", body)
                # In version 2, a further piece has a signature and a checksum around it.
                pieces.append((start + 4, size - 8) if is_version_2 else (start, size))
            yield kind, body


# The signature with the type of node, the level, the number of entries, and two siblings' addresses.
_SIGNATURE, _HEAD_BYTES = b"TREE\x01", 24
# What a node has room for by default.
_USUAL_ENTRIES = 64


def root_node(header: Header, address: int, count: int) -> Block:
    return _node(header, None, 0, count, address, _USUAL_ENTRIES)


def _entry_type(header: Header) -> np.dtype[np.void]:
    # The corner has one more axis than the array, for the bytes of a value.
    corner = ("corner", "<i8", len(header.shape) + 1)
    return np.dtype([("size", "<u4"), ("mask", "<u4"), corner, ("address", "<i8")])


def _node(header: Header, level: int | None, first: int, stop: int, address: int, entries: int) -> Block:
    size = _HEAD_BYTES + entries * _entry_type(header).itemsize
    return Block(first, stop, address, size, partial(_parse, header, level))


def _parse(header: Header, expected_level: int | None, node: Block, stored: Bytes) -> Contents:
    head, entry = stored[:_HEAD_BYTES].tobytes(), _entry_type(header)
    if len(head) < _HEAD_BYTES or not head.startswith(_SIGNATURE) or expected_level not in (None, head[5]):
        raise ValueError(f"there is no node at byte {node.address:,}.")
    level, count = head[5], int.from_bytes(head[6:8], "little")
    if _HEAD_BYTES + count * entry.itemsize > node.size:
        return Contents(children=[_node(header, level, node.first, node.stop, node.address, count)])
    entries = np.frombuffer(stored, entry, count, _HEAD_BYTES)
    places, within = np.divmod(entries["corner"][:, :-1], header.chunks)
    numbers = np.ravel_multi_index(tuple(places.T), header.grid)
    if within.any() or np.any(np.diff(numbers) <= 0):
        raise ValueError(f"the node at byte {node.address:,} is out of order.")
    if level == 0:
        return Contents(np.stack([numbers, entries["address"], entries["size"], entries["mask"]], axis=1))
    # An entry's corner is where its child's range starts.
    edges = [node.first, *numbers[1:].tolist(), node.stop]
    return Contents(
        children=[
            _node(header, level - 1, edges[i], edges[i + 1], address, _USUAL_ENTRIES)
            for i, address in enumerate(entries["address"].tolist())
        ]
    )


jenkins = LazyModule("numcodecs.jenkins")

# A block starts with a signature, a version, a kind and its array's address. All end in a checksum.
_HEAD, _CHECKSUM, _ADDRESS = 14, 4, 8
_FIXED = struct.Struct("<6xBBqq")
_EXTENSIBLE = struct.Struct("<6x6B48xq")


class _Entries(NamedTuple):
    """How an array stores each chunk's address, and after it any stored size and filter mask."""

    size: int
    in_page: int
    chunk_bytes: int

    def chunks(self, first: int, stored: Bytes) -> Numbers:
        rows = stored.reshape(-1, self.size)
        addresses = _integers(rows[:, :_ADDRESS])
        sizes, masks = np.full(len(rows), self.chunk_bytes), np.zeros(len(rows), np.int64)
        if self.size > _ADDRESS:
            sizes, masks = _integers(rows[:, _ADDRESS:-4]), _integers(rows[:, -4:])
        listed: Numbers = np.stack([first + np.arange(len(rows)), addresses, sizes, masks], axis=1)
        return listed.compress(addresses != NOWHERE, axis=0)

    def block(self, first: int, count: int, address: int, head: int = 0, signature: bytes = b"") -> Block:
        """Return the block, or by default the page, that lists `count` chunks after `head` bytes."""
        size = head + count * self.size + _CHECKSUM
        return Block(first, first + count, address, size, partial(self._parse, head, signature))

    def _parse(self, head: int, signature: bytes, block: Block, stored: Bytes) -> Contents:
        return Contents(self.chunks(block.first, _checked(block, stored, signature)[head:]))

    def pages(self, first: int, count: int, address: int, are_written: Bytes) -> Iterator[Block]:
        """Return the pages, from `address` on, of a block that lists too many chunks for one."""
        for page, start in enumerate(range(0, count, self.in_page)):
            if are_written[page]:
                at = address + start * self.size + page * _CHECKSUM
                yield self.block(first + start, min(self.in_page, count - start), at)


def _integers(columns: Bytes) -> Numbers:
    padded = np.zeros((len(columns), 8), np.uint8)
    padded[:, : columns.shape[1]] = columns
    return padded.view("<i8")[:, 0]


def _checked(block: Block, stored: Bytes, signature: bytes) -> Bytes:
    """Return a block less its checksum."""
    body, checksum = stored[:-_CHECKSUM], int.from_bytes(stored[-_CHECKSUM:].tobytes(), "little")
    if not body[:5].tobytes().startswith(signature) or jenkins.jenkins_lookup3(body.tobytes()) != checksum:
        raise ValueError(f"the block at byte {block.address:,} fails its checksum.")
    return body


def _within(block: Block, children: Iterator[Block]) -> list[Block]:
    """Leave out the room that an array has for chunks beyond the dataset's end."""
    return [each._replace(stop=min(each.stop, block.stop)) for each in children if each.first < block.stop]


def fixed_array(header: Header, address: int, count: int) -> Block:
    return Block(0, count, address, _FIXED.size + _CHECKSUM, partial(_parse_fixed, header))


def _parse_fixed(header: Header, block: Block, stored: Bytes) -> Contents:
    size, page_bits, count, address = _FIXED.unpack(_checked(block, stored, b"FAHD\0").tobytes())
    entries = _Entries(size, 1 << page_bits, header.chunk_bytes)
    if count <= entries.in_page:
        data = entries.block(0, count, address, _HEAD, b"FADB\0")
    else:
        bitmap = -(-count // (8 * entries.in_page))
        data = Block(0, count, address, _HEAD + bitmap + _CHECKSUM, partial(_parse_paged, entries, count))
    return Contents(children=_within(block, iter([data])))


def _parse_paged(entries: _Entries, count: int, block: Block, stored: Bytes) -> Contents:
    are_written = np.unpackbits(_checked(block, stored, b"FADB\0")[_HEAD:])
    return Contents(children=_within(block, entries.pages(0, count, block.address + block.size, are_written)))


def extensible_array(header: Header, address: int, count: int) -> Block:
    return Block(0, count, address, _EXTENSIBLE.size + _CHECKSUM, partial(_parse_extensible, header))


class _Group(NamedTuple):
    """Data blocks of one size. From group to group, their size and their number double in turn."""

    first: int
    blocks: int
    in_block: int


class _Extensible(NamedTuple):
    entries: _Entries
    # The index block lists the first few chunks, then the data blocks of the first groups, and then a
    # secondary block for each further group.
    own_chunks: int
    own_groups: list[_Group]
    further_groups: list[_Group]
    # Of data and secondary blocks, whose head also holds their offset in the array.
    head: int

    def parse_index(self, block: Block, stored: Bytes) -> Contents:
        body, end = _checked(block, stored, b"EAIB\0")[_HEAD:], self.own_chunks * self.entries.size
        addresses = np.frombuffer(body[end:], "<i8").tolist()
        children: list[Block] = []
        for group in self.own_groups:
            children += self._data_blocks(group, addresses[: group.blocks], np.empty(0, np.uint8))
            addresses = addresses[group.blocks :]
        for group, address in zip(self.further_groups, addresses, strict=True):
            if address != NOWHERE:
                bitmap = -(-self._pages(group) // 8) * group.blocks
                size = self.head + bitmap + _ADDRESS * group.blocks + _CHECKSUM
                stop = group.first + group.blocks * group.in_block
                children.append(
                    Block(group.first, stop, address, size, partial(self._parse_secondary, group))
                )
        return Contents(self.entries.chunks(0, body[:end]), _within(block, iter(children)))

    def _parse_secondary(self, group: _Group, block: Block, stored: Bytes) -> Contents:
        body, cut = _checked(block, stored, b"EASB\0")[self.head :], -_ADDRESS * group.blocks
        addresses = np.frombuffer(body[cut:], "<i8").tolist()
        return Contents(
            children=_within(block, self._data_blocks(group, addresses, np.unpackbits(body[:cut])))
        )

    def _pages(self, group: _Group) -> int:
        return group.in_block // self.entries.in_page if group.in_block > self.entries.in_page else 0

    def _data_blocks(self, group: _Group, addresses: list[int], are_written: Bytes) -> Iterator[Block]:
        pages = self._pages(group)
        for number, address in enumerate(addresses):
            first = group.first + number * group.in_block
            if address != NOWHERE and pages:
                start = address + self.head + _CHECKSUM
                yield from self.entries.pages(first, group.in_block, start, are_written[number * pages :])
            elif address != NOWHERE:
                yield self.entries.block(first, group.in_block, address, self.head, b"EADB\0")


def _parse_extensible(header: Header, block: Block, stored: Bytes) -> Contents:
    fields = _EXTENSIBLE.unpack(_checked(block, stored, b"EAHD\0").tobytes())
    size, bits, own_chunks, least_in_block, least_blocks, page_bits, address = fields
    groups, first = [], own_chunks
    for number in range(bits - least_in_block.bit_length() + 2):
        groups.append(_Group(first, 1 << number // 2, least_in_block << (number + 1) // 2))
        first += groups[-1].blocks * groups[-1].in_block
    cut = 2 * (least_blocks.bit_length() - 1)
    entries = _Entries(size, 1 << page_bits, header.chunk_bytes)
    array = _Extensible(entries, own_chunks, groups[:cut], groups[cut:], _HEAD + -(-bits // 8))
    addresses = sum(group.blocks for group in array.own_groups) + len(array.further_groups)
    index_bytes = _HEAD + own_chunks * size + _ADDRESS * addresses + _CHECKSUM
    return Contents(children=[Block(0, block.stop, address, index_bytes, array.parse_index)])


# By the type of index: its root, and the bytes of its parameters in the message.
_ARRAYS = {3: (fixed_array, 1), 4: (extensible_array, 5)}
