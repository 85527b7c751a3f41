"""The GPU's pass over each packed row: decode it, transform it and write it dense, in one Triton program."""

import triton
import triton.language as tl

from cellpipes._packed.triton_decoder import BLOCK, decode_block, find_row
from cellpipes._rowpass import instructions

SUM, SUM_DENSE = tl.constexpr(instructions.SUM), tl.constexpr(instructions.SUM_DENSE)
SCALE, SCALE_NONZEROS = tl.constexpr(instructions.SCALE), tl.constexpr(instructions.SCALE_NONZEROS)
GIVEN_TOTAL, LOG_MEAN = tl.constexpr(instructions.GIVEN_TOTAL), tl.constexpr(instructions.LOG_MEAN)
MULTIPLY = tl.constexpr(instructions.MULTIPLY)
LOG1P, BINARIZE = tl.constexpr(instructions.LOG1P), tl.constexpr(instructions.BINARIZE)
READS_TO_FRAGMENTS = tl.constexpr(instructions.READS_TO_FRAGMENTS)
# Sets of codes, with a bit for each: those that sum a row, and all that leave its values as they are.
SUM_ROW = tl.constexpr(sum(1 << code for code in instructions.SUM_ROW))
KEEP_VALUES = tl.constexpr(SUM_ROW.value | 1 << instructions.GIVEN_TOTAL | 1 << instructions.SELECT)
MOST_INSTRUCTIONS = tl.constexpr(16)
ZEROING_BLOCK = tl.constexpr(2048)


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    # The quotient undoes the rounding of 1 + x. The library's log1p does not run in Triton's interpreter.
    u = 1 + x
    return tl.where((u == 1) | (u == float("inf")), x, tl.log(u) * (x / (u - 1)))


@triton.jit
def _elementwise(values: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    if CODE == LOG1P:
        values = _log1p(values)
    elif CODE == BINARIZE:
        values = (values != 0).to(values.dtype)
    elif CODE == READS_TO_FRAGMENTS:
        values = tl.ceil(values * 0.5)
    else:
        tl.static_assert(False, "The Triton kernel lacks an instruction.")
    return values


@triton.jit
def _cast(values: tl.tensor, OUT: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == OUT:
        # Rounds to the nearest even, on cards and interpreters with no such conversion too.
        bits = values.to(tl.float32).to(tl.int32, bitcast=True)
        rounded = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif tl.float16 == OUT:
        result = values.to(tl.float32).to(tl.float16)
    else:
        result = values.to(OUT)
    return result


@triton.jit
def _standardize(
    values: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    means: tl.tensor,
    kept: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
) -> tl.tensor:
    """Do as STANDARDIZE. The factors follow the `width` means."""
    values = (values - tl.load(means + columns, live, 0)) * tl.load(means + width + columns, live, 0)
    values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))
    return tl.where(tl.load(kept + columns, live, 0) != 0, values, 0)


