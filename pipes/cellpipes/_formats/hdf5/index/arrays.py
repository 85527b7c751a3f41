"""The indexes that `libver="latest"` gives: a fixed array, or an extensible one if rows can be added."""

import struct
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from cellpipes._formats.hdf5.index.blocks import NOWHERE, Block, Contents
from cellpipes._imports import LazyModule
from cellpipes._matrix.arrays import Header
from cellpipes._types import Bytes, Numbers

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
