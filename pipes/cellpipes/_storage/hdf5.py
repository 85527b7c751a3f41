"""HDF5 files. h5py reads their metadata, and the values are read around it where that can be verified."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

import h5py
import hdf5plugin  # noqa: F401  (registers Blosc, zstd and other filters with h5py)

from cellpipes._storage.arrays import LibraryArray, StoredArray
from cellpipes._storage.checks import reading
from cellpipes._storage.container import Container
from cellpipes._storage.files import File, LocalFile
from cellpipes._storage.hdf5_arrays import direct_array, hdf5_header

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def is_hdf5(stream: BinaryIO, size: int) -> bool:
    """Look for the signature, which follows a user block of 0, 512, 1024, ... bytes."""
    position = 0
    while position < min(size, 1 << 24):
        stream.seek(position)
        if stream.read(len(_SIGNATURE)) == _SIGNATURE:
            return True
        position = 2 * position or 512
    return False


def flush_writers(path: str) -> None:
    """Put on disk what this process has written to the file through h5py, since reads go around h5py."""
    for identifier in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        with suppress(OSError, ValueError, RuntimeError):  # Closed meanwhile, or not a file on disk.
            if identifier.get_intent() & h5py.h5f.ACC_RDWR and is_handle_of(identifier, path):
                h5py.h5f.flush(identifier)


def is_handle_of(identifier: Any, path: str) -> bool:
    """Tell whether an open HDF5 file is the one now at `path`."""
    if identifier.get_access_plist().get_driver() != h5py.h5fd.SEC2 or not os.path.exists(path):
        return False
    return os.path.samestat(os.fstat(identifier.get_vfd_handle()), os.stat(path))


def _open_local(path: str) -> Any:
    # HDF5 refuses locking options that differ from those of a handle that this process already has.
    for locking in (False, None, True):
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if "locking" not in str(error):
                raise
    return h5py.File(path, "r", locking="best-effort")


class HDF5Container(Container):
    format = "hdf5"

    def __init__(self, file: File) -> None:
        self.name = file.name
        self._file = file

    @contextmanager
    def root(self) -> Iterator[Any]:
        file = self._file
        file.check()
        with ExitStack() as stack, reading(self.name):
            try:
                if isinstance(file, LocalFile):
                    root = stack.enter_context(_open_local(file.name))
                else:
                    root = stack.enter_context(h5py.File(stack.enter_context(file.open()), "r"))
            except OSError as error:
                if error.errno or type(error) is not OSError:
                    raise
                file.check()
                fault = "truncated" if "truncated" in str(error) else "truncated or corrupt"
                raise OSError(f"{self.name} is an HDF5 file, but is {fault}: {error}") from error
            try:
                yield root
            finally:
                file.check()

    def open_array(self, node: Any, name: str) -> StoredArray:
        home = node.file
        if isinstance(self._file, LocalFile) and not is_handle_of(home.id, self.name):
            self._file.check()
            linked = HDF5Container(LocalFile(os.path.abspath(home.filename)))  # Through an external link.
            return linked._open_own_array(node, name)
        return self._open_own_array(node, name)

    def _open_own_array(self, node: Any, name: str) -> StoredArray:
        if node.is_virtual and not isinstance(self._file, LocalFile):
            raise ValueError(
                f"{name} is a virtual dataset, which cannot be read remotely. Download its files."
            )
        header = hdf5_header(node, name)
        return direct_array(node, header, self._file) or LibraryArray(
            header, partial(self.element, node.name)
        )
