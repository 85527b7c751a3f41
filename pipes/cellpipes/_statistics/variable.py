"""`Cells.highly_variable`: score the features in each batch of cells by scanpy's flavors, and choose."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cellpipes._engine.stage import BatchInfo
from cellpipes._errors import choices, listing, warn
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._rowpass.instructions import LOG1P
from cellpipes._rowpass.operations import Elementwise, Normalize
from cellpipes._runtime.resources import Resources
from cellpipes._stages.transforms import MatrixStage
from cellpipes._statistics import sums
from cellpipes._statistics.features import FLAG, Moments, find_moments
from cellpipes._statistics.labels import Coverage, Groups, label_rows
from cellpipes._statistics.passes import CellPass, Collect, Step
from cellpipes._types import Array
from cellpipes._values.containers import with_items

FLAVORS = ("seurat_v3", "seurat", "cell_ranger")
_NAME = "highly_variable"
_TARGET_SUM = 1e4
# For each batch and feature: the moments, and the scores that are made from them. seurat_v3 has two passes.
_ENTRY_BYTES = {"seurat_v3": 120, "seurat": 56, "cell_ranger": 56}
# The constants of Seurat and Cell Ranger, as scanpy has them.
_SPAN, _DEGREE, _N_BINS = 0.3, 2, 20
_PERCENTILES = np.arange(10, 105, 5)
_MEAN_FOR_ZERO = 1e-12
# The median absolute deviation of a standard normal distribution.
_NORMAL_MAD = 0.6744897501960817
# Among few cells so many features share a mean that a neighborhood has no width.
_WIDER_SPANS = (0.5, 0.75, 1.0)
# With fewer features, a neighborhood holds too few for a parabola.
_FEWEST_FOR_LOESS = 20
# netlib's constants: an interval holds at most this share of a neighborhood's points, and the outer knots lie
# this share of the range beyond the data.
_CELL, _MARGIN = 0.2, 0.005
# A local fit is singular if its singular values differ by more than this factor.
_SINGULAR = 100 * np.finfo(np.float64).eps


class _Prepare(MatrixStage):
    """Normalizes the counts. Only cell_ranger logs them, since seurat would undo that before it scores."""

    name = _NAME

    def __init__(self, over: CellPass, flavor: str) -> None:
        super().__init__(over.schema, over.key, None)
        self.operations = (Normalize(_TARGET_SUM), *[Elementwise(LOG1P, "log1p")] * (flavor == "cell_ranger"))


def variable_features(
    selection: Selection, key: str, n: int, flavor: str, batch: str | Sequence[str] | None
) -> pd.DataFrame:
    """Return a table by feature, with the mask `highly_variable` and the mean `score` over the batches."""
    if flavor not in FLAVORS:
        raise ValueError(f"There is no flavor {flavor!r}. {choices(flavor, FLAVORS)}")
    over = CellPass(_NAME, key, selection)
    over.arguments["flavor"] = flavor
    groups = None if batch is None else Groups(over, batch)
    if groups is not None:
        _require_batches(over, groups)

    def check_counts(batch: Any, info: BatchInfo, resources: Resources) -> Any:
        is_negative, has_fraction = sums.judge_counts(over.host_rows(batch, resources).data)
        if is_negative:
            raise _not_counts(key)
        return with_items(batch, {FLAG: has_fraction})

    stages = [] if flavor == "seurat_v3" else [_Prepare(over, flavor)]
    moments = find_moments(over, groups, _ENTRY_BYTES[flavor], Step(_NAME, check_counts), *stages)
    if not moments.is_finite:
        raise _not_counts(key)
    if not (varies := np.asarray((moments.var > 0).any(axis=0))).any():
        raise ValueError(
            f"No feature of {key!r} varies among these {moments.cells.sum()} cells"
            f"{', within any batch' * (len(moments.cells) > 1)}, so none can be chosen."
        )
    if moments.is_flagged:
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
    names = selection.schema.matrices[key].var().index
    is_chosen = _choose(order[varies[order]], names, n)
    return pd.DataFrame({"score": _mean_over_batches(by_batch), "highly_variable": is_chosen}, names)


def _require_batches(over: CellPass, groups: Groups) -> None:
    """Refuse cells of no known batch. Scored as one more batch, their batch effects would count."""
    for name, labels in groups.labels.items():
        if not (is_missing := labels.isna().to_numpy()).any():
            continue
        rows = over.selections[0].rows_at(np.flatnonzero(is_missing[groups.at_positions(slice(None))]))
        if count := int((Coverage(over).patterns_of(rows) >= 0).sum()):
            raise ValueError(
                f"{count} cells have no {name!r}, so their batch is unknown. Leave them out with "
                f"cells.subset(cells.obs[{name!r}].notna()), or give them a label with .assign()."
            )


def _not_counts(key: str) -> ValueError:
    return ValueError(
        f"highly_variable takes raw counts, but {key!r} has NaN, infinite or negative values. "
        "Open the matrix of counts, or leave those cells out with .subset()."
    )


def _standardized_variances(over: CellPass, groups: Groups | None, moments: Moments) -> Array:
    """Return the scores of seurat_v3, which takes a second pass, with each count capped."""
    cells = moments.n_measured()
    fits = [_expected_deviation(*each) for each in zip(moments.mean, moments.var, strict=True)]
    deviation = np.array([fit for fit, _ in fits])
    if rough := [group for group, (_, is_usual) in enumerate(fits) if not is_usual]:
        labels = [] if groups is None else groups.labels.iloc[rough].astype(str).agg(", ".join, axis=1)
        where = f" in the batches {listing(labels, 5)}" * (groups is not None)
        warn(
            f"There are too few cells or features{where} for the usual loess fit of variance to mean, "
            "so a smoother trend is fitted."
        )
    caps, coverage = moments.mean + deviation * np.sqrt(cells), Coverage(over)
    # Vector instructions compare twice as many of these at once. None is above its cap.
    bounds = np.nextafter(np.minimum(caps, np.finfo(np.float32).max).astype(np.float32), np.float32(0))

    def find_capped(batch: Any, info: BatchInfo, resources: Resources) -> tuple[Array, Array]:
        rows, group_of, _, order = label_rows(over, coverage, groups, batch, info, resources)
        places, values = np.empty(len(rows.data), np.int64), np.empty(len(rows.data))
        count = sums.find_above(rows, order, group_of, bounds, places, values)
        return places[:count].copy(), values[:count].copy()

    # By Chebyshev's inequality, a feature has fewer of these than its variance is a multiple of the trend's.
    places, values = map(np.concatenate, zip(*over.reduce(Collect(find_capped)) or (), strict=True))
    # The squares are taken about the mean of the counts as they were.
    mean, cap = moments.mean.flat[places], np.minimum(caps.flat[places], values)
    excess = np.bincount(places, (values - cap) * (values + cap - 2 * mean), caps.size).reshape(caps.shape)
    return np.asarray((moments.var - excess / np.maximum(cells - 1, 1)) / deviation**2)


def _dispersions(moments: Moments, flavor: str, *, is_batched: bool) -> Array:
    score = _seurat_scores if flavor == "seurat" else _cell_ranger_scores
    by_batch = np.where(np.isnan(moments.var), np.nan, 0.0)
    for own, mean, var, n_nonzero in zip(by_batch, moments.mean, moments.var, moments.n_nonzero, strict=True):
        # As in scanpy, a batch scores only the features that it expresses, and the others get 0.
        if (is_scored := ~np.isnan(var) & ((n_nonzero > 0) | (not is_batched))).any():
            own[is_scored] = score(mean[is_scored], var[is_scored])
    return by_batch


def _order_by_rank(by_batch: Array, n: int) -> Array:
    """Order by the median rank in the batches that have a feature in their top `n`, then by their number."""
    ranks = np.full(by_batch.shape, np.nan)
    for own, scores in zip(ranks, by_batch, strict=True):
        top = np.flatnonzero(_is_top(scores, scores > 0, n))
        top = top[np.argsort(-scores[top], kind="stable")[:n]]
        own[top] = np.arange(len(top))
    votes = (~np.isnan(ranks)).sum(axis=0)
    # Ties keep stored order, as in scanpy.
    chosen, others = np.flatnonzero(votes), np.flatnonzero(votes == 0)
    chosen = chosen[np.lexsort((-votes[chosen], np.nanmedian(ranks[:, chosen], axis=0)))]
    if len(chosen) >= n:
        return chosen
    return np.append(chosen, others[np.argsort(-_mean_over_batches(by_batch)[others], kind="stable")])


def _order_by_votes(by_batch: Array, moments: Moments, n: int) -> Array:
    """Order by the number of batches that have a feature in their top `n`, then by its mean score."""
    votes = np.zeros(by_batch.shape[1], np.int64)
    for own, n_nonzero in zip(by_batch, moments.n_nonzero, strict=True):
        votes += _is_top(own, ~np.isnan(own) & (n_nonzero > 0), n)
    return np.lexsort((-_mean_over_batches(by_batch), -votes))


def _is_top(scores: Array, is_scored: Array, n: int) -> Array:
    """Return a mask of the `n` highest scores, and of those that tie with the last."""
    return np.asarray(is_scored & (scores >= np.sort(scores[is_scored])[-n:].min(initial=np.inf)))


def _mean_over_batches(by_batch: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(by_batch, axis=0) / (~np.isnan(by_batch)).sum(axis=0))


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


def _expected_deviation(mean: Array, var: Array) -> tuple[Array, bool]:
    """Return the standard deviation that the trend gives each mean, and whether that is the usual fit.

    A feature that does not vary gets 1.
    """
    varies = (var > 0) & (mean > 0)
    fitted, is_usual = np.zeros(len(mean)), True
    if varies.any():
        fitted[varies], is_usual = _trend(np.log10(mean[varies]), np.log10(var[varies]))
    return np.sqrt(10**fitted), is_usual


def _trend(x: Array, y: Array) -> tuple[Array, bool]:
    n_distinct = len(np.unique(x))
    for span in (_SPAN, *_WIDER_SPANS) if len(x) >= _FEWEST_FOR_LOESS and n_distinct > _DEGREE else ():
        if (fitted := loess(x, y, span)) is not None:
            return fitted, span == _SPAN
    powers = np.vander(x - x.mean(), min(_DEGREE + 1, n_distinct))
    return powers @ np.linalg.lstsq(powers, y)[0], False


def loess(x: Array, y: Array, span: float) -> Array | None:
    """Return the fitted values, or None if a neighborhood has too few distinct values for a parabola.

    A parabola is fitted at each of a few knots, and cubics join their values and slopes. The result is that
    of netlib's loess, which scanpy and Seurat call. Its time grows with the square of the number of tied
    values, and the mean counts of features are mostly ties. Here each run of ties is one weighted point.
    """
    from scipy.interpolate import CubicHermiteSpline

    distinct, places, counts = np.unique(x, return_inverse=True, return_counts=True)
    xs, means = distinct.repeat(counts), np.bincount(places, y) / counts
    margin = _MARGIN * (xs[-1] - xs[0])
    bounds = xs[0] - margin, xs[-1] + margin
    steps = np.flatnonzero(xs[1:] != xs[:-1])
    inner = _cuts(xs, steps, 0, len(xs) - 1, bounds, int(len(xs) * span * _CELL))
    knots = np.unique([*bounds, *inner])
    fits = [_parabola(distinct - knot, means, counts, int(len(xs) * span + 1e-5)) for knot in knots]
    if any(fit is None for fit in fits):
        return None
    return np.asarray(CubicHermiteSpline(knots, *np.array(fits).T)(distinct))[places]


def _cuts(
    xs: Array, steps: Array, first: int, last: int, bounds: tuple[float, float], most: int
) -> Iterator[float]:
    """Yield the knots that halve `xs[first : last + 1]` until each part has at most `most` points."""
    if last - first < max(most, 1):
        return
    middle = (first + last) // 2
    # The cut moves to the nearest step from one value to the next that lies inside. Of two, the later wins.
    at = int(np.searchsorted(steps, middle))
    near = [step for step in steps[max(at - 1, 0) : at + 1].tolist() if abs(step - middle) < last - middle]
    middle = min(reversed(near), key=lambda step: abs(step - middle), default=middle)
    if (cut := xs[middle]) in bounds:
        return
    yield cut
    yield from _cuts(xs, steps, first, middle, (bounds[0], cut), most)
    yield from _cuts(xs, steps, middle + 1, last, (cut, bounds[1]), most)


def _parabola(offsets: Array, ys: Array, counts: Array, n_nearest: int) -> Array | None:
    """Return the value and the slope at offset 0, from the nearest sorted points with tricube weights."""
    distances = np.abs(offsets)
    order = np.argsort(distances, kind="stable")
    radius = distances[order[np.searchsorted(counts[order].cumsum(), n_nearest)]]
    near = slice(*np.searchsorted(offsets, [np.nextafter(-radius, 1), radius]))
    offsets, scaled = offsets[near], distances[near] / radius
    kept = 1 - scaled * scaled * scaled  # numpy's powers take several times as long.
    roots = np.sqrt(counts[near] * kept) * kept
    powers = np.stack([roots, roots * offsets, roots * offsets * offsets])
    norms = np.linalg.norm(powers, axis=1)
    if not norms.all():
        return None
    fit, _, rank, _ = np.linalg.lstsq(powers.T / norms, ys[near] * roots, rcond=_SINGULAR)
    return np.asarray(fit / norms)[:2] if rank > _DEGREE else None


def _seurat_scores(mean: Array, var: Array) -> Array:
    """Return each log dispersion as a z-score among the features of like mean."""
    mean = np.where(mean == 0, _MEAN_FOR_ZERO, mean)
    dispersion = pd.Series(np.log(np.where(var > 0, var / mean, np.nan)))
    bins = dispersion.groupby(pd.cut(np.log1p(mean), _N_BINS, labels=False))
    center, spread = bins.transform("mean"), bins.transform("std")
    is_alone = spread.isna()  # Such a feature scores 1.
    return np.asarray((dispersion - center.mask(is_alone, 0)) / spread.mask(is_alone, center))


def _cell_ranger_scores(mean: Array, var: Array) -> Array:
    """Return each dispersion's distance from the median of features of like mean, in robust deviations."""
    mean = np.where(mean == 0, _MEAN_FOR_ZERO, mean)
    dispersion = pd.Series(var / mean)
    # Edges coincide where a tenth of the features are never expressed. Their bins then become one.
    bins = np.searchsorted(np.percentile(mean, _PERCENTILES), mean)
    distance = dispersion - dispersion.groupby(bins).transform("median")
    return np.asarray(distance / (distance.abs().groupby(bins).transform("median") / _NORMAL_MAD))
