"""Turn a run of operations into the program of one pass over each row, for the CPU and GPU kernels."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from cellpipes._kernels.fused import BINARIZE, LOG1P, SCALE, SELECT, SUM, SUM_DENSE, Program
from cellpipes._types import Array
from cellpipes._values.operations import Binarize, Densify, Normalize, Operation, Select, new_numbers
from cellpipes._values.tensors import NUMPY_FLOATS

_WORDS = {SUM: "sum", SUM_DENSE: "sum", SCALE: "scale", LOG1P: "log1p", BINARIZE: "binarize"}


class Instruction(NamedTuple):
    code: int
    target_sum: float = 0.0
    # For SELECT: each new column's old number, or -1 for zeros.
    sources: Array | None = None


@dataclass(frozen=True, eq=False)
class RowPass:
    """What happens to each row between reading and writing it."""

    width: int
    reads_dense: bool
    # The type in which values are held during the pass.
    dtype: np.dtype[Any]
    instructions: tuple[Instruction, ...] = ()
    # The type of the dense result, or None for one that stays as sparse or dense as the input.
    densify: torch.dtype | None = None
    # The operations that need another pass.
    rest: tuple[Operation, ...] = field(default=(), repr=False)

    @functools.cached_property
    def widths(self) -> list[int]:
        """The width of the input, and after each select."""
        return [self.width, *(len(each.sources) for each in self.instructions if each.sources is not None)]

    @functools.cached_property
    def takes_any_order(self) -> bool:
        """True if repeated columns, which show only as the row is written, cannot have spoilt a sum."""
        codes = [each.code for each in self.instructions]
        first_curve = next((at for at, code in enumerate(codes) if code in (LOG1P, BINARIZE)), len(codes))
        return self.densify is not None and not {SUM, SUM_DENSE} & set(codes[first_curve:])

    @functools.cached_property
    def program(self) -> Program | None:
        """The instructions as the CPU kernels take them."""
        if not self.instructions:
            return None
        rows, tables, widths, at = [], [np.empty(0, np.int32)], iter(self.widths), 0
        for code, _, sources in self.instructions:
            start = at
            if sources is not None:
                tables.append(sources if self.reads_dense else new_numbers(sources, next(widths)))
                at += len(tables[-1])
            rows.append((code, start, at))
        numbers = np.concatenate(tables).astype(np.int32)
        targets = np.array([each.target_sum for each in self.instructions])
        return np.array(rows, np.int64), targets, numbers, (numbers >= 0).view(np.uint8)

    def describe(self) -> list[str]:
        words = [
            _WORDS[code] if sources is None else f"select {len(sources):,}"
            for code, _, sources in self.instructions
        ]
        return words + ["densify"] * (self.densify is not None)


@functools.lru_cache(maxsize=128)
def plan_pass(operations: tuple[Operation, ...], width: int, dtype: np.dtype[Any], is_dense: bool) -> RowPass:
    """Put as many leading operations into one pass as give the values that they would give one by one."""
    instructions: list[Instruction] = []
    densify, now_width, taken = None, width, 0
    for operation in operations:
        dense_now = is_dense or densify is not None
        # After such a sum, the zeros of a row may be NaN, which the kernels keep track of only so far.
        zeros_unknown = any(each.code == SUM_DENSE for each in instructions)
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
            operation.check(now_width)
            _add_select(instructions, operation.sources.values)
            now_width = len(operation)
        elif isinstance(operation, Binarize):
            if zeros_unknown and not is_dense:
                break
            instructions.append(Instruction(BINARIZE))
        else:
            dtype = dtype if dtype.kind == "f" else np.dtype(np.float32)
            if isinstance(operation, Normalize):
                instructions.append(Instruction(SUM_DENSE if dense_now else SUM, operation.target_sum))
            instructions.append(Instruction(SCALE if isinstance(operation, Normalize) else LOG1P))
        taken += 1
    return RowPass(width, is_dense, dtype, tuple(instructions), densify, operations[taken:])


def _add_select(instructions: list[Instruction], sources: Array) -> None:
    """Select as early as the sums allow, so that nothing is computed for values that are dropped."""
    at = len(instructions)
    while at and instructions[at - 1].code in (SCALE, LOG1P, BINARIZE):
        at -= 1
    if at and (earlier := instructions[at - 1].sources) is not None:
        instructions[at - 1] = Instruction(SELECT, sources=np.where(sources >= 0, earlier[sources], -1))
    else:
        instructions.insert(at, Instruction(SELECT, sources=sources))
