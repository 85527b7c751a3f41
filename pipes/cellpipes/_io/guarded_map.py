"""Copying many small ranges of a file in one system call, in half the time of a `pread` for each.

The file is mapped, but this process never touches the map, which would kill it if the file shrank. Linux
copies from it, as it would for a debugger, and reports a page that it cannot read as an error.
"""

import ctypes
import os

import numpy as np

from cellpipes._io.files import LocalFile
from cellpipes._runtime.shared_memory import Mapping
from cellpipes._runtime.sizes import PHYSICAL_MEMORY
from cellpipes._types import Array, Rows

# The system's limit on the ranges of one call.
_MOST_RANGES = 1024
# A page that is not cached is read while the copy waits. `pread` serves better where that is the rule.
_LARGEST_MAPPED_FILE = PHYSICAL_MEMORY // 2

_copy_within = getattr(ctypes.CDLL(None), "process_vm_writev", None)
if _copy_within is not None:
    _copy_within.restype = ctypes.c_ssize_t
    _copy_within.argtypes = [ctypes.c_int, *[ctypes.c_void_p, ctypes.c_ulong] * 2, ctypes.c_ulong]


class GuardedMap:
    """It pickles without its map, and makes that on first use."""

    def __init__(self, file: LocalFile) -> None:
        self._file = file
        self._map: Mapping | None = None
        self._is_usable = file.size <= _LARGEST_MAPPED_FILE

    def __reduce__(self) -> tuple[type["GuardedMap"], tuple[LocalFile]]:
        return GuardedMap, (self._file,)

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
