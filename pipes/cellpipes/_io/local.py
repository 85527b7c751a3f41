"""Local files: their descriptors, reads by range or from a map, and renaming."""

import contextlib
import errno
import os
import resource
import threading
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from cellpipes._errors import changed
from cellpipes._io.file import File
from cellpipes._kernels import read_ranges as kernels
from cellpipes._runtime.machine import PHYSICAL_MEMORY
from cellpipes._runtime.resources import Mapping
from cellpipes._types import Bytes, Numbers

_NO_FILL = np.zeros(1, np.uint8)
# All maps together. A map serves only pages that are cached, and those of larger files seldom stay so.
_MOST_MAPPED_BYTES = PHYSICAL_MEMORY // 2
_MOST_MAPS = 1024
# Fewer runs of rows are read as fast without a map.
_FEWEST_MAPPED_RUNS = 16

# The open files are a bounded cache, so that a collection may hold more of them than `ulimit -n`.
# A descriptor is either idle, and here, or lent to one reader. So none is ever closed under a reader.
_idle: dict[tuple[str, "Stamp"], list[int]] = {}
_idle_count = 0
# None for a file that cannot be mapped.
_maps: dict[tuple[str, "Stamp"], Mapping | None] = {}
# Reentrant, since a finalizer may release files while its thread is inside the cache.
_lock = threading.RLock()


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


class LocalFile(File):
    """One version of a file. Only system calls read it: touching a map of a file that shrank is fatal."""

    # Use a map even where the file system does not tell what is cached, as tmpfs and network ones do not.
    prefers_map = False

    def __init__(self, path: str, stamp: Stamp | None = None) -> None:
        self.name = path
        self.stamp = stamp or Stamp.of(os.stat(path))
        self.size = self.stamp.size
        self.version = str(tuple(self.stamp))
        self._advice: int | None = None

    def check(self) -> None:
        self.stamp.check(self.name)

    def open(self) -> BinaryIO:
        self.check()
        return open(self.name, "rb")

    def borrow(self) -> int:
        """Return a descriptor of this version of the file, to be passed to `give_back`."""
        global _idle_count
        key = self.name, self.stamp
        with _lock:
            if spare := _idle.pop(key, None):
                descriptor = spare.pop()
                _idle_count -= 1
                if spare:
                    _idle[key] = spare
                return descriptor
        try:
            descriptor = os.open(self.name, os.O_RDONLY)
        except OSError:
            self.stamp.check(self.name)
            raise
        try:
            self.stamp.check(self.name, descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def give_back(self, descriptor: int) -> None:
        global _idle_count
        with _lock:
            _idle.setdefault((self.name, self.stamp), []).append(descriptor)
            _idle_count += 1
            # Keep a quarter of the process's limit, and at most 256. A few are kept without asking.
            if _idle_count > 8:
                allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
                _close_down_to(min(allowed // 4, 256) if allowed > 0 else 256)

    def advice(self, descriptor: int) -> int:
        """Return when reads should be announced, which depends on whether the file system reports misses."""
        if self._advice is None:
            self._advice = _find_advice(descriptor)
        return self._advice

    def map_for(self, descriptor: int, n_runs: int) -> Mapping | None:
        """Return a map of the file, if this many runs gain from one. Keep it while its address is in use."""
        is_wanted = self.prefers_map or self.advice(descriptor) == kernels.ON_MISS
        if not (is_wanted and kernels.CAN_COPY_FROM_MAP and n_runs >= _FEWEST_MAPPED_RUNS):
            return None
        key = self.name, self.stamp
        with _lock:
            if key not in _maps and len(_maps) < _MOST_MAPS:
                _maps[key] = None
                others = list(_maps.values())  # A finalizer may clear them meanwhile.
                if self.size + sum(each.size for each in others if each) <= _MOST_MAPPED_BYTES:
                    with contextlib.suppress(OSError):  # Some file systems cannot map.
                        _maps[key] = Mapping(descriptor, self.size, writable=False)
            return _maps.get(key)

    def read_into(self, ranges: Numbers, out: Bytes) -> None:
        descriptor = self.borrow()
        try:
            outcome = kernels.read_ranges(descriptor, ranges, out, _NO_FILL, self.advice(descriptor), 0)
            if outcome == kernels.FAILED:
                self._read_in_python(descriptor, ranges, out)
        finally:
            self.give_back(descriptor)
        # Afterwards, so that a change during the read is seen too.
        self.check()

    def _read_in_python(self, descriptor: int, ranges: Numbers, out: Bytes) -> None:
        """Read through Python, which resumes after a signal and turns a failure into its exception."""
        for source, target, length in ranges.tolist():
            done = 0
            while done < length:
                piece = os.pread(descriptor, min(length - done, 1 << 24), source + done)
                if not piece:
                    self.check()
                    raise ValueError(f"{self.name} is truncated: it ends before byte {source + length:,}.")
                out[target + done : target + done + len(piece)] = np.frombuffer(piece, np.uint8)
                done += len(piece)


def _find_advice(descriptor: int) -> int:
    if not kernels.CAN_ADVISE:
        return kernels.NEVER
    try:
        os.preadv(descriptor, [bytearray(1)], 0, os.RWF_NOWAIT)
    except BlockingIOError:
        pass
    except (OSError, NotImplementedError):
        return kernels.ALWAYS
    return kernels.ON_MISS


def rename_unless_taken(draft: Path, path: Path) -> bool:
    """Move `draft` to `path`. If that name is taken, leave both files alone and return False."""
    try:
        os.link(draft, path)  # Unlike a rename, it looks and acts in one step.
    except OSError as error:
        if error.errno == errno.EEXIST or os.path.lexists(path):
            return False
        os.replace(draft, path)  # The file system has no hard links.
    else:
        draft.unlink()
    return True


def release_files() -> None:
    """Close every file that is not being read. The next read opens it again."""
    with _lock:
        _close_down_to(0)
        _maps.clear()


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
