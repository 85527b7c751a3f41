"""Read with h5py safely: load its filters, and refuse the damage that makes HDF5 hang or crash.

Variable-length strings, such as barcodes and most attributes, are stored in global heap collections. The
library walks one by its objects' sizes, and never returns from a size of zero, which a zeroed stretch of a
file has. It holds the GIL meanwhile, so not even Ctrl-C helps. Strings are therefore read through a second
handle, whose stream walks each collection first. The first handle stays, since one that reads through a
stream cannot follow links to other files.
"""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from cellpipes._formats.containers.hdf5.kernels import COLLECTION, find_strings
from cellpipes._formats.containers.hdf5.walker import REFERENCE
from cellpipes._imports import h5py, load_hdf5_filters
from cellpipes._io.file import File

if TYPE_CHECKING:
    from typing_extensions import Buffer

# Real collections are far smaller. This bounds what a damaged size makes the guard read.
_MOST_BYTES_CHECKED = 1 << 28
# The filters that come with h5py: deflate, shuffle, Fletcher-32, szip, n-bit, scale-offset and LZF.
_BUILT_IN = {1, 2, 3, 4, 5, 6, 32000}


class _GuardedFiles(threading.local):
    def __init__(self) -> None:
        # The second handle and its stream, by HDF5's number for the open file.
        self.by_number: dict[object, tuple[h5py.File, _HeapGuard]] = {}


_guarded_files = _GuardedFiles()


@contextmanager
def guarding(root: h5py.File, file: File) -> Iterator[None]:
    """Within the block, `guarded` and `read_attribute` protect reads from the nodes of `root`."""
    files, number = _guarded_files.by_number, root.id.fileno
    if number in files:
        yield
        return
    with file.open() as stream, h5py.File(guard := _HeapGuard(stream, file), "r") as handle:
        files[number] = handle, guard
        try:
            yield
        finally:
            del files[number]


def guarded(node: h5py.HLObject, rows: slice) -> h5py.HLObject:
    """Return the same node, from which the strings in `rows` are safe to read."""
    if node.id.fileno not in _guarded_files.by_number:
        return node
    handle, guard = _guarded_files.by_number[node.id.fileno]
    if isinstance(node, h5py.Dataset):
        _check_type(node.id.get_type(), node.name)
        guard.check_lengths(node, rows)
    return handle[node.name]


def read_attribute(node: h5py.HLObject, name: str) -> object:
    """Return the value of an attribute that exists, or None if it is empty."""
    _check_type(node.attrs.get_id(name).get_type(), f"The attribute {name!r} of {node.name}")
    if second := _guarded_files.by_number.get(node.id.fileno):
        node = second[0][node.name]
    value = node.attrs[name]
    return None if isinstance(value, h5py.Empty) else value


def _check_type(stored: h5py.h5t.TypeID, what: str) -> None:
    # One wrong bit turns a string type into a sequence of no known kind, which crashes the library.
    # `detect_class` would take the strings inside a compound for sequences too.
    kind = stored.get_class()
    if kind == h5py.h5t.COMPOUND:
        for number in range(stored.get_nmembers()):
            _check_type(stored.get_member_type(number), what)
    elif kind == h5py.h5t.ARRAY:
        _check_type(stored.get_super(), what)
    elif kind == h5py.h5t.VLEN:
        raise ValueError(f"{what} holds sequences in place of text or numbers.")


def load_filters_of(node: h5py.HLObject) -> None:
    """Import hdf5plugin if h5py may need it to read `node`. Groups and virtual datasets do not show that."""
    if isinstance(node, h5py.Dataset):
        options = node.id.get_create_plist()
        used = {options.get_filter(number)[0] for number in range(options.get_nfilters())}
        if used <= _BUILT_IN and options.get_layout() != h5py.h5d.VIRTUAL:
            return
    load_hdf5_filters()


class _HeapGuard(io.RawIOBase):
    """A stream for `h5py.File` that raises in place of handing over a collection with no proper end."""

    def __init__(self, stream: BinaryIO, file: File) -> None:
        self._stream, self._name, self._size = stream, file.name, file.size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Buffer) -> int:
        start = self._stream.tell()
        count: int = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        head = bytes(memoryview(buffer)[: min(count, 16)])
        if int.from_bytes(head[:8], "little") == COLLECTION:
            self._stream.seek(start)
            stored = bytearray(
                self._stream.read(min(int.from_bytes(head[8:], "little"), _MOST_BYTES_CHECKED))
            )
            self._stream.seek(start + count)
            places = np.zeros(1 << 16, np.uint32)  # For every number that a string can have.
            if not find_strings(np.frombuffer(stored, "<i8", len(stored) // 8), places):
                raise OSError(f"{self._name} is corrupt: the heap of strings at byte {start:,} is damaged.")
        return count

    def check_lengths(self, dataset: h5py.Dataset, rows: slice) -> None:
        """Refuse strings longer than the file: the library would first fill gigabytes of memory for each."""
        start = dataset.id.get_offset()
        size = 0 if start is None else dataset.id.get_storage_size()  # Of chunks, it reads their whole index.
        if dataset.dtype != object or not size or size != dataset.size * REFERENCE.itemsize:
            return
        span = range(dataset.size)[rows if dataset.ndim == 1 else slice(None)]
        self._stream.seek(start + span.start * REFERENCE.itemsize)
        stored = self._stream.read(min(len(span) * REFERENCE.itemsize, self._size))
        references = np.frombuffer(stored, REFERENCE, len(stored) // REFERENCE.itemsize)
        if int(references["length"].max(initial=0)) > self._size:
            raise OSError(f"{self._name} is corrupt: {dataset.name} claims a string longer than the file.")
