"""Decode packed rows on a GPU. One Triton program makes one row of the batch.

`table` holds two numbers for each row from `first` on, and for one row more: the byte of `packed` at which it
starts, and the number of values before it. `codec.py` describes a row's bytes.
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(1024)
WARPS = 8


@triton.jit
def find_row(
    packed: tl.tensor, table: tl.tensor, row: tl.tensor, STORED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the row's size and gap bits, and pointers to its words, long gaps and escaped values."""
    start = tl.load(table + 2 * row)
    size = (tl.load(table + 2 * row + 3) - tl.load(table + 2 * row + 1)).to(tl.int32)
    gaps = (packed + start).to(tl.pointer_type(tl.int32))
    header = tl.load(gaps)
    before_gaps = 1 + (size + 1) // 2
    before_escaped = (before_gaps + (header >> 4) + 1) // 2 * 8
    words = (packed + start + 4).to(tl.pointer_type(tl.uint16))
    escaped = (packed + start + before_escaped).to(tl.pointer_type(STORED))
    return size, header & 15, words, gaps + before_gaps, escaped


@triton.jit
def decode_block(
    size: tl.tensor,
    gap_bits: tl.tensor,
    words: tl.tensor,
    gaps: tl.tensor,
    escaped: tl.tensor,
    at: tl.tensor,
    column: tl.tensor,
    n_long: tl.tensor,
    n_escaped: tl.tensor,
    WORK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a block's columns, values and mask, and the last column and the counts that the next needs."""
    lanes = at + tl.arange(0, BLOCK)
    live = lanes < size
    word = tl.load(words + lanes, live, 0).to(tl.int32)
    long_gap = (1 << gap_bits) - 1
    gap, count = word & long_gap, word >> gap_bits
    is_long, is_escaped = live & (gap == long_gap), live & (count == 0)
    # One scan counts both kinds, in the two halves of an integer.
    marks = is_long.to(tl.int32) + (is_escaped.to(tl.int32) << 16)
    ranks, marked = tl.cumsum(marks, 0), tl.sum(marks, 0)
    gap = tl.where(is_long, tl.load(gaps + n_long + (ranks & 0xFFFF) - 1, is_long, 0), gap)
    stored = tl.load(escaped + n_escaped + (ranks >> 16) - 1, is_escaped, 0)
    values = tl.where(is_escaped, stored.to(WORK), count.to(WORK))
    columns = column + tl.cumsum(gap, 0)
    return (
        columns,
        values,
        live,
        column + tl.sum(gap, 0),
        n_long + (marked & 0xFFFF),
        n_escaped + (marked >> 16),
    )


@triton.jit(do_not_specialize=["first"])
def decode_sparse(
    packed: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    data: tl.tensor,
    STORED: tl.constexpr,
) -> None:
    """Decode into the three arrays of a CSR matrix."""
    slot = tl.program_id(0).to(tl.int64)
    size, gap_bits, words, gaps, escaped = find_row(packed, table, first + slot, STORED)
    before = tl.load(table + 2 * (first + slot) + 1) - tl.load(table + 2 * first + 1)
    tl.store(indptr + slot, before, slot == 0)
    tl.store(indptr + slot + 1, before + size)
    at, column, n_long, n_escaped = size * 0, size * 0, size * 0, size * 0
    while at < size:
        columns, values, live, column, n_long, n_escaped = decode_block(
            size, gap_bits, words, gaps, escaped, at, column, n_long, n_escaped, data.dtype.element_ty
        )
        places = before + at + tl.arange(0, BLOCK)
        tl.store(indices + places, columns, live)
        tl.store(data + places, values, live)
        at += BLOCK
