"""Two dimensions for a latent space: neighbours attract each other, and random pairs repel.

It is the idea of UMAP in a few lines, which spares the package a heavy dependency for one picture.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

# In each round, a point is pulled by this many neighbours and pushed by this many random points.
_NEIGHBOURS = 10
_RANDOM_POINTS = 10
_ROUNDS = 300


def lay_out(latent: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return x and y for each row, starting from the first two principal components."""
    n = len(latent)
    rng = np.random.default_rng(0)
    centred = latent - latent.mean(axis=0)
    start = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    start = 3 * start / (start.std() or 1) + rng.normal(0, 0.01, start.shape)
    # As complex numbers, so that each force is one array operation.
    points = (start[:, 0] + 1j * start[:, 1]).astype(np.complex64)
    tails = KDTree(centred).query(centred, range(2, min(_NEIGHBOURS + 2, n + 1)))[1]
    for rate in np.linspace(0.25, 0, _ROUNDS, endpoint=False, dtype=np.float32):
        near = points[tails] - points[:, None]
        pull = near / (1 + np.abs(near) ** 2)
        far = points[:, None] - points[rng.integers(n, size=(n, _RANDOM_POINTS))]
        squared = np.abs(far) ** 2
        forces = pull.sum(axis=1) + 3 * (far / ((0.1 + squared) * (1 + squared))).sum(axis=1)
        np.subtract.at(forces, tails.ravel(), pull.ravel())
        points += rate * forces
    return np.column_stack([points.real, points.imag])
