"""The loops over HDF5's heaps of strings and its lists of chunks."""

import numpy as np
from numba import types

from cellpipes._kernels.jit import inner_loop, kernel, loop
from cellpipes._kernels.native import memcpy
from cellpipes._types import Array, Bytes, Numbers

# "GCOL" and version 1: the first word of a collection in the global heap.
COLLECTION = int.from_bytes(b"GCOL\1", "little")
# Real collections and lists of names are far smaller. This bounds what a damaged size can cost.
MOST_BYTES = 1 << 26
# HDF5 fills a few collections by turns, so this many earlier ones are kept.
_KEPT = 4

_long = types.int64
_pread = types.ExternalFunction("pread", _long(types.int32, types.uintp, _long, _long))


@loop
def find_strings(words: Numbers, places: Array) -> bool:
    """Note by number the word at which each string of a collection starts. Return whether it is sound.

    The collection and each string begin with two words, of which the second is the size. A string's first
    word begins with its number, and its bytes are padded to whole words. Number 0 is the free space.
    """
    at, end = 2, len(words)
    while at + 2 <= end:
        # Unsigned, so that numba does not look for a negative index.
        number, length = np.uint64(words[np.uint64(at)] & 0xFFFF), words[np.uint64(at + 1)]
        if number == 0:
            return bool(length == 8 * (end - at))
        if not 0 <= length <= 8 * (end - at - 2) or number >= np.uint64(len(places)) or places[number]:
            return False
        places[number] = at + 2
        at += (length + 23) >> 3
    return end > 0


@kernel
def _read_collection(descriptor: int, fetched: Numbers, address: int) -> Numbers:
    """Return the words of a collection, or none if it is not there."""
    if descriptor < 0:
        return fetched[address // 8 : (address + fetched[address // 8 + 1]) // 8]
    words = np.zeros(2, np.int64)
    _pread(descriptor, words.ctypes.data, 16, address)
    size = words[1]
    if words[0] != COLLECTION or size % 8 or not 16 <= size <= MOST_BYTES:
        return words[:0]
    words = np.empty(size // 8 + 2, np.int64)  # A copy may run into the last two.
    return words[:-2] if _pread(descriptor, words.ctypes.data, size, address) == size else words[:0]


@inner_loop
def _copy_run(
    words: Numbers, places: Array, references: Array, first: int, out: Bytes, at: int
) -> tuple[int, int]:
    """Copy strings until one is in another collection. Return the next reference, and its place or -1."""
    source, target = np.int64(words.ctypes.data), np.int64(out.ctypes.data)
    run = references[first:]
    for i in range(len(run)):
        length, number = np.int64(run[i, 0]), run[i, 3]
        if run[i, 1] != run[0, 1] or run[i, 2] != run[0, 2]:
            return first + i, at
        place = places[number] if number < len(places) else np.uint32(0)
        if place == 0 or words[np.uint64(np.int64(place) - 1)] != length:
            return first, -1
        # Pieces of a fixed size are single instructions. What they copy too much is overwritten.
        done = 0
        while done < length:
            memcpy(target + at + done, source + 8 * np.int64(place) + done, 16)
            done += 16
        out[np.uint64(at + length)] = 0
        at += int(length) + 1
    return len(references), at


@kernel
def read_strings(descriptor: int, fetched: Numbers, file_size: int, references: Array) -> Bytes:
    """Return strings of variable length, each followed by a zero byte, or nothing if any is not found.

    A reference is a row of four: the length, the halves of a collection's address, and a number there.
    With no descriptor, the addresses are of whole collections in `fetched`, which has two words to spare.
    """
    total = 0
    for i in range(len(references)):
        total += int(np.int64(references[i, 0])) + 1
    if total > min(file_size, MOST_BYTES):
        return np.empty(0, np.uint8)
    out = np.empty(total + 16, np.uint8)
    addresses, kept = [-1], [(np.empty(0, np.int64), np.empty(0, np.uint32))]
    done = at = bytes_read = 0
    while done < len(references):
        address = int(np.int64(references[done, 1]) | np.int64(references[done, 2]) << 32)
        if address not in addresses:
            words = _read_collection(descriptor, fetched, address)
            places = np.zeros(len(words) // 2 + 1, np.uint32)
            bytes_read += 8 * len(words)
            # Where strings jump about among many collections, h5py's cache is the faster.
            if bytes_read > 4 * file_size or not find_strings(words, places):
                return out[:0]
            addresses, kept = addresses[-_KEPT:], kept[-_KEPT:]
            addresses.append(address)
            kept.append((words, places))
        words, places = kept[addresses.index(address)]
        done, at = _copy_run(words, places, references, done, out, at)
        if at < 0:
            return out[:0]
    return out[:total]


@kernel
def number_chunks(entries: Numbers, height: int, width: int, across: int, is_leaf: bool) -> Numbers:
    """Return rows of (number, address, stored size, filter mask) for the entries of a B-tree's node.

    An entry has a word with the size and the mask, then a chunk's corner, a zero and an address. The number
    is -1 if no chunk has that corner. Above the leaves, it may be of a chunk that a shrinking has removed.
    """
    chunks = np.empty((len(entries), 4), np.int64)
    for i in range(len(entries)):
        top, left = entries[i, 1], entries[i, 2] if entries.shape[1] == 5 else 0
        is_outside = is_leaf and (left // width >= across or entries[i, -2] != 0)
        is_corner = top >= 0 and left >= 0 and top % height == 0 and left % width == 0 and not is_outside
        chunks[i, 0] = top // height * across + min(left // width, across) if is_corner else -1
        chunks[i, 1], chunks[i, 2] = entries[i, -1], entries[i, 0] & 0xFFFFFFFF
        chunks[i, 3] = entries[i, 0] >> 32 & 0xFFFFFFFF
    return chunks


@loop
def enter_chunks(
    chunks: Numbers, first: int, stop: int, base: int, room: int, plain_size: int, table: Numbers
) -> bool:
    """Put rows of (number, address, stored size, filter mask) into `table`. Return whether they are sound.

    The numbers must rise within `first:stop`. Each chunk must lie in the `room` bytes that follow `base`,
    and must have `plain_size` bytes unless that is 0.
    """
    for i in range(len(chunks)):
        number, address, size = chunks[i, 0], chunks[i, 1], chunks[i, 2]
        is_inside = first <= number < stop and size >= 0 and 0 < address <= room - size
        if not is_inside or (plain_size and size != plain_size):
            return False
        table[0, number], table[1, number], table[2, number] = base + address, size, chunks[i, 3]
        first = number + 1
    return True
