"""Decoders of single chunks, and the C decompressors for a kernel that decodes many at once.

No decoder allocates more than its chunk should hold. The wheels of `deflate` and `numcodecs` export their
decompressors, but promise nothing, so where one is missing the chunks are decoded singly. On shuffled epochs
the kernel is 15 to 55% faster for Blosc, 10 to 50% for zstd in small chunks, and up to 15% for gzip and LZF.
"""

import ctypes
import gzip
import importlib
import io
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import deflate
import numpy as np

from cellpipes._imports import LazyModule
from cellpipes._matrix import kernels
from cellpipes._types import Bytes, Numbers

try:
    from google_crc32c import value as crc32c
except ImportError:  # Early releases of zarr 3.1 depend on the other package.
    from crc32c import crc32c  # type: ignore[import-not-found,no-redef]

blosc, zstd = LazyModule("numcodecs.blosc"), LazyModule("numcodecs.zstd")
fletcher32 = LazyModule("numcodecs.fletcher32")

COMPRESSORS = frozenset({"zlib", "gzip", "lzf", "blosc", "zstd"})
_CHECKSUMS = ("fletcher32", "crc32c")
# For each compressor: its number in the kernel, and the module and names of its C functions.
_DEFLATE_STATE = ("libdeflate_alloc_decompressor", "libdeflate_free_decompressor")
_NATIVE: dict[str | None, tuple[int, str, tuple[str, ...]]] = {
    None: (kernels.RAW, "", ()),
    "lzf": (kernels.SIZED, "", ()),
    "zlib": (kernels.DEFLATE, "deflate._deflate", ("libdeflate_zlib_decompress", *_DEFLATE_STATE)),
    "gzip": (kernels.DEFLATE, "deflate._deflate", ("libdeflate_gzip_decompress", *_DEFLATE_STATE)),
    "zstd": (kernels.SIZED, "numcodecs.zstd", ("ZSTD_decompress",)),
    "blosc": (kernels.BLOSC, "numcodecs.blosc", ("blosc_getitem",)),
}
_BYTE = np.dtype(np.uint8)
# How Python calls the kernels `lzf_decompress` and `unshuffle`.
_CFunction = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)


class Codec(NamedTuple):
    """One stage of decoding: a key of `DECODERS`, and the item size if it needs one."""

    name: str
    itemsize: int = 1


def _zlib(source: Bytes, most: int, _: int) -> Bytes:
    return np.frombuffer(deflate.zlib_decompress(source, most), np.uint8)


def _gzip(source: Bytes, most: int, _: int) -> Bytes:
    plain = deflate.gzip_decompress(source, most)
    if len(plain) < most:  # A stream may have several members, of which libdeflate reads the first.
        plain = gzip.GzipFile(fileobj=io.BytesIO(source.tobytes())).read(most + 1)
    return np.frombuffer(plain, np.uint8)


def _lzf_address() -> int:
    return kernels.lzf_decompress(_BYTE, int, _BYTE, int)


def _lzf(source: Bytes, most: int, _: int) -> Bytes:
    out = np.empty(most, np.uint8)
    size = _CFunction(_lzf_address())(out.ctypes.data, most, source.ctypes.data, len(source))
    if size < 0:
        raise ValueError("its LZF stream is invalid")
    return out[:size]


def _blosc(source: Bytes, most: int, _: int) -> Bytes:
    # Blosc itself is not told the length of its input, and trusts the header.
    if len(source) < 16:
        raise ValueError("it is too short for a Blosc header")
    size, _, packed = source[4:16].view("<u4").tolist()
    if packed > len(source) or size > most:
        raise ValueError("its Blosc header does not match its size")
    out = np.empty(size, np.uint8)
    blosc.decompress(source, out)
    return out


