"""Turn a series of operations into one pass over each row, as instructions for the CPU and GPU kernels."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from cellpipes._rowpass import instructions as codes
from cellpipes._rowpass.instructions import Program, Tables
from cellpipes._rowpass.operations import (
    CellNumbers,
    Densify,
    Instruction,
    Operation,
    PerCell,
    Select,
    Standardize,
    is_safe,
    new_numbers,
)
from cellpipes._types import Array
from cellpipes._values.tensors import NUMPY_FLOATS, TORCH_TYPES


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
    # The operations that it stands for, and those that need another pass.
    operations: tuple[Operation, ...] = field(default=(), repr=False)
    rest: tuple[Operation, ...] = field(default=(), repr=False)
    # The CPU kernels doubt a result beyond this. It is 0 if they need not look.
    limit: float = 0.0

    @functools.cached_property
    def widths(self) -> list[int]:
        """The width of the input, and after each select."""
        return [self.width, *(len(each.sources) for each in self.instructions if each.sources is not None)]

    @functools.cached_property
    def takes_any_order(self) -> bool:
        """True if repeated columns, which show only as the row is written, cannot have spoilt a sum."""
        kinds = [each.kind for each in self.instructions]
        from_curve = itertools.dropwhile(lambda kind: kind.is_linear, kinds)
        return (
            self.densify is not None
            and all(kind.shows_repeats for kind in kinds)
            and not any(kind.role == "sums row" for kind in from_curve)
        )

    @functools.cached_property
    def per_cell(self) -> list[PerCell]:
        """Where the numbers that are given for each row come from, by slot."""
        return [each.per_cell for each in self.instructions if each.per_cell is not None]

    @functools.cached_property
    def reads_tables(self) -> bool:
        return any(each.kind.reads_tables for each in self.instructions)

    @functools.cached_property
    def program(self) -> Program | None:
        """The instructions as the CPU kernels take them."""
        if not self.instructions:
            return None
        rows, selects, widths = [], [np.empty(0, np.int32)], iter(self.widths)
        n_numbers = n_weights = slot = 0
        for each in self.instructions:
            start = stop = 0
            if each.sources is not None:
                selects.append(each.sources if self.reads_dense else new_numbers(each.sources, next(widths)))
                start, stop = n_numbers, n_numbers + len(selects[-1])
                n_numbers = stop
            elif each.weights is not None:
                start, stop = n_weights, n_weights + each.weights.shape[1]
                n_weights += each.weights.size
            rows.append((each.code, start, stop, slot))
            slot += each.per_cell is not None
        numbers = np.concatenate(selects).astype(np.int32)
        targets = np.array([each.target for each in self.instructions], np.float64)
        return np.array(rows, np.int64), targets, numbers, (numbers >= 0).view(np.uint8)

    @functools.cached_property
    def _feature_tables(self) -> tuple[Array, Array]:
        weights = [each.weights.ravel() for each in self.instructions if each.weights is not None]
        measured = self.instructions[-1].measured if self.instructions else None
        return (
            np.concatenate([np.empty(0), *weights]).astype(self.dtype),
            np.empty((0, 0), np.uint8) if measured is None else np.ascontiguousarray(measured, np.uint8),
        )

    def tables(self, numbers: CellNumbers) -> Tables | None:
        """Return what the CPU kernels need beside the program."""
        if self.dtype.kind != "f":
            return None
        columns = [numbers[source].numpy(force=True) for source in self.per_cell]
        if len(columns) == 1:  # As is usual. A copy would give up the GIL.
            return np.ascontiguousarray(columns[0])[:, None], *self._feature_tables
        return np.stack(columns, axis=1) if columns else np.empty((0, 0)), *self._feature_tables

    def describe(self) -> list[str]:
        words = [
            each.kind.word if each.sources is None else f"select {len(each.sources):,}"
            for each in self.instructions
        ]
        if self.densify is not None:
            words.insert(len(words) - ("standardize" in words), "densify")
        return words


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
