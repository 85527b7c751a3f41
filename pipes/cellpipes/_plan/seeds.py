"""Random numbers and digests that follow from a seed and a position."""

import hashlib
from typing import Any

import numpy as np

from cellpipes._kernels.jit import loop
from cellpipes._types import Array

# Below this, numpy takes under a millisecond, which is not worth loading a kernel for.
_FEWEST_FOR_KERNEL = 1 << 15
# 128 KB of random bits, which stay in the CPU's cache.
_DRAWS_AT_ONCE = 1 << 15
_GOLDEN_STEP = 0x9E3779B97F4A7C15  # 2**64 / the golden ratio


def derive_seed(*key: int | str) -> int:
    """Return 64 bits that depend on every part of `key`, so that no two uses share a stream."""
    text = "/".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def stream(*key: int | str) -> np.random.RandomState:
    """Return the random stream named by `key`.

    numpy freezes the algorithms of `RandomState` but not those of `Generator`, and a checkpoint must
    mean the same order after an upgrade.
    """
    return np.random.RandomState(np.random.PCG64(derive_seed(*key)))


def permutation(count: int, *key: int | str) -> Array:
    """Return `range(count)` as `stream(*key).shuffle` leaves it. A kernel does that sooner."""
    values = np.arange(count, dtype=position_dtype(count))
    if not _FEWEST_FOR_KERNEL <= count <= 1 << 32:
        stream(*key).shuffle(values)
        return values
    bits, last = np.random.PCG64(derive_seed(*key)), count - 1
    while last:
        # numpy takes the low half of each 64 bits first.
        draws = bits.random_raw(_DRAWS_AT_ONCE // 2).astype("<u8", copy=False).view("<u4")
        last = _continue_shuffle(values, last, draws)
    return values


def golden_points(count: int, random: np.random.RandomState) -> Array:
    """Return points below 2**64 from a random start. Any run of them is spread evenly."""
    start = random.randint(0, 1 << 64, dtype=np.uint64)
    return np.arange(count, dtype=np.uint64) * np.uint64(_GOLDEN_STEP) + start


def digest(values: Array) -> str:
    """Return a short digest of an array of numbers, whatever their width."""
    wide = "<f8" if values.dtype.kind == "f" else "<i8"
    summary = hashlib.blake2b(digest_size=8)
    for start in range(0, len(values), 1 << 20):
        summary.update(values[start : start + (1 << 20)].astype(wide).tobytes())
    return summary.hexdigest()


def position_dtype(count: int) -> np.dtype[Any]:
    """Return a type for positions below `count`, with room for a block's overhang."""
    return np.dtype(np.int32 if count < 1 << 30 else np.int64)


def abridge(text: str, limit: int = 200) -> str:
    """Shorten a description so that different ones stay different."""
    return text if len(text) <= limit else f"{text[: limit - 20]}... {derive_seed(text):016x}"


@loop
def _continue_shuffle(values: Array, last: int, draws: Array) -> int:
    """Do numpy's `RandomState.shuffle` step for step, without the GIL and several times as fast.

    Swap each place from `last` down with a random one at or below it, until `draws` run out. Return the place
    to go on from, which is 0 at the end. `draws` is overwritten.
    """
    mask = 1
    while mask < last:
        mask = 2 * mask + 1
    # First the draws alone: one that is too large is passed over, with no branch that cannot be predicted.
    place, count = last, 0
    for k in range(draws.size):
        if place <= mask >> 1:
            mask >>= 1
            if place == 0:
                break
        draw = draws[k] & mask
        draws[np.uint64(count)] = draw
        is_usable = draw <= place
        count += is_usable
        place -= is_usable
    # Then the swaps, whose cache misses can now overlap.
    for k in range(count):
        own, other = np.uint64(last - k), draws[k]
        values[own], values[other] = values[other], values[own]
    return place
