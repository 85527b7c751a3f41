"""A run of row stages, such as `select`, `normalize` and `densify`, as one stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from cellpipes._engine.stage import BatchInfo, Stage
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage
from cellpipes._stages.schema import matrix_at
from cellpipes._stages.transforms import DensifyStage, MatrixStage
from cellpipes._values import transforms
from cellpipes._values.batch import Batch
from cellpipes._values.containers import with_items
from cellpipes._values.csr import CSR
from cellpipes._values.operations import Densify, Operation, cell_numbers, given_totals, is_safe
from cellpipes._values.ranges import ValueRange


class Recipe(NamedTuple):
    """How a matrix comes from one that the batch had before the run."""

    source: str
    operations: tuple[Operation, ...]
    # The stage to name if the source is missing.
    first_stage: str

    def then(self, *operations: Operation) -> "Recipe":
        return self._replace(operations=self.operations + operations)


def recipes_after(stages: Sequence[Stage], recipes: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """Extend the recipes by these stages, and add one for each matrix that they transform or make.

    A densify only joins recipes that exist, since any other key may hold something that is no matrix.
    """
    recipes = dict(recipes)
    for stage in stages:
        if isinstance(stage, MatrixStage):
            recipes[stage.out] = recipes.get(stage.key, Recipe(stage.key, (), stage.name)).then(
                *stage.operations
            )
        elif isinstance(stage, DensifyStage):
            for key in recipes:
                if stage.everything or key in stage.keys:
                    recipes[key] = recipes[key].then(Densify(stage.dtype, only_sparse=key not in stage.keys))
    return recipes


class Measured(NamedTuple):
    """A batch on its way to a device, and for each result the range of the values that it is made from."""

    batch: Any
    known: dict[str, ValueRange]


@dataclass(frozen=True, eq=False, repr=False)
class MeasureStage(Stage):
    """Looks at values as they leave the host, so that the `FusedStage` after the move need not wait."""

    recipes: Mapping[str, Recipe]

    name = "to"

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Measured:
        known: dict[str, ValueRange | None] = {}
        # Any other type may have a `to` method that changes the values.
        for key, (source, operations, _) in self.recipes.items() if type(batch) in (Batch, dict) else ():
            matrix = batch.get(source)
            if isinstance(matrix, CSR) or (type(matrix) is torch.Tensor and matrix.layout == torch.strided):
                known[key] = _measure(matrix, operations, batch) if len(matrix.shape) == 2 else None
        return Measured(batch, {key: found for key, found in known.items() if found})


def _measure(matrix: CSR | torch.Tensor, operations: tuple[Operation, ...], batch: Any) -> ValueRange | None:
    values = matrix.data if isinstance(matrix, CSR) else matrix
    if not transforms.suits_kernels(matrix) or is_safe(operations, matrix.dtype, values is matrix):
        return None
    totals = [source(batch, len(matrix), matrix.device) for source in given_totals(operations)]
    for column in totals:
        # A range leaves out the totals that are not finite, which only an empty cell may have.
        if (is_missing := column.isnan() | column.isinf()).any():
            sizes = matrix.indptr.diff()[is_missing] if isinstance(matrix, CSR) else matrix[is_missing]
            if sizes.any():
                return None
    return ValueRange.of(values.numpy()).with_totals(totals)


@dataclass(frozen=True, eq=False, repr=False)
class FusedStage(PinningStage):
    recipes: Mapping[str, Recipe]
    # The stages that it stands for, and their names in `stats()`.
    stages: Sequence[Stage]
    names: tuple[str, ...]
    # More recipes, for keys that may hold anything. They are used where a `MeasureStage` has found a matrix.
    if_measured: Mapping[str, Recipe] = field(default_factory=dict)

    def __repr__(self) -> str:
        return "+".join(map(repr, self.stages))

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        resources = self.with_pinning(resources)
        made, recipes = {}, self.recipes
        known: Mapping[str, ValueRange] = {}
        if isinstance(batch, Measured):
            batch, known = batch
            recipes = {**recipes, **{key: each for key, each in self.if_measured.items() if key in known}}
        for key, (source, operations, first_stage) in recipes.items():
            matrix = matrix_at(batch, source, first_stage)
            numbers = cell_numbers(operations, batch, len(matrix), matrix.device)
            made[key] = transforms.apply(matrix, operations, resources, numbers, known.get(key))
        return with_items(batch, made) if made else batch