def _zstd(source: Bytes, most: int, _: int) -> Bytes:
    size = _zstd_content_size(source[:18].tobytes())
    if size is not None and size > most:
        raise ValueError("its zstd header does not match its size")
    return np.frombuffer(zstd.decompress(source), np.uint8)


def _zstd_content_size(head: bytes) -> int | None:
    """Read the size that a frame declares, if it declares one (RFC 8878, section 3.1.1.1)."""
    if len(head) < 6 or head[:4] != b"\x28\xb5\x2f\xfd":
        raise ValueError("it is not a zstd frame")
    single_segment = head[4] >> 5 & 1
    width = (single_segment, 2, 4, 8)[head[4] >> 6]
    start = 6 - single_segment + (0, 1, 2, 4)[head[4] & 3]
    return int.from_bytes(head[start : start + width], "little") + 256 * (width == 2) if width else None


def _unshuffle_address(itemsize: int) -> int:
    return kernels.unshuffle(_BYTE, np.dtype(f"u{itemsize}") if itemsize in (2, 4, 8) else _BYTE, int, int)


def _unshuffle(source: Bytes, _: int, itemsize: int) -> Bytes:
    out = np.empty(len(source), np.uint8)
    _CFunction(_unshuffle_address(itemsize))(source.ctypes.data, out.ctypes.data, len(source), itemsize)
    return out


def _fletcher32(source: Bytes, _: int, __: int) -> Bytes:
    if len(source) <= 4 or fletcher32.Fletcher32().encode(source[:-4])[-4:] != source[-4:].tobytes():
        raise ValueError("its Fletcher-32 checksum does not match")
    return source[:-4]


def _crc32c(source: Bytes, _: int, __: int) -> Bytes:
    if len(source) < 4 or crc32c(source[:-4].tobytes()) != int.from_bytes(source[-4:].tobytes(), "little"):
        raise ValueError("its CRC-32C checksum does not match")
    return source[:-4]


DECODERS: dict[str, Callable[[Bytes, int, int], Bytes]] = {
    "zlib": _zlib,
    "gzip": _gzip,
    "lzf": _lzf,
    "blosc": _blosc,
    "zstd": _zstd,
    "shuffle": _unshuffle,
    "fletcher32": _fletcher32,
    "crc32c": _crc32c,
}


def blosc_codec(compressor: str) -> str:
    """Return the codec's name for Blosc around `compressor`, which is in `DECODERS` if numcodecs has it."""
    return "blosc" if compressor in blosc.list_compressors() else f"blosc-{compressor}"


def can_decode(codecs: tuple[Codec, ...]) -> bool:
    """Return whether `decode` handles `codecs`. Two compressors would hide the size between them."""
    known = all(codec.name in DECODERS and codec.itemsize > 0 for codec in codecs)
    return known and sum(codec.name in COMPRESSORS for codec in codecs) <= 1


def decode(source: Bytes, codecs: tuple[Codec, ...], size: int, skipped: int = 0) -> Bytes:
    """Undo `codecs`, which are in the writer's order, except those whose bit is set in `skipped`."""
    for number in reversed(range(len(codecs))):
        if not skipped >> number & 1:
            name, itemsize = codecs[number]
            n_checksums = sum(codec.name in _CHECKSUMS for codec in codecs[:number])
            source = DECODERS[name](source, size + 4 * n_checksums, itemsize)
    if len(source) != size:
        raise ValueError(f"it holds {len(source):,} bytes in place of {size:,}")
    return source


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
    if len(rest) > 1 or compressor not in _NATIVE:
        return None
    codec, module, names = _NATIVE[compressor]
    try:
        found = [ctypes.CDLL(importlib.import_module(module).__file__)[name] for name in names]
    except (ImportError, OSError, AttributeError):
        return None
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in found]
    if compressor == "lzf":
        addresses.append(_lzf_address())
    addresses.append(_unshuffle_address(shuffled) if shuffled else 0)
    return NativeDecoder(codec, np.array(addresses, np.int64), shuffled)
