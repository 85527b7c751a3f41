"""What the simulations share: how popular features are, and how many reads a cell has."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

# Standard deviations, on the scale of natural logarithms.
POPULARITY_SPREAD = 1.5
_MARKER_SPREAD = 1.5
_DEPTH_SPREAD = 0.25
# The share of the features that a cell type raises or lowers.
_MARKER_SHARE = 0.2


def check_sizes(sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer):
            raise TypeError(f"{name} must be an integer, not {size!r}")
        if size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}")


def checked_non_zeros(name: str, asked: float | None, n_features: int) -> float:
    if asked is None:
        return n_features / 10
    if not 0 < asked <= n_features / 2:
        raise ValueError(f"{name} must be above 0 and at most half of the {n_features} features, not {asked}")
    return asked


def with_markers(popularity: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.float64]:
    """Return the profile of one kind of cell."""
    is_marker = rng.random(len(popularity)) < _MARKER_SHARE
    return popularity * np.exp(is_marker * rng.normal(0, _MARKER_SPREAD, len(popularity)))


def draw_depths(n_cells: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return each cell's reads, relative to their mean."""
    return rng.lognormal(-(_DEPTH_SPREAD**2) / 2, _DEPTH_SPREAD, n_cells)


def reads_that_hit(non_zeros: float, profile: NDArray[np.float64]) -> float:
    """Return the number of reads at which a cell is expected to have this many non-zero features."""
    shares = profile / profile.sum()

    def excess(reads: float) -> float:
        return float(-np.expm1(-reads * shares).sum() - non_zeros)

    # At the upper end even the rarest feature is more likely to be hit than not.
    return float(brentq(excess, 0, 1 / shares.min(), rtol=1e-4))
