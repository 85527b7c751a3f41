"""HDF5 files that this process has open for writing, as a backed AnnData may."""

from __future__ import annotations

import os
import sys
import zlib
from contextlib import suppress
from typing import BinaryIO

from cellpipes._errors import FileChangedError
from cellpipes._imports import h5py
from cellpipes._io.local import LocalFile, Stamp

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# The part of a superblock that holds its "open for writing" flag and its checksum.
_FLAG_BYTES = 48
# The pieces that `_FileWithWriter` compares.
_SAMPLES = 256
_SAMPLE_BYTES = 64 << 10


def is_hdf5(stream: BinaryIO, size: int) -> bool:
    """Look for the signature, which follows a user block of 0, 512, 1024, ... bytes."""
    position = 0
    while position < min(size, 1 << 24):
        stream.seek(position)
        if stream.read(len(SIGNATURE)) == SIGNATURE:
            return True
        position = 2 * position or 512
    return False


def is_handle_of(identifier: h5py.h5f.FileID, path: str) -> bool:
    """Return whether an open HDF5 file is the one now at `path`."""
    if identifier.get_access_plist().get_driver() != h5py.h5fd.SEC2 or not os.path.exists(path):
        return False
    return os.path.samestat(os.fstat(identifier.get_vfd_handle()), os.stat(path))


def snapshot_local_file(path: str) -> LocalFile:
    """Return the file as it is now, after flushing what h5py has yet to write: reads go around h5py."""
    if "h5py" not in sys.modules:
        return LocalFile(path)
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET
    for identifier in h5py.h5f.get_obj_ids(types=kinds):
        with suppress(OSError, ValueError, RuntimeError):  # Closed meanwhile.
            # A dataset keeps its file open after the h5py.File is gone.
            file = h5py.h5i.get_file_id(identifier)
            if file.get_intent() & h5py.h5f.ACC_RDWR and is_handle_of(file, path):
                h5py.h5f.flush(file)
                break
    else:
        return LocalFile(path)
    return _FileWithWriter(path)


class _FileWithWriter(LocalFile):
    """Merely closing the writer rewrites the superblock, so a new time is excused if the content is the same.

    Up to 16 MiB are compared: the whole of a small file, and evenly spread pieces of a larger one.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.version = None  # The writer may change it within one tick of the clock.
        self._digest = self._sample()

    def _sample(self) -> int:
        digest = 0
        with open(self.name, "rb") as stream:
            for start in range(0, self.size, max(_SAMPLE_BYTES, self.size // _SAMPLES)):
                stream.seek(start)
                piece = stream.read(_SAMPLE_BYTES)
                if (at := piece.find(SIGNATURE)) >= 0:
                    piece = piece[:at] + piece[at + _FLAG_BYTES :]
                digest = zlib.crc32(piece, digest)
        return digest

    def check(self) -> None:
        try:
            super().check()
        except FileChangedError:
            if not os.path.isfile(self.name):
                raise
            now = Stamp.of(os.stat(self.name))
            if (now.inode, now.size) != (self.stamp.inode, self.size) or self._sample() != self._digest:
                raise
            self.stamp = now

    def borrow(self) -> int:
        try:
            return super().borrow()
        except FileChangedError:
            self.check()
            return super().borrow()
