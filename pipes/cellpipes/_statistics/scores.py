"""How variable each feature is for its mean, within one batch of cells, by scanpy's three flavors."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cellpipes._imports import pd
from cellpipes._types import Array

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


def expected_deviation(mean: Array, var: Array) -> tuple[Array, bool]:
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
    values, and the mean counts of features are mostly ties. Here one sort serves every search among them.
    """
    from scipy.interpolate import CubicHermiteSpline

    order = np.argsort(x, kind="stable")
    xs, ys = x[order], y[order]
    margin = _MARGIN * (xs[-1] - xs[0])
    bounds = xs[0] - margin, xs[-1] + margin
    steps = np.flatnonzero(xs[1:] != xs[:-1])
    inner = _cuts(xs, steps, 0, len(xs) - 1, bounds, int(len(xs) * span * _CELL))
    knots = np.unique([*bounds, *inner])
    fits = [_parabola(xs - knot, ys, int(len(xs) * span + 1e-5)) for knot in knots]
    if any(fit is None for fit in fits):
        return None
    return np.asarray(CubicHermiteSpline(knots, *np.array(fits).T)(x))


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


def _parabola(offsets: Array, ys: Array, n_nearest: int) -> Array | None:
    """Return the value and the slope at offset 0, from the nearest points with tricube weights."""
    distances = np.abs(offsets)
    radius = np.partition(distances, n_nearest - 1)[n_nearest - 1]
    is_near = distances < radius
    roots = np.sqrt((1 - (distances[is_near] / radius) ** 3) ** 3)
    powers = np.vander(offsets[is_near], _DEGREE + 1, increasing=True) * roots[:, None]
    norms = np.linalg.norm(powers, axis=0)
    if not norms.all():
        return None
    fit, _, rank, _ = np.linalg.lstsq(powers / norms, ys[is_near] * roots, rcond=_SINGULAR)
    return np.asarray(fit / norms)[:2] if rank > _DEGREE else None


def seurat_scores(mean: Array, var: Array) -> Array:
    """Return each log dispersion as a z-score among the features of like mean."""
    mean = np.where(mean == 0, _MEAN_FOR_ZERO, mean)
    dispersion = pd.Series(np.log(np.where(var > 0, var / mean, np.nan)))
    bins = dispersion.groupby(pd.cut(np.log1p(mean), _N_BINS, labels=False))
    center, spread = bins.transform("mean"), bins.transform("std")
    is_alone = spread.isna()  # Such a feature scores 1.
    return np.asarray((dispersion - center.mask(is_alone, 0)) / spread.mask(is_alone, center))


def cell_ranger_scores(mean: Array, var: Array) -> Array:
    """Return each dispersion's distance from the median of features of like mean, in robust deviations."""
    mean = np.where(mean == 0, _MEAN_FOR_ZERO, mean)
    dispersion = pd.Series(var / mean)
    # Edges coincide where a tenth of the features are never expressed. Their bins then become one.
    bins = np.searchsorted(np.percentile(mean, _PERCENTILES), mean)
    distance = dispersion - dispersion.groupby(bins).transform("median")
    return np.asarray(distance / (distance.abs().groupby(bins).transform("median") / _NORMAL_MAD))
