"""From a pipe to its recipe."""

from __future__ import annotations

from typing import Any

import numpy as np

from cellpipes._engine.stage import Stage
from cellpipes._feeds.feeds import PlannedFeed, SamplerFeed
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._partners.reading import batch_categories, owners
from cellpipes._recipes.format import Recipe
from cellpipes._stages.device import MoveStage, PinStage
from cellpipes._stages.schema import DescribedStage, MatrixSchema
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import feed_of, flatten
from cellpipes._types import Array

_AFTERWARDS = "Take the recipe from the pipe before that stage, and add the stage again after .apply()."
# Why each of the other stages cannot be saved.
_REFUSED = {
    "map": "it runs your function, and a recipe holds no code",
    "attach": "its objects belong to these cells",
    "pin": "its handlers are functions, and a recipe holds no code",
}


def recipe_of(pipe: IterDataPipe[Any]) -> dict[str, Any]:
    selection = cells_feed(pipe, "recipe").selection
    stages = [_saved(stage) for stage in flatten(pipe)[1] if not _only_moves(stage)]
    features: dict[str, pd.Index | int] = {}
    numeric, unmeasured = [], {}
    for cells, prefix in owners(selection):
        for key, matrix in cells.with_all_features().schema.matrices.items():
            names = matrix.var().index
            features[prefix + key] = len(names) if _are_positions(names) else names
            if len(columns := unmeasured_in(cells, key, matrix)):
                unmeasured[prefix + key] = columns
        numeric += [prefix + key for key in cells.columns if key not in cells.categories]
    return Recipe(features, batch_categories(selection), numeric, stages, unmeasured).as_json()


def unmeasured_in(cells: Selection, key: str, matrix: MatrixSchema) -> Array:
    """Return the columns that some of these cells did not measure, although they have the matrix."""
    if not matrix.has_gaps():
        return np.zeros(0, np.int64)
    in_use = np.unique(matrix.pattern_runs(key).at(cells.rows_at(np.arange(len(cells)))))
    patterns = matrix.measured().patterns[in_use]
    return np.flatnonzero(~patterns[patterns.any(axis=1)].all(axis=0))


def cells_feed(pipe: IterDataPipe[Any], method: str) -> PlannedFeed | SamplerFeed:
    """Return the pipe's feed, if it reads cells and only our stages follow it."""
    feed = feed_of(pipe)
    if not isinstance(feed, PlannedFeed | SamplerFeed):
        raise TypeError(
            f".{method}() cannot follow {type(flatten(pipe)[0]).__name__}, a third-party datapipe, since "
            f"what that does is not known. Call .{method}() on the pipe before it."
        )
    if feed.selection.catalog is None:
        raise TypeError(f".{method}() needs cells from cellpipes.open, whose features are known.")
    return feed


def _are_positions(names: pd.Index) -> bool:
    return isinstance(names, pd.RangeIndex) and bool(names.equals(pd.RangeIndex(len(names))))


def _only_moves(stage: Stage) -> bool:
    """Return whether the stage changes no value. Whoever applies a recipe chooses the device."""
    return isinstance(stage, MoveStage) or (isinstance(stage, PinStage) and not stage.handlers)


def _saved(stage: Stage) -> tuple[str, dict[str, Any]]:
    if not isinstance(stage, DescribedStage) or (arguments := stage.saved()) is None:
        reason = _REFUSED.get(stage.name, "it has no stored form")
        raise TypeError(f".recipe() cannot save .{stage!r}: {reason}. {_AFTERWARDS}")
    for key in (arguments.get("out", ""), *arguments.get("keys", ())):
        if not isinstance(key, str):
            raise TypeError(f".recipe() cannot save .{stage!r}: the key {key!r} is not a string.")
    return stage.name, arguments
