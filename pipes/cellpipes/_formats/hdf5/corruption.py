"""A guard against the HDF5 library's endless loop on a damaged heap of strings.

Variable-length strings, such as barcodes and most attributes, are stored in global heap collections. The
library walks one by its objects' sizes, and never returns from a size of zero, as a zeroed stretch of a file
gives. It holds the GIL meanwhile, so not even Ctrl-C helps. Strings are therefore read through a stream that
walks each collection first.
"""

import io
from typing import Any, BinaryIO

import numpy as np

from cellpipes._kernels.jit import kernel
from cellpipes._types import Array

SIGNATURE = b"GCOL\x01\0\0\0"
# A collection and each of its objects start with two 8-byte words, of which the second is the size.
HEADER_BYTES = 16
MOST_BYTES_CHECKED = 1 << 28
# What a dataset stores for each string.
REFERENCE = np.dtype([("length", "<u4"), ("collection", "<u8"), ("object", "<u4")])


@kernel
def _walk_ends(words: Array) -> bool:
    at = 2
    while at + 2 <= len(words):
        size, is_free_space = words[at + 1], words[at] & 0xFFFF == 0
        # The size of free space includes its header, and that of a string is not yet rounded up to words.
        if size < 0 or (is_free_space and (size == 0 or size % 8 != 0)):
            return bool(size >= 8 * (len(words) - at))
        at += size // 8 if is_free_space else 3 + (size - 1) // 8
    return True


class HeapGuard(io.RawIOBase):
    """A stream for `h5py.File` that raises in place of handing over a collection with no proper end."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self._name = stream, name

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._stream.tell()
        count: int = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        head = bytes(memoryview(buffer)[: min(count, HEADER_BYTES)])
        if head.startswith(SIGNATURE):
            size = int.from_bytes(head[len(SIGNATURE) :], "little")
            self._stream.seek(start)
            collection = self._stream.read(min(size, MOST_BYTES_CHECKED))
            self._stream.seek(start + count)
            if not _walk_ends(np.frombuffer(collection, "<i8", len(collection) // 8)):
                raise OSError(f"{self._name} is corrupt: the heap of strings at byte {start:,} is damaged.")
        return count

    def check_lengths(self, dataset: Any) -> None:
        """Refuse strings longer than the file: the library would first fill gigabytes of memory for each."""
        start, size = dataset.id.get_offset(), dataset.id.get_storage_size()
        if start is None or dataset.dtype != object or not size or size != dataset.size * REFERENCE.itemsize:
            return
        file_size = self._stream.seek(0, io.SEEK_END)
        self._stream.seek(start)
        stored = self._stream.read(min(size, file_size))
        references = np.frombuffer(stored, REFERENCE, len(stored) // REFERENCE.itemsize)
        if int(references["length"].max(initial=0)) > file_size:
            raise OSError(f"{self._name} is corrupt: {dataset.name} claims a string longer than the file.")
