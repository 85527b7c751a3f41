"""Groups and arrays of a classic file, which behave as h5py's do.

The messages of an object's header, by "HDF5 File Format Specification", section IV.A.2.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cellpipes._formats.containers.hdf5 import guards
from cellpipes._formats.containers.hdf5.walker import UNACCOUNTED, ClassicFile, Unaccounted, require
from cellpipes._imports import h5py
from cellpipes._kernels.classic_hdf5 import MOST_BYTES
from cellpipes._matrix import codecs
from cellpipes._matrix.codecs import Codec
from cellpipes._types import Array, Numbers

# Longer lists of strings go to h5py, whose fixed costs are nothing beside them.
_MOST_STRINGS = 10**6


class Attributes(Mapping[str, Any]):
    def __init__(self, node: ClassicNode, stored: dict[str, bytes]) -> None:
        self._file, self._name, self._h5py_root, self._stored = node.file, node.name, node.h5py_root, stored
        self._values: dict[str, object] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            message = self._stored[name]
            try:
                self._values[name] = attribute_value(message, self._file)
            except UNACCOUNTED:
                self._values[name] = guards.read_attribute(self._h5py_root()[self._name], name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class ClassicNode:
    """`h5py_root` opens the same file with h5py, the first time that something is left to it."""

    attrs: Mapping[str, Any]

    def __init__(self, file: ClassicFile, name: str, h5py_root: Callable[[], h5py.File]) -> None:
        self.file, self.name, self.h5py_root = file, name, h5py_root

    def in_h5py(self) -> Any:
        return self.h5py_root()[self.name]


def open_node(file: ClassicFile, address: int, name: str, h5py_root: Callable[[], h5py.File]) -> ClassicNode:
    own: dict[int, bytes] = {}
    attributes = {}
    for kind, message in file.messages(address):
        if kind == ATTRIBUTE:
            attributes[attribute_name(message)] = message
        elif kind not in IGNORED:
            require(kind not in own)
            own[kind] = message
    is_group = own.keys() == {SYMBOL_TABLE}
    node = (ClassicGroup if is_group else ClassicArray)(file, name, h5py_root, own)
    node.attrs = Attributes(node, attributes)
    return node


class ClassicGroup(ClassicNode):
    def __init__(
        self, file: ClassicFile, name: str, h5py_root: Callable[[], h5py.File], own: dict[int, bytes]
    ) -> None:
        super().__init__(file, name, h5py_root)
        self._addresses = file.members(*struct.unpack_from("<QQ", own[SYMBOL_TABLE]))
        # Tables from before anndata 0.8 point to their categories in ways that need h5py's own nodes.
        require("__categories" not in self._addresses)
        self._opened: dict[str, Any] = {}

    def keys(self) -> Iterator[str]:
        return iter(self._addresses)

    __iter__ = keys

    def __contains__(self, path: str) -> bool:
        first, _, rest = path.partition("/")
        if first in ("", "."):
            return path in self.in_h5py()
        if first not in self._addresses or not rest:
            return first in self._addresses
        return hasattr(member := self[first], "keys") and rest in member

    def __getitem__(self, path: str) -> Any:
        if path not in self._opened:
            self._opened[path] = self._open(path)
        return self._opened[path]

    def get(self, path: str) -> Any:
        return self[path] if path in self else None  # noqa: SIM401

    def _open(self, path: str) -> Any:
        first, _, rest = str(path).partition("/")
        if first in self._addresses and not rest:
            with suppress(*UNACCOUNTED):
                name = f"{self.name.rstrip('/')}/{first}"
                return open_node(self.file, self._addresses[first], name, self.h5py_root)
        elif first in self._addresses and isinstance(member := self[first], ClassicGroup):
            return member[rest]
        return self.in_h5py()[path]


class ClassicArray(ClassicNode):
    """A vector or a matrix that is not empty."""

    def __init__(
        self, file: ClassicFile, name: str, h5py_root: Callable[[], h5py.File], own: dict[int, bytes]
    ) -> None:
        super().__init__(file, name, h5py_root)
        require(own.keys() - {FILTERS} == _OF_ARRAY)
        self.shape, self.dtype = shape_of(own[SHAPE]), dtype_of(own[TYPE])
        self.address, self.chunks = layout_of(own[LAYOUT], self.shape, self.dtype)
        self.codecs = codecs_of(own[FILTERS]) if FILTERS in own else ()
        size = math.prod(self.shape)
        require(len(self.shape) in (1, 2) and size and not (self.dtype.hasobject and size > _MOST_STRINGS))
        require(not self.codecs or (self.chunks and codecs.can_decode(self.codecs)))

    def list_chunks(self) -> Numbers:
        """Return rows of the chunks' addresses, stored sizes and filter masks. All are in the file."""
        chunk_bytes = math.prod(self.chunks or self.shape) * item_bytes(self.dtype)
        if self.chunks is None:
            require(self.address + chunk_bytes <= self.file.size)
            return np.array([[self.address], [chunk_bytes], [0]])
        table = self.file.chunks(self.address, self.shape, self.chunks)
        require(self.codecs or (table[1] == chunk_bytes).all())
        return table

    def read_bytes(self, rows: slice) -> bytes:
        """Return some rows of a vector: its numbers as stored, or each string followed by a zero byte."""
        start, stop, step = rows.indices(self.shape[0])
        require(len(self.shape) == 1 and step == 1 and start < stop)
        item = item_bytes(self.dtype)
        if self.chunks is None:
            stored = self.file.read(self.address + start * item, (stop - start) * item)
        else:
            stored = self._read_chunks(start * item, stop * item, self.chunks[0] * item)
        return self.file.strings(stored) if self.dtype.hasobject else stored

    def _read_chunks(self, start: int, stop: int, chunk_bytes: int) -> bytes:
        require(chunk_bytes <= MOST_BYTES)
        some = slice(start // chunk_bytes, -(-stop // chunk_bytes))
        listed = self.list_chunks()[:, some].T.tolist()
        stored = [(np.frombuffer(self.file.read(at, size), np.uint8), mask) for at, size, mask in listed]
        try:
            decoded = [codecs.decode(chunk, self.codecs, chunk_bytes, mask).data for chunk, mask in stored]
        except Exception as error:  # Each decoder has errors of its own.
            raise Unaccounted from error
        return b"".join(decoded)[start % chunk_bytes :][: stop - start]

    def read(self, rows: slice) -> Array | None:
        """Return what h5py gives for `rows`, or None if h5py must read them."""
        try:
            stored = self.read_bytes(rows)
        except UNACCOUNTED:
            return None
        if self.dtype.hasobject:
            return np.array(stored.split(b"\0")[:-1], object)
        return np.frombuffer(bytearray(stored), self.dtype)


SHAPE, TYPE, LAYOUT, FILTERS, ATTRIBUTE, SYMBOL_TABLE = 0x01, 0x03, 0x08, 0x0B, 0x0C, 0x11
# The two kinds of fill value, which only unwritten data needs, and the time of the last change.
IGNORED = frozenset({0x04, 0x05, 0x12})
# What is stored for a string: its length, its collection's address, and its number there.
_REFERENCE_BYTES = 16
_CONTIGUOUS, _CHUNKED = b"\3\1", b"\3\2"
_CODECS = {1: "zlib", 2: "shuffle", 32000: "lzf"}


def _known_types() -> dict[bytes, np.dtype[Any]]:
    """Return little-endian numbers, h5py's bool and strings of variable length, by their messages."""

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
    return {message.rstrip(b"\0"): np.dtype(name) for message, name in types.items()}


_TYPES = _known_types()


def dtype_of(message: bytes) -> np.dtype[Any]:
    return _TYPES[message.rstrip(b"\0")]


def item_bytes(dtype: np.dtype[Any]) -> int:
    return _REFERENCE_BYTES if dtype.hasobject else dtype.itemsize


@lru_cache(256)
def shape_of(message: bytes) -> tuple[int, ...]:
    version, rank, has_limits = struct.unpack_from("<BBB", message)
    require(version == 1 and has_limits <= 1)
    sizes = struct.unpack_from(f"<{rank << has_limits}Q", message, 8)
    require(all(size <= limit for size, limit in zip(sizes, sizes[rank:], strict=False)))
    return sizes[:rank]


class Layout(NamedTuple):
    # Of the values, or of the tree that lists the chunks.
    address: int
    chunks: tuple[int, ...] | None


def layout_of(message: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Layout:
    if message.startswith(_CONTIGUOUS):
        address, length = struct.unpack_from("<qQ", message, 2)
        require(address > 0 and length == math.prod(shape) * item_bytes(dtype))
        return Layout(address, None)
    count, address, *chunks, item = struct.unpack_from(f"<Bq{len(shape) + 1}I", message, 2)
    require(message.startswith(_CHUNKED) and count == len(shape) + 1)
    require(item == item_bytes(dtype) and all(chunks))
    return Layout(address, tuple(chunks))


@lru_cache(256)
def codecs_of(message: bytes) -> tuple[Codec, ...]:
    version, count = struct.unpack_from("<BB", message)
    require(version == 1)
    at, steps = 8, []
    for _ in range(count):
        code, name_bytes, _, n_values = struct.unpack_from("<4H", message, at)
        at += 8 + name_bytes
        name = _CODECS[code]
        steps.append(Codec(name, struct.unpack_from("<I", message, at)[0] if name == "shuffle" else 1))
        at += 4 * (n_values + n_values % 2)
    return tuple(steps)


def attribute_name(message: bytes) -> str:
    version, length = struct.unpack_from("<HH", message)
    require(version == 1 and message.index(0, 8) == 7 + length)
    return message[8 : 7 + length].decode()


def attribute_value(message: bytes, file: ClassicFile) -> object:
    """Return what h5py does: a string, a numpy scalar or an array."""
    name_bytes, type_bytes, shape_bytes = struct.unpack_from("<3H", message, 2)
    type_at = 8 + _padded(name_bytes)
    shape_at = type_at + _padded(type_bytes)
    dtype = dtype_of(message[type_at : type_at + type_bytes])
    shape = shape_of(message[shape_at : shape_at + shape_bytes])
    length = math.prod(shape) * item_bytes(dtype)
    stored = message[shape_at + _padded(shape_bytes) :][:length]
    require(len(stored) == length)
    if not dtype.hasobject:
        return np.frombuffer(stored, dtype).reshape(shape)[()]
    texts = file.strings(stored).decode().split("\0")[:-1]
    return np.array(texts, object).reshape(shape) if shape else texts[0]


def _padded(length: int) -> int:
    return (length + 7) & ~7


_OF_ARRAY = {SHAPE, TYPE, LAYOUT}
