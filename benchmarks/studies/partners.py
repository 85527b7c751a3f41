"""Sets, controls and neighbours: beside the same pipe without them, and beside numpy and scipy."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import NDArray

import cellpipes
from benchmarks import recipes
from benchmarks.datasets import Datasets
from benchmarks.processes import keep_freed_memory
from benchmarks.scale import Scale
from benchmarks.targets import PAIRED_OUTPUTS

SETS, SET_SIZE = 4, 64
BY = ["cell_type", "gene"]
CONTROL = "non-targeting"
_TARGETS, _CONTROL_SHARE = 12, 0.232  # At full scale, each group is two sets.
_EDGES, _DRAWN = 15, 6


def as_screen(rna: anndata.AnnData) -> anndata.AnnData:
    """Label the RNA cells as a screen. Each group is a run of rows, which cell-load's fastest mode needs."""
    by_type = rna.obs.groupby("cell_type", observed=True)["row"]
    place = (by_type.cumcount() + 0.5) / by_type.transform("size")
    codes = np.ceil((place - _CONTROL_SHARE).clip(0) / (1 - _CONTROL_SHARE) * _TARGETS).astype(int)
    genes = pd.Categorical.from_codes(codes, [CONTROL, *rna.var_names[:_TARGETS]])
    return anndata.AnnData(rna.X, rna.obs.assign(gene=genes), rna.var)


def treated_and_controls(screen: cellpipes.Cells) -> tuple[cellpipes.Cells, cellpipes.Cells]:
    is_control = screen.obs["gene"] == CONTROL
    return screen.subset(~is_control), screen.subset(is_control)


def cells_per_second(batches: Any, seconds: float, key: str = "index") -> float:
    """Time whole epochs, for at least this long."""
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < seconds:
        count += sum(len(batch[key]) for batch in batches)
    return count / (time.perf_counter() - start)


def _finished(pipe: cellpipes.Batches, output: str) -> cellpipes.Batches:
    if output == "prepared":
        for key, var in pipe.var.items():
            pipe = pipe.normalize(key).log1p(key).select(key, recipes.chosen_genes(len(var)))
    return pipe if output == "sparse" else pipe.densify()


def controls(data: Datasets, scale: Scale) -> dict[str, float]:
    """Cells a second from a cache in memory, alone and with a control each that has the same stages."""
    keep_freed_memory()
    screen = cellpipes.open(as_screen(data.in_memory("rna.h5ad")), obs=BY).cache()
    treated, untreated = treated_and_controls(screen)
    alone, figures = treated.shuffle(seed=0).batch(SETS * SET_SIZE), {}
    pipes = {"alone": alone, "paired": alone.pair(untreated, on="cell_type")}
    for output in PAIRED_OUTPUTS:
        with ExitStack() as stack:
            loaders = {
                way: stack.enter_context(_finished(pipe, output).loader()) for way, pipe in pipes.items()
            }
            speeds: dict[str, list[float]] = {way: [] for way in loaders}
            for _ in range(scale.max_repeats):
                for way, loader in loaders.items():
                    cells_per_second(loader, 0)  # Uses up what it has read early.
                    speeds[way].append(cells_per_second(loader, scale.sample_seconds))
        figures |= {f"{output}, {way}": statistics.median(found) for way, found in speeds.items()}
    return figures


def beside_scipy(rna: anndata.AnnData) -> dict[str, tuple[cellpipes.Batches, Callable[[], Iterator[Any]]]]:
    """Return for each call a pipe over cells in memory, and an epoch of it in numpy and scipy."""
    screen, rng = as_screen(rna[::4].copy()), np.random.default_rng(0)
    n_cells, size = len(screen), SETS * SET_SIZE
    edges = (np.arange(n_cells)[:, None] + rng.choice(n_cells, _EDGES, replace=False)) % n_cells
    graph = scipy.sparse.csr_matrix((np.ones(edges.size), edges.ravel(), np.arange(n_cells + 1) * _EDGES))
    cells, types = cellpipes.open(screen), screen.obs["cell_type"].cat.codes.to_numpy()
    groups = list(screen.obs.groupby(BY, observed=True).indices.values())
    pool = np.flatnonzero(screen.obs["gene"] == CONTROL)  # It is sorted by type.
    pool_sizes = np.bincount(types[pool])
    pool_starts = np.cumsum(pool_sizes) - pool_sizes

    def in_batches(rows: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        return np.split(rows, range(size, len(rows), size))

    def sets() -> Iterator[Any]:
        filled = [np.resize(rng.permutation(rows), len(rows) + -len(rows) % SET_SIZE) for rows in groups]
        for rows in in_batches(rng.permutation(np.concatenate(filled).reshape(-1, SET_SIZE)).ravel()):
            yield screen.X[rows]

    def with_partners(draw: Callable[[Any], Any]) -> Iterator[Any]:
        for rows in in_batches(rng.permutation(n_cells)):
            yield screen.X[rows], screen.X[draw(rows)]

    def control_of(rows: Any) -> Any:
        return pool[pool_starts[types[rows]] + rng.integers(pool_sizes[types[rows]])]

    def neighbors_of(rows: Any) -> Any:
        return rng.permuted(edges[rows], axis=1)[:, :_DRAWN].ravel()

    pipe = cells.shuffle(seed=0).batch(size)
    return {
        "batch_sets": (cells.shuffle(seed=0).batch_sets(SETS, SET_SIZE, by=BY), sets),
        "pair": (pipe.pair(cells.subset(pool), on="cell_type"), partial(with_partners, control_of)),
        "neighbors": (pipe.neighbors(graph, _DRAWN), partial(with_partners, neighbors_of)),
    }
