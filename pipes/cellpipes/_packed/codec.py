"""The packed row, which caches hold and which crosses to a GPU. It is lossless, and readable alone.

A row starts at a multiple of 8 bytes. Its number of values is kept outside it. It has these parts:

1. A 32-bit header: the number of long gaps, above four bits that hold `gap_bits`.
2. A 16-bit word for each value. The low `gap_bits` hold the gap to the previous column, or all ones for a
   long gap. The other bits hold the value if it is a count that fits, or zero for an escaped value.
3. The long gaps, as uint32, from the next multiple of 4 bytes.
4. The escaped values, in the matrix's own type, from the next multiple of 8 bytes.

Kernels take the same bytes three times: as uint16 `words`, as uint32 `gaps`, and as `escaped` values.
"""

import numpy as np

from cellpipes._kernels.gather import check_row, copy, find_kept
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._types import Array
from cellpipes._values.ranges import widen_range

# Part of every cache file's key. Raise it with any change to the bytes of a row.
PACKING_VERSION = 1
ALIGNMENT = 8
# A gap is long from 16 times the mean on, which even clustered features seldom reach.
_LONG_GAP = 16
_MOST_GAP_BITS = 13
# Escapes are rare in counts, so rows are searched for them in vectorised blocks of this many values.
_BLOCK = 128


