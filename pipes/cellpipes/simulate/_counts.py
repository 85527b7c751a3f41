"""Simulated counts in memory, and the model of expression that all simulations share."""

import warnings

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.sparse import csr_matrix, hstack, vstack

from cellpipes._mudata import MuData

# Standard deviations, on the scale of natural logarithms.
POPULARITY_SPREAD = _MARKER_SPREAD = 1.5
_DEPTH_SPREAD = _DONOR_SPREAD = 0.25
_PLATE_SPREAD = 0.1
# The share of the features that a cell type raises or lowers.
_MARKER_SHARE = 0.2
# A sound cell's mitochondrial counts for each of its other counts.
_MITOCHONDRIAL_RATIO = 0.04
# The share of its other counts that a cell of low quality keeps. About 30% of its RNA is then mitochondrial.
_KEPT_SHARE = 0.1
_CONTROL, _CONTROL_SHARE = "non-targeting", 0.2
# The share of its target's expression that a knock-down leaves.
_RESIDUAL = 0.1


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
    >>> import cellpipes.simulate
    >>> data = cellpipes.simulate.multiome(100, n_genes=50)
    >>> data["rna"].shape
    (100, 50)
    """
    check_sizes(n_cells=n_cells, n_genes=n_genes, n_peaks=n_peaks, n_types=n_types, n_donors=n_donors)
    genes_per_cell = checked_non_zeros("genes_per_cell", genes_per_cell, n_genes)
    peaks_per_cell = checked_non_zeros("peaks_per_cell", peaks_per_cell, n_peaks)
    check_sizes(least=0, n_mito_genes=n_mito_genes)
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

    Examples
    --------
    >>> import cellpipes.simulate
    >>> adata = cellpipes.simulate.screen(200, n_genes=50, n_targets=2)
    >>> adata.shape, adata.obs["gene"].nunique(), "non-targeting" in adata.obs["gene"].values
    ((200, 50), 3, True)
    """
    check_sizes(n_cells=n_cells, n_genes=n_genes, n_targets=n_targets)
    check_sizes(n_cell_lines=n_cell_lines, n_plates=n_plates)
    non_zeros = checked_non_zeros("genes_per_cell", genes_per_cell, n_genes)
    if n_targets > n_genes:
        raise ValueError(f"n_targets must be at most the {n_genes} genes, not {n_targets}")
    if not isinstance(n_failed, int | np.integer) or not 0 <= n_failed <= n_targets:
        raise ValueError(f"n_failed must be an integer from 0 to the {n_targets} targets, not {n_failed!r}")

    rng = np.random.default_rng(seed)
    popularity = rng.lognormal(0, POPULARITY_SPREAD, n_genes)
    lines = np.array([with_markers(popularity, rng) for _ in range(n_cell_lines)])
    plates = rng.lognormal(0, _PLATE_SPREAD, (n_plates, n_genes))
    targets = np.sort(np.argsort(-lines.min(axis=0))[:n_targets])
    effects = np.ones((n_targets + 1, n_genes))
    for effect, target in zip(effects[1:], targets[: n_targets - n_failed], strict=False):
        effect[:] = with_markers(effect, rng)
        effect[target] = _RESIDUAL

    line, plate = rng.integers(n_cell_lines, size=n_cells), rng.integers(n_plates, size=n_cells)
    gene = rng.integers(1, n_targets + 1, n_cells) * (rng.random(n_cells) >= _CONTROL_SHARE)
    depths = np.array([reads_that_hit(non_zeros, each) for each in lines])
    reads = rng.poisson(depths[line] * draw_depths(n_cells, rng))
    groups = pd.Series(reads).groupby([line, plate, gene]).indices
    parts = [
        _group_counts(lines[i] * plates[j] * effects[k], reads[cells], rng)
        for (i, j, k), cells in groups.items()
    ]
    matrix = vstack(parts, format="csr")[np.argsort(np.concatenate(list(groups.values())))]

    names = pd.Index([f"gene_{i}" for i in range(n_genes)])
    columns = {
        "cell_line": _labels("line", line, n_cell_lines),
        "plate": _labels("plate", plate, n_plates),
        "gene": pd.Categorical.from_codes(gene, [_CONTROL, *names[targets]]),
    }
    obs = pd.DataFrame(columns, index=[f"cell_{i}" for i in range(n_cells)])
    return AnnData(matrix, obs=obs, var=pd.DataFrame(index=names))


def _group_counts(profile: NDArray[np.float64], reads: NDArray[np.int64], rng: Generator) -> csr_matrix:
    """Draw the counts of cells that have one profile."""
    hits = rng.choice(len(profile), reads.sum(), p=profile / profile.sum())
    rows = np.repeat(np.arange(len(reads)), reads)
    return csr_matrix((np.ones(len(hits), np.float32), (rows, hits)), shape=(len(reads), len(profile)))


def _labels(prefix: str, codes: NDArray[np.int64], n: int) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, [f"{prefix}_{i}" for i in range(n)])


def _modality(
    obs: pd.DataFrame, features: list[str], non_zeros: float, rng: Generator, n_mito: int = 0
) -> AnnData:
    matrix = _sorted_counts(obs, len(features), non_zeros, rng)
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


def _sorted_counts(obs: pd.DataFrame, n_features: int, non_zeros: float, rng: Generator) -> csr_matrix:
    """Draw the counts of cells that are sorted by type."""
    types, donors = obs["cell_type"].cat, obs["donor"].cat
    popularity = rng.lognormal(0, POPULARITY_SPREAD, n_features)
    donor_effects = rng.lognormal(0, _DONOR_SPREAD, (len(donors.categories), n_features))

    groups = []
    for cell_type in np.unique(types.codes):
        profile = with_markers(popularity, rng)
        donor_of_cell = donors.codes.to_numpy()[types.codes == cell_type]
        depth = draw_depths(len(donor_of_cell), rng)
        reads = rng.poisson(depth * reads_that_hit(non_zeros, profile))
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


def check_sizes(*, least: int = 1, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer):
            raise TypeError(f"{name} must be an integer, not {size!r}")
        if size < least:
            raise ValueError(f"{name} must be at least {least}, not {size}")


def checked_non_zeros(name: str, asked: float | None, n_features: int) -> float:
    if asked is None:
        return n_features / 10
    if not 0 < asked <= n_features / 2:
        raise ValueError(f"{name} must be above 0 and at most half of the {n_features} features, not {asked}")
    return asked


def with_markers(popularity: NDArray[np.float64], rng: Generator) -> NDArray[np.float64]:
    """Return the profile of one kind of cell."""
    is_marker = rng.random(len(popularity)) < _MARKER_SHARE
    return popularity * np.exp(is_marker * rng.normal(0, _MARKER_SPREAD, len(popularity)))


def draw_depths(n_cells: int, rng: Generator) -> NDArray[np.float64]:
    """Return each cell's reads, relative to their mean."""
    return rng.lognormal(-(_DEPTH_SPREAD**2) / 2, _DEPTH_SPREAD, n_cells)


def reads_that_hit(non_zeros: float, profile: NDArray[np.float64]) -> float:
    """Return the number of reads at which a cell is expected to have this many non-zero features."""
    shares = profile / profile.sum()
    most = 1 / shares.min()  # With so many, even the rarest feature is more likely to be hit than not.
    return float(brentq(lambda reads: -np.expm1(-reads * shares).sum() - non_zeros, 0, most, rtol=1e-4))
