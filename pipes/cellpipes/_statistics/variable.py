"""`Cells.highly_variable`: score the features in each batch of cells, and choose among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cellpipes._engine.stage import BatchInfo, Stage
from cellpipes._errors import choices, listing, warn
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._runtime.resources import Resources
from cellpipes._stages.transforms import Log1pStage, NormalizeStage
from cellpipes._statistics import scores
from cellpipes._statistics.cells import CellCoverage, Groups
from cellpipes._statistics.moments import Moments, find_moments
from cellpipes._statistics.passes import CellPass
from cellpipes._statistics.rows import host_rows
from cellpipes._types import Array

FLAVORS = ("seurat_v3", "seurat", "cell_ranger")
_NAME = "highly_variable"
_TARGET_SUM = 1e4


class _CountCheck(Stage):
    """Passes batches on, refuses negative values, and notes whether all the others are whole."""

    name = _NAME

    def __init__(self, key: str) -> None:
        self._key, self.are_counts = key, True

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        values = host_rows(batch, self._key, _NAME, resources, is_checked=True).data
        if values.min(initial=0) < 0:
            raise _not_counts(self._key)
        if self.are_counts:
            whole = np.rint(values, out=resources.allocate(values.shape, values.dtype))
            if not np.array_equal(values, whole):
                self.are_counts = False
        return batch


def variable_features(
    selection: Selection, key: str, n: int, flavor: str, batch: str | Sequence[str] | None
) -> pd.DataFrame:
    """Return a table by feature, with `mean`, `var`, `score` and `highly_variable`.

    The mean and variance are over all cells, of the values that the flavor scores. The score is the mean
    over the batches.
    """
    if flavor not in FLAVORS:
        raise ValueError(f"There is no flavor {flavor!r}. {choices(flavor, FLAVORS)}")
    over = CellPass(selection, (), key)
    groups = None if batch is None else Groups(over, batch)
    if groups is not None:
        _require_batches(over, groups)
    check = _CountCheck(key)
    stages: tuple[Stage, ...] = (check,)
    if flavor != "seurat_v3":
        stages += (NormalizeStage(key, key, _TARGET_SUM),)
    if flavor == "cell_ranger":  # "seurat" would undo the logarithm before it scores.
        stages += (Log1pStage(key, key),)
    moments = find_moments(over, groups, _NAME, before=stages)
    _require_scorable(moments, key)
    if not check.are_counts:
        warn(
            f"highly_variable takes raw counts for every flavor, but {key!r} has fractions. "
            'If the counts are in a layer, open that, as in matrices={"X": "layers/counts"}.'
        )
    if flavor == "seurat_v3":
        by_batch = _standardized_variances(over, groups, moments)
        order = _order_by_rank(by_batch, n)
    else:
        by_batch = _dispersions(moments, flavor, is_batched=groups is not None)
        order = _order_by_votes(by_batch, moments, n)
    table = pd.DataFrame(_pooled(moments) | {"score": _mean_over_batches(by_batch)})
    table.index = selection.schema.matrices[key].var().index
    varies = np.asarray((moments.var > 0).any(axis=0))
    return table.assign(highly_variable=_choose(order[varies[order]], table.index, n))


def _require_batches(over: CellPass, groups: Groups) -> None:
    """Refuse cells of no known batch. Scored as one more batch, their batch effects would count."""
    for name, labels in groups.labels.items():
        if not (is_missing := labels.isna().to_numpy()).any():
            continue
        rows = over.selections[0].rows_at(np.flatnonzero(is_missing[groups.at_positions(slice(None))]))
        if count := int((CellCoverage(over).patterns_of(rows) >= 0).sum()):
            raise ValueError(
                f"{count} cells have no {name!r}, so their batch is unknown. Leave them out with "
                f"cells.subset(cells.obs[{name!r}].notna()), or give them a label with .assign()."
            )


def _not_counts(key: str) -> ValueError:
    return ValueError(
        f"highly_variable takes raw counts, but {key!r} has NaN, infinite or negative values. "
        "Open the matrix of counts, or leave those cells out with .subset()."
    )


def _require_scorable(moments: Moments, key: str) -> None:
    if not moments.is_finite:
        raise _not_counts(key)
    if not (moments.var > 0).any():
        raise ValueError(
            f"No feature of {key!r} varies among these {moments.cells.sum()} cells"
            f"{', within any batch' * (len(moments.cells) > 1)}, so none can be chosen."
        )


def _standardized_variances(over: CellPass, groups: Groups | None, moments: Moments) -> Array:
    """Return the scores of seurat_v3, which takes a second pass, with each count capped."""
    cells = np.array([moments.n_measured(group) for group in range(len(moments.mean))])
    fits = [scores.expected_deviation(*each) for each in zip(moments.mean, moments.var, strict=True)]
    deviation = np.array([fit for fit, _ in fits])
    if rough := [group for group, (_, is_usual) in enumerate(fits) if not is_usual]:
        labels = [] if groups is None else groups.labels.iloc[rough].astype(str).agg(", ".join, axis=1)
        where = f" in the batches {listing(labels, 5)}" * (groups is not None)
        warn(
            f"There are too few cells or features{where} for the usual loess fit of variance to mean, "
            "so a smoother trend is fitted."
        )
    capped = find_moments(over, groups, _NAME, caps=moments.mean + deviation * np.sqrt(cells))
    # The squares are taken about the mean of the counts as they were.
    shift = (capped.mean - moments.mean) ** 2 * cells / np.maximum(cells - 1, 1)
    return np.asarray((capped.var + shift) / deviation**2)


def _dispersions(moments: Moments, flavor: str, *, is_batched: bool) -> Array:
    score = scores.seurat_scores if flavor == "seurat" else scores.cell_ranger_scores
    by_batch = np.where(np.isnan(moments.var), np.nan, 0.0)
    for own, mean, var, n_nonzero in zip(by_batch, moments.mean, moments.var, moments.n_nonzero, strict=True):
        # As in scanpy, a batch scores only the features that it expresses, and the others get 0.
        if (is_scored := ~np.isnan(var) & ((n_nonzero > 0) | (not is_batched))).any():
            own[is_scored] = score(mean[is_scored], var[is_scored])
    return by_batch


def _order_by_rank(by_batch: Array, n: int) -> Array:
    """Order by the median rank in the batches that have a feature in their top `n`, then by their number."""
    ranks = np.argsort(np.argsort(-by_batch, axis=1, kind="stable"), axis=1)
    is_top = (ranks < n) & (by_batch > 0)
    votes, median = is_top.sum(axis=0), np.full(by_batch.shape[1], np.inf)
    median[votes > 0] = np.nanmedian(np.where(is_top, ranks, np.nan)[:, votes > 0], axis=0)
    # Ties keep stored order, as in scanpy. Only the features that no batch chose go by their score.
    return np.lexsort((np.where(votes > 0, 0, -_mean_over_batches(by_batch)), -votes, median))


def _order_by_votes(by_batch: Array, moments: Moments, n: int) -> Array:
    """Order by the number of batches that have a feature in their top `n`, then by its mean score."""
    votes = np.zeros(by_batch.shape[1], np.int64)
    for own, n_nonzero in zip(by_batch, moments.n_nonzero, strict=True):
        is_scored = ~np.isnan(own) & (n_nonzero > 0)
        votes += is_scored & (own >= np.sort(own[is_scored])[-n:].min(initial=np.inf))
    return np.lexsort((-_mean_over_batches(by_batch), -votes))


def _mean_over_batches(by_batch: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(by_batch, axis=0) / (~np.isnan(by_batch)).sum(axis=0))


def _pooled(moments: Moments) -> dict[str, Array]:
    cells = np.array([moments.n_measured(group) for group in range(len(moments.mean))])
    n_cells = cells.sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = moments.total.sum(axis=0) / n_cells
        within = np.nansum(moments.var * (cells - 1), axis=0)
        between = np.nansum((moments.mean - mean) ** 2 * cells, axis=0)
        return {"mean": mean, "var": np.where(n_cells > 1, (within + between) / (n_cells - 1), np.nan)}


def _choose(order: Array, names: pd.Index, n: int) -> Array:
    """Return a mask of the first `n` in `order`, which `select` must be able to find by name."""
    chosen = order[:n]
    if len(unclear := names[chosen[names.duplicated(keep=False)[chosen]]].unique()):
        raise ValueError(
            f"Several features share the names {listing(unclear, 3)}, so a list of names cannot say which "
            'are highly variable. Open the data with unique ids, such as var_names="gene_ids", or first '
            "leave those features out with cells.select(key, ~cells.var[key].index.duplicated(keep=False))."
        )
    if len(chosen) < n:
        warn(
            f"Only {len(chosen)} of the {len(names)} features vary and can be chosen, which is fewer than "
            f"n={n}. They are all returned."
        )
    mask = np.zeros(len(names), bool)
    mask[chosen] = True
    return mask
