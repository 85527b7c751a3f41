"""Turn a run of operations into the instructions of one pass over each row, for the CPU and GPU kernels."""

import functools
from typing import Any

import numpy as np

from cellpipes._kernels import instructions as codes
from cellpipes._types import Array
from cellpipes._values.operations import (
    Binarize,
    Densify,
    DivideByGeometricMean,
    Log1p,
    Multiply,
    Normalize,
    Operation,
    Select,
    Standardize,
    check_width,
)
from cellpipes._values.row_pass import Instruction, RowPass
from cellpipes._values.tensors import NUMPY_FLOATS, TORCH_TYPES

# A select cannot move ahead of these, since they depend on all of a row's columns.
_READ_WHOLE_ROW = (codes.SUM, codes.SUM_DENSE, codes.LOG_MEAN, codes.SELECT)


@functools.lru_cache(maxsize=128)
def plan_pass(operations: tuple[Operation, ...], width: int, dtype: np.dtype[Any], is_dense: bool) -> RowPass:
    """Put as many leading operations into one pass as give the values that they would give one by one."""
    instructions: list[Instruction] = []
    densify, now_width, taken = None, width, 0
    for operation in operations:
        dense_now = is_dense or densify is not None
        # After such a sum, the zeros of a row may be NaN, which the kernels keep track of only so far.
        zeros_unknown = any(each.code == codes.SUM_DENSE for each in instructions)
        is_standardized = bool(instructions) and instructions[-1].code == codes.STANDARDIZE
        if is_standardized and not isinstance(operation, Densify | Select):
            break  # The other instructions count on zeros that have stayed zeros.
        check_width(operation, now_width)
        if isinstance(operation, Densify):
            wanted = NUMPY_FLOATS.get(operation.dtype)
            if not (dense_now and operation.only_sparse):
                # Casting to floats before the other operations gives the same values as casting after.
                if wanted is not None and (dtype.kind != "f" or dtype == wanted):
                    dtype = wanted
                elif dense_now:
                    break
                else:
                    densify, taken = operation.dtype, taken + 1
                    break
                densify = None if is_dense else operation.dtype
        elif isinstance(operation, Select):
            if zeros_unknown and operation.fills_zeros:
                break
            _add_select(instructions, operation.sources.values)
            now_width = len(operation)
        elif isinstance(operation, Binarize):
            if zeros_unknown and not is_dense:
                break
            instructions.append(Instruction(codes.BINARIZE))
        else:
            dtype = dtype if dtype.kind == "f" else np.dtype(np.float32)
            instructions += _float_instructions(operation, now_width, dense_now)
            if isinstance(operation, Standardize) and not is_dense:
                densify = TORCH_TYPES[dtype]
        taken += 1
    return RowPass(width, is_dense, dtype, tuple(instructions), densify, operations[taken:])


def _float_instructions(
    operation: Normalize | Log1p | Multiply | DivideByGeometricMean | Standardize, width: int, is_dense: bool
) -> list[Instruction]:
    """Return the instructions of an operation whose results are floats."""
    match operation:
        case Normalize(target_sum, None):
            return [
                Instruction(codes.SUM_DENSE if is_dense else codes.SUM, target_sum),
                Instruction(codes.SCALE),
            ]
        case Normalize(target_sum, totals):
            return [
                Instruction(codes.GIVEN_TOTAL, target_sum, per_cell=totals),
                Instruction(codes.SCALE_NONZEROS),
            ]
        case Log1p():
            return [Instruction(codes.LOG1P)]
        case Multiply():
            return [Instruction(codes.MULTIPLY, weights=operation.weights.values[None])]
        case DivideByGeometricMean(left_out):
            return [Instruction(codes.LOG_MEAN, width, per_cell=left_out), Instruction(codes.SCALE_NONZEROS)]
        case Standardize(means, factors, limit, measured, per_cell):
            weights = np.stack([means.values, factors.values])
            return [Instruction(codes.STANDARDIZE, limit, None, weights, measured.values, per_cell)]


def _add_select(instructions: list[Instruction], sources: Array) -> None:
    """Select as early as the sums allow, so that nothing is computed for values that are dropped."""

    def selected(table: Array | None) -> Array | None:
        return None if table is None else table[:, sources] * (sources >= 0)

    at = len(instructions)
    while at and (passed := instructions[at - 1]).code not in _READ_WHOLE_ROW:
        at -= 1
        instructions[at] = passed._replace(
            weights=selected(passed.weights), measured=selected(passed.measured)
        )
    if at and (earlier := instructions[at - 1].sources) is not None:
        instructions[at - 1] = Instruction(codes.SELECT, sources=np.where(sources >= 0, earlier[sources], -1))
    else:
        instructions.insert(at, Instruction(codes.SELECT, sources=sources))
