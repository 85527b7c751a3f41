"""The messages of an object's header, by "HDF5 File Format Specification", section IV.A.2."""

import math
import struct
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cellpipes._formats.hdf5.classic.file import ClassicFile, require
from cellpipes._matrix.codecs import Codec

SHAPE, TYPE, LAYOUT, FILTERS, ATTRIBUTE, SYMBOL_TABLE = 0x01, 0x03, 0x08, 0x0B, 0x0C, 0x11
# The two kinds of fill value, which only unwritten data needs, and the time of the last change.
IGNORED = frozenset({0x04, 0x05, 0x12})
# What is stored for a string: its length, its collection's address, and its number there.
_REFERENCE_BYTES = 16
_CONTIGUOUS, _CHUNKED = b"\3\1", b"\3\2"
_CODECS = {1: "zlib", 2: "shuffle", 32000: "lzf"}


def _known_types() -> dict[bytes, np.dtype[Any]]:
    """Return little-endian numbers, h5py's bool and strings of variable length, by their messages."""

    def integer(size: int, signed: bool) -> bytes:
        return struct.pack("<BBxxIHH", 0x10, 8 * signed, size, 0, 8 * size)

    def real(size: int, exponent: int, mantissa: int) -> bytes:
        bits, bias = 8 * size, 2 ** (exponent - 1) - 1
        head = struct.pack("<BBBxIHH", 0x11, 0x20, bits - 1, size, 0, bits)
        return head + struct.pack("<BBBBI", mantissa, exponent, 0, mantissa, bias)

    types = {integer(size, kind == "i"): f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}
    types |= {real(4, 8, 23): "<f4", real(8, 11, 52): "<f8"}
    types[b"\x18\2\0\0\1\0\0\0" + integer(1, True) + b"FALSE\0\0\0TRUE\0\0\0\0\0\1"] = "?"
    types |= {struct.pack("<BBBxI", 0x19, 1, utf8, 16) + integer(1, False): "O" for utf8 in (0, 1)}
    # Messages are padded with zeros.
    return {message.rstrip(b"\0"): np.dtype(name) for message, name in types.items()}


_TYPES = _known_types()


def dtype_of(message: bytes) -> np.dtype[Any]:
    return _TYPES[message.rstrip(b"\0")]


def item_bytes(dtype: np.dtype[Any]) -> int:
    return _REFERENCE_BYTES if dtype.hasobject else dtype.itemsize


@lru_cache(256)
def shape_of(message: bytes) -> tuple[int, ...]:
    version, rank, has_limits = struct.unpack_from("<BBB", message)
    require(version == 1 and has_limits <= 1)
    sizes = struct.unpack_from(f"<{rank << has_limits}Q", message, 8)
    require(all(size <= limit for size, limit in zip(sizes, sizes[rank:], strict=False)))
    return sizes[:rank]


class Layout(NamedTuple):
    # Of the values, or of the tree that lists the chunks.
    address: int
    chunks: tuple[int, ...] | None


def layout_of(message: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Layout:
    if message.startswith(_CONTIGUOUS):
        address, length = struct.unpack_from("<qQ", message, 2)
        require(address > 0 and length == math.prod(shape) * item_bytes(dtype))
        return Layout(address, None)
    count, address, *chunks, item = struct.unpack_from(f"<Bq{len(shape) + 1}I", message, 2)
    require(message.startswith(_CHUNKED) and count == len(shape) + 1)
    require(item == item_bytes(dtype) and all(chunks))
    return Layout(address, tuple(chunks))


@lru_cache(256)
def codecs_of(message: bytes) -> tuple[Codec, ...]:
    version, count = struct.unpack_from("<BB", message)
    require(version == 1)
    at, steps = 8, []
    for _ in range(count):
        code, name_bytes, _, n_values = struct.unpack_from("<4H", message, at)
        at += 8 + name_bytes
        name = _CODECS[code]
        steps.append(Codec(name, struct.unpack_from("<I", message, at)[0] if name == "shuffle" else 1))
        at += 4 * (n_values + n_values % 2)
    return tuple(steps)


def attribute_name(message: bytes) -> str:
    version, length = struct.unpack_from("<HH", message)
    require(version == 1 and message.index(0, 8) == 7 + length)
    return message[8 : 7 + length].decode()


def attribute_value(message: bytes, file: ClassicFile) -> object:
    """Return what h5py does: a string, a numpy scalar or an array."""
    name_bytes, type_bytes, shape_bytes = struct.unpack_from("<3H", message, 2)
    type_at = 8 + _padded(name_bytes)
    shape_at = type_at + _padded(type_bytes)
    dtype = dtype_of(message[type_at : type_at + type_bytes])
    shape = shape_of(message[shape_at : shape_at + shape_bytes])
    length = math.prod(shape) * item_bytes(dtype)
    stored = message[shape_at + _padded(shape_bytes) :][:length]
    require(len(stored) == length)
    if not dtype.hasobject:
        return np.frombuffer(stored, dtype).reshape(shape)[()]
    texts = file.strings(stored).decode().split("\0")[:-1]
    return np.array(texts, object).reshape(shape) if shape else texts[0]


def _padded(length: int) -> int:
    return (length + 7) & ~7
