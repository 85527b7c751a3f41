"""From a file of counts to every cell's principal components, against scanpy in memory and on Dask."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy.linalg import subspace_angles

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import in_fresh_process, keep_freed_memory
from benchmarks.results import OURS, Row
from benchmarks.study import Study, median_seconds
from benchmarks.work import Work

IN_MEMORY, ON_DASK = "scanpy, in memory", "scanpy, on Dask"
_FILE = "fivefold.h5ad"
# As many as there are mitochondrial genes.
_GROUP = np.arange(13)
# One gene in so many is chosen, which is about 2,000 at full scale.
_ONE_IN, _N_COMPONENTS = 18, 50
_DASK_CHUNKS, _MOST_REPEATS = 10, 2
# The ten simulated cell types differ along nine components. The later ones are noise, with nearly equal
# variances, so that one other gene can turn them.
_N_TELLING = 9

# The chosen genes, and the scores by barcode.
Result = tuple[pd.Index, pd.DataFrame]


def _passes(qc: pd.DataFrame) -> pd.Series:
    genes, share = qc["n_genes_by_counts"], qc["pct_counts_mt"]
    return (genes >= genes.quantile(0.02)) & (share <= share.quantile(0.98))


def with_cellpipes(path: Path) -> Result:
    cells = cellpipes.open(path)
    cells = cells.subset(_passes(cells.qc("X", mt=_GROUP)))
    genes = cells.highly_variable("X", len(cells.var["X"]) // _ONE_IN)
    prepared = cells.batch(4096).normalize("X").log1p("X").select("X", genes).cache()
    scores = prepared.project("X", prepared.pca("X", _N_COMPONENTS)).to_anndata(obsm={"X_pca": "X"})
    return genes, pd.DataFrame(scores.obsm["X_pca"], scores.obs_names)


def _with_scanpy(data: anndata.AnnData) -> Result:
    import scanpy

    is_lazy = hasattr(data.X, "persist")
    data.var["mt"] = np.isin(np.arange(data.n_vars), _GROUP)
    qc, _ = scanpy.pp.calculate_qc_metrics(data, qc_vars=["mt"], percent_top=None, log1p=False)
    data = data[_passes(qc).to_numpy()].copy()
    scanpy.pp.highly_variable_genes(data, n_top_genes=data.n_vars // _ONE_IN, flavor="seurat_v3")
    scanpy.pp.normalize_total(data, target_sum=1e4)
    scanpy.pp.log1p(data)
    data = data[:, data.var["highly_variable"]].copy()
    if is_lazy:
        data.X = data.X.persist()
    scanpy.pp.pca(data, _N_COMPONENTS)
    return data.var_names, pd.DataFrame(np.asarray(data.obsm["X_pca"]), data.obs_names)


def in_memory(path: Path) -> Result:
    return _with_scanpy(anndata.read_h5ad(path))


def on_dask(path: Path) -> Result:
    with h5py.File(path) as file:
        obs, var = (anndata.io.read_elem(file[name]) for name in ("obs", "var"))
        counts = anndata.experimental.read_elem_lazy(file["X"], chunks=(-(-len(obs) // _DASK_CHUNKS), -1))
        return _with_scanpy(anndata.AnnData(counts, obs, var))


def require_agreement(label: str, ours: Result, theirs: Result) -> None:
    """Rounding in the loess may swap a few genes. With the same genes, every component must agree."""
    (genes, scores), (their_genes, their_scores) = ours, theirs
    shared = genes.isin(their_genes).mean()
    if shared < 0.99 or not scores.index.equals(their_scores.index):
        raise AssertionError(f"{label} keeps other cells or genes than cellpipes.")
    if shared == 1:
        likeness = scores.corrwith(their_scores).abs()
    else:
        likeness = np.cos(subspace_angles(scores.iloc[:, :_N_TELLING], their_scores.iloc[:, :_N_TELLING]))
    if not likeness.min() > 0.99:
        raise AssertionError(f"The scores of {label} correlate only {likeness.min():.3f} with cellpipes'.")


def _time(job: Callable[[Path], Result], path: Path, repeats: int) -> tuple[float, Result]:
    keep_freed_memory()
    results: list[Result] = []
    return median_seconds({"": lambda: results.append(job(path))}, repeats)[""], results[-1]


def run(data: Datasets) -> list[Row]:
    data.prepare(Work(_FILE))
    path, repeats = data.path(_FILE), min(data.scale.max_repeats, _MOST_REPEATS)
    jobs = {OURS: with_cellpipes, IN_MEMORY: in_memory, ON_DASK: on_dask}
    found = {label: in_fresh_process(partial(_time, job, path, repeats)) for label, job in jobs.items()}
    for label in (IN_MEMORY, ON_DASK):
        require_agreement(label, found[OURS][1], found[label][1])
    return [
        Row(label, speed=5 * data.scale.cells / taken, seconds=taken) for label, (taken, _) in found.items()
    ]


STUDY = Study(
    "whole-job",
    "From counts to principal components",
    "Each starts from a plain h5ad of 100,000 cells in the page cache. It takes QC figures, filters the "
    "cells, chooses 2,033 genes by `seurat_v3`, normalises, logs, and finds 50 components and every cell's "
    "scores, which are compared. The time is the median of 2 runs, after one to warm up. scanpy has its "
    "default solvers, which are its fastest here, and Dask has threads and ten chunks. cellpipes and Dask "
    "keep the chosen genes in memory.",
    run,
    lambda data: data.path(_FILE),
)
