"""Local files: their descriptors, reads by range or from a map, and renaming."""

import ctypes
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
from cellpipes._types import Array, Bytes, Numbers, Rows

_NO_FILL = np.zeros(1, np.uint8)
# The system's limit on the ranges of one call.
_MOST_RANGES = 1024
# A page that is not cached is read while the copy waits. `pread` serves better where that is the rule.
_LARGEST_MAPPED_FILE = PHYSICAL_MEMORY // 2

_copy_within = getattr(ctypes.CDLL(None), "process_vm_writev", None)
if _copy_within is not None:
    _copy_within.restype = ctypes.c_ssize_t
    _copy_within.argtypes = [ctypes.c_int, *[ctypes.c_void_p, ctypes.c_ulong] * 2, ctypes.c_ulong]

# The open files are a bounded cache, so that a collection may hold more of them than `ulimit -n`.
# A descriptor is either idle, and here, or lent to one reader. So none is ever closed under a reader.
_idle: dict[tuple[str, "Stamp"], list[int]] = {}
_idle_count = 0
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
    """One version of a file, read with `pread`: a memory map would kill the process if the file shrank."""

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

    def read_into(self, ranges: Numbers, out: Bytes) -> None:
        descriptor = self.borrow()
        try:
            outcome = kernels.read_ranges(descriptor, ranges, out, _NO_FILL, self.advice(descriptor))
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


class GuardedMap:
    """Copies many small ranges of a file in one system call, in half the time of a `pread` for each.

    The file is mapped, but this process never touches the map, which would kill it if the file shrank. Linux
    copies from it, as it would for a debugger, and reports a page that it cannot read as an error.
    """

    def __init__(self, file: LocalFile) -> None:
        self._file = file
        self._map: Mapping | None = None
        self._is_usable = file.size <= _LARGEST_MAPPED_FILE

    def __reduce__(self) -> tuple[type["GuardedMap"], tuple[LocalFile]]:
        return GuardedMap, (self._file,)  # The map is made again on first use.

    def copy(self, starts: Rows, lengths: Rows, out: Array) -> bool:
        """Copy ranges that fill the bytes `out`. After any failure, return False, now and from then on."""
        if _copy_within is None or not self._is_usable or (mapped := self._map or self._open()) is None:
            return False
        sources, target = np.empty((len(starts), 2), np.int64), np.array([out.ctypes.data, 0])
        sources[:, 0], sources[:, 1] = starts + mapped.address, lengths
        for first in range(0, len(sources), _MOST_RANGES):
            some = sources[first : first + _MOST_RANGES]
            target[1] = some[:, 1].sum()
            if _copy_within(os.getpid(), some.ctypes.data, len(some), target.ctypes.data, 1, 0) != target[1]:
                self._is_usable = False  # The file has shrunk, or a sandbox forbids the call.
                return False
            target[0] += target[1]
        return True

    def _open(self) -> Mapping | None:
        descriptor = self._file.borrow()
        try:
            self._map = Mapping(descriptor, self._file.size, writable=False)
        except OSError:  # Some file systems cannot map.
            self._is_usable = False
        finally:
            self._file.give_back(descriptor)
        return self._map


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
