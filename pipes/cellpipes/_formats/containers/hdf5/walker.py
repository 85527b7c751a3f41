"""HDF5's own structures, read without h5py, by the "HDF5 File Format Specification".

Only files whose addresses and lengths have 8 bytes are read. For anything that is not known here, damage
included, the code raises one of `UNSUPPORTED`, and its caller turns to h5py.
"""

import math
import os
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from cellpipes._formats.containers.hdf5 import kernels
from cellpipes._imports import LazyModule
from cellpipes._io.file import File
from cellpipes._io.local import LocalFile
from cellpipes._matrix import codecs
from cellpipes._types import Array, Numbers

SIGNATURE = b"\x89HDF\r\n\x1a\n"
UNSUPPORTED = (ValueError, LookupError, OverflowError, struct.error)
# The address of what has not been written, as a signed number.
NOWHERE = -1
# The types of message in an object's header.
SHAPE, TYPE, LAYOUT, FILTERS, ATTRIBUTE, ATTRIBUTE_INFO = 0x01, 0x03, 0x08, 0x0B, 0x0C, 0x15
LINK_INFO, LINK, SYMBOL_TABLE, _CONTINUATION, _FILE_SPACE = 0x02, 0x06, 0x11, 0x10, 0x17
# The kinds of chunk index, as the layout message numbers them.
BTREE, ONE_CHUNK, IMPLICIT, FIXED_ARRAY, EXTENSIBLE_ARRAY, BTREE_2 = range(6)
# What is stored for a string of variable length.
REFERENCE = np.dtype([("length", "<u4"), ("collection", "<u8"), ("number", "<u4")])
# The types of node in a version 1 B-tree, and the bytes before a node's entries.
_GROUP_NODE, CHUNK_NODE, NODE_HEAD = 0, 1, 24
# The header of a version 2 B-tree: the sizes of a node and a record, the depth, and the root with its count.
BTREE_2_FIELDS = struct.Struct("<IHH2xqH8x")
CHECKSUM_BYTES = 4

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
_SYMBOL, _LINK_ID, _LEAF = struct.Struct("<QQ24x"), struct.Struct("<4xBIH"), struct.Struct("<qB")
# A block of a group's heap starts with a signature, a version, the heap's address and its own place there.
_HEAP_HEAD = 17
# By the kind of index.
_PARAMETER_BYTES = {ONE_CHUNK: 0, IMPLICIT: 0, FIXED_ARRAY: 1, EXTENSIBLE_ARRAY: 5, BTREE_2: 6}
_FILTERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32000: "lzf", 32001: "blosc", 32015: "zstd"}
# By the seventh of the filter's values.
_BLOSC_COMPRESSORS = dict(enumerate(("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")))

_jenkins = LazyModule("numcodecs.jenkins")

# What has been read: by address and length, and strings by their references.
Seen: TypeAlias = dict[tuple[int, int] | bytes, bytes]


def require(condition: object, fault: str = "a structure is not as expected.") -> None:
    if not condition:
        raise ValueError(fault)


def checked(stored: bytes, signature: bytes) -> bytes:
    """Return a block of the newer format, less the checksum that ends it."""
    block, checksum = stored[:-CHECKSUM_BYTES], int.from_bytes(stored[-CHECKSUM_BYTES:], "little")
    is_sound = block.startswith(signature) and _jenkins.jenkins_lookup3(block) == checksum
    require(is_sound, "it fails its checksum.")
    return block


