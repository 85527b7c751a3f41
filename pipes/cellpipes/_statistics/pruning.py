"""Leave out the matrices and stages of a pipe that a statistic does not depend on."""

from collections.abc import Sequence
from dataclasses import replace

from cellpipes._engine.stage import Stage
from cellpipes._feeds.selection import Selection
from cellpipes._partners.selection import with_only
from cellpipes._stages.densify import DensifyStage
from cellpipes._stages.device import MoveStage, PinStage
from cellpipes._stages.schema import MatrixSchema, schemas_along
from cellpipes._stages.transforms import MatrixStage
from cellpipes._stages.user import AttachStage
from cellpipes._tokens.mask import MaskTokensStage
from cellpipes._tokens.tokenize import TokenizeStage


def can_prune(selection: Selection, stages: Sequence[Stage]) -> bool:
    """Return whether each stage is known to treat each cell alone, and what it reads."""
    known = MatrixStage | DensifyStage | MoveStage | PinStage | TokenizeStage | MaskTokensStage | AttachStage
    has_handlers = any(isinstance(stage, PinStage) and stage.calls_user_code for stage in stages)
    return selection.catalog is not None and not has_handlers and all(isinstance(s, known) for s in stages)


def prune(selection: Selection, stages: Sequence[Stage], key: str) -> tuple[Selection, list[Stage]]:
    """Return the cells with only the matrix that `key` is made from, and the stages that change it."""
    kept: list[Stage] = []
    for stage, before in reversed(list(zip(stages, schemas_along(selection.schema, stages), strict=False))):
        if isinstance(stage, MatrixStage) and stage.out == key:
            kept.insert(0, stage)
            key = stage.key
        elif isinstance(stage, DensifyStage) and key in stage.keys and _casts(stage, before.matrices[key]):
            kept.insert(0, replace(stage, keys=(key,), everything=False))
    return with_only(selection, key), kept


def _casts(stage: DensifyStage, matrix: MatrixSchema) -> bool:
    return str(stage.dtype) != f"torch.{matrix.dtype}"
