"""The table of instructions for a pass over rows, and how the CPU runs each on one row's values.

A program is (instructions, targets, numbers, keeps). An instruction is a row of (code, start, stop, slot).
A code is only a place in `KINDS`, and all that is known of an instruction is in its record there.

Some instructions also read tables, which are (given, weights, measured). A program that has none of them runs
with None for its tables, and numba then leaves their code out, which saves compiling it.

Kernels raise no error about values. They report a doubt, and torch operations then look for its cause.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np

from cellpipes._kernels import arithmetic
from cellpipes._kernels.jit import inner_loop
from cellpipes._types import Array

if TYPE_CHECKING:
    from torch import Tensor

Program: TypeAlias = tuple[Array, Array, Array, Array]
Tables: TypeAlias = tuple[Array, Array, Array]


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
READ_COLUMNS = tuple(code for code, kind in enumerate(KINDS) if kind.role == "weighs")
# Those that `factor_to_target` runs.
PLAIN_SUMS = tuple(code for code in SUM_ROW if code not in READ_TABLES)


@inner_loop
def factor_to_target(values: Array, target: float) -> tuple[float, bool]:
    total = arithmetic.total(values)
    if total == 0:
        return 1.0, arithmetic.exceeds(values, 0.0)
    return target / total, not 0 < total < np.inf


@inner_loop
def compute(code: int, target: float, values: Array, factor: float) -> tuple[float, bool]:
    """Run an instruction that reads no table. Return the row's factor, and whether there is a doubt."""
    if code in PLAIN_SUMS:
        return factor_to_target(values, target)
    if code == SCALE:
        arithmetic.scale(values, factor)
    elif code == LOG1P:
        arithmetic.log1p(values)
    elif code == BINARIZE:
        return factor, arithmetic.binarize(values)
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
        total = given[row, slot]
        return target / total if 0 < total < np.inf else 1.0 if total == 0 else np.nan, False
    if code == LOG_MEAN:
        factor = np.exp(-arithmetic.total_of_logs(values) / max(target - given[row, slot], 1.0))
        return factor, not 0 < factor < np.inf
    if code == SCALE_NONZEROS:
        arithmetic.scale_nonzeros(values, factor)
    elif code == MULTIPLY:
        arithmetic.multiply(values, weights[start + first :])
    elif code == STANDARDIZE:
        means, factors = weights[start + first :], weights[stop + first :]
        kept = measured[np.int64(given[row, slot])][first:]
        return factor, arithmetic.standardize(values, means, factors, target, kept)
    else:
        raise NotImplementedError("The CPU kernels lack an instruction.")
    return factor, False
