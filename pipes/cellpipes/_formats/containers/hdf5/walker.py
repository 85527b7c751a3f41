"""HDF5's own structures, read without h5py, by the "HDF5 File Format Specification".

Only files whose addresses and lengths have 8 bytes are read. For anything that is not known here, damage
included, the code raises one of `UNSUPPORTED`, and its caller turns to h5py.
"""

import math
import os
import struct
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from cellpipes._formats.containers.hdf5 import kernels
from cellpipes._io.file import File
from cellpipes._io.local import LocalFile
from cellpipes._matrix import codecs
from cellpipes._types import Array, Numbers

SIGNATURE = b"\x89HDF\r\n\x1a\n"
UNSUPPORTED = (ValueError, LookupError, OverflowError, struct.error)
# The address of what has not been written, as a signed number.
NOWHERE = -1
# The types of message in an object's header.
SHAPE, TYPE, LAYOUT, FILTERS, ATTRIBUTE, CONTINUATION, SYMBOL_TABLE = 0x01, 0x03, 0x08, 0x0B, 0x0C, 0x10, 0x11
# The kinds of chunk index, as the layout message numbers them.
BTREE, ONE_CHUNK, IMPLICIT, FIXED_ARRAY, EXTENSIBLE_ARRAY, BTREE_2 = range(6)
# What is stored for a string of variable length.
REFERENCE = np.dtype([("length", "<u4"), ("collection", "<u8"), ("number", "<u4")])
# The types of node in a version 1 B-tree, and the bytes before a node's entries.
_GROUP_NODE, CHUNK_NODE, NODE_HEAD = 0, 1, 24

# Version 0 of everything, with addresses and lengths of 8 bytes.
_CLASSIC_SUPERBLOCK = SIGNATURE + b"\0\0\0\0\0\x08\x08"
# Real headers have far fewer. This bounds what a damaged one can cost.
_MOST_BLOCKS = 256
# HDF5 lets a collection of short strings grow to this size.
_USUAL_COLLECTION_BYTES = 64 << 10
# Headers, groups and attributes are shorter than this.
_SHORT_BYTES = 1024
_NO_WORDS = np.empty(0, np.int64)
# The type, size and flags of a message: in version 1, in version 2, and there with its place in order.
_MESSAGE_HEADS = [struct.Struct(fields) for fields in ("<HHB3x", "<BHB", "<BHB2x")]
# The flag of a message that is stored elsewhere.
_SHARED = 2
_SYMBOL = struct.Struct("<QQ24x")
# By the kind of index.
_PARAMETER_BYTES = {ONE_CHUNK: 0, IMPLICIT: 0, FIXED_ARRAY: 1, EXTENSIBLE_ARRAY: 5, BTREE_2: 6}
_FILTERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32000: "lzf", 32001: "blosc", 32015: "zstd"}
# By the seventh of the filter's values.
_BLOSC_COMPRESSORS = dict(enumerate(("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")))


# What has been read: by address and length, and strings by their references.
Seen: TypeAlias = dict[tuple[int, int] | bytes, bytes]


def require(condition: object, fault: str = "a structure is not as expected.") -> None:
    if not condition:
        raise ValueError(fault)


