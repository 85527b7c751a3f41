"""A run of row stages, such as `select`, `normalize` and `densify`, as one stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cellpipes._engine.stage import BatchInfo, Stage
from cellpipes._runtime.resources import Resources
from cellpipes._stages.densify import DensifyStage
from cellpipes._stages.device import PinningStage
from cellpipes._stages.keys import matrix_at
from cellpipes._stages.transforms import MatrixStage
from cellpipes._values import transforms
from cellpipes._values.containers import with_items
from cellpipes._values.operations import Densify, Operation, cell_numbers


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


@dataclass(frozen=True, eq=False, repr=False)
class FusedStage(PinningStage):
    recipes: Mapping[str, Recipe]
    # The stages that it stands for, and their names in `stats()`.
    stages: Sequence[Stage]
    names: tuple[str, ...]

    def __repr__(self) -> str:
        return "+".join(map(repr, self.stages))

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        resources = self.with_pinning(resources)
        made = {}
        for key, (source, operations, first_stage) in self.recipes.items():
            matrix = matrix_at(batch, source, first_stage)
            numbers = cell_numbers(operations, batch, len(matrix), matrix.device)
            made[key] = transforms.apply(matrix, operations, resources, numbers)
        return with_items(batch, made)
