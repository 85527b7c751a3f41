"""A genetic screen in several cell lines, in memory."""

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray
from scipy.sparse import csr_matrix, vstack

from cellpipes.simulate import _profiles as profiles

_CONTROL = "non-targeting"
_CONTROL_SHARE = 0.2
# The share of its target's expression that a knock-down leaves.
_RESIDUAL = 0.1
# A standard deviation, on the scale of natural logarithms.
_PLATE_SPREAD = 0.1


def screen(
    n_cells: int = 6000,
    *,
    n_genes: int = 500,
    n_targets: int = 12,
    n_failed: int = 0,
    n_cell_lines: int = 4,
    n_plates: int = 2,
    genes_per_cell: float | None = None,
    seed: int = 0,
) -> AnnData:
    """Simulate the counts of a CRISPR knock-down screen.

    A knock-down leaves a tenth of its target, and raises or lowers a fifth of the other genes, by the same
    factors in every cell line. The targets are the most expressed genes. A fifth of the cells are controls.

    Parameters
    ----------
    n_cells, n_genes
        The shape of the matrix.
    n_targets, n_cell_lines, n_plates
        The number of each. Cells are assigned to them at random, and each plate shifts all genes a little.
    n_failed
        The number of knock-downs that have no effect. They are the last categories of ``gene``.
    genes_per_cell
        About how many non-zeros a control has: a tenth of the genes by default, and at most half.
    seed
        The same arguments give the same data.

    Returns
    -------
    AnnData
        Float32 counts in a CSR ``X``. ``obs`` has the categorical columns ``cell_line``, ``plate`` and
        ``gene``, which is the target's name or ``non-targeting``.
    """
    sizes = {"n_cells": n_cells, "n_genes": n_genes, "n_targets": n_targets}
    profiles.check_sizes(sizes | {"n_cell_lines": n_cell_lines, "n_plates": n_plates})
    non_zeros = profiles.checked_non_zeros("genes_per_cell", genes_per_cell, n_genes)
    if n_targets > n_genes:
        raise ValueError(f"n_targets must be at most the {n_genes} genes, not {n_targets}")
    if not isinstance(n_failed, int | np.integer) or not 0 <= n_failed <= n_targets:
        raise ValueError(f"n_failed must be an integer from 0 to the {n_targets} targets, not {n_failed!r}")

    rng = np.random.default_rng(seed)
    popularity = rng.lognormal(0, profiles.POPULARITY_SPREAD, n_genes)
    lines = np.array([profiles.with_markers(popularity, rng) for _ in range(n_cell_lines)])
    plates = rng.lognormal(0, _PLATE_SPREAD, (n_plates, n_genes))
    targets = np.sort(np.argsort(-lines.min(axis=0))[:n_targets])
    effects = np.ones((n_targets + 1, n_genes))
    for effect, target in zip(effects[1:], targets[: n_targets - n_failed], strict=False):
        effect[:] = profiles.with_markers(effect, rng)
        effect[target] = _RESIDUAL

    line, plate = rng.integers(n_cell_lines, size=n_cells), rng.integers(n_plates, size=n_cells)
    gene = rng.integers(1, n_targets + 1, n_cells) * (rng.random(n_cells) >= _CONTROL_SHARE)
    depths = np.array([profiles.reads_that_hit(non_zeros, each) for each in lines])
    reads = rng.poisson(depths[line] * profiles.draw_depths(n_cells, rng))
    groups = pd.Series(reads).groupby([line, plate, gene]).indices
    parts = [
        _counts(lines[i] * plates[j] * effects[k], reads[cells], rng) for (i, j, k), cells in groups.items()
    ]
    matrix = vstack(parts, format="csr")[np.argsort(np.concatenate(list(groups.values())))]

    names = pd.Index([f"gene_{i}" for i in range(n_genes)])
    columns = {
        "cell_line": pd.Categorical.from_codes(line, [f"line_{i}" for i in range(n_cell_lines)]),
        "plate": pd.Categorical.from_codes(plate, [f"plate_{i}" for i in range(n_plates)]),
        "gene": pd.Categorical.from_codes(gene, [_CONTROL, *names[targets]]),
    }
    obs = pd.DataFrame(columns, index=[f"cell_{i}" for i in range(n_cells)])
    return AnnData(matrix, obs=obs, var=pd.DataFrame(index=names))


def _counts(profile: NDArray[np.float64], reads: NDArray[np.int64], rng: np.random.Generator) -> csr_matrix:
    hits = rng.choice(len(profile), reads.sum(), p=profile / profile.sum())
    rows = np.repeat(np.arange(len(reads)), reads)
    return csr_matrix((np.ones(len(hits), np.float32), (rows, hits)), shape=(len(reads), len(profile)))
