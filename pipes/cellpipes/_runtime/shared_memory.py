"""Memory that processes share. It has no name, so none is left behind however they end."""

import ctypes
import errno
import itertools
import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np

from cellpipes._types import Array

SHARED_MEMORY_FOLDER = "/dev/shm"

# Python's mmap keeps a descriptor for each map, and a loader holds hundreds of maps.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int64,
]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_numbers = itertools.count()


class Mapping:
    """A file mapped into memory, until the last array over it is gone."""

    def __init__(
        self, descriptor: int, size: int, *, copy_on_write: bool = False, writable: bool = True
    ) -> None:
        flags = mmap.MAP_PRIVATE if copy_on_write else mmap.MAP_SHARED
        protection = mmap.PROT_READ | mmap.PROT_WRITE * writable
        self.address: int = _libc.mmap(None, size, protection, flags, descriptor, 0)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"Cannot map {size} bytes of shared memory")
        self.size = size
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (self.address, False)}

    def array(self) -> Array:
        return np.asarray(self)


class Segment(Mapping):
    """New shared memory, which other processes map through its descriptor."""

    def __init__(self, size: int) -> None:
        self.number = next(_numbers)
        # True if shared memory was full, so that this lies in a temporary file.
        self.spilled = False
        try:
            self.descriptor = _reserve(size, SHARED_MEMORY_FOLDER)
        except OSError as error:
            self.spilled = error.errno != errno.ENOENT  # macOS has no such folder to fill.
            self.descriptor = _reserve(size, tempfile.gettempdir())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        super().__init__(self.descriptor, size)


def _reserve(size: int, folder: str) -> int:
    """Make a nameless file, and claim its space now: running out of it later would be a bus error."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.truncate(size)
            return os.dup(file.fileno())
    except OSError as error:
        error.add_note(f"Workers need {size:,} bytes in {folder}. Make room, set TMPDIR, or use workers=0.")
        raise
