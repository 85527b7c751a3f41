"""How the demo prepares each matrix, decided from a sample of the cells."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import cellpipes
from cellpipes._inspect import kind_of_values
from cellpipes._values.arguments import as_array

# Enough to rank features by variance.
_SURVEYED_CELLS = 1024
# The usual number of highly variable genes.
_FEATURES = 2000
# Neighbouring cells that are taken together, and mostly share a chunk.
_RUN = 16
# No logarithm of a count comes near this.
_LARGEST_LOGARITHM = 30


@dataclass(frozen=True)
class Recipe:
    # The total to scale each cell to, or None to leave it.
    total: float | None
    takes_log: bool
    features: NDArray[np.intp]
    # Of the chosen features, after those steps. One spread serves all, so that rare ones stay quiet.
    mean: NDArray[np.float32]
    spread: float

    @property
    def description(self) -> str:
        if self.total is not None:
            return "counts: normalize and log1p"
        return "not counts: log1p" if self.takes_log else "binary or normalised: used as it is"


def some_of(cells: cellpipes.Cells, most: int) -> cellpipes.Cells:
    """Keep short runs from all over the data, which are cheap to read even from a compressed file."""
    if len(cells) <= most:
        return cells
    runs = np.random.default_rng(0).choice(len(cells) // _RUN, most // _RUN, replace=False)
    return cells.subset((np.sort(runs)[:, None] * _RUN + np.arange(_RUN)).ravel())


def survey(cells: cellpipes.Cells) -> dict[str, Recipe]:
    """Return a recipe for each matrix that has any values."""
    recipes = {
        key: _recipe(some_of(cells if present.all() else cells.subset(present), _SURVEYED_CELLS), key)
        for key, present in cells.present.items()
        if present.any() and len(cells.var[key])
    }
    if not recipes:
        raise ValueError("There is nothing to train on: the matrices have no features.")
    return recipes


def _recipe(cells: cellpipes.Cells, key: str) -> Recipe:
    matrix = cells.fetch(np.arange(len(cells)))[key]
    values = as_array(matrix.data if isinstance(matrix, cellpipes.CSR) else matrix)
    kind, is_finite = kind_of_values(values), np.isfinite(values)
    are_counts = kind == "counts" and is_finite.all()
    is_large = kind != "signed" and values[is_finite].max(initial=0) > _LARGEST_LOGARITHM
    takes_log = bool(are_counts or is_large)

    pipe, total = cells.batch(256), None
    if are_counts:
        totals = cells.qc(key)["total_counts"]
        total = float(totals[totals > 0].median())
        pipe = pipe.normalize(key, total)
    if takes_log:
        pipe = pipe.log1p(key)
    if not is_finite.all():
        pipe = pipe.densify(key).map(lambda batch: {**batch, key: batch[key].nan_to_num(0, 0, 0)})
    statistics = pipe.statistics(key).fillna(0)
    features = _choose_features(cells, key, statistics["var"], are_counts=bool(are_counts))
    chosen = statistics.iloc[features]
    spread = float(np.sqrt(chosen["var"].mean())) or 1.0
    return Recipe(total, takes_log, features, chosen["mean"].to_numpy(np.float32), spread)


def _choose_features(
    cells: cellpipes.Cells, key: str, variance: pd.Series, *, are_counts: bool
) -> NDArray[np.intp]:
    """Return the highly variable features of counts, and of other values those with the most variance."""
    if are_counts and (variance[~variance.index.duplicated(keep=False)] > 0).sum() > _FEATURES:
        # Its advice on repeated names and small samples is for an analysis, not for a demo.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return np.flatnonzero(variance.index.isin(cells.highly_variable(key, _FEATURES)))
    return np.sort(np.argsort(-variance.to_numpy(), kind="stable")[:_FEATURES])


def prepare(pipe: cellpipes.Batches, recipes: Mapping[str, Recipe]) -> cellpipes.Batches:
    for key, recipe in recipes.items():
        if recipe.total is not None:
            pipe = pipe.normalize(key, recipe.total)
        pipe = pipe.select(key, recipe.features)
        if recipe.takes_log:
            pipe = pipe.log1p(key)
    return pipe
