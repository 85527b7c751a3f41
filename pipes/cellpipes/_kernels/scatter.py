"""Sparse rows to dense rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellpipes._kernels.gather import IRREGULAR, OUT_OF_RANGE
from cellpipes._kernels.jit import kernel
from cellpipes._kernels.streaming import LINE_BYTES, drain_line, finish_stores

Array = NDArray[Any]


@kernel
def _place(indices: Array, data: Array, row: Array) -> int:
    """Write one row's values over zeros."""
    width = np.uint64(row.size)
    overwritten = False
    for k in range(indices.size):
        column = np.uint64(indices[k])
        if column >= width:
            return OUT_OF_RANGE
        overwritten |= row[column] != 0
        row[column] = data[k]
    return IRREGULAR if overwritten else 0


@kernel
def _drain(scratch: Array, row: Array) -> None:
    """Move `scratch` to `row` without reading `row` into the cache, and zero `scratch`."""
    target, source = np.int64(row.ctypes.data), np.int64(scratch.ctypes.data)
    head = min(row.size, int(-target % LINE_BYTES) // row.itemsize)
    lines = (row.size - head) * row.itemsize // LINE_BYTES
    for j in range(head):
        row[j] = scratch[j]
        scratch[j] = 0
    for line in range(lines):
        offset = head * row.itemsize + line * LINE_BYTES
        drain_line(target + offset, source + offset)
    for j in range(head + lines * LINE_BYTES // row.itemsize, row.size):
        row[j] = scratch[j]
        scratch[j] = 0


@kernel
def scatter(starts: Array, ends: Array, indices: Array, data: Array, out: Array, bypass_cache: bool) -> int:
    """Fill `out`, and return flags. `IRREGULAR` means that a repeated column made the result wrong.

    An output larger than the cache is written fastest by building each row in a scratch row.
    """
    flags = 0
    scratch = np.zeros(out.shape[1] if bypass_cache else 0, out.dtype)
    for i in range(starts.size):
        start, end, row = starts[i], ends[i], out[i]
        if bypass_cache:
            flags |= _place(indices[start:end], data[start:end], scratch)
            _drain(scratch, row)
        else:
            row[:] = 0
            flags |= _place(indices[start:end], data[start:end], row)
    finish_stores()
    return flags
