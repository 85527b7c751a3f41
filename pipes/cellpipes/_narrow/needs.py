"""Which features of each source matrix a pipe needs, and the stages that give its batches from those alone.

Row stages make a tree of matrices from each source. Any other stage needs all of each matrix that it may
look at, and so does the end of the pipe.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cellpipes._compile.fused import Recipe, recipes_after
from cellpipes._engine.stage import Stage
from cellpipes._imports import pd
from cellpipes._rowpass.operations import (
    DivideByGeometricMean,
    Elementwise,
    Multiply,
    Normalize,
    Operation,
    PerCell,
    PerFeature,
    Standardize,
    new_numbers,
)
from cellpipes._stages.device import MoveStage, PinStage
from cellpipes._stages.transforms import DensifyStage, MatrixStage, OneMatrixStage, SelectStage
from cellpipes._stages.user import AttachStage
from cellpipes._tokens.tokenize import MaskTokensStage, TokenizeStage
from cellpipes._types import Array

# Each column of their result follows from the same column of the input, and from a sum over the row at most.
_BY_COLUMN = (Elementwise, Multiply, Standardize, Normalize, DivideByGeometricMean)

# Takes the operations so far and one that sums a row. Returns where a batch will find that sum.
FindSum = Callable[[tuple[Operation, ...], Normalize | DivideByGeometricMean], PerCell]


@dataclass(eq=False)
class Node:
    """A source matrix, or what a row stage makes of its parent."""

    # The stage, its place in the pipe, and all that was done to the source before it.
    stage: MatrixStage | None = None
    place: int = -1
    before: tuple[Operation, ...] = ()
    children: list[Node] = field(default_factory=list)
    is_needed_whole: bool = False

    def needed(self, *, for_sums: bool = False) -> Array | None:
        """Return the columns that are needed, in the order in which they are selected, or None for all.

        Those that only count towards a row's sum are left out, unless `for_sums` is set.
        """
        return None if self.is_needed_whole else union(each._needed_above(for_sums) for each in self.children)

    def _needed_above(self, for_sums: bool) -> Array | None:
        assert self.stage is not None
        needed = self.needed(for_sums=for_sums)
        if not isinstance(self.stage, SelectStage):
            return None if for_sums and any(map(_sums_row, self.stage.operations)) else needed
        sources = self.stage.sources if needed is None else self.stage.sources[needed]
        return sources[sources >= 0]

    def narrowed(self, columns: Array, width: int, find_sum: FindSum) -> Iterator[tuple[int, MatrixStage]]:
        """Yield the places and twins of the stages below, given only these columns of the `width` here."""
        for child in self.children:
            stage = child.stage
            assert stage is not None
            if isinstance(stage, SelectStage):
                kept = child.needed()
                kept = np.arange(len(stage.sources)) if kept is None else kept
                # The added entry keeps a feature that is filled with zeros as it is.
                sources = np.append(new_numbers(columns, width), -1)[stage.sources[kept]].astype(np.int64)
                yield child.place, stage.narrowed(sources, kept, len(columns))
                yield from child.narrowed(kept, len(stage.sources), find_sum)
                continue
            twin, before = copy.copy(stage), child.before
            twin.operations = tuple(
                _narrowed(operation, (*before, *stage.operations[:at]), columns, width, find_sum)
                for at, operation in enumerate(stage.operations)
            )
            yield child.place, twin
            yield from child.narrowed(columns, width, find_sum)


def union(needs: Iterable[Array | None]) -> Array | None:
    parts = []
    for columns in needs:
        if columns is None:
            return None
        parts.append(columns)
    # If only absent features are selected, one column stays, since a matrix needs a width.
    columns = pd.unique(np.concatenate(parts))
    return np.asarray(columns, np.int64) if len(columns) else np.zeros(1, np.int64)


def trace(keys: Iterable[str], stages: Sequence[Stage]) -> dict[str, Node]:
    """Return the tree of each of these source matrices."""
    roots = {key: Node() for key in keys}
    current, recipes = dict(roots), {key: Recipe(key, (), "read") for key in roots}
    for place, stage in enumerate(stages):
        if isinstance(stage, MatrixStage) and stage.key in current and _can_narrow(stage):
            child = Node(stage, place, recipes[stage.key].operations)
            current[stage.key].children.append(child)
            current[stage.out] = child
        else:
            read = _matrices_read(stage)
            for key in [key for key in current if read is None or key in read]:
                current.pop(key).is_needed_whole = True
        recipes = recipes_after([stage], recipes)
    for node in current.values():
        node.is_needed_whole = True
    return roots


def _sums_row(operation: Operation) -> bool:
    is_normalize = isinstance(operation, Normalize) and operation.per_cell is None
    return is_normalize or isinstance(operation, DivideByGeometricMean)


def _can_narrow(stage: MatrixStage) -> bool:
    return isinstance(stage, SelectStage) or all(type(each) in _BY_COLUMN for each in stage.operations)


def _matrices_read(stage: Stage) -> Collection[str] | None:
    """Return the keys whose every feature the stage may use, or None if that may be any key."""
    if isinstance(stage, OneMatrixStage | TokenizeStage | MaskTokensStage):
        return [stage.key]
    only_moves = isinstance(stage, DensifyStage | MoveStage | AttachStage)
    return [] if only_moves or (isinstance(stage, PinStage) and not stage.calls_user_code) else None


def _narrowed(
    operation: Operation, before: tuple[Operation, ...], columns: Array, width: int, find_sum: FindSum
) -> Operation:
    def part(table: PerFeature) -> PerFeature:
        return PerFeature(np.ascontiguousarray(table.values[..., columns]))

    match operation:
        case Multiply():
            return replace(operation, weights=part(operation.weights))
        case Standardize(means, factors, _, measured):
            return replace(operation, means=part(means), factors=part(factors), measured=part(measured))
        case Normalize(per_cell=None) if len(columns) < width:
            return replace(operation, per_cell=find_sum(before, operation))
        case DivideByGeometricMean() if len(columns) < width:
            return Normalize(1.0, find_sum(before, operation), operation.label)
    return operation
