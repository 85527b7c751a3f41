"""Mapped features and regions, against scipy's product with the same map."""

from collections.abc import Callable, Iterator
from functools import partial

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import keep_freed_memory
from benchmarks.results import Row
from benchmarks.study import Study, drain, median_seconds

MAPS = ("Gene ids to symbols", "Merged peaks", "Gene activity", "Tiles of 500 bases")
OURS, SCIPY = "cellpipes", ("scipy, batch by batch", "scipy, all cells at once")
# The mean distance between peaks, and the peaks for each gene, in a human genome with 108,000 peaks.
_SPACING, _PEAKS_PER_GENE = 28_000, 6
_BATCH, _MOST_CELLS = 256, 5000


def run(data: Datasets) -> list[Row]:
    keep_freed_memory()
    held, rows = data.in_memory("multiome.h5mu"), []
    maps = _maps(held["rna"][:_MOST_CELLS].X.copy(), held["atac"][:_MOST_CELLS].X.copy())
    for title, (counts, cells, links) in zip(MAPS, maps, strict=True):
        if (cells.fetch(range(20))["X"].to_scipy() != counts[:20] @ links).nnz:
            raise AssertionError(f"{title}: cellpipes and scipy give different values.")
        with cells.shuffle(seed=0).batch(_BATCH).loader(threads=1) as loader:
            actions: dict[str, Callable[[], object]] = {
                OURS: partial(drain, loader),
                SCIPY[0]: partial(_batch_by_batch, counts, links),
                SCIPY[1]: partial(counts.__matmul__, links),
            }
            seconds = median_seconds(actions, data.scale.max_repeats)
        rows += [Row(f"{title}: {who}", speed=len(cells) / taken) for who, taken in seconds.items()]
    return rows


def _batch_by_batch(counts: sparse.csr_matrix, links: sparse.csr_matrix) -> None:
    order = np.random.default_rng(0).permutation(counts.shape[0])
    drain(counts[order[start : start + _BATCH]] @ links for start in range(0, len(order), _BATCH))


def _maps(
    rna: sparse.csr_matrix, atac: sparse.csr_matrix
) -> Iterator[tuple[sparse.csr_matrix, cellpipes.Cells, sparse.csr_matrix]]:
    """Yield the counts, the mapped cells, and the map as scipy takes it."""
    rng, n_genes, n_peaks = np.random.default_rng(0), rna.shape[1], atac.shape[1]
    # A twentieth of the genes share another's symbol, and as many have none.
    symbols, lots = np.arange(n_genes), rng.random(n_genes)
    symbols[lots < 0.05] = rng.integers(n_genes, size=np.count_nonzero(lots < 0.05))
    named = np.flatnonzero(lots < 0.95)
    cells = cellpipes.open(anndata.AnnData(rna)).map_features("X", zip(named, symbols[named], strict=True))
    yield rna, cells, _links(named, pd.factorize(symbols[named])[0], n_genes, len(cells.var["X"]))

    starts = np.cumsum(1500 + rng.exponential(_SPACING, n_peaks).astype(int))
    peaks = _regions(starts, rng.integers(300, 1200, n_peaks))
    # Another sample finds most of the same sites, and a few of its peaks join two of ours.
    others = _regions(starts + rng.integers(-200, 200, n_peaks), rng.integers(300, 2500, n_peaks))
    n_genes = n_peaks // _PEAKS_PER_GENE
    genes = _regions(
        np.sort(rng.integers(starts[-1], size=n_genes)), rng.lognormal(10.3, 1.2, n_genes) + 2000
    )
    opened = cellpipes.open(anndata.AnnData(atac, var=peaks[[]]))
    tiles = cellpipes.regions.tiles({"chr1": int(peaks["end"].max())}, 500)
    for regions in (cellpipes.regions.merge(peaks, others), genes, tiles):
        # The peaks are sorted and apart, so each region overlaps one run of them.
        first = peaks["end"].searchsorted(regions["start"], side="right")
        sizes = peaks["start"].searchsorted(regions["end"]) - first
        sources = np.repeat(first - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
        links = _links(sources, np.repeat(np.arange(len(regions)), sizes), n_peaks, len(regions))
        yield atac, opened.map_regions("X", regions), links


def _regions(starts: np.ndarray, widths: np.ndarray) -> pd.DataFrame:
    ends = starts + widths.astype(int)
    names = [f"chr1:{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    return pd.DataFrame({"chrom": "chr1", "start": starts, "end": ends}, index=names)


def _links(sources: np.ndarray, targets: np.ndarray, *shape: int) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(len(sources), np.float32), (sources, targets)), shape)


STUDY = Study(
    "mapping",
    "Mapped features and regions",
    "The speed is the median of 5 epochs of up to 5,000 cells in memory, made in turn after a round to warm "
    "up. cellpipes makes shuffled sparse batches on one thread, as scipy has only one. scipy multiplies the "
    "same counts with the map, and is spared sorting the result's columns. The peaks, genes and symbols are "
    "simulated.",
    run,
    lambda data: data.path("multiome.h5mu"),
)
