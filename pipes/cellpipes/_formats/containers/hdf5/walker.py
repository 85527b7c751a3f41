"""The structures of a classic HDF5 file: version 0 of the superblock, and version 1 of the others."""

import math
import os
import struct

import numpy as np

from cellpipes._formats.containers.hdf5.local import SIGNATURE
from cellpipes._kernels import classic_hdf5 as kernels
from cellpipes._types import Numbers

# Version 0 of everything, with addresses and lengths of 8 bytes.
_SUPERBLOCK = SIGNATURE + b"\0\0\0\0\0\x08\x08"
_CONTINUATION = 0x10
# The flag of a message that is stored elsewhere.
_SHARED = 2
# Real structures are far smaller and shallower. These bound what a damaged one can cost.
_MOST_BLOCKS, _MOST_LEVELS = 256, 8
_MESSAGE = struct.Struct("<HHB")
_SYMBOL = struct.Struct("<QQ24x")


class Unaccounted(Exception):
    """The file holds something that is left to h5py."""


# What parsing raises for bytes that it does not account for.
UNACCOUNTED = (Unaccounted, struct.error, ValueError, LookupError, OverflowError)


def require(condition: object) -> None:
    if not condition:
        raise Unaccounted


class ClassicFile:
    """An open file, on one thread."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self.size = descriptor, size
        block = self.read(0, 96)
        base, _, end, driver, _, self.root_address = struct.unpack_from("<6q", block, 24)
        require(block.startswith(_SUPERBLOCK) and base == 0 and 0 < end <= size and driver == -1)

    def read(self, address: int, length: int) -> bytes:
        if 0 <= address <= self.size - length and length <= kernels.MOST_BYTES:
            found = os.pread(self._descriptor, length, address)
            if len(found) == length:
                return found
        raise Unaccounted

    def messages(self, address: int) -> list[tuple[int, bytes]]:
        """Return the type and the body of each message in an object's header."""
        version, count, _, length = struct.unpack_from("<HHII", self.read(address, 16))
        require(version == 1)
        blocks, found = [(address + 16, length)], []
        for place in blocks:
            block, at = self.read(*place), 0
            while at < len(block):
                kind, length, flags = _MESSAGE.unpack_from(block, at)
                at += 8 + length
                if flags & _SHARED or length % 8 or at > len(block) or len(blocks) > _MOST_BLOCKS:
                    raise Unaccounted
                count -= 1
                if kind == _CONTINUATION:
                    blocks.append(struct.unpack_from("<QQ", block, at - length))
                elif kind:
                    found.append((kind, block[at - length : at]))
        require(count == 0)
        return found

    def _leaves(self, address: int, kind: int, entry_bytes: int) -> bytes:
        """Return a B-tree's entries, in order. Each is a key and then an address."""
        addresses, above = [address], _MOST_LEVELS
        while True:
            entries, levels = [], set()
            for node in addresses:
                mark, node_kind, level, count = struct.unpack("<4sBBH", self.read(node, 8))
                require(mark == b"TREE" and node_kind == kind and level < above)
                entries.append(self.read(node + 24, count * entry_bytes))
                levels.add(level)
            (above,) = levels
            joined = b"".join(entries)
            if above == 0:
                return joined
            addresses = np.frombuffer(joined, "<i8")[entry_bytes // 8 - 1 :: entry_bytes // 8].tolist()
            require(len(set(addresses)) == len(addresses))

    def members(self, tree: int, heap: int) -> dict[str, int]:
        """Return the address of each member of a group. That of a soft link is no address in the file."""
        mark, length, _, start = struct.unpack("<8sQQQ", self.read(heap, 32))
        require(mark == b"HEAP\0\0\0\0")
        names, found = self.read(start, length), []
        for _, node in struct.iter_unpack("<QQ", self._leaves(tree, 0, 16)):
            mark, count = struct.unpack("<6sH", self.read(node, 8))
            require(mark == b"SNOD\1\0")
            for at, address in _SYMBOL.iter_unpack(self.read(node + 8, count * _SYMBOL.size)):
                found.append((names[at : names.index(0, at)].decode(), address))
        members = dict(found)
        require(list(members.items()) == sorted(found))
        return members

    def chunks(self, tree: int, shape: tuple[int, ...], chunk: tuple[int, ...]) -> Numbers:
        """Return rows of the addresses, sizes and filter masks of all chunks of a vector or a matrix."""
        n_words = len(shape) + 3
        entries = np.frombuffer(self._leaves(tree, 1, 8 * n_words), "<i8").reshape(-1, n_words)
        grid = [-(-size // step) for size, step in zip(shape, chunk, strict=True)]
        require(math.prod(grid) == len(entries))
        table = kernels.chunk_table(entries, (*grid, 1)[:2], (*chunk, 1)[:2], self.size)
        require(len(table))
        return table

    def strings(self, references: bytes) -> bytes:
        """Return the strings that these refer to, each followed by a zero byte."""
        fields = np.frombuffer(references, "<u4").reshape(-1, 4)
        found = kernels.read_strings(self._descriptor, self.size, fields)
        require(len(found) - np.count_nonzero(found) == len(fields))
        return found.tobytes()
