"""The process's open files: a bounded cache, so that a collection may hold more files than `ulimit -n`."""

import os
import resource
import threading
from typing import NamedTuple

from cellpipes._errors import changed


class Stamp(NamedTuple):
    """What tells versions of a local file apart. The device is left out: it differs between hosts."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)

    def check(self, path: str, descriptor: int | None = None) -> None:
        """Raise unless the file still has this stamp."""
        try:
            now = os.stat(path if descriptor is None else descriptor)
        except (FileNotFoundError, NotADirectoryError):
            raise changed(path, "it was moved or deleted") from None
        if now.st_ino != self.inode:
            raise changed(path, "it was replaced")
        if now.st_size < self.size:
            raise changed(path, f"it was truncated from {self.size:,} to {now.st_size:,} bytes")
        if now.st_size != self.size or now.st_mtime_ns != self.modified:
            raise changed(path, "it was written to")


# A descriptor is either idle, and here, or lent to one reader. So none is ever closed under a reader.
_idle: dict[tuple[str, Stamp], list[int]] = {}
_idle_count = 0
# Reentrant, since a finalizer may release files while its thread is inside the cache.
_lock = threading.RLock()


def borrow(path: str, stamp: Stamp) -> int:
    """Return a descriptor of that version of the file, to be passed to `give_back`."""
    global _idle_count
    with _lock:
        if spare := _idle.pop((path, stamp), None):
            descriptor = spare.pop()
            _idle_count -= 1
            if spare:
                _idle[path, stamp] = spare
            return descriptor
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        stamp.check(path)
        raise
    try:
        stamp.check(path, descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def give_back(path: str, stamp: Stamp, descriptor: int) -> None:
    global _idle_count
    with _lock:
        _idle.setdefault((path, stamp), []).append(descriptor)
        _idle_count += 1
        # Keep a quarter of the process's limit, and at most 256. A few need no call to ask for the limit.
        if _idle_count > 8:
            allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            _close_down_to(min(allowed // 4, 256) if allowed > 0 else 256)


def release_files() -> None:
    """Close every file that is not being read. The next read opens it again."""
    with _lock:
        _close_down_to(0)


def _close_down_to(count: int) -> None:
    global _idle_count
    while _idle and _idle_count > count:
        oldest = _idle.pop(next(iter(_idle)), [])
        _idle_count -= len(oldest)
        for descriptor in oldest:
            os.close(descriptor)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()
    release_files()


os.register_at_fork(
    before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_renew_lock
)
