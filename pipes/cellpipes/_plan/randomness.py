"""Random numbers that follow from a seed and a position."""

import hashlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def derive_seed(*key: int | str) -> int:
    """Give 64 bits that depend on every part of `key`, so that no two uses share a stream."""
    text = "/".join(str(part) for part in key)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def stream(*key: int | str) -> np.random.RandomState:
    """Give the random stream named by `key`.

    numpy freezes the algorithms of `RandomState` but not those of `Generator`, and a checkpoint must
    mean the same order after an upgrade.
    """
    return np.random.RandomState(np.random.PCG64(derive_seed(*key)))


def digest(values: Array) -> str:
    """Give a short name to an array of numbers, whatever their width."""
    wide = "<f8" if values.dtype.kind == "f" else "<i8"
    summary = hashlib.blake2b(digest_size=8)
    for start in range(0, len(values), 1 << 20):
        summary.update(values[start : start + (1 << 20)].astype(wide).tobytes())
    return summary.hexdigest()


def position_dtype(count: int) -> np.dtype[Any]:
    """Give a type for positions below `count`, with room for a block's overhang."""
    return np.dtype(np.int32 if count < 1 << 30 else np.int64)


def abridge(text: str, limit: int = 200) -> str:
    """Shorten a description so that different ones stay different."""
    return text if len(text) <= limit else f"{text[: limit - 20]}... {derive_seed(text):016x}"
