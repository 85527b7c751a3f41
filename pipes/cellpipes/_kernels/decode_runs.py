"""Decode many chunks and copy rows out of them in one call, so that the GIL is taken back only once.

The decompressors are C functions whose addresses come as arguments, which keeps the kernel cacheable.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from cellpipes._kernels.decode_chunks import as_int, lzf_decompress, unshuffle
from cellpipes._kernels.jit import kernel
from cellpipes._types import Bytes, Numbers

# Compressors, and the C functions that each needs.
RAW = 0
LZF = 1
DEFLATE = 2  # libdeflate's decompress, alloc_decompressor and free_decompressor
ZSTD = 3  # ZSTD_decompress
BLOSC = 4  # blosc_getitem

_memcpy = types.ExternalFunction("memcpy", types.uintp(types.int64, types.int64, types.int64))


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
    item = as_int(source[3])
    declared = packed = 0
    for i in range(4):
        declared |= as_int(source[4 + i]) << 8 * i
        packed |= as_int(source[12 + i]) << 8 * i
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
        corner = as_int(target.ctypes.data) + left
        start, stop = size, 0
        for p in range(len(own)):
            start, stop = min(start, own[p, 1] * width), max(stop, (own[p, 1] + own[p, 3]) * width)
        partly = codec == BLOSC and not shuffled
        if not partly:
            start, stop = 0, size
        in_place = len(own) == 1 and width == row_bytes and own[0, 3] * width == stop - start
        out = corner + own[0, 2] * row_bytes if in_place else as_int(scratch.ctypes.data)

        if partly:
            done[c] = _blosc_part(functions[0], source, size, start, stop, out)
        elif shuffled:
            done[c] = _decompress(codec, functions, state, source, as_int(scratch.ctypes.data) + size, size)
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
