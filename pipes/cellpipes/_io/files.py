"""One version of one file, read by byte ranges."""

import os
from abc import ABC, abstractmethod
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from cellpipes._io import descriptors
from cellpipes._io.descriptors import Stamp
from cellpipes._kernels import read_ranges as kernels
from cellpipes._types import Bytes, Numbers

_NO_FILL = np.zeros(1, np.uint8)


class File(ABC):
    """A picklable handle that holds no descriptor, and raises once the file is no longer what it was."""

    name: str
    size: int
    # Differs once the file has been written again. None if nothing would show that.
    version: str | None

    @abstractmethod
    def check(self) -> None:
        """Raise if the file has changed."""

    @abstractmethod
    def read_into(self, ranges: Numbers, out: Bytes) -> None:
        """Read rows of (position in the file, position in `out`, length)."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """Return a seekable stream, for a library to parse."""

    def read_many(self, starts: ArrayLike, lengths: ArrayLike) -> list[Bytes]:
        """Read several ranges into one new buffer, and return a view of each."""
        ranges = np.empty((np.size(starts), 3), np.int64)
        ranges[:, 0], ranges[:, 2] = starts, lengths
        self.check_inside(ranges[:, 0], ranges[:, 2])
        ranges[:, 1] = ranges[:, 2].cumsum() - ranges[:, 2]
        buffer = np.empty(ranges[:, 2].sum(), np.uint8)
        self.read_into(ranges, buffer)
        return [buffer[at : at + length] for _, at, length in ranges.tolist()]

    def check_inside(self, starts: Numbers, lengths: Numbers) -> None:
        if np.any((starts < 0) | (lengths < 0) | (starts > self.size) | (lengths > self.size - starts)):
            raise ValueError(
                f"{self.name} is truncated or corrupt: it lists data beyond its {self.size:,} bytes."
            )


class LocalFile(File):
    """Read with `pread`: a memory map would kill the process if the file shrank."""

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
        return descriptors.borrow(self.name, self.stamp)

    def give_back(self, descriptor: int) -> None:
        descriptors.give_back(self.name, self.stamp, descriptor)

    def advice(self, descriptor: int) -> int:
        """Return when reads should be announced, which depends on whether the file system reports misses."""
        if self._advice is None:
            self._advice = _find_advice(descriptor)
        return self._advice

    def read_into(self, ranges: Numbers, out: Bytes) -> None:
        descriptor = self.borrow()
        try:
            if (
                kernels.read_ranges(descriptor, ranges, out, _NO_FILL, self.advice(descriptor))
                == kernels.FAILED
            ):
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
