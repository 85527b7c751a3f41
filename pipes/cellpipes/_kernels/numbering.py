"""A hash table of byte strings that lie end to end in one array."""

import numpy as np

from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._types import Array

# Those of the 64-bit FNV-1a hash.
_BASIS, _PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


@inner_loop
def _find_slot(text: Array, starts: Array, slots: Array, start: int, end: int) -> int:
    """Return the slot of `text[start:end]`, or the free one where it belongs."""
    hashed = _BASIS
    for at in range(start, end):
        hashed = (hashed ^ np.uint64(text[at])) * _PRIME
    # The hash says only where to look first. A match is one of every byte.
    slot = np.int64(hashed % np.uint64(len(slots)))
    while slots[slot] >= 0:
        other, length, same = starts[slots[slot]], end - start, 0
        if starts[slots[slot] + 1] - other == length:
            while same < length and text[other + same] == text[start + same]:
                same += 1
            if same == length:
                break
        slot = slot + 1 if slot + 1 < len(slots) else np.int64(0)
    return int(slot)


@loop
def number_strings(text: Array, starts: Array, count: int, slots: Array, ends: Array, numbers: Array) -> int:
    """Write the number of each string that follows the `count` known ones, and return how many are known now.

    Known string `i` is `text[starts[i] : starts[i + 1]]`. The others end at `ends`, and those that are new
    are moved down to join the known ones. `slots` holds numbers, and -1 where it is free.
    """
    start = starts[count]
    for i in range(len(ends)):
        slot = _find_slot(text, starts, slots, start, ends[i])
        if slots[slot] < 0:
            length = ends[i] - start
            for at in range(length):
                text[starts[count] + at] = text[start + at]
            starts[count + 1] = starts[count] + length
            slots[slot] = count
            count += 1
        numbers[i] = slots[slot]
        start = ends[i]
    return count
