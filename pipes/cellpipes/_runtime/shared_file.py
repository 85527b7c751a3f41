"""A temporary file for results that take long to make, which a process shares with its workers.

It has no name, so nothing is left behind after a kill. Forked workers inherit its descriptor, and
`SharedPickle` passes that to spawned ones. Any other process that unpickles it gets an empty file of its own.
"""

import fcntl
import functools
import os
import secrets
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cellpipes._runtime.threads import raise_if_closed
from cellpipes._types import Array

# A record starts with its key and the position of the next, which are written last.
_KEY_BYTES, _HEADER_BYTES = 32, 40
_POLL_SECONDS = 0.05

_by_token: "weakref.WeakValueDictionary[str, SharedFile]" = weakref.WeakValueDictionary()
# The system's lock keeps out other processes, but not other threads.
_lock = threading.Lock()


class SharedFile:
    """Records that are each written once, by the first thread or process that needs them."""

    def __init__(self, token: str | None = None, descriptor: int | None = None) -> None:
        if descriptor is None:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        self.token, self.descriptor = token or secrets.token_hex(16), descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        _by_token[self.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.token,)

    @classmethod
    def empty(cls) -> "SharedFile":
        """Return a file that has no record yet. Sources that are opened together then take one descriptor."""
        return next((file for file in list(_by_token.values()) if not file.size), None) or cls()

    @classmethod
    def received(cls, token: str, descriptor: int) -> "SharedFile":
        """Return the file of a descriptor that another process has sent, perhaps with several pickles."""
        return _by_token.get(token) or cls(token, descriptor)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def record(self, key: bytes, fill: Callable[[int], int]) -> int:
        """Return where a record starts. If it is missing, `fill` writes it there, and returns its end."""
        with self._locked():
            at = 0
            while any(header := os.pread(self.descriptor, _HEADER_BYTES, at)):
                if header[:_KEY_BYTES] == key:
                    return at + _HEADER_BYTES
                at = int.from_bytes(header[_KEY_BYTES:])
            os.ftruncate(self.descriptor, at)  # An attempt may have failed half way.
            end = fill(at + _HEADER_BYTES)
            os.pwrite(self.descriptor, key + end.to_bytes(_HEADER_BYTES - _KEY_BYTES), at)
            return at + _HEADER_BYTES

    def write(self, array: Array, at: int) -> None:
        """Write a vector, without the file's own position, which forked processes share."""
        left = array.data.cast("B")
        while left:
            written = os.pwrite(self.descriptor, left, at)
            left, at = left[written:], at + written

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Wait for the file. The wait may take minutes, so it ends if the loader is closed."""
        lock = _lock
        while not lock.acquire(timeout=_POLL_SECONDS):
            raise_if_closed()
        try:
            # Unlike `flock`, this tells apart processes that share a descriptor. A kill releases it.
            while not self._try_lock():
                raise_if_closed()
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
            lock.release()

    def _try_lock(self) -> bool:
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _find(token: str) -> SharedFile:
    return _by_token.get(token) or _stand_in(token)


# An executor's worker unpickles each task anew, and must still find what it wrote for the last.
@functools.lru_cache(maxsize=4)
def _stand_in(token: str) -> SharedFile:
    return SharedFile(token)


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
