"""Copy byte ranges of a file into arrays, with `pread` or from a map.

A range is a row of (position in the file, position in the output, length), all in bytes.
"""

import ctypes
import os
from typing import Any

import numpy as np
from numba import types

from cellpipes._kernels.jit import inner_loop, kernel, loop
from cellpipes._kernels.native import address
from cellpipes._kernels.streaming import LINE_BYTES, prefetch_line
from cellpipes._types import Bytes, Numbers

# The file position of a range whose chunk was never written.
UNWRITTEN = -1
# When to announce a call's ranges to the system, so that the disk works on all of them at once.
NEVER, ON_MISS, ALWAYS = 0, 1, 2
# Outcomes, which combine with `max`.
WARM, COLD, FAILED = 0, 1, 2

CAN_ADVISE = hasattr(os, "RWF_NOWAIT") and hasattr(ctypes.CDLL(None), "preadv2")
CAN_COPY_FROM_MAP = hasattr(ctypes.CDLL(None), "process_vm_writev")
_NOWAIT = getattr(os, "RWF_NOWAIT", 0)
_WILLNEED = getattr(os, "POSIX_FADV_WILLNEED", 0)
# Linux cuts one piece of advice down to the device's read-ahead, which is at least this by default.
_ADVICE_BYTES = 128 << 10
# macOS refuses reads of 2 GiB.
_READ_BYTES = 1 << 30
# The ranges of one call that copies from a map. Their starts are asked for first, so that the waits for their
# pages overlap, which saves a tenth of the time.
_MOST_RANGES, _PREFETCHED_BYTES = 64, 256
# Longer ranges gain less from a map than its page faults cost.
_MAPPED_RANGE_BYTES = 64 << 10
# Before a copy from a map, one range in so many is looked for in the system's cache.
_PROBE_STEP: Any = np.int64(64)

# Functions that are linked by name, unlike ctypes pointers, leave a kernel fit for the disk cache.
_int, _long = types.int32, types.int64
_pread = types.ExternalFunction("pread", _long(_int, types.uintp, _long, _long))


def _unavailable(descriptor: int, a: int, b: int, c: int, d: int = 0, e: int = 0) -> int:
    return -1


_preadv2: Any = kernel(_unavailable)
_fadvise: Any = _preadv2
_copy_within: Any = _preadv2
if CAN_ADVISE:
    _preadv2 = types.ExternalFunction("preadv2", _long(_int, _long, _int, _long, _int))
    _fadvise = types.ExternalFunction("posix_fadvise", _int(_int, _long, _long, _int))
if CAN_COPY_FROM_MAP:
    _copy_within = types.ExternalFunction("process_vm_writev", _long(_int, *[_long] * 5))
_getpid = types.ExternalFunction("getpid", _int())


@kernel
def locate(starts: Numbers, ends: Numbers, chunks: Numbers, geometry: Numbers) -> Numbers:
    """Return the ranges that hold rows `starts[i]:ends[i]` of an uncompressed array, merged where they touch.

    `chunks` holds each chunk's position, or 0 if it is unwritten. `geometry` is the rows of a chunk, the
    bytes of one of them, and the bytes of a row of the array.
    """
    height, width, row_bytes = geometry[0], geometry[1], geometry[2]
    across = (row_bytes + width - 1) // width
    most = 0
    for i in range(len(starts)):
        rows = ends[i] - starts[i]
        most += rows // height + 2 if width == row_bytes else rows * across
    ranges = np.empty((most, 3), np.int64)
    count = target = 0
    for i in range(len(starts)):
        row = starts[i]
        while row < ends[i]:
            band = row // height
            inside = row - band * height
            rows = min(ends[i] - row, height - inside) if width == row_bytes else 1
            for column in range(across):
                length = rows * min(width, row_bytes - column * width)
                chunk = chunks[band * across + column]
                source = chunk + inside * width if chunk else UNWRITTEN
                if chunk and count and 0 <= ranges[count - 1, 0] == source - ranges[count - 1, 2]:
                    ranges[count - 1, 2] += length
                else:
                    ranges[count, 0], ranges[count, 1], ranges[count, 2] = source, target, length
                    count += 1
                target += length
            row += rows
    return ranges[:count]


