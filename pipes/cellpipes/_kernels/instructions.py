"""The instructions of a pass over rows, and how the CPU runs each on one row's values.

A program is (instructions, targets, numbers, keeps). An instruction is a row of (code, start, stop, slot).

The instructions from MULTIPLY on also read tables, which are (given, weights, measured). A program that has
none of them runs with None for its tables, and numba then leaves their code out, which saves compiling it.
"""

from typing import TypeAlias

import numpy as np

from cellpipes._kernels import arithmetic
from cellpipes._kernels.jit import inner_loop
from cellpipes._types import Array

Program: TypeAlias = tuple[Array, Array, Array, Array]
Tables: TypeAlias = tuple[Array, Array, Array]

# Find the factor that brings the row's sum to the instruction's target. SCALE applies it.
SUM = 0
# The same, for a row that is dense by now: if the sum is NaN, its zeros become NaN too.
SUM_DENSE = 1
SCALE = 2
LOG1P = 3
BINARIZE = 4
# For sparse rows, `numbers[start:stop]` is each column's new number, and `keeps` says whether it has one.
# For dense rows, it is each new column's old number, or -1 for zeros.
SELECT = 5
# Multiply each value by its column's entry in `weights[start:stop]`.
MULTIPLY = 6
# Do as SCALE, but keep zeros even if the factor is NaN.
SCALE_NONZEROS = 7
# The next three take a number for each row, `given[row, slot]`.
# Find the factor that brings the given total to the target. It is NaN unless the total could be a count.
GIVEN_TOTAL = 8
# Find the factor exp(-mean(log1p(x))). The mean is over the target number of columns, less the given number.
LOG_MEAN = 9
# On a dense row, and last: subtract `weights[start:stop]`, multiply by the weights that follow those, clip to
# the target, and write zeros where the given row of `measured` has them.
STANDARDIZE = 10


@inner_loop
def factor_to_target(values: Array, target: float) -> float:
    total = arithmetic.total(values)
    return target / total if total != 0 else 1.0


@inner_loop
def compute(code: int, target: float, values: Array, factor: float) -> float:
    """Run an instruction before SELECT, and return the row's factor."""
    if code <= SUM_DENSE:
        return factor_to_target(values, target)
    if code == SCALE:
        arithmetic.scale(values, factor)
    elif code == LOG1P:
        arithmetic.log1p(values)
    else:
        arithmetic.binarize(values)
    return factor


@inner_loop
def compute_with_tables(
    program: Program, step: int, tables: Tables, row: int, first: int, values: Array, factor: float
) -> float:
    """Run an instruction after SELECT, and return the row's factor.

    For MULTIPLY and STANDARDIZE, `values` must be the dense columns from `first` on.
    """
    instruction, target = program[0][step], program[1][step]
    code, start, stop, slot = instruction[0], instruction[1], instruction[2], instruction[3]
    given, weights, measured = tables
    if code == GIVEN_TOTAL:
        total = given[row, slot]
        return target / total if 0 < total < np.inf else 1.0 if total == 0 else np.nan
    if code == LOG_MEAN:
        return np.exp(-arithmetic.total_of_logs(values) / max(target - given[row, slot], 1.0))  # type: ignore[no-any-return]
    if code == SCALE_NONZEROS:
        arithmetic.scale_nonzeros(values, factor)
    elif code == MULTIPLY:
        arithmetic.multiply(values, weights[start + first :])
    else:
        kept = measured[np.int64(given[row, slot])][first:]
        arithmetic.standardize(values, weights[start + first :], weights[stop + first :], target, kept)
    return factor
