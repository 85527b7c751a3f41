"""Turn a run of operations into the instructions of one pass over each row, for the CPU and GPU kernels."""

import functools
from typing import Any

import numpy as np
import torch

from cellpipes._kernels import instructions as codes
from cellpipes._types import Array
from cellpipes._values.operations import Densify, Instruction, Operation, Select, Standardize, is_safe
from cellpipes._values.row_pass import RowPass
from cellpipes._values.tensors import NUMPY_FLOATS, TORCH_TYPES


@functools.lru_cache(maxsize=128)
def plan_pass(operations: tuple[Operation, ...], width: int, dtype: np.dtype[Any], is_dense: bool) -> RowPass:
    """Put as many leading operations into one pass as give the values that they would give one by one."""
    instructions: list[Instruction] = []
    densify, now_width, taken, stored = None, width, 0, dtype
    for operation in operations:
        dense_now = is_dense or densify is not None
        # After such a sum, the zeros of a row may be NaN, which the kernels keep track of only so far.
        zeros_unknown = any(each.code == codes.SUM_DENSE for each in instructions)
        is_standardized = bool(instructions) and instructions[-1].code == codes.STANDARDIZE
        if is_standardized and not isinstance(operation, Densify | Select):
            break  # The other instructions count on zeros that have stayed zeros.
        operation.check_width(now_width)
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
        else:
            own = operation.instructions(now_width, dense_now)
            if zeros_unknown and not is_dense and not all(each.kind.keeps_nan for each in own):
                break
            if dtype.kind != "f" and any(each.kind.makes_floats for each in own):
                dtype = np.dtype(np.float32)
            instructions += own
            if isinstance(operation, Standardize) and not is_dense:
                densify = TORCH_TYPES[dtype]
        taken += 1
    own_operations, limit = operations[:taken], 0.0
    # STANDARDIZE looks at its own results, and so does the cast to a type that numba lacks.
    is_watched = instructions[-1].code != codes.STANDARDIZE if instructions else densify in NUMPY_FLOATS
    if is_watched and dtype.kind == "f" and not is_safe(own_operations, TORCH_TYPES[stored], is_dense):
        limit = float(np.finfo(np.float32 if densify == torch.float32 else dtype).max)
    return RowPass(
        width, is_dense, dtype, tuple(instructions), densify, own_operations, operations[taken:], limit
    )


def _add_select(instructions: list[Instruction], sources: Array) -> None:
    """Select as early as the sums allow, so that nothing is computed for values that are dropped."""

    def selected(table: Array | None) -> Array | None:
        return None if table is None else table[:, sources] * (sources >= 0)

    at = len(instructions)
    while at and (passed := instructions[at - 1]).kind.role not in ("sums row", "selects"):
        at -= 1
        instructions[at] = passed._replace(
            weights=selected(passed.weights), measured=selected(passed.measured)
        )
    if at and (earlier := instructions[at - 1].sources) is not None:
        instructions[at - 1] = Instruction(codes.SELECT, sources=np.where(sources >= 0, earlier[sources], -1))
    else:
        instructions.insert(at, Instruction(codes.SELECT, sources=sources))
