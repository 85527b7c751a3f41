"""Simulated samples that each called their own peaks, and plain references for what is made of them."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp

from tests.catalog.samples import counts, quietly, to_array


def with_features(names, n_cells=6, seed=0, form=sp.csr_matrix, dtype="f4", **var):
    obs = pd.DataFrame(index=pd.Index([f"s{seed}c{i}" for i in range(n_cells)], dtype=object))
    table = pd.DataFrame(var, index=pd.Index(list(names), dtype=object))
    return quietly(ad.AnnData, form(counts(n_cells, len(table), seed).astype(dtype)), obs=obs, var=table)


def own_peaks(seed, prefix="chr", n_sites=15):
    """Return a sample's peaks. It misses some sites, shifts the others, and splits a few in two."""
    rng, names = np.random.default_rng(seed), []
    for chrom in "12X":
        for site in range(1000, 1000 * (n_sites + 1), 1000):
            start, end, kind = site + rng.integers(100), site + 400 + rng.integers(100), rng.random()
            pieces = [(start, site + 200), (site + 250, end)] if kind < 0.2 else [(start, end)]
            names += [f"{prefix}{chrom}:{a}-{b}" for a, b in pieces if kind < 0.85]
    return names


def positions(name):
    chrom, span = name.split(":")
    return chrom.removeprefix("chr"), *map(int, span.split("-"))


def overlap_table(peaks, regions):
    """Return 1 for each peak and region that share a base, by comparing every pair."""
    ours, theirs = (list(map(positions, names)) for names in (peaks, regions))
    return np.array([[c == d and a < y and x < b for d, x, y in theirs] for c, a, b in ours], int)


def write_arc(path, peaks, seed, genome="GRCh38", genes=("G0", "G1", "G2")):
    """Write genes and peaks as Cell Ranger ARC does, and return the counts of each."""
    names, values = [*genes, *peaks], counts(8, len(genes) + len(peaks), seed).astype(np.int32)
    types = ["Gene Expression"] * len(genes) + ["Peaks"] * len(peaks)
    matrix = sp.csr_matrix(values)
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix")
        group["data"], group["indices"], group["indptr"] = matrix.data, matrix.indices, matrix.indptr
        group["shape"], group["barcodes"] = values.shape[::-1], np.array([f"c{i}-1" for i in range(8)], "S")
        columns = {"id": names, "name": names, "feature_type": types, "genome": [genome] * len(names)}
        for key, column in columns.items():
            group[f"features/{key}"] = np.array(column, "S")
    return values[:, : len(genes)], values[:, len(genes) :]


def measured_by_cell(cells, key="X"):
    return cells.measured[key][cells.measured_row[key]]


def as_frame(adata):
    """Return X as a dense table. The newest anndata's `to_df` keeps it sparse."""
    return pd.DataFrame(to_array(adata.X), adata.obs_names, adata.var_names)
