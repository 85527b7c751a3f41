"""What a stage may use while it makes a batch: reused buffers, shared memory and idle threads."""

import ctypes
import errno
import itertools
import math
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cellpipes._types import Allocate, Array

# Below this, the allocator is as fast as the pool, and a copy through a socket as fast as shared memory.
SMALL_BYTES = 64 << 10
_ALIGNMENT = 64
_SHARED_MEMORY_FOLDER = "/dev/shm"

# Python's mmap keeps a descriptor for each map, and a loader holds hundreds of maps.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_segment_numbers = itertools.count()


def _unsplit(work: Callable[[slice], object], length: int, parts: int) -> list[object]:
    return [work(slice(0, length))]


class Resources(NamedTuple):
    """By default: fresh memory, and the calling thread alone."""

    allocate: Allocate = np.empty
    # `split(work, length, parts)` calls `work` on up to `parts` slices, with the help of idle threads.
    split: Callable[[Callable[[slice], object], int, int], object] = _unsplit
    # The accelerator of the training thread, which pinning on another thread must use too.
    device_index: int | None = None
    # True if results are to be built in pinned memory.
    pins: bool = False


DEFAULT_RESOURCES = Resources()


def lease(block: Array) -> Array:
    """Return an array over `block` that lives exactly as long as any view or tensor made from it.

    numpy points a view at the first array in its chain that does not rest on another array. The
    memoryview makes that the lease, and not the block.
    """
    return np.frombuffer(block.data, np.uint8)


def _private_block(n_bytes: int) -> Array:
    """Return aligned bytes of this process's own memory."""
    block = np.empty(n_bytes + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + n_bytes]


class BufferPool:
    """Hands out arrays, and reuses a block once nothing refers to it, since page faults are slow."""

    def __init__(self, make_block: Callable[[int], Array] = _private_block, capacity: int = 64) -> None:
        self._make_block = make_block
        self._capacity = capacity
        # The least recently taken first.
        self._blocks: list[tuple[Array, weakref.ref[Array]]] = []
        self._lock = threading.Lock()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Do as `np.empty`."""
        if math.prod(shape) * np.dtype(dtype).itemsize < SMALL_BYTES:
            return np.empty(shape, dtype)
        return self.allocate_pooled(shape, dtype)

    def allocate_pooled(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Do as `np.empty`, in one of the pool's blocks however small the array is."""
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        with self._lock:
            block = self._take_free(n_bytes)
            if block is None:
                # Sparse batches vary in size, so leave room for the next to be larger.
                block = self._make_block(n_bytes + n_bytes // 8 + _ALIGNMENT)
            leased = lease(block)
            self._blocks.append((block, weakref.ref(leased)))
            if len(self._blocks) > self._capacity:
                del self._blocks[0]  # If it is in use, its last user frees it.
        return leased[:n_bytes].view(dtype).reshape(shape)

    def _take_free(self, n_bytes: int) -> Array | None:
        outgrown = None
        # The most recent block is the likeliest to be in the cache.
        for place in range(len(self._blocks) - 1, -1, -1):
            block, user = self._blocks[place]
            if n_bytes // 2 <= block.size <= 2 * n_bytes + SMALL_BYTES and user() is None:
                if block.size >= n_bytes:
                    del self._blocks[place]
                    return block
                outgrown = place
        if outgrown is not None:
            del self._blocks[outgrown]
        return None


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
    """New shared memory. It has no name, so none is left behind: other processes map its descriptor."""

    def __init__(self, size: int) -> None:
        self.number = next(_segment_numbers)
        # True if shared memory was full, so that this lies in a temporary file.
        self.spilled = False
        try:
            self.descriptor = _reserve(size, _SHARED_MEMORY_FOLDER)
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
