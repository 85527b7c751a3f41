"""How variable each feature is for its mean, within one batch of cells, by scanpy's three flavors."""

from __future__ import annotations

import numpy as np

from cellpipes._imports import pd
from cellpipes._statistics.loess import DEGREE, loess
from cellpipes._types import Array

# The constants of Seurat and Cell Ranger, as scanpy has them.
_SPAN, _N_BINS = 0.3, 20
_PERCENTILES = np.arange(10, 105, 5)
_MEAN_FOR_ZERO = 1e-12
# The median absolute deviation of a standard normal distribution.
_NORMAL_MAD = 0.6744897501960817
# Among few cells so many features share a mean that a neighborhood has no width.
_WIDER_SPANS = (0.5, 0.75, 1.0)
# With fewer features, a neighborhood holds too few for a parabola.
_FEWEST_FOR_LOESS = 20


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
    for span in (_SPAN, *_WIDER_SPANS) if len(x) >= _FEWEST_FOR_LOESS and n_distinct > DEGREE else ():
        if (fitted := loess(x, y, span)) is not None:
            return fitted, span == _SPAN
    powers = np.vander(x - x.mean(), min(DEGREE + 1, n_distinct))
    return powers @ np.linalg.lstsq(powers, y)[0], False


def seurat_scores(mean: Array, var: Array) -> Array:
    """Return each log dispersion as a z-score among the features of like mean."""
    mean = np.where(mean == 0, _MEAN_FOR_ZERO, mean)
    with np.errstate(invalid="ignore"):  # Values that are not counts may have a negative mean.
        dispersion = pd.Series(np.log(np.where(var > 0, var / mean, np.nan)))
    bins = dispersion.groupby(pd.cut(np.log1p(np.maximum(mean, 0)), _N_BINS, labels=False))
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
