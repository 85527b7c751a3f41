"""CPU time against the plain scipy or numpy for the same work: of each stage, and of a whole tiny batch."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anndata
import numpy as np
import scipy.sparse
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from benchmarks import recipes
from benchmarks.datasets import Datasets
from benchmarks.processes import keep_freed_memory
from benchmarks.scale import Scale

_BATCHES = 20


def _cpu_ratio(ours: Callable[[], object], plain: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Return the median CPU seconds of each, over all threads, taken in turn after a pass to warm up."""
    seconds: tuple[list[float], list[float]] = [], []
    for _ in range(repeats + 1):
        for action, taken in zip((ours, plain), seconds, strict=True):
            start = time.process_time()
            action()
            taken.append(time.process_time() - start)
    return statistics.median(seconds[0][1:]), statistics.median(seconds[1][1:])


def _drain(batches: Any) -> None:
    for _ in batches:
        pass


def _with_data(rows: Any, data: Any) -> Any:
    return scipy.sparse.csr_matrix((data, rows.indices.copy(), rows.indptr.copy()), shape=rows.shape)


def _normalize(rows: Any) -> Any:
    factors = 1e4 / np.asarray(rows.sum(axis=1))
    if isinstance(rows, np.ndarray):
        return rows * factors[:, None]
    return _with_data(rows, rows.data * np.repeat(factors, np.diff(rows.indptr)))


def each_stage(data: Datasets, scale: Scale) -> dict[str, float]:
    """How many times as fast each stage is alone, on a batch of 256 RNA cells that is already in memory."""
    keep_freed_memory()
    sparse = data.in_memory("rna.h5ad").X[:256]
    genes = recipes.chosen_genes(sparse.shape[1])
    stages = {
        "normalize": (lambda pipe: pipe.normalize("X"), _normalize, _normalize),
        "log1p": (lambda pipe: pipe.log1p("X"), lambda x: _with_data(x, np.log1p(x.data)), np.log1p),
        "binarize": (
            lambda pipe: pipe.binarize("X"),
            lambda x: _with_data(x, (x.data != 0).astype(x.dtype)),
            lambda x: (x != 0).astype(x.dtype),
        ),
        "select": (
            lambda pipe: pipe.select("X", genes),
            lambda x: x[:, genes],
            lambda x: x.take(genes, axis=1),
        ),
        "densify": (lambda pipe: pipe.densify("X"), lambda x: x.toarray(), None),
        "tokenize": (
            lambda pipe: pipe.tokenize("X", recipes.TOKENS, scale=recipes.gene_scale(sparse.shape[1])),
            lambda x: recipes.tokenize(x, np.arange(x.shape[0])),
            None,
        ),
    }
    figures = {}
    for name, (add_stage, *plain_ways) in stages.items():
        for form, rows, plain in zip(
            ("sparse", "dense"), (sparse, sparse.toarray()), plain_ways, strict=True
        ):
            if plain is not None:
                batches = [{"X": cellpipes.CSR(rows) if form == "sparse" else rows}] * _BATCHES
                with add_stage(cellpipes.Batches(IterableWrapper(batches, deepcopy=False))).loader(
                    threads=1
                ) as loader:
                    ours, theirs = _cpu_ratio(
                        partial(_drain, loader),
                        lambda p=plain, r=rows: _drain(map(p, [r] * _BATCHES)),
                        scale.max_repeats,
                    )
                figures[f"{name}, {form}"] = theirs / ours
    return figures


def python_cost(data: Datasets, scale: Scale) -> dict[str, float]:
    """CPU seconds for a batch of 64 from a tiny matrix: through six stages, and as `X[rows].toarray()`."""
    keep_freed_memory()
    rng = np.random.default_rng(0)
    matrix = scipy.sparse.csr_matrix(rng.poisson(0.2, (64_000, 32)).astype(np.float32))
    cells = cellpipes.open(
        anndata.AnnData(matrix, obs={"label": rng.integers(10, size=64_000)}), obs=["label"]
    )
    pipe = (
        cells.shuffle(seed=0).batch(64).normalize("X").log1p("X").select("X", np.arange(16)).densify().pin()
    )
    batches = np.split(rng.permutation(64_000), 1000)
    with pipe.loader() as loader:
        ours, plain = _cpu_ratio(
            partial(_drain, loader),
            lambda: _drain(matrix[rows].toarray() for rows in batches),
            scale.max_repeats,
        )
    return {"seconds": ours / len(batches), "scipy_seconds": plain / len(batches)}
