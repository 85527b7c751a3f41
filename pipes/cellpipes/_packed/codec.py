"""The packed row, which caches hold and which crosses to a GPU. It is lossless, and readable alone.

A row starts at a multiple of 8 bytes. Its number of values is kept outside it. It has these parts:

1. A 32-bit header: the number of long gaps, above four bits that hold `gap_bits`.
2. A 16-bit word for each value. The low `gap_bits` hold the gap to the previous column, or all ones for a
   long gap. The other bits hold the value if it is a count that fits, or zero for an escaped value.
3. The long gaps, as uint32, from the next multiple of 4 bytes.
4. The escaped values, in the matrix's own type, from the next multiple of 8 bytes.

Kernels take the same bytes three times: as uint16 `words`, as uint32 `gaps`, and as `escaped` values.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from cellpipes._kernels.gather import Stored, copy, load_columns, load_values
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
# Words are decoded this many at a time. The sum of half as many gaps fits in a word.
_LANES = 16
_HALF = _LANES // 2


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
    indices: Stored,
    data: Stored,
    bits: Array,
    width: int,
    spare_columns: Array,
    spare_values: Array,
    offsets: Array,
    words: Array,
    gaps: Array,
    escaped: Array,
) -> int:
    """Pack rows from the byte `offsets[0]` on, and write where each ends. Stop at one that has flags.

    `bits` is the values again, as unsigned integers like `escaped`. The spare arrays hold the longest row.
    """
    for i in range(starts.size):
        start, size = offsets[i], sizes[i]
        columns, values = spare_columns[:size], spare_values[:size]
        flags = load_columns(indices, starts[i], columns, width)
        if flags:
            return flags
        load_values(data, starts[i], values)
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
        to, own_bits = end // bits.itemsize, bits[starts[i] :]
        for first in range(0, size, _BLOCK):
            if _has_escape(own[first : first + _BLOCK], gap_bits):
                for k in range(first, min(first + _BLOCK, size)):
                    if own[k] >> gap_bits == 0:
                        escaped[to] = own_bits[k]
                        to += 1
        while to * bits.itemsize % ALIGNMENT:
            escaped[to] = 0
            to += 1
        offsets[i + 1] = to * bits.itemsize
    return 0


def _decode_lanes(_: Any, words: Any, columns: Any, values: Any, at: Any, gap_bits: Any, before: Any) -> Any:
    """Decode `_LANES` words from `at` on, as if no gap were long. Return the last column, and the escapes.

    The compiler does not vectorise running sums. LLVM's vector types serve every processor.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        long, lanes = ir.IntType(64), ir.VectorType(ir.IntType(32), _LANES)

        def vector_in(place: int) -> Any:
            data = context.make_array(signature.args[place])(context, builder, arguments[place]).data
            kind = ir.VectorType(context.get_data_type(signature.args[place].dtype), _LANES)
            return builder.bitcast(builder.gep(data, [arguments[3]]), kind.as_pointer()), kind

        def in_all_lanes(number: Any, kind: Any) -> Any:
            one = builder.insert_element(kind(None), builder.trunc(number, kind.element), long(0))
            return builder.shuffle_vector(one, one, lanes(None))

        (source, short), (to_columns, column_kind), (to_values, value_kind) = map(vector_in, range(3))
        word, shift = builder.load(source, align=1), in_all_lanes(arguments[4], short)
        counts = builder.lshr(word, shift)
        sums = builder.xor(word, builder.shl(counts, shift))
        for step in (1, 2, 4):
            earlier = lanes([k - step if k % _HALF >= step else _LANES for k in range(_LANES)])
            sums = builder.add(sums, builder.shuffle_vector(sums, short(None), earlier))
        sums, first_half = builder.zext(sums, column_kind), lanes([_LANES] * _HALF + [_HALF - 1] * _HALF)
        sums = builder.add(sums, builder.shuffle_vector(sums, column_kind(None), first_half))
        found = builder.add(sums, in_all_lanes(arguments[5], column_kind))
        builder.store(found, to_columns, align=1)
        if isinstance(values.dtype, types.Float):
            converted = builder.sitofp(builder.zext(counts, lanes), value_kind)
        else:
            converted = (builder.zext if value_kind.element.width > 16 else builder.trunc)(counts, value_kind)
        builder.store(converted, to_values, align=1)
        last = builder.add(arguments[5], builder.zext(builder.extract_element(sums, long(_LANES - 1)), long))
        escapes = builder.bitcast(builder.icmp_unsigned("==", counts, short(None)), ir.IntType(_LANES))
        return context.make_tuple(builder, signature.return_type, [last, builder.zext(escapes, long)])

    return types.UniTuple(types.int64, 2)(words, columns, values, *[types.int64] * 3), generate


decode_lanes = intrinsic(_decode_lanes)


@inner_loop
def _add_up_long_gaps(own: Array, long_gap: np.int64, long_gaps: Array, columns: Array) -> None:
    column = taken = 0
    for k in range(own.size):
        gap = own[k] & long_gap
        if gap == long_gap:
            gap = long_gaps[taken]
            taken += 1
        column += gap
        columns[k] = column


@inner_loop
def unpack_row(
    start: int, words: Array, gaps: Array, escaped: Stored, columns: Array, values: Array, places: Array
) -> None:
    """Decode the row at the byte `start`, which has as many values as `columns`.

    `values` needs room for twice as many, and `places` for as many.
    """
    size, header = columns.size, np.int64(gaps[start // 4])
    gap_bits, n_long, own = header & 15, header >> 4, words[start // 2 + 2 : start // 2 + 2 + size]
    long_gap, whole, column, n_places = (1 << gap_bits) - 1, size - size % _LANES, 0, np.uint64(0)
    for k in range(0, whole, _LANES):
        column, escapes = decode_lanes(own, columns, values, k, gap_bits, column)
        if escapes:
            for lane in range(_LANES):
                # Always writing, and then perhaps advancing, avoids a branch that cannot be predicted.
                places[n_places] = k + lane
                n_places += np.uint64(escapes >> lane & 1)
    for at in range(np.uint64(whole), np.uint64(size)):
        column += own[at] & long_gap
        columns[at], values[at], places[n_places] = column, own[at] >> gap_bits, at
        n_places += np.uint64(own[at] >> gap_bits == 0)
    if n_places:
        loaded = values[size : size + np.int64(n_places)]
        load_values(escaped, _escapes_start(start, size, n_long) // escaped[1], loaded)
        for k in range(loaded.size):
            values[np.uint32(places[k])] = loaded[k]
    if n_long:
        _add_up_long_gaps(own, long_gap, gaps[start // 4 + 1 + (size + 1) // 2 :], columns)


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
