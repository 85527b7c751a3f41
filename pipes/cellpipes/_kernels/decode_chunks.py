"""The steps of chunk decoding that no library offers without the GIL."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cellpipes._kernels.jit import kernel
from cellpipes._types import Bytes

# In a kernel `int` leaves a number unsigned, and mixing that with a signed one gives a float.
as_int: Callable[[Any], Any] = np.int64


@kernel
def unshuffle(source: Bytes, out: Bytes, itemsize: int) -> None:
    """Undo HDF5's byte shuffle, which stores all first bytes, then all second bytes. The sizes match."""
    count = len(source) // itemsize
    whole = count * itemsize
    if itemsize == 2:  # Whole items at a time, which the compiler vectorises.
        shorts = out[:whole].view(np.uint16)
        a, b = source[:count], source[count:]
        for i in range(count):
            shorts[i] = a[i] | b[i] << 8
    elif itemsize == 4:
        words = out[:whole].view(np.uint32)
        a, b, c, d = source[:count], source[count:], source[2 * count :], source[3 * count :]
        for i in range(count):
            words[i] = a[i] | b[i] << 8 | c[i] << 16 | d[i] << 24
    elif itemsize == 8:
        longs = out[:whole].view(np.int64)
        a, b, c, d = source[:count], source[count:], source[2 * count :], source[3 * count :]
        e, f, g, h = source[4 * count :], source[5 * count :], source[6 * count :], source[7 * count :]
        for i in range(count):
            low = a[i] | b[i] << 8 | c[i] << 16 | d[i] << 24
            longs[i] = low | e[i] << 32 | f[i] << 40 | g[i] << 48 | h[i] << 56
    else:
        for byte in range(itemsize):
            for i in range(count):
                out[i * itemsize + byte] = source[byte * count + i]
    for i in range(whole, len(source)):
        out[i] = source[i]


@kernel
def fletcher32(source: Bytes) -> int:
    """Compute HDF5's checksum, over big-endian 16-bit words."""
    low = high = 0
    words = (len(source) + 1) // 2
    # So many words at a time that the sums cannot overflow.
    for first in range(0, words, 1 << 16):
        for i in range(first, min(first + (1 << 16), words)):
            low += as_int(source[2 * i]) << 8
            if 2 * i + 1 < len(source):
                low += source[2 * i + 1]
            high += low
        # As in ones' complement arithmetic, a sum that is not zero never becomes zero.
        low = (low - 1) % 65535 + 1 if low else 0
        high = (high - 1) % 65535 + 1 if high else 0
    return high << 16 | low


@kernel
def lzf_decompress(source: Bytes, out: Bytes) -> int:
    """Expand an LZF stream, and return the bytes written, or -1 if it is corrupt."""
    read = written = 0
    while read < len(source):
        control = as_int(source[read])
        read += 1
        if control < 32:
            length = control + 1
            if read + length > len(source) or written + length > len(out):
                return -1
            for i in range(length):
                out[np.uint64(written + i)] = source[np.uint64(read + i)]
            read += length
        else:
            length = (control >> 5) + 2
            if length == 9 and read < len(source):
                length += source[read]
                read += 1
            if read >= len(source):
                return -1
            earlier = written - ((control & 31) << 8) - source[read] - 1
            read += 1
            if earlier < 0 or written + length > len(out):
                return -1
            for i in range(length):
                out[np.uint64(written + i)] = out[np.uint64(earlier + i)]
        written += length
    return written