def find_superblock(stream: BinaryIO, size: int) -> int | None:
    """Return the place of the signature, after a user block of 0, 512, 1024, ... bytes, if this is HDF5."""
    position = 0
    while position < min(size, 1 << 24):
        stream.seek(position)
        if (found := stream.read(len(SIGNATURE))) == SIGNATURE:
            return position
        if position == 0 and found.startswith((b"PAR1", b"\x1f\x8b")):
            return None  # In remote parquet or gzip, the search would take eight more requests.
        position = 2 * position or 512
    return None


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

    def _read_checked(self, address: int, length: int, signature: bytes) -> bytes:
        return checked(self.read(address, length + CHECKSUM_BYTES), signature)

    def root(self) -> int:
        """Return the address of the top group."""
        block = self.read(0, 96)
        if block.startswith(SIGNATURE + b"\0\0\0\0\0\x08\x08"):  # Version 0 of everything.
            base, _, end, driver, _, address = struct.unpack_from("<6q", block, 24)
            require(driver == NOWHERE)
        else:  # The last byte is not 0 while a writer has the file.
            require(block[8:12] in (b"\2\x08\x08\0", b"\3\x08\x08\0"))
            base, extension, end, address = struct.unpack_from("<4q", checked(block[:48], SIGNATURE), 12)
            require(extension == NOWHERE or dict(self.messages(extension)).keys() == {_FILE_SPACE})
        require(base == self.base < end <= base + self.size)
        return int(address)

    def messages(self, address: int) -> list[tuple[int, bytes]]:
        """Return the type and the body of each message in an object's header. A shared one has no body."""
        prefix = self.read(address, 34)
        if is_new := prefix.startswith(b"OHDR\2"):
            # The flags tell of optional fields: four times, two limits, and each message's place in order.
            flags, count = prefix[5], 0
            at, width = 6 + 16 * bool(flags & 0x20) + 4 * bool(flags & 0x10), 1 << (flags & 3)
            length = at + width + int.from_bytes(prefix[at : at + width], "little")
            blocks = [self._read_checked(address, length, b"OHDR")[at + width :]]
            head = _MESSAGE_HEADS[1 + bool(flags & 0x04)]
        else:
            version, count, _, length = struct.unpack_from("<HHII", prefix)
            require(version == 1)
            blocks, head = [self.read(address + 16, length)], _MESSAGE_HEADS[0]
        found, head_size = [], head.size
        for block in blocks:
            at = 0
            while at + head_size <= len(block):
                kind, length, flags = head.unpack_from(block, at)
                at += head_size + length
                count -= 1
                if kind == _CONTINUATION:
                    require(len(blocks) < _MOST_BLOCKS)
                    further = self.read(*struct.unpack_from("<QQ", block, at - length))
                    blocks.append(checked(further, b"OCHK")[4:] if is_new else further)
                elif kind:
                    found.append((kind, b"" if flags & _SHARED else block[at - length : at]))
            require(at <= len(block) if is_new else at == len(block))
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

    def links(self, info: bytes, links: list[bytes]) -> dict[str, int]:
        """Do as `members` for a group of the newer format, which keeps more than a few `links` in a heap."""
        heap, tree = struct.unpack_from("<qq", info, 2 + 8 * (info[1] & 1))
        if heap != NOWHERE:
            space, ids = self._fractal_heap(heap), self._link_ids(tree)
            links = [b"" if kind else space[at : at + length] for kind, at, length in ids]
        return {name.decode(): address for _, name, address in sorted(map(_link_of, links))}

    def _link_ids(self, address: int) -> Iterator[tuple[int, int, int]]:
        """Return each link's kind, place and length in the heap. Two levels hold about 1,000 links."""
        header = self._read_checked(address, 6 + BTREE_2_FIELDS.size, b"BTHD\0")
        node_size, record_size, depth, root, count = BTREE_2_FIELDS.unpack_from(header, 6)
        require((node_size, record_size) == (512, _LINK_ID.size) and depth <= 1)
        records, leaves, end = b"", [(root, count)], 6 + count * record_size
        if depth:
            node = self._read_checked(root, end + (count + 1) * _LEAF.size, b"BTIN\0")
            records, leaves = node[6:end], list(_LEAF.iter_unpack(node[end:]))
        for leaf, count in leaves:
            records += self._read_checked(leaf, 6 + count * record_size, b"BTLF\0")[6:]
        return _LINK_ID.iter_unpack(records)

    def _fractal_heap(self, address: int) -> bytes:
        """Return the blocks of a group's heap, end to end. From the third row of them on, sizes double."""
        header = self._read_checked(address, 142, b"FRHP\0")
        width, first_size, root, n_rows = struct.unpack_from("<HQ12xqH", header, 110)
        addresses, space = [root], bytearray()
        if n_rows:
            table = self._read_checked(root, _HEAP_HEAD + 8 * width * n_rows, b"FHIB\0")
            addresses = np.frombuffer(table[_HEAP_HEAD:], "<i8").tolist()
        for number, at in enumerate(addresses):
            size = first_size << max(number // width - 1, 0)
            require(len(space) + size <= kernels.MOST_BYTES)
            if at == NOWHERE:
                space += bytes(size)
                continue
            # The checksum follows the head, and is of the block with zeros in its place.
            block, end = self.read(at, size), _HEAP_HEAD + CHECKSUM_BYTES
            zeroed = block[:_HEAP_HEAD] + bytes(CHECKSUM_BYTES) + block[end:]
            space += checked(zeroed + block[_HEAP_HEAD:end], b"FHDB\0")
        return bytes(space)

    def strings(self, references: bytes) -> bytes:
        """Return the strings that these refer to, each followed by a zero byte."""
        if self._descriptor >= 0 and not self.base:
            return self._strings_in(references, _NO_WORDS)
        if (found := self._seen.get(references)) is None:
            found = self._strings_in(*self._fetch_collections(np.frombuffer(references, REFERENCE).copy()))
            if len(references) + len(found) <= _SHORT_BYTES:
                self._seen[references] = found
        return found

    def _strings_in(self, references: bytes, fetched: Numbers) -> bytes:
        fields = np.frombuffer(references, "<u4").reshape(-1, 4)
        found = kernels.read_strings(-1 if len(fetched) else self._descriptor, fetched, self.size, fields)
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
        _, stored_type, stored_shape, values = attribute_parts(message)
        dtype, shape = dtype_of(stored_type), shape_of(stored_shape)[0]
        length = math.prod(shape) * (REFERENCE if dtype.hasobject else dtype).itemsize
        require(len(stored := values[:length]) == length)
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


def _link_of(message: bytes) -> tuple[int, bytes, int]:
    """Return a link's place in order of creation, or 0 if that is not kept, its name and its address."""
    version, flags = message[:2]
    require(version == 1)
    # The flags tell of optional fields: a type other than a hard link's, the place, and a character set.
    is_typed, order_bytes, width = bool(flags & 8), 8 * bool(flags & 4), 1 << (flags & 3)
    order = int.from_bytes(message[2 + is_typed :][:order_bytes], "little")
    start = 2 + is_typed + order_bytes + bool(flags & 16) + width
    end = start + int.from_bytes(message[start - width : start], "little")
    return order, message[start:end], NOWHERE if is_typed else struct.unpack_from("<q", message, end)[0]


@lru_cache(256)
def attribute_parts(message: bytes) -> tuple[str, bytes, bytes, bytes]:
    """Return an attribute's name, the messages with its type and its shape, and its values."""
    version, *sizes = struct.unpack_from("<4H", message)
    require(version in (1, 3))
    at, parts = 8 + (version == 3), []
    for size in sizes:
        parts.append(message[at : at + size])
        at += _padded(size) if version == 1 else size
    name, stored_type, stored_shape = parts
    require(name.index(0) == sizes[0] - 1)
    return name[:-1].decode(), stored_type, stored_shape, message[at:]


def has_attribute_heap(info: bytes) -> bool:
    """Return whether an object has too many attributes, or too large a one, to keep them in its header."""
    return bool(struct.unpack_from("<q", info, 2 + 2 * (info[1] & 1))[0] != NOWHERE)


def _padded(length: int) -> int:
    return (length + 7) & ~7


@lru_cache(256)
def dtype_of(message: bytes) -> np.dtype[Any]:
    """Read the type of little-endian numbers, of h5py's bool, or of strings as h5py writes them."""

    def integer(size: int, signed: bool) -> bytes:
        return struct.pack("<BBxxIHH", 0x10, 8 * signed, size, 0, 8 * size)

    def real(size: int, exponent: int, mantissa: int) -> bytes:
        bits, bias = 8 * size, 2 ** (exponent - 1) - 1
        head = struct.pack("<BBBxIHH", 0x11, 0x20, bits - 1, size, 0, bits)
        return head + struct.pack("<BBBBI", mantissa, exponent, 0, mantissa, bias)

    types = {integer(size, kind == "i"): f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}
    types |= {real(4, 8, 23): "<f4", real(8, 11, 52): "<f8"}
    for version in (1, 3, 4, 5):
        labels = b"FALSE\0\0\0TRUE\0\0\0\0" if version == 1 else b"FALSE\0TRUE\0"
        types[struct.pack("<BHxI", 8 | version << 4, 2, 1) + integer(1, True) + labels + b"\0\1"] = "?"
    types |= {struct.pack("<BBBxI", 0x19, 1, utf8, 16) + integer(1, False): "O" for utf8 in (0, 1)}
    if 0 < (size := int.from_bytes(message[4:8], "little")) <= _SHORT_BYTES:
        types |= {struct.pack("<BBxxI", 0x13, 1 | utf8 << 4, size): f"S{size}" for utf8 in (0, 1)}
    # Messages are padded with zeros.
    return np.dtype({known.rstrip(b"\0"): name for known, name in types.items()}[message.rstrip(b"\0")])


@lru_cache(256)
def shape_of(message: bytes) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
    """Return h5py's `shape` and `maxshape`."""
    version, rank, has_limits, kind = message[:4]
    require(version in (1, 2) and has_limits <= 1 and kind <= 1)  # The kind 2 has no values.
    sizes = struct.unpack_from(f"<{rank << has_limits}Q", message, 8 if version == 1 else 4)
    shape, limits = sizes[:rank], sizes[-rank:]
    require(all(size <= limit for size, limit in zip(shape, limits, strict=True)))
    return shape, tuple(None if limit == 2**64 - 1 else limit for limit in limits)


@lru_cache(256)
def codecs_of(message: bytes) -> tuple[codecs.Codec, ...]:
    version, count = message[:2]
    require(version in (1, 2))
    at, steps = 8 if version == 1 else 2, []
    for _ in range(count):
        code, name_bytes = struct.unpack_from("<HH", message, at)
        is_named = version == 1 or code >= 256  # Version 2 leaves out the names of HDF5's own filters.
        (n_values,) = struct.unpack_from("<H", message, at + (6 if is_named else 4))
        at += 8 + name_bytes if is_named else 6
        steps.append(codec_of(code, struct.unpack_from(f"<{n_values}I", message, at)))
        at += _padded(4 * n_values) if version == 1 else 4 * n_values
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
