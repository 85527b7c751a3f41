"""Kernels that sort entries into rows, and decode chunks.

`decode_runs` decodes many chunks and copies rows out of them in one call, so that the GIL is taken back only
once. Its decompressors are C functions whose addresses come as arguments.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cellpipes._kernels.jit import c_function, inner_loop, loop
from cellpipes._kernels.native import address, as_array, call, memcpy, pointer
from cellpipes._types import Array, Bytes, Numbers, Rows

# Ways to call a decompressor, and the C functions that each needs.
RAW = 0
DEFLATE = 1  # libdeflate's decompress, alloc_decompressor and free_decompressor
SIZED = 2  # ZSTD_decompress, or `lzf_decompress`
BLOSC = 3  # blosc_getitem

# In a kernel `int` leaves a number unsigned, and mixing that with a signed one gives a float.
_as_int: Callable[[Any], Any] = np.int64


@loop
def number_runs(edges: Rows, out: Array) -> None:
    """Set `out[edges[i]:edges[i + 1]]` to `i`. It is several times as fast as `np.repeat`."""
    for i in range(len(edges) - 1):
        out[edges[i] : edges[i + 1]] = i


@loop
def count_entries(rows: Array, counts: Rows) -> None:
    """Add each row's entries to `counts`. The rows are unsigned and in range."""
    for i in range(len(rows)):
        counts[rows[i]] += 1


@loop
def place_entries(
    rows: Array, columns: Array, values: Array, cursors: Rows, out_columns: Array, out_values: Array
) -> None:
    """Write each entry at its row's cursor, and advance that. A row whose cursor is -1 is passed over."""
    room = np.uint64(len(out_values))
    for i in range(len(rows)):
        at = np.uint64(cursors[rows[i]])
        if at < room:
            out_columns[at], out_values[at] = columns[i], values[i]
            cursors[rows[i]] += 1


@c_function
def unshuffle(source: Any, out: Any, size: int, itemsize: int) -> int:
    """Undo HDF5's byte shuffle, which stores all first bytes, then all second bytes.

    `out` points to integers of `itemsize` bytes if there are such, and otherwise to bytes.
    """
    count = size // itemsize
    items, whole = as_array(out, count), count * itemsize
    if items.itemsize > 1:
        for i in range(count):
            item = 0
            for byte in range(items.itemsize):  # A constant, so the compiler vectorises the outer loop.
                item |= source[byte * count + i] << 8 * byte
            out[i] = item
    else:
        for byte in range(itemsize):
            for i in range(count):
                out[i * itemsize + byte] = source[byte * count + i]
    for i in range(whole, size):
        pointer(address(items))[i] = source[i]
    return 0


@c_function
def lzf_decompress(out: Any, room: int, source: Any, size: int) -> int:
    """Expand an LZF stream, and return the bytes written, or -1 if it is corrupt."""
    read = written = 0
    while read < size:
        control = _as_int(source[read])
        read += 1
        if control < 32:
            length = control + 1
            if read + length > size or written + length > room:
                return -1
            for i in range(length):
                out[written + i] = source[read + i]
            read += length
        else:
            length = (control >> 5) + 2
            if length == 9 and read < size:
                length += source[read]
                read += 1
            if read >= size:
                return -1
            earlier = written - ((control & 31) << 8) - source[read] - 1
            read += 1
            if earlier < 0 or written + length > room:
                return -1
            for i in range(length):
                out[written + i] = out[earlier + i]
        written += length
    return written


@inner_loop
def _decompress(
    codec: int,
    function: int,
    state: int,
    source: int,
    stored: int,
    size: int,
    start: int,
    stop: int,
    out: int,
) -> bool:
    """Decode a chunk of `size` bytes. Blosc decodes only `start:stop`, and skips its blocks outside that."""
    if codec == DEFLATE:  # With no place for the actual size, libdeflate insists on `size`.
        return bool(np.int32(call(function, (state, source, stored, out, size, 0))) == 0)
    if codec == SIZED:
        return bool(call(function, (out, size, source, stored)) == size)
    if codec == RAW:
        if stored == size:
            memcpy(out, source, size)
        return stored == size
    if stored < 16:
        return False
    header = pointer(source)
    item, declared, packed = _as_int(header[3]), 0, 0
    for i in range(4):
        declared |= _as_int(header[4 + i]) << 8 * i
        packed |= _as_int(header[12 + i]) << 8 * i
    if declared != size or packed > stored or item == 0 or start % item or stop % item:
        return False
    return bool(
        np.int32(call(function, (source, start // item, (stop - start) // item, out))) == stop - start
    )


@loop
def decode_runs(
    codec: int,
    functions: Numbers,
    shuffled: int,
    chunk_shape: tuple[int, int],
    chunks: Numbers,
    pieces: Numbers,
    target: Bytes,
    scratch: Bytes,
    done: Array,
) -> None:
    """Decode `chunks` into `target`, a matrix of bytes, and mark in `done` those that it could.

    A chunk is a row of (address, stored size, first byte of its columns, first piece, end of its pieces), and
    is left alone if its address is 0. A piece is a row of (unused, row in the chunk, row in `target`, rows).
    `chunk_shape` is in rows and bytes. `shuffled` is the item size of a byte shuffle, or 0. With one, the
    last of `functions` is `unshuffle`, and `scratch` holds two chunks in place of one.
    """
    height, width = chunk_shape
    size, row_bytes = height * width, target.shape[1]
    state = call(functions[1], (0,)) if codec == DEFLATE else 1
    if state == 0:
        return
    for c in range(len(chunks)):
        source, stored, left, first, last = (
            chunks[c, 0],
            chunks[c, 1],
            chunks[c, 2],
            chunks[c, 3],
            chunks[c, 4],
        )
        if source == 0:
            continue
        corner, start, stop = address(target) + left, 0, size
        if codec == BLOSC and not shuffled:
            start, stop = size, 0
            for p in range(first, last):
                start = min(start, pieces[p, 1] * width)
                stop = max(stop, (pieces[p, 1] + pieces[p, 3]) * width)
        in_place = last - first == 1 and width == row_bytes and pieces[first, 3] * width == stop - start
        out = corner + pieces[first, 2] * row_bytes if in_place else address(scratch)
        decoded = address(scratch) + size if shuffled else out
        done[c] = _decompress(codec, functions[0], state, source, stored, size, start, stop, decoded)
        if shuffled:
            call(functions[-1], (decoded, out, size, shuffled))
        if in_place or not done[c]:
            continue
        for p in range(first, last):
            origin, place = out + pieces[p, 1] * width - start, corner + pieces[p, 2] * row_bytes
            if width == row_bytes:
                memcpy(place, origin, pieces[p, 3] * width)
            else:
                for row in range(pieces[p, 3]):
                    memcpy(place + row * row_bytes, origin + row * width, min(width, row_bytes - left))
    if codec == DEFLATE:
        call(functions[2], (state,))
