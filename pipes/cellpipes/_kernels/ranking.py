"""Ranking a row's scores, with a radix sort. numba's own sort is several times slower."""

from typing import NamedTuple

import numpy as np

from cellpipes._kernels.jit import inner_loop
from cellpipes._types import Array

# Two tables of counts for digits of this many bits fit the fastest cache.
_MOST_DIGIT_BITS = 11
_FEWEST_DIGIT_BITS = 4
_SIGN = np.uint64(1 << 63)


class SortSpace(NamedTuple):
    """The input, the output and the working memory of `rank`."""

    scores: Array
    order: Array
    work: Array


def sort_space(longest: int) -> SortSpace:
    """Return room for rows of up to `longest` scores."""
    work = np.empty(2 * longest + (2 << _MOST_DIGIT_BITS), np.uint32)
    return SortSpace(np.empty(longest), np.empty(longest, np.uint32), work)


@inner_loop
def _sort_by_digits(keys: Array, low: np.uint64, shift: int, bits: int, order: Array, work: Array) -> None:
    """Sort `order` stably by the two digits of `keys - low` from bit `shift` on."""
    size, mask, high = order.size, np.uint32((1 << bits) - 1), np.uint32(bits)
    first, second = work[: 1 << bits], work[1 << bits : 2 << bits]
    middle, digits = work[2 << bits : (2 << bits) + size], work[(2 << bits) + size :]
    for digit in range(2 << bits):
        work[digit] = 0
    for k in range(size):  # Once, and vectorised. They also take less of the cache than the keys.
        digits[k] = (keys[k] - low) >> np.uint64(shift) & np.uint64((1 << 2 * bits) - 1)
    for k in range(size):
        both = digits[k]
        first[both & mask] += np.uint32(1)
        second[both >> high] += np.uint32(1)
    below_first = below_second = np.uint32(0)
    for digit in range(1 << bits):
        first[digit], below_first = below_first, np.uint32(below_first + first[digit])
        second[digit], below_second = below_second, np.uint32(below_second + second[digit])
    for k in range(size):
        entry = order[k]
        low_digit = digits[entry] & mask
        to = first[low_digit]
        middle[to], first[low_digit] = entry, to + np.uint32(1)
    for k in range(size):
        entry = middle[k]
        high_digit = digits[entry] >> high
        to = second[high_digit]
        order[to], second[high_digit] = entry, to + np.uint32(1)


@inner_loop
def _finish_by_insertion(keys: Array, order: Array) -> bool:
    """Sort an `order` that is nearly right, stably. Give up, and return False, if it is far from that."""
    moves_left = 4 * order.size
    highest = np.uint64(0)
    for k in range(order.size):
        entry = order[k]
        if keys[entry] >= highest:
            highest = keys[entry]
            continue
        to = k
        while to > 0 and keys[order[to - 1]] > keys[entry]:
            order[to] = order[to - 1]
            to -= 1
        order[to] = entry
        moves_left -= k - to
        if moves_left < 0:
            return False
    return True


@inner_loop
def rank(space: SortSpace, size: int) -> None:
    """Put the places of the first `size` scores in `order`, by falling score and then by place.

    No score may be NaN. They are overwritten with integers that ascend as they fall.
    """
    keys, order = space.scores[:size].view(np.uint64), space.order[:size]
    low, high = ~np.uint64(0), np.uint64(0)
    for k in range(size):
        stored = keys[k] if keys[k] != _SIGN else np.uint64(0)  # -0.0 ties with 0.0.
        key = stored if stored & _SIGN else ~stored ^ _SIGN
        keys[k], low, high = key, min(low, key), max(high, key)
    for k in range(size):
        order[k] = k
    bits, span = _FEWEST_DIGIT_BITS, 0
    while bits < _MOST_DIGIT_BITS and 2 << bits < size:
        bits += 1
    while span < 64 and (high - low) >> np.uint64(span):
        span += 1
    # The top two digits tell nearly all scores apart. Only if they do not are all digits sorted.
    _sort_by_digits(keys, low, max(0, span - 2 * bits), bits, order, space.work)
    if not _finish_by_insertion(keys, order):
        for shift in range(0, span, 2 * bits):
            _sort_by_digits(keys, low, shift, bits, order, space.work)
