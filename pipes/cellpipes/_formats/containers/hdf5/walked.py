"""Groups and arrays that behave as h5py's do, for remote files and those of a long list.

Even through its low-level API, h5py takes over 10 ms for a file's 36,601 gene names, as it allocates each.
These nodes are read by the walker, and get the names' bytes in about 1 ms.
h5py would also hold its one lock while it waits for a server, so that no two files could be opened at once.
Whatever they do not fully know, damage included, they hand to h5py: a node, an attribute or one read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from cellpipes._formats.containers.hdf5 import guards, walker
from cellpipes._formats.containers.hdf5.index import ChunkIndex
from cellpipes._formats.containers.hdf5.kernels import MOST_BYTES
from cellpipes._formats.containers.hdf5.walker import UNSUPPORTED, Walker, require
from cellpipes._imports import h5py
from cellpipes._matrix import codecs
from cellpipes._matrix.arrays import Header
from cellpipes._types import Array, Numbers

# Longer lists of strings go to h5py, whose fixed costs are nothing beside them.
_MOST_STRINGS = 10**6
# The messages with a fill value, which only unwritten data needs, a group's settings, and a time.
_IGNORED = {0x04, 0x05, 0x0A, 0x12}
_OF_ARRAY = {walker.SHAPE, walker.TYPE, walker.LAYOUT}
# The members of a categorical column and of a nullable one.
_ENCODINGS = (["categories", "codes"], ["mask", "values"])


class WalkedFile(NamedTuple):
    walker: Walker
    # Opens the same file with h5py, the first time that something is left to it.
    h5py_root: Callable[[], h5py.File]

    def node(self, address: int, name: str) -> WalkedNode:
        own: dict[int, bytes] = {}
        attributes, links = {}, []
        for kind, message in self.walker.messages(address):
            if kind == walker.ATTRIBUTE:
                attributes[walker.attribute_parts(message)[0]] = message
            elif kind == walker.ATTRIBUTE_INFO:
                require(not walker.has_attribute_heap(message))
            elif kind == walker.LINK:
                links.append(message)
            elif kind not in _IGNORED:
                require(kind not in own)
                own[kind] = message
        node: WalkedNode
        if own.keys() == {walker.SYMBOL_TABLE}:
            node = WalkedGroup(self.walker.members(own[walker.SYMBOL_TABLE]))
        elif own.keys() == {walker.LINK_INFO}:
            node = WalkedGroup(self.walker.links(own[walker.LINK_INFO], links))
        else:
            node = WalkedArray(self, own)
        node.file, node.name, node.attrs = self, name, _Attributes(self, name, attributes)
        return node


class _Attributes(Mapping[str, Any]):
    def __init__(self, file: WalkedFile, path: str, messages: dict[str, bytes]) -> None:
        self._file, self._path, self._messages = file, path, messages
        self._values: dict[str, object] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._messages

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            message = self._messages[name]
            try:
                self._values[name] = self._file.walker.attribute(message)
            except UNSUPPORTED:
                self._values[name] = guards.read_attribute(self._file.h5py_root()[self._path], name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._messages)

    def __len__(self) -> int:
        return len(self._messages)


class WalkedNode:
    file: WalkedFile
    name: str
    attrs: Mapping[str, Any]

    def in_h5py(self) -> Any:
        return self.file.h5py_root()[self.name]


class WalkedGroup(WalkedNode):
    def __init__(self, addresses: dict[str, int]) -> None:
        self._addresses = addresses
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
            with suppress(*UNSUPPORTED):
                return self.file.node(self._addresses[first], f"{self.name.rstrip('/')}/{first}")
        elif first in self._addresses and isinstance(member := self[first], WalkedGroup):
            return member[rest]
        return self.in_h5py()[path]


class WalkedArray(WalkedNode):
    """A vector or a matrix that is not empty."""

    def __init__(self, file: WalkedFile, messages: dict[int, bytes]) -> None:
        require(messages.keys() - {walker.FILTERS} == _OF_ARRAY)
        self.shape, self._limits = walker.shape_of(messages[walker.SHAPE])
        self.dtype = walker.dtype_of(messages[walker.TYPE])
        self.codecs = walker.codecs_of(messages[walker.FILTERS]) if walker.FILTERS in messages else ()
        self._layout = layout = walker.layout_of(messages[walker.LAYOUT])
        self.chunks = layout.chunks[:-1] or None
        self._stored_dtype = walker.REFERENCE if self.dtype.hasobject else self.dtype
        self._table: Numbers | None = None
        size, item = math.prod(self.shape), self._stored_dtype.itemsize
        require(len(self.shape) in (1, 2) and size and not (self.dtype.hasobject and size > _MOST_STRINGS))
        if self.chunks:
            require(layout.chunks[len(self.shape) :] == (item,) and all(self.chunks))
            require(codecs.can_decode(self.codecs))
        else:
            require(layout.size == size * item and 0 < layout.address <= file.walker.size - size * item)
            require(not self.codecs)

    def header(self, name: str) -> Header:
        chunks, compression = self.chunks or self.shape, walker.compression_of(self.codecs)
        return Header(name, self.shape, self._stored_dtype, chunks, compression)

    def chunk_index(self, name: str) -> ChunkIndex | None:
        with suppress(*UNSUPPORTED):
            return ChunkIndex(
                self.file.walker, self.header(name), self._layout, bool(self.codecs), self._limits[-1]
            )
        return None

    def chunk_table(self) -> Numbers | None:
        """Return the table of a `ChunkIndex`, or None unless every chunk is found."""
        if self.chunks is None:
            return np.array([[self.file.walker.base + self._layout.address], [self._layout.size], [0]])
        if self._table is None and (index := self.chunk_index(self.name)):
            with suppress(*UNSUPPORTED):
                table = index.read_whole(self.file.walker)
                self._table = table if np.count_nonzero(table[0]) == table.shape[1] else None
        return self._table

    def read(self, rows: slice) -> Array | None:
        """Return what h5py gives for `rows`, or None if h5py must read them."""
        try:
            stored = self.read_bytes(rows)
        except UNSUPPORTED:
            return None
        if self.dtype.hasobject:
            return np.array(stored.split(b"\0")[:-1], object)
        return np.frombuffer(bytearray(stored), self.dtype)

    def read_bytes(self, rows: slice) -> bytes:
        """Return some rows of a vector: its numbers as stored, or each string followed by a zero byte."""
        start, stop, step = rows.indices(self.shape[0])
        require(len(self.shape) == 1 and step == 1 and start < stop)
        item = self._stored_dtype.itemsize
        if self.chunks is None:
            stored = self.file.walker.read(self._layout.address + start * item, (stop - start) * item)
        else:
            stored = self._read_chunks(start * item, stop * item, self.chunks[0] * item)
        return self.file.walker.strings(stored) if self.dtype.hasobject else stored

    def _read_chunks(self, start: int, stop: int, chunk_bytes: int) -> bytes:
        if chunk_bytes > MOST_BYTES or (table := self.chunk_table()) is None:
            raise ValueError("its chunks are left to h5py.")
        listed = table[:, start // chunk_bytes : -(-stop // chunk_bytes)].T.tolist()
        read, base = self.file.walker.read, self.file.walker.base
        stored = [(np.frombuffer(read(at - base, size), np.uint8), mask) for at, size, mask in listed]
        try:
            decoded = [codecs.decode(chunk, self.codecs, chunk_bytes, mask).data for chunk, mask in stored]
        except Exception as error:  # Each decoder has errors of its own.
            raise ValueError("a chunk cannot be decoded.") from error
        return b"".join(decoded)[start % chunk_bytes :][: stop - start]


def column_bytes(node: object) -> list[bytes]:
    """Return all that a column is decoded from, or raise one of `UNSUPPORTED`.

    Columns with equal bytes have equal values. The strings themselves are among the bytes: an array holds
    only references to the file's heap, which are the same for any other names of the same lengths.
    """
    if isinstance(node, WalkedGroup) and list(node) in _ENCODINGS:
        return [piece for member in node for piece in (member.encode(), *column_bytes(node[member]))]
    if not isinstance(node, WalkedArray) or "categories" in node.attrs:
        raise ValueError("the column is left to h5py.")
    return [node.dtype.str.encode(), node.read_bytes(slice(None))]
