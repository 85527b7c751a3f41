"""How the demo prepares each matrix, decided from a sample of the cells."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray

import cellpipes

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
    recipes = {}
    for key, present in cells.present.items():
        sample = some_of(cells if present.all() else cells.subset(present), _SURVEYED_CELLS)
        parts = [_as_scipy(batch[key]) for batch in sample.batch(256)]
        if parts and parts[0].shape[1]:
            recipes[key] = _recipe(scipy.sparse.vstack(parts, format="csr"))
    if not recipes:
        raise ValueError("There is nothing to train on: the matrices have no features.")
    return recipes


def _as_scipy(values: cellpipes.CSR | torch.Tensor) -> scipy.sparse.csr_array:
    matrix = values.to_scipy() if isinstance(values, cellpipes.CSR) else values.float().cpu().numpy()
    return scipy.sparse.csr_array(matrix).astype(np.float64)


def _recipe(matrix: scipy.sparse.csr_array) -> Recipe:
    is_finite = np.isfinite(matrix.data).all()
    values = matrix.data = np.nan_to_num(matrix.data, nan=0, posinf=0, neginf=0)
    is_positive, largest = values.min(initial=0) >= 0, values.max(initial=0)
    are_counts = is_finite and is_positive and largest > 1 and not (values % 1).any()
    takes_log = bool(are_counts or (is_positive and largest > _LARGEST_LOGARITHM))
    total = None
    if are_counts:
        totals = matrix.sum(axis=1)
        total = float(np.median(totals[totals > 0]))
        values *= np.repeat(total / np.maximum(totals, 1), np.diff(matrix.indptr))
    if takes_log:
        np.log1p(values, out=values)
    mean = matrix.sum(axis=0) / matrix.shape[0]
    variance = np.maximum(matrix.power(2).sum(axis=0) / matrix.shape[0] - mean**2, 0)
    features = np.sort(np.argsort(-variance, kind="stable")[:_FEATURES])
    spread = float(np.sqrt(variance[features].mean())) or 1.0
    return Recipe(total, takes_log, features, mean[features].astype(np.float32), spread)


def prepare(pipe: cellpipes.Batches, recipes: Mapping[str, Recipe]) -> cellpipes.Batches:
    for key, recipe in recipes.items():
        if recipe.total is not None:
            pipe = pipe.normalize(key, recipe.total)
        pipe = pipe.select(key, recipe.features)
        if recipe.takes_log:
            pipe = pipe.log1p(key)
    return pipe