@triton.jit(do_not_specialize=["first", "width", "out_width"])
def decode_dense(
    packed: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    out: tl.tensor,
    given: tl.tensor,
    numbers: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    measured: tl.tensor,
    width: tl.tensor,
    out_width: tl.tensor,
    STORED: tl.constexpr,
    WORK: tl.constexpr,
    CODES: tl.constexpr,
    LENGTH: tl.constexpr,
    FIRST_SELECT: tl.constexpr,
    SLOTS: tl.constexpr,
    N_GIVEN: tl.constexpr,
    STANDARDIZES: tl.constexpr,
) -> None:
    """Decode, transform and scatter. A row is walked once for each sum, and once more to be written.

    The instructions' codes and slots are the bytes of `CODES` and `SLOTS`, since Triton 3.2 takes no
    constant tuples. A last STANDARDIZE is left out of `LENGTH`, and sets `STANDARDIZES`.

    Row `step` of `numbers` has each stored column's number before that instruction, or -1 if it is dropped.
    `weights` has the table of a STANDARDIZE, and then one for each MULTIPLY, by stored column. `given` has
    `N_GIVEN` numbers for each row. These two and `measured` are None if no instruction reads them.
    """
    slot = tl.program_id(0).to(tl.int64)
    size, gap_bits, words, gaps, escaped = find_row(packed, table, first + slot, STORED)
    row = out + slot * out_width
    steps = tl.arange(0, MOST_INSTRUCTIONS)
    factors = tl.zeros([MOST_INSTRUCTIONS], WORK)
    background = tl.zeros([ZEROING_BLOCK], WORK)
    if STANDARDIZES:
        kept = measured + tl.load(given + slot * N_GIVEN + N_GIVEN - 1).to(tl.int64) * out_width
        limit = tl.load(targets + LENGTH).to(WORK)
    for step in tl.static_range(LENGTH + 1):
        if step == LENGTH:
            filling = _cast(background, out.dtype.element_ty)
            filled = size * 0
            while filled < out_width:
                places = filled + tl.arange(0, ZEROING_BLOCK)
                if STANDARDIZES:
                    filling = _standardize(
                        background, places, places < out_width, weights, kept, out_width, limit
                    )
                tl.store(row + places, filling, places < out_width)
                filled += ZEROING_BLOCK
            tl.debug_barrier()  # Another thread may now write a value where this one wrote a zero.
        elif (CODES >> (8 * step)) & 255 == GIVEN_TOTAL:
            total = tl.load(given + slot * N_GIVEN + ((SLOTS >> (8 * step)) & 255))
            factor = tl.where(total != 0, tl.load(targets + step) / total, 1.0).to(WORK)
            factor = tl.where((total >= 0) & (total < float("inf")), factor, float("nan"))
            factors = tl.where(steps > step, factor, factors)
        if (step == LENGTH) or ((SUM_ROW >> ((CODES >> (8 * step)) & 255)) & 1):
            totals = tl.zeros([BLOCK], tl.float64)
            at, column, n_long, n_escaped = size * 0, size * 0, size * 0, size * 0
            while at < size:
                stored, values, live, column, n_long, n_escaped = decode_block(
                    size, gap_bits, words, gaps, escaped, at, column, n_long, n_escaped, WORK
                )
                columns = stored
                if step > FIRST_SELECT:
                    columns = tl.load(numbers + step * width.to(tl.int64) + stored, live, -1)
                    live = columns >= 0
                for earlier in tl.static_range(step):
                    if (CODES >> (8 * earlier)) & 255 == SCALE:
                        values *= tl.sum(tl.where(steps == earlier, factors, 0), 0)
                    elif (CODES >> (8 * earlier)) & 255 == SCALE_NONZEROS:
                        values *= tl.where(values != 0, tl.sum(tl.where(steps == earlier, factors, 0), 0), 1)
                    elif (CODES >> (8 * earlier)) & 255 == MULTIPLY:
                        before = ((SLOTS >> (8 * earlier)) & 255) * width.to(tl.int64)
                        values *= tl.load(weights + 2 * STANDARDIZES * out_width + before + stored, live, 0)
                    elif (KEEP_VALUES >> ((CODES >> (8 * earlier)) & 255)) & 1 == 0:
                        values = _elementwise(values, (CODES >> (8 * earlier)) & 255)
                if step == LENGTH:
                    if STANDARDIZES:
                        values = _standardize(values, columns, live, weights, kept, out_width, limit)
                    tl.store(row + columns, _cast(values, out.dtype.element_ty), live)
                else:
                    if (CODES >> (8 * step)) & 255 == LOG_MEAN:
                        values = _log1p(values)
                    totals += tl.where(live, values, 0).to(tl.float64)
                at += BLOCK
            if step < LENGTH:
                total, target = tl.sum(totals, 0), tl.load(targets + step)
                if (CODES >> (8 * step)) & 255 == LOG_MEAN:
                    count = target - tl.load(given + slot * N_GIVEN + ((SLOTS >> (8 * step)) & 255))
                    factor = tl.exp(-total / tl.maximum(count, 1.0)).to(WORK)
                elif ((CODES >> (8 * step)) & 255 == SUM) or ((CODES >> (8 * step)) & 255 == SUM_DENSE):
                    factor = tl.where(total != 0, target / total, 1.0).to(WORK)
                else:
                    tl.static_assert(False, "The Triton kernel lacks an instruction.")
                factors = tl.where(steps > step, factor, factors)
                if (CODES >> (8 * step)) & 255 == SUM_DENSE:
                    background = tl.where(factor != factor, factor, background)
