"""Uncompressed arrays, whose rows are copied straight from the file."""

from collections.abc import Sequence

import numpy as np

from cellpipes._io.file import File
from cellpipes._io.local import LocalFile
from cellpipes._kernels import read_ranges as kernels
from cellpipes._matrix.arrays import Header, StoredArray
from cellpipes._runtime.sizes import PHYSICAL_MEMORY
from cellpipes._types import Array, Numbers, Rows

# What a remote request should bring at least, to be worth its round trip.
_REMOTE_UNIT = 256 << 10
# A file up to this size is brought into the system's cache whole, a step at each read that misses it.
_SMALL_FILE = min(PHYSICAL_MEMORY // 4, 4 << 30)
_READ_AHEAD_STEP = 16 << 20
# Runs that are probed, with a system call each, to learn whether a read would miss the cache.
_SAMPLED_RUNS = 16


class PlainArray(StoredArray):
    """`positions` holds each chunk's place in `file`, inside it, or 0 for an unwritten chunk."""

    def __init__(self, header: Header, file: File, positions: Numbers) -> None:
        self.header = header
        self.file = file
        self.stored_bytes = int(np.count_nonzero(positions)) * header.chunk_bytes
        height = header.chunks[0]
        geometry = np.array([height, header.chunk_bytes // height, header.row_bytes], np.int64)
        self._layout = positions, geometry, header.fill_bytes
        # Rows before this one have been read ahead. Threads may race for it, which only repeats advice.
        self._ahead = 0
        if not isinstance(file, LocalFile):
            self.unit_rows = max(1.0, _REMOTE_UNIT / max(1, header.row_bytes))

    def _locate(self, starts: Rows, ends: Rows) -> Numbers:
        return kernels.locate(starts, ends, *self._layout[:2])

    def read_into(self, starts: Rows, ends: Rows, out: Array) -> None:
        if isinstance(self.file, LocalFile):
            read_together(self.file, [self], starts, ends, [out])
        else:
            self._read_through_file(starts, ends, out)

    def _read_through_file(self, starts: Rows, ends: Rows, out: Array) -> None:
        ranges = self._locate(starts, ends)
        written = ranges[:, 0] != kernels.UNWRITTEN
        if not written.all():
            out[...] = self.header.fill
        self.file.read_into(ranges[written], out.reshape(-1).view(np.uint8))

    def will_need(self, starts: Rows, ends: Rows) -> None:
        file = self.file
        if not isinstance(file, LocalFile) or not self.header.row_bytes:
            return
        step = len(starts) // _SAMPLED_RUNS + 1
        descriptor = file.borrow()
        try:
            if file.advice(descriptor) == kernels.ON_MISS:
                sample = self._locate(starts[::step].copy(), ends[::step].copy())
                if kernels.any_uncached(descriptor, sample):
                    order = starts.argsort()
                    kernels.advise(descriptor, self._locate(starts[order], ends[order]))
        finally:
            file.give_back(descriptor)

    def _read_ahead(self, descriptor: int) -> None:
        start = self._ahead
        if self.file.size <= _SMALL_FILE and start < self.header.shape[0]:
            self._ahead = stop = min(
                self.header.shape[0], start + _READ_AHEAD_STEP // self.header.row_bytes + 1
            )
            kernels.advise(descriptor, self._locate(np.array([start]), np.array([stop])))


def read_together(
    file: LocalFile, arrays: Sequence[PlainArray], starts: Rows, ends: Rows, outs: Sequence[Array]
) -> None:
    """Read the same runs of several arrays of `file` in one kernel call. This is the hot path."""
    jobs = [(*array._layout, out.reshape(-1).view(np.uint8)) for array, out in zip(arrays, outs, strict=True)]
    descriptor = file.borrow()
    try:
        outcome = kernels.read_rows(descriptor, starts, ends, file.advice(descriptor), *jobs)
        if outcome == kernels.COLD:
            for array in arrays:
                array._read_ahead(descriptor)
    finally:
        file.give_back(descriptor)
    if outcome == kernels.FAILED:
        for array, out in zip(arrays, outs, strict=True):
            array._read_through_file(starts, ends, out)
    file.check()
