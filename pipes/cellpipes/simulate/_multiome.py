"""Paired RNA and ATAC counts, in memory."""

import warnings

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray
from scipy.sparse import csr_matrix, hstack

from cellpipes._mudata import MuData
from cellpipes.simulate import _profiles as profiles

# A standard deviation, on the scale of natural logarithms.
_DONOR_SPREAD = 0.25
# A sound cell's mitochondrial counts for each of its other counts.
_MITOCHONDRIAL_RATIO = 0.04
# The share of its other counts that a cell of low quality keeps. About 30% of its RNA is then mitochondrial.
_KEPT_SHARE = 0.1


def multiome(
    n_cells: int = 2000,
    *,
    n_genes: int = 2000,
    n_peaks: int = 5000,
    n_types: int = 8,
    n_donors: int = 6,
    genes_per_cell: float | None = None,
    peaks_per_cell: float | None = None,
    n_mito_genes: int = 0,
    low_quality: float = 0.0,
    seed: int = 0,
) -> MuData:
    """Simulate paired RNA and ATAC counts.

    Feature popularity is log-normal. Each cell type raises or lowers a fifth of the features, each donor
    shifts all of them a little, and cells vary in depth. Cells are sorted by type, as in many real files,
    so a poor shuffle shows.

    Parameters
    ----------
    n_cells, n_genes, n_peaks
        The shapes of the two matrices.
    n_types, n_donors
        The number of cell types, which are equally common, and of donors, who are assigned at random.
    genes_per_cell, peaks_per_cell
        About how many non-zeros a cell has: a tenth of the features by default, and at most half.
    n_mito_genes
        The number of mitochondrial genes, ``MT-0`` and so on, to add after the `n_genes` others.
    low_quality
        The share of cells that lose nine tenths of all counts but the mitochondrial ones, as broken cells
        do. If it is above 0, the column ``low_quality`` marks them.
    seed
        The same arguments give the same data. One modality's arguments do not affect the other.

    Returns
    -------
    MuData
        Modalities ``rna`` and ``atac``, each with float32 counts in a CSR ``X``. The global ``obs`` and
        that of each modality have the categorical columns ``cell_type`` and ``donor``.

    Examples
    --------
    >>> data = multiome(100, n_genes=50)
    >>> data["rna"].shape
    (100, 50)
    """
    sizes = {"n_cells": n_cells, "n_genes": n_genes, "n_peaks": n_peaks}
    profiles.check_sizes(sizes | {"n_types": n_types, "n_donors": n_donors})
    genes_per_cell = profiles.checked_non_zeros("genes_per_cell", genes_per_cell, n_genes)
    peaks_per_cell = profiles.checked_non_zeros("peaks_per_cell", peaks_per_cell, n_peaks)
    if not isinstance(n_mito_genes, int | np.integer) or n_mito_genes < 0:
        raise ValueError(f"n_mito_genes must be an integer of at least 0, not {n_mito_genes!r}")
    if not 0 <= low_quality <= 1:
        raise ValueError(f"low_quality must be a share between 0 and 1, not {low_quality}")

    obs_rng, rna_rng, atac_rng = np.random.default_rng(seed).spawn(3)
    obs = pd.DataFrame(
        {
            "cell_type": _labels("type", np.arange(n_cells) * n_types // n_cells, n_types),
            "donor": _labels("donor", obs_rng.permutation(n_cells) % n_donors, n_donors),
        },
        index=[f"cell_{i}" for i in range(n_cells)],
    )
    if low_quality:
        obs["low_quality"] = obs_rng.permutation(n_cells) < round(low_quality * n_cells)
    genes = [f"gene_{i}" for i in range(n_genes)]
    peaks = [f"chr1:{1000 * i + 1}-{1000 * i + 500}" for i in range(n_peaks)]
    modalities = {
        "rna": _modality(obs, genes, genes_per_cell, rna_rng, n_mito_genes),
        "atac": _modality(obs, peaks, peaks_per_cell, atac_rng),
    }
    with warnings.catch_warnings():
        # mudata 0.3 announces that it will stop copying columns into the global table, which we replace.
        warnings.filterwarnings("ignore", category=FutureWarning, module="mudata")
        # mudata 0.4 uses what pandas 3.1 deprecates, which our users can do nothing about.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="mudata")
        data = MuData(modalities)
    data.obs = obs
    return data


def _labels(prefix: str, codes: NDArray[np.int64], n: int) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, [f"{prefix}_{i}" for i in range(n)])


def _modality(
    obs: pd.DataFrame, features: list[str], non_zeros: float, rng: np.random.Generator, n_mito: int = 0
) -> AnnData:
    matrix = _counts(obs, len(features), non_zeros, rng)
    totals = np.asarray(matrix.sum(axis=1))
    if "low_quality" in obs:
        is_thinned = np.repeat(obs["low_quality"].to_numpy(), np.diff(matrix.indptr))
        matrix.data[is_thinned] = rng.binomial(matrix.data[is_thinned].astype(np.int64), _KEPT_SHARE)
        matrix.eliminate_zeros()
    if n_mito:
        mito = rng.poisson(totals * _MITOCHONDRIAL_RATIO / n_mito, (len(obs), n_mito))
        matrix = hstack([matrix, csr_matrix(mito, dtype=np.float32)], format="csr")
    names = [*features, *(f"MT-{i}" for i in range(n_mito))]
    return AnnData(matrix, obs=obs.copy(), var=pd.DataFrame(index=names))


def _counts(obs: pd.DataFrame, n_features: int, non_zeros: float, rng: np.random.Generator) -> csr_matrix:
    types, donors = obs["cell_type"].cat, obs["donor"].cat
    popularity = rng.lognormal(0, profiles.POPULARITY_SPREAD, n_features)
    donor_effects = rng.lognormal(0, _DONOR_SPREAD, (len(donors.categories), n_features))

    groups = []
    for cell_type in np.unique(types.codes):
        profile = profiles.with_markers(popularity, rng)
        donor_of_cell = donors.codes.to_numpy()[types.codes == cell_type]
        depth = profiles.draw_depths(len(donor_of_cell), rng)
        reads = rng.poisson(depth * profiles.reads_that_hit(non_zeros, profile))
        groups.append((profile, donor_of_cell, reads))

    # Room for the most non-zeros possible: pages that are never written cost no memory.
    room = sum(int(np.minimum(reads, n_features).sum()) for _, _, reads in groups)
    indices, values = np.empty(room, np.int32), np.empty(room, np.float32)
    indptr = [0]
    for profile, donor_of_cell, reads in groups:
        cumulative = np.cumsum(profile * donor_effects, axis=1)
        cumulative /= cumulative[:, -1:]
        for donor, n_reads in zip(donor_of_cell, reads, strict=True):
            # Sorted keys make the search several times as fast.
            hits = cumulative[donor].searchsorted(np.sort(rng.random(n_reads)))
            start = indptr[-1]
            columns, counts = np.unique(hits, return_counts=True)
            indptr.append(start + len(columns))
            indices[start : indptr[-1]], values[start : indptr[-1]] = columns, counts
    indices.resize(indptr[-1], refcheck=False)
    values.resize(indptr[-1], refcheck=False)

    return csr_matrix((values, indices, np.array(indptr)), shape=(len(obs), n_features))
