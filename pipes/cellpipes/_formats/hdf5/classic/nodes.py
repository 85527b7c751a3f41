"""Groups and arrays of a classic file, which behave as h5py's do."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from cellpipes._formats.hdf5 import corruption
from cellpipes._formats.hdf5.classic import messages
from cellpipes._formats.hdf5.classic.file import UNACCOUNTED, ClassicFile, Unaccounted, require
from cellpipes._imports import h5py
from cellpipes._kernels.classic_hdf5 import MOST_BYTES
from cellpipes._matrix import codecs
from cellpipes._types import Array, Numbers

# Longer lists of strings go to h5py, whose fixed costs are nothing beside them.
_MOST_STRINGS = 10**6
_OF_ARRAY = {messages.SHAPE, messages.TYPE, messages.LAYOUT}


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
                self._values[name] = messages.attribute_value(message, self._file)
            except UNACCOUNTED:
                self._values[name] = corruption.read_attribute(self._h5py_root()[self._name], name)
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
        if kind == messages.ATTRIBUTE:
            attributes[messages.attribute_name(message)] = message
        elif kind not in messages.IGNORED:
            require(kind not in own)
            own[kind] = message
    is_group = own.keys() == {messages.SYMBOL_TABLE}
    node = (ClassicGroup if is_group else ClassicArray)(file, name, h5py_root, own)
    node.attrs = Attributes(node, attributes)
    return node


class ClassicGroup(ClassicNode):
    def __init__(
        self, file: ClassicFile, name: str, h5py_root: Callable[[], h5py.File], own: dict[int, bytes]
    ) -> None:
        super().__init__(file, name, h5py_root)
        self._addresses = file.members(*struct.unpack_from("<QQ", own[messages.SYMBOL_TABLE]))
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
        require(own.keys() - {messages.FILTERS} == _OF_ARRAY)
        self.shape, self.dtype = messages.shape_of(own[messages.SHAPE]), messages.dtype_of(own[messages.TYPE])
        self.address, self.chunks = messages.layout_of(own[messages.LAYOUT], self.shape, self.dtype)
        self.codecs = messages.codecs_of(own[messages.FILTERS]) if messages.FILTERS in own else ()
        size = math.prod(self.shape)
        require(len(self.shape) in (1, 2) and size and not (self.dtype.hasobject and size > _MOST_STRINGS))
        require(not self.codecs or (self.chunks and codecs.can_decode(self.codecs)))

    def list_chunks(self) -> Numbers:
        """Return rows of the chunks' addresses, stored sizes and filter masks. All are in the file."""
        chunk_bytes = math.prod(self.chunks or self.shape) * messages.item_bytes(self.dtype)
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
        item = messages.item_bytes(self.dtype)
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