def most_bytes(n_rows: int, n_values: int, width: int, itemsize: int) -> int:
    """Return a bound on the packed size, as a multiple of the alignment."""
    # A row's gaps sum to less than the width, which limits the long ones, whatever its `gap_bits`.
    n_long = min(n_values, n_values // (_LONG_GAP // 2) + n_rows * (width // ((1 << _MOST_GAP_BITS) - 1)))
    return (n_values * (2 + itemsize) + 4 * n_long) // ALIGNMENT * ALIGNMENT + (3 * n_rows + 1) * ALIGNMENT


@inner_loop
def _escapes_start(start: int, size: int, n_long: int | np.int64) -> int:
    return (start + 4 + 4 * ((size + 1) // 2) + 4 * int(n_long) + 7) // 8 * 8


@inner_loop
def _has_escape(words: Array, gap_bits: int) -> bool:
    least = np.uint16(1 << gap_bits)
    found = False
    for k in range(words.size):
        found |= words[k] < least
    return found


@inner_loop
def _write_words(columns: Array, values: Array, gap_bits: int, words: Array) -> int:
    """Return the number of long gaps."""
    long_gap, largest = np.uint32((1 << gap_bits) - 1), np.float32((1 << (16 - gap_bits)) - 1)
    shift = np.uint16(gap_bits)
    for k in range(values.size):
        # Clamping first keeps the cast defined. NaN fails the first comparison.
        value = np.float32(values[k])
        count = np.int32(value if (value >= 1) & (value <= largest) else np.float32(0))
        words[k] = np.uint16(count) << shift if np.float32(count) == values[k] else np.uint16(0)
    words[0] |= min(np.uint32(columns[0]), long_gap)
    n_long = np.uint32(np.uint32(columns[0]) >= long_gap)
    later, later_words = columns[1:], words[1:]
    for k in range(later.size):
        gap = np.uint32(later[k] - columns[k])
        later_words[k] |= np.uint16(min(gap, long_gap))
        n_long = np.uint32(n_long + (gap >= long_gap))
    return np.int64(n_long)  # type: ignore[return-value]


@loop
def pack_rows(
    starts: Array,
    sizes: Array,
    indices: Array,
    data: Array,
    width: int,
    offsets: Array,
    words: Array,
    gaps: Array,
    escaped: Array,
) -> int:
    """Pack rows from the byte `offsets[0]` on, and write where each ends. Stop at one that has flags."""
    for i in range(starts.size):
        start, size = offsets[i], sizes[i]
        columns, values = indices[starts[i] : starts[i] + size], data[starts[i] : starts[i] + size]
        flags = check_row(columns, width)
        if flags:
            return flags
        gap_bits = 1
        while gap_bits < _MOST_GAP_BITS and size << gap_bits < _LONG_GAP * width:
            gap_bits += 1
        own = words[start // 2 + 2 : start // 2 + 2 + size]
        n_long = _write_words(columns, values, gap_bits, own) if size else 0
        gaps[start // 4] = n_long << 4 | gap_bits
        end = _escapes_start(start, size, n_long)
        # Padding is zeroed, so that equal rows have equal bytes.
        for k in range(start // 2 + 2 + size, end // 2):
            words[k] = 0
        to, previous, long_gap = start // 4 + 1 + (size + 1) // 2, 0, (1 << gap_bits) - 1
        for k in range(size if n_long else 0):
            if own[k] & long_gap == long_gap:
                gaps[to] = np.int64(columns[k]) - previous
                to += 1
            previous = np.int64(columns[k])  # type: ignore[assignment]
        to = end // data.itemsize
        for first in range(0, size, _BLOCK):
            if _has_escape(own[first : first + _BLOCK], gap_bits):
                for k in range(first, min(first + _BLOCK, size)):
                    if own[k] >> gap_bits == 0:
                        escaped[to] = values[k]
                        to += 1
        while to * data.itemsize % ALIGNMENT:
            escaped[to] = 0
            to += 1
        offsets[i + 1] = to * data.itemsize
    return 0


@inner_loop
def _parts(start: int, size: int, words: Array, gaps: Array) -> tuple[np.int64, np.int64, Array, Array]:
    """Return a row's gap bits, its number of long gaps, its words, and those gaps."""
    header, own = np.int64(gaps[start // 4]), words[start // 2 + 2 : start // 2 + 2 + size]
    return header & 15, header >> 4, own, gaps[start // 4 + 1 + (size + 1) // 2 :]


@inner_loop
def unpack_columns(start: int, words: Array, gaps: Array, columns: Array) -> None:
    """Decode the columns of the row at the byte `start`, which has as many as `columns` has room for."""
    gap_bits, n_long, own, long_gaps = _parts(start, columns.size, words, gaps)
    long_gap, column, taken = (1 << gap_bits) - 1, 0, 0
    if not n_long:  # The usual case, and half the work.
        for k in range(own.size):
            column += own[k] & long_gap
            columns[k] = column
        return
    for k in range(own.size):
        gap = own[k] & long_gap
        if gap == long_gap:
            gap = long_gaps[taken]
            taken += 1
        column += gap
        columns[k] = column


@inner_loop
def find_kept_in_packed(
    start: int, words: Array, gaps: Array, keeps: Array, columns: Array, found: Array
) -> int:
    """Do as `unpack_columns` and `find_kept`, but mostly in one loop, which leaves `columns` unwritten."""
    gap_bits, n_long, own, _ = _parts(start, columns.size, words, gaps)
    if n_long:
        unpack_columns(start, words, gaps, columns)
        return find_kept(columns, keeps, found)
    mask, column, count = (1 << gap_bits) - 1, 0, np.uint64(0)
    for k in range(own.size):
        column += own[k] & mask
        found[count] = k << 32 | column
        count += keeps[np.uint64(column)]
    return np.int64(count)  # type: ignore[return-value]


@inner_loop
def unpack_values(start: int, words: Array, gaps: Array, escaped: Array, values: Array) -> None:
    """Decode the values of the row at the byte `start`, which has as many as `values` has room for."""
    size = values.size
    gap_bits, n_long, own, _ = _parts(start, size, words, gaps)
    shift, taken = np.uint16(gap_bits), _escapes_start(start, size, n_long) // escaped.itemsize
    for first in range(0, size, _BLOCK):
        block, unpacked = own[first : first + _BLOCK], values[first : first + _BLOCK]
        has_escape = False
        for k in range(block.size):
            count = np.uint16(block[k] >> shift)
            unpacked[k] = np.int32(count)
            has_escape |= count == 0
        for k in range(block.size if has_escape else 0):
            if block[k] >> shift == 0:
                unpacked[k] = escaped[taken]
                taken += 1


@loop
def widen_range_of_rows(offsets: Array, sizes: Array, gaps: Array, escaped: Array, found: Array) -> None:
    """Do as `widen_range`. Counts are not read: they are from 1 to the most that their bits hold."""
    for i in range(sizes.size):
        header = np.int64(gaps[offsets[i] // 4])
        found[1] = max(found[1], (1 << (16 - (header & 15))) - 1)
        first = _escapes_start(offsets[i], np.int64(sizes[i]), header >> 4)  # type: ignore[arg-type]
        widen_range(escaped[first // escaped.itemsize : offsets[i + 1] // escaped.itemsize], found)


@loop
def copy_rows(starts: Array, offsets: Array, source: Array, target: Array) -> None:
    """Copy the row at the byte `starts[i]` to the bytes `offsets[i]:offsets[i + 1]`. Arrays are uint64."""
    for i in range(starts.size):
        copy(source[starts[i] // 8 :], target[offsets[i] // 8 : offsets[i + 1] // 8])


@loop
def checksum_rows(offsets: Array, gaps: Array, checksums: Array) -> None:
    """Sum each row's 32-bit numbers, each times an odd weight, so that changed and moved ones both show."""
    for i in range(checksums.size):
        row = gaps[offsets[i] // 4 : offsets[i + 1] // 4]
        total = np.uint32(row.size)
        for k in range(row.size):
            total = np.uint32(total + np.uint32(row[k] * np.uint32(2 * k + 1)))
        checksums[i] = total