class Walker:
    """Reads an open file, on one thread. Addresses count from `base`, where the user block ends.

    The short structures and strings of a remote file are noted in `seen`, for a later visit.
    """

    def __init__(self, file: File, stream: BinaryIO, base: int = 0, seen: Seen | None = None) -> None:
        self._seen = {} if seen is None else seen
        self.base, self.size = base, file.size - base
        self._file, self._stream = file, stream
        self._descriptor = stream.fileno() if isinstance(file, LocalFile) else -1

    def read(self, address: int, length: int) -> bytes:
        if not (0 <= address <= self.size - length and 0 <= length <= kernels.MOST_BYTES):
            found = None
        elif self._descriptor >= 0:  # The stream would fill its buffer, of megabytes on some file systems.
            found = os.pread(self._descriptor, length, self.base + address)
        elif (found := self._seen.get((address, length))) is None:
            self._stream.seek(self.base + address)
            found = self._stream.read(length)
            if length <= _SHORT_BYTES:
                self._seen[address, length] = found
        if found is None or len(found) != length:
            raise ValueError(f"byte {address:,} is not within the file, which may be truncated.")
        return found

    def classic_root(self) -> int:
        """Return the address of the top group, in a file with the first version of the superblock."""
        block = self.read(0, 96)
        base, _, end, driver, _, address = struct.unpack_from("<6q", block, 24)
        require(block.startswith(_CLASSIC_SUPERBLOCK) and base == 0 < end <= self.size and driver == NOWHERE)
        return int(address)

    def messages(self, address: int) -> list[tuple[int, bytes]]:
        """Return the type and the body of each message in an object's header. A shared one has no body."""
        prefix = self.read(address, 34)
        if is_new := prefix.startswith(b"OHDR\2"):
            # The flags tell of optional fields: four times, two limits, and each message's place in order.
            flags, count = prefix[5], 0
            at, width = 6 + 16 * bool(flags & 0x20) + 4 * bool(flags & 0x10), 1 << (flags & 3)
            blocks = [(address + at + width, int.from_bytes(prefix[at : at + width], "little"))]
            head = _MESSAGE_HEADS[1 + bool(flags & 0x04)]
        else:
            version, count, _, length = struct.unpack_from("<HHII", prefix)
            require(version == 1)
            blocks, head = [(address + 16, length)], _MESSAGE_HEADS[0]
        found, head_size = [], head.size
        for place in blocks:
            block, at = self.read(*place), 0
            while at + head_size <= place[1]:
                kind, length, flags = head.unpack_from(block, at)
                at += head_size + length
                count -= 1
                if kind == CONTINUATION:
                    start, size = struct.unpack_from("<QQ", block, at - length)
                    # In version 2, a further block has a signature and a checksum around it.
                    blocks.append((start + 4, size - 8) if is_new else (start, size))
                elif kind:
                    found.append((kind, b"" if flags & _SHARED else block[at - length : at]))
            require(len(blocks) <= _MOST_BLOCKS and (at <= len(block) if is_new else at == len(block)))
        require(is_new or count == 0)
        return found

    def leaves(self, address: int, kind: int, entry_bytes: int) -> bytes:
        """Return all entries of a version 1 B-tree's leaves, in order. Each is a key and then an address."""
        addresses, expected_level = [address], None
        while True:
            entries = []
            for node in addresses:
                expected_level, count = node_head(self.read(node, 8), kind, expected_level)
                entries.append(self.read(node + NODE_HEAD, count * entry_bytes))
            if not expected_level:
                return b"".join(entries)
            addresses = np.frombuffer(b"".join(entries), "<i8").reshape(-1, entry_bytes // 8)[:, -1].tolist()
            require(0 < len(addresses) == len(set(addresses)), "a node is empty or listed twice.")
            expected_level -= 1

    def members(self, symbol_table: bytes) -> dict[str, int]:
        """Return the address of each member of a group. That of a soft link is no address in the file."""
        tree, heap = struct.unpack_from("<QQ", symbol_table)
        mark, length, _, start = struct.unpack("<8sQQQ", self.read(heap, 32))
        require(mark == b"HEAP\0\0\0\0")
        names, found = self.read(start, length), []
        for _, node in struct.iter_unpack("<QQ", self.leaves(tree, _GROUP_NODE, 16)):
            mark, count = struct.unpack("<6sH", self.read(node, 8))
            require(mark == b"SNOD\1\0")
            for at, address in _SYMBOL.iter_unpack(self.read(node + 8, count * _SYMBOL.size)):
                found.append((names[at : names.index(0, at)].decode(), address))
        members = dict(found)
        require(list(members.items()) == sorted(found))
        return members

    def strings(self, references: bytes) -> bytes:
        """Return the strings that these refer to, each followed by a zero byte."""
        if self._descriptor >= 0:
            return self._strings_in(references, _NO_WORDS)
        if (found := self._seen.get(references)) is None:
            found = self._strings_in(*self._fetch_collections(np.frombuffer(references, REFERENCE).copy()))
            if len(references) + len(found) <= _SHORT_BYTES:
                self._seen[references] = found
        return found

    def _strings_in(self, references: bytes, fetched: Numbers) -> bytes:
        fields = np.frombuffer(references, "<u4").reshape(-1, 4)
        found = kernels.read_strings(self._descriptor, fetched, self.size, fields)
        require(len(found) - np.count_nonzero(found) == len(fields))
        return found.tobytes()

    def _fetch_collections(self, references: Array) -> tuple[bytes, Numbers]:
        """Return the references as they point into the words of their collections, and those words."""
        addresses, numbers = np.unique(references["collection"].astype(np.int64), return_inverse=True)
        guesses = np.minimum(np.diff(addresses, append=self.size), _USUAL_COLLECTION_BYTES)
        # Many come in one round of requests. One alone is usually in a block that the stream has.
        starts = self._file.read_many(self.base + addresses, guesses) if len(addresses) > 1 else [None]
        collections, places = [], [0]
        for address, start in zip(addresses.tolist(), starts, strict=True):
            stored = self.read(address, 16) if start is None else start.tobytes()
            mark, size = struct.unpack_from("<qq", stored)
            require(mark == kernels.COLLECTION and size % 8 == 0 and 16 <= size <= self.size - places[-1])
            collections.append(stored[:size] if size <= len(stored) else self.read(address, size))
            places.append(places[-1] + size)
        references["collection"] = np.array(places)[numbers]
        return references.tobytes(), np.frombuffer(bytearray().join([*collections, bytes(16)]), np.int64)

    def attribute(self, message: bytes) -> object:
        """Return the value as h5py does: a string, a numpy scalar or an array."""
        name_bytes, type_bytes, shape_bytes = struct.unpack_from("<3H", message, 2)
        type_at = 8 + _padded(name_bytes)
        shape_at = type_at + _padded(type_bytes)
        dtype = dtype_of(message[type_at : type_at + type_bytes])
        shape = shape_of(message[shape_at : shape_at + shape_bytes])
        length = math.prod(shape) * (REFERENCE if dtype.hasobject else dtype).itemsize
        stored = message[shape_at + _padded(shape_bytes) :][:length]
        require(len(stored) == length)
        if not dtype.hasobject:
            return np.frombuffer(stored, dtype).reshape(shape)[()]
        texts = self.strings(stored).decode().split("\0")[:-1]
        return np.array(texts, object).reshape(shape) if shape else texts[0]


def node_head(stored: bytes, kind: int, expected_level: int | None) -> tuple[int, int]:
    """Return the level and the number of entries of a node in a version 1 B-tree."""
    mark, found_kind, level, count = struct.unpack_from("<4sBBH", stored)
    if mark != b"TREE" or found_kind != kind or expected_level not in (None, level):
        raise ValueError("a node of its tree is damaged.")
    return level, count


@lru_cache(256)
def attribute_name(message: bytes) -> str:
    version, length = struct.unpack_from("<HH", message)
    require(version == 1 and message.index(0, 8) == 7 + length)
    return message[8 : 7 + length].decode()


def _padded(length: int) -> int:
    return (length + 7) & ~7


@lru_cache(256)
def dtype_of(message: bytes) -> np.dtype[Any]:
    """Read the type of little-endian numbers, of h5py's bool, or of strings of variable length."""

    def integer(size: int, signed: bool) -> bytes:
        return struct.pack("<BBxxIHH", 0x10, 8 * signed, size, 0, 8 * size)

    def real(size: int, exponent: int, mantissa: int) -> bytes:
        bits, bias = 8 * size, 2 ** (exponent - 1) - 1
        head = struct.pack("<BBBxIHH", 0x11, 0x20, bits - 1, size, 0, bits)
        return head + struct.pack("<BBBBI", mantissa, exponent, 0, mantissa, bias)

    types = {integer(size, kind == "i"): f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}
    types |= {real(4, 8, 23): "<f4", real(8, 11, 52): "<f8"}
    types[b"\x18\2\0\0\1\0\0\0" + integer(1, True) + b"FALSE\0\0\0TRUE\0\0\0\0\0\1"] = "?"
    types |= {struct.pack("<BBBxI", 0x19, 1, utf8, 16) + integer(1, False): "O" for utf8 in (0, 1)}
    # Messages are padded with zeros.
    return np.dtype({known.rstrip(b"\0"): name for known, name in types.items()}[message.rstrip(b"\0")])


@lru_cache(256)
def shape_of(message: bytes) -> tuple[int, ...]:
    version, rank, has_limits = struct.unpack_from("<BBB", message)
    require(version == 1 and has_limits <= 1)
    sizes = struct.unpack_from(f"<{rank << has_limits}Q", message, 8)
    require(all(size <= limit for size, limit in zip(sizes, sizes[rank:], strict=False)))
    return sizes[:rank]


@lru_cache(256)
def codecs_of(message: bytes) -> tuple[codecs.Codec, ...]:
    version, count = struct.unpack_from("<BB", message)
    require(version == 1)
    at, steps = 8, []
    for _ in range(count):
        code, name_bytes, _, n_values = struct.unpack_from("<4H", message, at)
        steps.append(codec_of(code, struct.unpack_from(f"<{n_values}I", message, at + 8 + name_bytes)))
        at += 8 + name_bytes + _padded(4 * n_values)
    return tuple(steps)


def codec_of(code: int, values: tuple[int, ...], label: str = "") -> codecs.Codec:
    """Return the codec of a filter. One that we cannot decode is named by its label, for messages."""
    name = _FILTERS.get(code) or (label if label and label not in codecs.DECODERS else f"filter {code}")
    if name == "blosc" and len(values) > 6:
        name = codecs.blosc_codec(_BLOSC_COMPRESSORS.get(values[6], str(values[6])))
    return codecs.Codec(name, values[0] if name == "shuffle" and values else 1)


@lru_cache(256)
def compression_of(steps: tuple[codecs.Codec, ...]) -> str | None:
    names = ["gzip" if step.name == "zlib" else step.name for step in steps]
    return "+".join(name for name in names if name not in ("shuffle", "fletcher32")) or None


class Layout(NamedTuple):
    """Where a dataset's values are. One that has no chunks counts as `ONE_CHUNK`."""

    index_kind: int
    # Of the index, or of the values if they need none.
    address: int
    # A chunk's shape and then the bytes of a value, or nothing if there are no chunks.
    chunks: tuple[int, ...]
    # The stored size and the filter mask of `ONE_CHUNK`, where the message has them.
    size: int | None = None
    mask: int = 0


def layout_of(message: bytes) -> Layout:
    version, kind = message[:2]
    require(version in (3, 4, 5) and kind in (1, 2))
    if kind == 1:
        address, size = struct.unpack_from("<qq", message, 2)
        return Layout(ONE_CHUNK, address, (), size)
    if version == 3:
        fields = struct.unpack_from(f"<q{message[2]}I", message, 3)
        return Layout(BTREE, fields[0], fields[1:])
    flags, n_axes, width = message[2:5]
    at = 5 + n_axes * width
    chunks = tuple(int.from_bytes(message[start : start + width], "little") for start in range(5, at, width))
    if flags == 2 and message[at] == ONE_CHUNK:  # It is filtered.
        size, mask, address = struct.unpack_from("<qIq", message, at + 1)
        return Layout(ONE_CHUNK, address, chunks, size, mask)
    require(not flags)  # The other flag leaves partial chunks unfiltered.
    (address,) = struct.unpack_from("<q", message, at + 1 + _PARAMETER_BYTES[message[at]])
    return Layout(message[at], address, chunks)
