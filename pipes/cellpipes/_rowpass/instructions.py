"""The table of instructions for a pass over rows, and how the CPU runs each on one row's values.

A program is (instructions, targets, numbers, keeps). An instruction is a row of (code, start, stop, slot).
A code is only a place in `KINDS`, and all that is known of an instruction is in its record there.

Some instructions also read tables, which are (given, weights, measured). A pass that works in integers has
none of them and runs with None for its tables, so numba leaves their code out.

Kernels raise no error about values. They report a doubt, and torch operations then look for its cause.
The loops at the end work in place, and are written so that the compiler vectorises them.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numba import types
from numba.extending import overload

from cellpipes._kernels.jit import LOOP_OPTIONS, inner_loop
from cellpipes._types import Array

if TYPE_CHECKING:
    from torch import Tensor

Program: TypeAlias = tuple[Array, Array, Array, Array]
Tables: TypeAlias = tuple[Array, Array, Array]

# A float32 holds factors up to this, and down to its inverse, with all its digits.
LARGEST_FACTOR = 1e30
# A float64 holds the product of this many counts of up to 65,000.
_FACTORS_IN_PRODUCT = 64
# Vector instructions need the freedom to reorder. In float64 that cannot change a sum of counts.
_summing_loop = functools.partial(inner_loop, fastmath={"reassoc"})


class Kind(NamedTuple):
    """What an instruction is. The defaults are the safe choices."""

    # What `print(pipe)` calls it. For an elementwise one, this is also the name of its stage.
    word: str
    role: Literal["elementwise", "sums row", "takes total", "scales", "weighs", "selects", "standardizes"]
    # For an elementwise one: the same in torch operations. It maps 0 to 0, and is monotonic on either side.
    formula: Callable[["Tensor"], "Tensor"] | None = None
    # For an elementwise one: it is refused for values up to this.
    undefined_up_to: float = -math.inf
    makes_floats: bool = True
    reads_tables: bool = False
    # The entries of a repeated column add up to the same, whether they are summed before it or after.
    is_linear: bool = False
    # It turns no entry of a repeated column into zero, which would hide the repeat.
    shows_repeats: bool = False
    # NaN stays NaN. If not, its CPU code must report NaN and infinity in its input as a doubt.
    keeps_nan: bool = True


KINDS: list[Kind] = []


def _declare(kind: Kind) -> int:
    KINDS.append(kind)
    return len(KINDS) - 1


LOG1P = _declare(Kind("log1p", "elementwise", lambda x: x.log1p(), undefined_up_to=-1, shows_repeats=True))
BINARIZE = _declare(
    Kind("binarize", "elementwise", lambda x: x != 0, makes_floats=False, shows_repeats=True, keeps_nan=False)
)
READS_TO_FRAGMENTS = _declare(Kind("reads_to_fragments", "elementwise", lambda x: (x / 2).ceil()))

# Find the factor that brings the row's sum to the instruction's target. SCALE applies it.
SUM = _declare(Kind("sum", "sums row", is_linear=True, shows_repeats=True))
# The same, for a row that is dense by now: if the sum is NaN, its zeros become NaN too.
SUM_DENSE = _declare(KINDS[SUM])
SCALE = _declare(Kind("scale", "scales", is_linear=True, shows_repeats=True))
# Do as SCALE, but keep zeros even if the factor is NaN.
SCALE_NONZEROS = _declare(KINDS[SCALE]._replace(reads_tables=True))
# For sparse rows, `numbers[start:stop]` is each column's new number, and `keeps` says whether it has one.
# For dense rows, it is each new column's old number, or -1 for zeros.
SELECT = _declare(Kind("select", "selects", is_linear=True, shows_repeats=True))
# Multiply each value by its column's entry in `weights[start:stop]`.
MULTIPLY = _declare(Kind("multiply", "weighs", reads_tables=True, is_linear=True, shows_repeats=True))
# The next three take a number for each row, `given[row, slot]`.
# Find the factor that brings the given total to the target. It is NaN unless the total could be a count.
GIVEN_TOTAL = _declare(
    Kind("given total", "takes total", reads_tables=True, is_linear=True, shows_repeats=True)
)
# Find the factor exp(-mean(log1p(x))). The mean is over the target number of columns, less the given number.
LOG_MEAN = _declare(Kind("log mean", "sums row", reads_tables=True, shows_repeats=True))
# On a dense row, and last: subtract `weights[start:stop]`, multiply by the weights that follow those, clip to
# the target, and write zeros where the given row of `measured` has them.
STANDARDIZE = _declare(Kind("standardize", "standardizes", reads_tables=True, shows_repeats=True))

READ_TABLES = tuple(code for code, kind in enumerate(KINDS) if kind.reads_tables)
SUM_ROW = tuple(code for code, kind in enumerate(KINDS) if kind.role == "sums row")
# Those that `factor_to_target` runs.
PLAIN_SUMS = tuple(code for code in SUM_ROW if code not in READ_TABLES)


@inner_loop
def factor_to_target(values: Array, target: float) -> tuple[float, bool]:
    total = row_sum(values)
    if total == 0:
        return 1.0, exceeds(values, 0.0)
    return target / total, not 0 < total < np.inf


@inner_loop
def factor_from_total(total: float, target: float) -> float:
    return target / total if 0 < total < np.inf else 1.0 if total == 0 else np.nan


@inner_loop
def compute(code: int, target: float, values: Array, factor: float) -> tuple[float, bool]:
    """Run an instruction that reads no table. Return the row's factor, and whether there is a doubt."""
    if code in PLAIN_SUMS:
        return factor_to_target(values, target)
    if code == SCALE:
        _scale(values, factor)
    elif code == LOG1P:
        _log1p(values)
    elif code == BINARIZE:
        return factor, _binarize(values)
    elif code == READS_TO_FRAGMENTS:
        for k in range(values.size):
            values[k] = np.ceil(values[k] * np.float32(0.5))
    else:
        raise NotImplementedError("The CPU kernels lack an instruction.")
    return factor, False


