"""Quadratic loess in one variable, with the fitted values of netlib's, which scanpy and Seurat call.

That code searches anew for each tied value as it divides the range, and the mean counts of features are
mostly ties. Its time so grows with the square of their number. Here one sort serves every search.
"""

from collections.abc import Iterator

import numpy as np

from cellpipes._types import Array

DEGREE = 2
# netlib's constants: an interval holds at most this share of a neighborhood's points, and the outer knots lie
# this share of the range beyond the data.
_CELL, _MARGIN = 0.2, 0.005
# A local fit is singular if its singular values differ by more than this factor.
_SINGULAR = 100 * np.finfo(np.float64).eps


def loess(x: Array, y: Array, span: float) -> Array | None:
    """Return the fitted values, or None if a neighborhood has too few distinct values for a parabola.

    A parabola is fitted at each of a few knots, and cubics join their values and slopes.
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
    powers = np.vander(offsets[is_near], DEGREE + 1, increasing=True) * roots[:, None]
    norms = np.linalg.norm(powers, axis=0)
    if not norms.all():
        return None
    fit, _, rank, _ = np.linalg.lstsq(powers / norms, ys[is_near] * roots, rcond=_SINGULAR)
    return np.asarray(fit / norms)[:2] if rank > DEGREE else None
