"""Finding the C decompressors inside the `deflate` and `numcodecs` packages, for a kernel to call.

Their wheels export them, but promise nothing. Where one is missing, chunks go through `codecs.py` singly.

Measured on shuffled epochs with two threads, on a machine with other load: this is 15 to 55% faster for
Blosc, 10 to 50% for zstd in small chunks, and up to 15% for gzip and LZF. Large zstd chunks gain nothing.
"""

import ctypes
import importlib
from functools import cache
from typing import NamedTuple

import numpy as np

from cellpipes._kernels import decode_runs as kernels
from cellpipes._matrix.codecs import Codec
from cellpipes._types import Numbers

_DEFLATE_STATE = ("libdeflate_alloc_decompressor", "libdeflate_free_decompressor")
_COMPRESSORS: dict[str | None, tuple[int, str, tuple[str, ...]]] = {
    None: (kernels.RAW, "", ()),
    "lzf": (kernels.LZF, "", ()),
    "zlib": (kernels.DEFLATE, "deflate._deflate", ("libdeflate_zlib_decompress", *_DEFLATE_STATE)),
    "gzip": (kernels.DEFLATE, "deflate._deflate", ("libdeflate_gzip_decompress", *_DEFLATE_STATE)),
    "zstd": (kernels.ZSTD, "numcodecs.zstd", ("ZSTD_decompress",)),
    "blosc": (kernels.BLOSC, "numcodecs.blosc", ("blosc_getitem",)),
}


class NativeDecoder(NamedTuple):
    """The first arguments of `decode_runs`. Addresses hold in one process only, so never pickle it."""

    codec: int
    functions: Numbers
    shuffled: int


@cache
def native_decoder(codecs: tuple[Codec, ...]) -> NativeDecoder | None:
    """Return the decoder for a compressor, a byte shuffle, or a shuffle and then a compressor."""
    shuffled = codecs[0].itemsize if codecs and codecs[0].name == "shuffle" else 0
    rest = codecs[1:] if shuffled else codecs
    compressor = rest[0].name if rest else None
    if len(rest) > 1 or compressor not in _COMPRESSORS:
        return None
    codec, module, names = _COMPRESSORS[compressor]
    try:
        found = [ctypes.CDLL(importlib.import_module(module).__file__)[name] for name in names]
    except (ImportError, OSError, AttributeError):
        return None
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in found]
    return NativeDecoder(codec, np.array(addresses, np.int64), shuffled)