@inner_loop
def compute_with_tables(
    program: Program, step: int, tables: Tables, row: int, first: int, values: Array, factor: float
) -> tuple[float, bool]:
    """Do as `compute`, for an instruction that reads tables.

    For MULTIPLY and STANDARDIZE, `values` must be the dense columns from `first` on.
    """
    instruction, target = program[0][step], program[1][step]
    code, start, stop, slot = instruction[0], instruction[1], instruction[2], instruction[3]
    given, weights, measured = tables
    if code == GIVEN_TOTAL:
        return factor_from_total(given[row, slot], target), False
    if code == LOG_MEAN:
        factor = np.exp(-_sum_of_logs(values) / max(target - given[row, slot], 1.0))
        return factor, not 0 < factor < np.inf
    if code == SCALE_NONZEROS:
        _scale_nonzeros(values, factor)
    elif code == MULTIPLY:
        _multiply(values, weights[start + first :])
    elif code == STANDARDIZE:
        means, factors = weights[start + first :], weights[stop + first :]
        kept = measured[np.int64(given[row, slot])][first:]
        return factor, _standardize(values, means, factors, target, kept)
    else:
        raise NotImplementedError("The CPU kernels lack an instruction.")
    return factor, False


@_summing_loop
def row_sum(values: Array) -> float:
    total = 0.0
    for k in range(values.size):
        total += values[k]
    return total


@inner_loop
def exceeds(values: Array, limit: float) -> bool:
    """Return whether a value is NaN, or further from zero than `limit`, which the values' type must hold."""
    high, found = values.dtype.type(limit), False
    for k in range(values.size):
        found |= not abs(values[k]) <= high
    return found


@inner_loop
def copy_scaled(source: Array, target: Array, factor: float) -> None:
    """Copy and multiply in the target's type, which must hold the factor."""
    rounded = target.dtype.type(factor)
    for k in range(source.size):
        target[k] = target.dtype.type(source[k]) * rounded


@inner_loop
def _scale(values: Array, factor: float) -> None:
    # Multiplying in the values' own type is twice as fast, if that type holds the factor well.
    rounded = np.float32(factor)
    if values.itemsize == 4 and 1 / LARGEST_FACTOR < abs(rounded) < LARGEST_FACTOR:
        for k in range(values.size):
            values[k] = values[k] * rounded
    else:
        for k in range(values.size):
            values[k] = values[k] * factor


