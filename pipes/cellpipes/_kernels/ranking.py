"""Ranking each row's features by score, with a radix sort. numba's own sort is several times slower."""

import numpy as np

from cellpipes._kernels.gather import OUT_OF_RANGE, check_row
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._types import Array

# Two tables of counts for digits of this many bits fit the fastest cache.
MOST_DIGIT_BITS = 11
_FEWEST_DIGIT_BITS = 4
_SIGN = np.uint64(1 << 63)


@inner_loop
def _make_keys(columns: Array, values: Array, scale: Array, keys: Array) -> None:
    """Write integers that ascend as the float64 scores fall. Zeros and NaN get the key 0."""
    scores = keys.view(np.float64)
    for k in range(columns.size):
        scores[k] = scale[np.uint32(columns[k])] if scale.size else 1.0
    for k in range(columns.size):
        value = np.float64(values[k])
        bits = np.float64(value / scores[k] + 0.0).view(np.uint64)  # Adding zero turns -0.0 into 0.0.
        key = bits if bits & _SIGN else ~bits ^ _SIGN
        keys[k] = key if (value > 0) | (value < 0) else np.uint64(0)


@inner_loop
def _sort_by_digits(keys: Array, low: np.uint64, shift: int, bits: int, order: Array, work: Array) -> None:
    """Sort `order` stably by the two digits of `keys - low` from bit `shift` on."""
    size, mask = order.size, np.uint64((1 << bits) - 1)
    first, second = work[: 1 << bits], work[1 << bits : 2 << bits]
    middle = work[2 << bits : (2 << bits) + size]
    for digit in range(2 << bits):
        work[digit] = 0
    for k in range(size):
        digits = (keys[order[k]] - low) >> np.uint64(shift)
        first[digits & mask] += np.uint32(1)
        second[digits >> np.uint64(bits) & mask] += np.uint32(1)
    below_first = below_second = np.uint32(0)
    for digit in range(1 << bits):
        first[digit], below_first = below_first, np.uint32(below_first + first[digit])
        second[digit], below_second = below_second, np.uint32(below_second + second[digit])
    for k in range(size):
        digit = (keys[order[k]] - low) >> np.uint64(shift) & mask
        middle[first[digit]] = order[k]
        first[digit] += np.uint32(1)
    for k in range(size):
        digit = (keys[middle[k]] - low) >> np.uint64(shift) >> np.uint64(bits) & mask
        order[second[digit]] = middle[k]
        second[digit] += np.uint32(1)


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
def _sort(keys: Array, order: Array, work: Array) -> int:
    """Put the places of the keys that are not 0 in `order`, by key and then place. Return their number."""
    size, low, high = 0, ~np.uint64(0), np.uint64(0)
    for k in range(keys.size):
        low, high = min(low, keys[k] - np.uint64(1)), max(high, keys[k])  # The key 0 wraps around.
    for k in range(keys.size):
        order[np.uint32(size)] = k
        size += keys[k] != 0
    bits, span = _FEWEST_DIGIT_BITS, 0
    while bits < MOST_DIGIT_BITS and 2 << bits < size:
        bits += 1
    while span < 64 and (high - low) >> np.uint64(span):
        span += 1
    # The top two digits tell nearly all scores apart. Only if they do not are all digits sorted.
    _sort_by_digits(keys, low, max(0, span - 2 * bits), bits, order[:size], work)
    if not _finish_by_insertion(keys, order[:size]):
        for shift in range(0, span, 2 * bits):
            _sort_by_digits(keys, low, shift, bits, order[:size], work)
    return size


@loop
def rank_features(
    starts: Array,
    ends: Array,
    indices: Array,
    data: Array,
    width: int,
    scale: Array,
    pad: int,
    keys: Array,
    order: Array,
    work: Array,
    tokens: Array,
    mask: Array,
) -> int:
    """Write each row's non-zero columns by falling `value / scale[column]`, ties as stored. Return flags.

    An empty `scale` stands for ones. `keys` (uint64) and `order` (uint32) need room for the longest row,
    and `work` (uint32) for that and two tables of counts.
    """
    for i in range(starts.size):
        columns, values = indices[starts[i] : ends[i]], data[starts[i] : ends[i]]
        if check_row(columns, width) & OUT_OF_RANGE:
            return OUT_OF_RANGE
        _make_keys(columns, values, scale, keys[: columns.size])
        count = min(_sort(keys[: columns.size], order, work), tokens.shape[1])
        own_tokens, own_mask, padding = tokens[i], mask[i], tokens[i][count:]
        for k in range(count):
            own_tokens[k] = columns[order[k]]
        for k in range(padding.size):
            padding[k] = pad
        for k in range(own_mask.size):
            own_mask[k] = k < count
    return 0
