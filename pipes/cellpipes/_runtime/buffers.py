"""Reuse large buffers, since fresh pages cost more than the work of filling them."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from cellpipes._types import Array

# Below this, the allocator is as fast as the pool, and a copy through a socket as fast as shared memory.
SMALL_BYTES = 64 << 10
_ALIGNMENT = 64


def lease(block: Array) -> Array:
    """Return an array over `block` that lives exactly as long as any view or tensor made from it.

    numpy points a view at the first array in its chain that does not rest on another array. The
    memoryview makes that the lease, and not the block.
    """
    return np.frombuffer(block.data, np.uint8)


def private_block(n_bytes: int) -> Array:
    """Return aligned bytes of this process's own memory."""
    block = np.empty(n_bytes + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + n_bytes]


class BufferPool:
    """Hands out arrays, and reuses a block once nothing refers to the array that was made from it."""

    def __init__(self, make_block: Callable[[int], Array] = private_block, capacity: int = 64) -> None:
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
