"""Kernels that sort entries into rows, and decode chunks.

`decode_runs` decodes many chunks and copies rows out of them in one call, so that the GIL is taken back only
once. Its decompressors are C functions whose addresses come as arguments, which keeps it cacheable.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from cellpipes._kernels.jit import kernel, loop
from cellpipes._types import Array, Bytes, Numbers, Rows

# Compressors, and the C functions that each needs.
RAW = 0
LZF = 1
DEFLATE = 2  # libdeflate's decompress, alloc_decompressor and free_decompressor
ZSTD = 3  # ZSTD_decompress
BLOSC = 4  # blosc_getitem

_memcpy = types.ExternalFunction("memcpy", types.uintp(types.int64, types.int64, types.int64))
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
def lzf_decompress(source: Bytes, out: Bytes) -> int:
    """Expand an LZF stream, and return the bytes written, or -1 if it is corrupt."""
    read = written = 0
    while read < len(source):
        control = _as_int(source[read])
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


def _type_call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with a tuple of integers and pointers, each in a register."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = ir.IntType(64)
        words = [
            context.cast(builder, builder.extract_value(values[1], i), kind, types.int64)
            for i, kind in enumerate(arguments)
        ]
        function = ir.FunctionType(word, [word] * len(words))
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), words)

    return types.int64(types.int64, arguments), generate


def _type_pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.uint8)(types.int64), generate


_call = intrinsic(_type_call)
_pointer = intrinsic(_type_pointer)


@kernel
def _blosc_part(getitem: int, source: Bytes, size: int, start: int, stop: int, out: int) -> bool:
    """Decode bytes `start:stop` of a chunk of `size` bytes. Blosc skips its blocks outside them."""
    if len(source) < 16:
        return False
    item = _as_int(source[3])
    declared = packed = 0
    for i in range(4):
        declared |= _as_int(source[4 + i]) << 8 * i
        packed |= _as_int(source[12 + i]) << 8 * i
    if declared != size or packed > len(source) or item == 0 or start % item or stop % item:
        return False
    got = np.int32(_call(getitem, (source.ctypes.data, start // item, (stop - start) // item, out)))
    return bool(got == stop - start)


@kernel
def _decompress(codec: int, functions: Numbers, state: int, source: Bytes, out: int, size: int) -> bool:
    address = source.ctypes.data
    if codec == DEFLATE:  # With no place for the actual size, libdeflate insists on `size`.
        return bool(np.int32(_call(functions[0], (state, address, len(source), out, size, 0))) == 0)
    if codec == ZSTD:
        return bool(_call(functions[0], (out, size, address, len(source))) == size)
    if codec == BLOSC:
        return _blosc_part(functions[0], source, size, 0, size, out)
    if codec == LZF:
        return lzf_decompress(source, numba.carray(_pointer(out), size)) == size
    if len(source) == size:
        _memcpy(out, np.int64(address), size)
    return len(source) == size


@kernel
def decode_runs(
    codec: int,
    functions: Numbers,
    shuffled: int,
    chunk_shape: tuple[int, int],
    chunks: Numbers,
    pieces: Numbers,
    target: Bytes,
) -> NDArray[np.bool_]:
    """Decode `chunks` into `target`, a matrix of bytes, and return which ones are done.

    A chunk is a row of (address, stored size, first byte of its columns, first piece, end of its pieces), and
    is left alone if its address is 0. A piece is a row of (unused, row in the chunk, row in `target`, rows).
    `shuffled` is the item size of a byte shuffle, or 0. `chunk_shape` is in rows and bytes.
    """
    height, width = chunk_shape
    size, row_bytes = height * width, target.shape[1]
    done = np.zeros(len(chunks), np.bool_)
    scratch = np.empty(2 * size if shuffled else size, np.uint8)
    state = _call(functions[1], (0,)) if codec == DEFLATE else 1
    if state == 0:
        return done
    for c in range(len(chunks)):
        if chunks[c, 0] == 0:
            continue
        source = numba.carray(_pointer(chunks[c, 0]), chunks[c, 1])
        left, own = chunks[c, 2], pieces[chunks[c, 3] : chunks[c, 4]]
        corner = _as_int(target.ctypes.data) + left
        start, stop = size, 0
        for p in range(len(own)):
            start, stop = min(start, own[p, 1] * width), max(stop, (own[p, 1] + own[p, 3]) * width)
        partly = codec == BLOSC and not shuffled
        if not partly:
            start, stop = 0, size
        in_place = len(own) == 1 and width == row_bytes and own[0, 3] * width == stop - start
        out = corner + own[0, 2] * row_bytes if in_place else _as_int(scratch.ctypes.data)

        if partly:
            done[c] = _blosc_part(functions[0], source, size, start, stop, out)
        elif shuffled:
            done[c] = _decompress(codec, functions, state, source, _as_int(scratch.ctypes.data) + size, size)
            unshuffle(scratch[size:], numba.carray(_pointer(out), size), shuffled)
        else:
            done[c] = _decompress(codec, functions, state, source, out, size)
        if in_place or not done[c]:
            continue
        for p in range(len(own)):
            origin, place = out + own[p, 1] * width - start, corner + own[p, 2] * row_bytes
            if width == row_bytes:
                _memcpy(place, origin, own[p, 3] * width)
            else:
                for row in range(own[p, 3]):
                    _memcpy(place + row * row_bytes, origin + row * width, min(width, row_bytes - left))
    if codec == DEFLATE:
        _call(functions[2], (state,))
    scratch[0] = 0  # It was used by address, which alone would not keep it alive.
    return done