@loop
def advise(descriptor: int, ranges: Numbers) -> None:
    """Ask the system to start reading `ranges` into its cache."""
    for i in range(len(ranges)):
        if ranges[i, 0] != UNWRITTEN:
            end = ranges[i, 0] + ranges[i, 2]
            for start in range(ranges[i, 0], end, _ADVICE_BYTES):
                _fadvise(descriptor, start, min(_ADVICE_BYTES, end - start), _WILLNEED)


@kernel
def any_uncached(descriptor: int, ranges: Numbers, step: int) -> bool:
    """Return whether the system's cache lacks the first byte of any of `ranges[::step]`."""
    vector = np.empty(3, np.int64)  # An iovec, then the place that it points to.
    vector[0], vector[1] = address(vector) + 16, 1
    for i in range(0, len(ranges), step):
        if ranges[i, 0] != UNWRITTEN and _preadv2(descriptor, address(vector), 1, ranges[i, 0], _NOWAIT) < 0:
            return True
    return False


@inner_loop
def _copy_from_map(mapped: int, ranges: Numbers, out: Bytes, vectors: Numbers) -> bool:
    """Copy ranges that lie end to end in `out`, in half the time of a `pread` for each.

    This process never touches the map, which would kill it if the file shrank. Linux copies from it, as it
    would for a debugger, and reports a page that it cannot read as an error. `vectors` is room for iovecs.
    """
    end = 0
    for first in range(0, len(ranges), _MOST_RANGES):
        start, count = end, min(_MOST_RANGES, len(ranges) - first)
        for i in range(first, first + count):
            if ranges[i, 0] == UNWRITTEN or ranges[i, 1] != end or end + ranges[i, 2] > len(out):
                return False
            vectors[1 + i - first, 0], vectors[1 + i - first, 1] = mapped + ranges[i, 0], ranges[i, 2]
            end += ranges[i, 2]
            for offset in range(0, _PREFETCHED_BYTES, LINE_BYTES):
                prefetch_line(mapped + ranges[i, 0] + offset)
        vectors[0, 0], vectors[0, 1] = address(out) + start, end - start
        if _copy_within(_getpid(), address(vectors) + 16, count, address(vectors), 1, 0) != end - start:
            return False  # The file has shrunk, or a sandbox forbids the call.
    return True


@kernel
def read_ranges(descriptor: int, ranges: Numbers, out: Bytes, fill: Bytes, advice: int, mapped: int) -> int:
    """Read `ranges` into `out`, repeating `fill` over unwritten ones. `mapped` is the file's map, or 0.

    An error, an interruption or the file's end returns FAILED, and the caller finds out which it was.
    """
    if (
        mapped
        and len(out) <= len(ranges) * _MAPPED_RANGE_BYTES
        # A map waits for each page that is not cached in turn, where advice would overlap them.
        and not (advice == ON_MISS and any_uncached(descriptor, ranges, _PROBE_STEP))
        and _copy_from_map(mapped, ranges, out, np.empty((1 + _MOST_RANGES, 2), np.int64))
    ):
        return WARM
    outcome = WARM
    if advice == ALWAYS:
        advise(descriptor, ranges)
    vector = np.empty(2, np.int64)
    for i in range(len(ranges)):
        source, target, length = ranges[i, 0], ranges[i, 1], ranges[i, 2]
        if target < 0 or target + length > len(out):
            return FAILED
        if source == UNWRITTEN:
            for j in range(length):
                out[target + j] = fill[j % len(fill)]
            continue
        done = 0
        if advice == ON_MISS and outcome == WARM:
            vector[0], vector[1] = address(out) + target, min(length, _READ_BYTES)
            done = max(0, _preadv2(descriptor, address(vector), 1, source, _NOWAIT))
            if done < vector[1]:
                outcome = COLD
                advise(descriptor, ranges[i:])
        while done < length:
            got = _pread(
                descriptor, address(out) + target + done, min(length - done, _READ_BYTES), source + done
            )
            if got <= 0:
                return FAILED
            done += got
    return outcome


@kernel
def read_rows(
    descriptor: int,
    starts: Numbers,
    ends: Numbers,
    advice: int,
    mapped: int,
    *arrays: tuple[Numbers, Numbers, Bytes, Bytes],
) -> int:
    """Read the same rows of each (chunks, geometry, fill, out), with a single release of the GIL."""
    outcome = WARM
    for chunks, geometry, fill, out in arrays:
        ranges = locate(starts, ends, chunks, geometry)
        outcome = max(outcome, read_ranges(descriptor, ranges, out, fill, advice, mapped))
    return outcome