@inner_loop
def _scale_nonzeros(values: Array, factor: float) -> None:
    if factor < np.inf:
        _scale(values, factor)
        return
    for k in range(values.size):
        if values[k] != 0:
            values[k] *= factor


@inner_loop
def _multiply(values: Array, weights: Array) -> None:
    for k in range(values.size):
        values[k] *= weights[k]


@inner_loop
def multiply_sparse(columns: Array, values: Array, weights: Array) -> None:
    for k in range(values.size):
        values[k] *= weights[np.uint32(columns[k])]


@inner_loop
def _standardize(values: Array, means: Array, factors: Array, limit: float, kept: Array) -> bool:
    """Return whether a value was NaN or infinite before it was clipped."""
    high, zero, is_unusual = values.dtype.type(limit), values.dtype.type(0), False
    for k in range(values.size):
        value = (values[k] - means[k]) * factors[k]
        is_unusual |= value - value != zero
        # Unlike min and max, these comparisons pass NaN on.
        value = high if value > high else value
        value = -high if value < -high else value
        values[k] = value if kept[k] else zero
    return is_unusual


@_summing_loop
def _sum_of_logs(values: Array) -> float:
    """Return the sum of `log(1 + x)`. Logarithms of products spare nearly all the calls, and a copy."""
    total = 0.0
    for start in range(0, values.size, _FACTORS_IN_PRODUCT):
        block = values[start : start + _FACTORS_IN_PRODUCT]
        product, has_negative = 1.0, False
        for k in range(block.size):
            product *= 1.0 + block[k]
            has_negative |= block[k] < 0
        if product < np.inf and not has_negative:
            total += math.log(product)
        else:
            for k in range(block.size):
                total += math.log1p(np.float64(block[k]))
    return total


@inner_loop
def _binarize(values: Array) -> bool:
    """Return whether a value was NaN or infinite."""
    is_unusual = False
    for k in range(values.size):
        is_unusual |= values[k] - values[k] != values.dtype.type(0)
        values[k] = values[k] != 0
    return is_unusual


def _log1p(values: Array) -> None:
    """Take `log(1 + x)`, to within three units in the last place. Only kernels can call it."""
    raise NotImplementedError


@overload(_log1p, jit_options={**LOOP_OPTIONS, "fastmath": {"contract"}}, strict=False)  # type: ignore[untyped-decorator]
def _log1p_for(values: types.Array) -> Callable[[Array], None]:
    """The C library's function takes one value at a time, and is several times slower than numpy's."""
    if not isinstance(values.dtype, types.Float):
        return lambda values: None  # A pass that takes logarithms works in floats.
    real: Any = np.dtype(str(values.dtype)).type
    whole: Any = np.int32 if real is np.float32 else np.int64
    fraction_bits = int(np.finfo(real).nmant)
    root_half = real(math.sqrt(0.5)).view(whole)
    # log(m) = 2 atanh(s) with s = (m - 1) / (m + 1). Here s squared is below 0.03: five bits for each term.
    terms = tuple(real(2 / (2 * n + 1)) for n in range(fraction_bits // 5, 0, -1))
    one, two, log_two = real(1), real(2), real(math.log(2))

    def take_logarithms(values: Array) -> None:
        for k in range(values.size):
            x = values[k]
            u = one + x
            # Write u as m times 2 to the exponent, with m between the roots of 1/2 and 2.
            exponent = whole(whole(real(u).view(whole) - root_half) >> fraction_bits)
            m = whole(real(u).view(whole) - whole(exponent << fraction_bits)).view(real)
            excess = x if exponent == 0 else m - one  # Adding 1 has rounded a small x.
            s = excess / (two + excess)
            series = real(0)
            for term in terms:
                series = (series + term) * (s * s)
            result = real(exponent) * log_two + (two * s + s * series)
            unusual = real(-np.inf) if u == 0 else x if u > 0 else real(np.nan)
            values[k] = result if (u > 0) & (u < real(np.inf)) else unusual

    return take_logarithms
