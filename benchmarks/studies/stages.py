"""CPU time against the plain scipy or numpy for the same work: of each stage, and of a whole tiny batch."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from benchmarks import recipes
from benchmarks.datasets import Datasets
from benchmarks.processes import keep_freed_memory
from benchmarks.scale import Scale
from benchmarks.studies import partners
from benchmarks.studies.timing import drain, median_seconds

_BATCHES = 20


def _cpu_ratio(ours: Callable[[], object], plain: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Return the median CPU seconds of each, over all threads, taken in turn after a pass to warm up."""
    seconds = median_seconds({"ours": ours, "plain": plain}, repeats, time.process_time)
    return seconds["ours"], seconds["plain"]


def _with_data(rows: Any, data: Any) -> Any:
    return scipy.sparse.csr_matrix((data, rows.indices.copy(), rows.indptr.copy()), shape=rows.shape)


def _by_cell(rows: Any, factors: Any) -> Any:
    if isinstance(rows, np.ndarray):
        return rows * factors.reshape(-1, 1)
    return _with_data(rows, rows.data * np.repeat(factors, np.diff(rows.indptr)))


def _normalize(rows: Any) -> Any:
    return _by_cell(rows, 1e4 / np.asarray(rows.sum(axis=1)))


def _values(rows: Any) -> Any:
    return rows if isinstance(rows, np.ndarray) else rows.data


def _log1p_in_place(rows: Any) -> Any:
    np.log1p(_values(rows), out=_values(rows))
    return rows


def _weigh_in_place(rows: Any, weights: Any) -> Any:
    values = _values(rows)
    values *= weights if isinstance(rows, np.ndarray) else weights[rows.indices]
    return rows


def _scale(rows: Any, mean: Any, sd: Any) -> Any:
    values = (rows if isinstance(rows, np.ndarray) else rows.toarray()) - mean
    values /= sd
    return values.clip(-10, 10, out=values)


def _clr(rows: Any) -> Any:
    logs = np.log1p(rows) if isinstance(rows, np.ndarray) else _with_data(rows, np.log1p(rows.data))
    return _log1p_in_place(_by_cell(rows, np.exp(-np.asarray(logs.sum(axis=1)) / rows.shape[1])))


def _downsample(rng: np.random.Generator, rows: Any) -> Any:
    if isinstance(rows, np.ndarray):
        thinned, places = np.zeros_like(rows), np.flatnonzero(rows != 0)
        thinned.put(places, rng.binomial(rows.take(places).astype(np.int64), 0.5))
        return thinned
    thinned = _with_data(rows, rng.binomial(rows.data.astype(np.int64), 0.5).astype(rows.dtype))
    thinned.eliminate_zeros()
    return thinned


def _stages_with_tables(sparse: Any, totals: Any) -> dict[str, tuple[Callable[..., Any], ...]]:
    """Return each stage with its plain way for sparse and for dense rows. Tables are made beforehand."""
    dense = sparse.toarray()
    table = pd.DataFrame({"mean": dense.mean(axis=0), "var": dense.var(axis=0, ddof=1)})
    logged = pd.DataFrame({"mean": np.log1p(dense).mean(axis=0)})
    mean, sd = table["mean"].to_numpy(), np.sqrt(table["var"].replace(0, 1).to_numpy())
    idf = 1 / np.where(mean, mean, np.inf)
    log_idf, centres = np.log1p(idf), np.exp(-logged["mean"].to_numpy())
    ways = {
        "normalize with totals": (
            lambda pipe: pipe.normalize("X", totals="total"),
            lambda x: _by_cell(x, 1e4 / totals),
        ),
        "scale": (lambda pipe: pipe.scale("X", table, max_value=10), lambda x: _scale(x, mean, sd)),
        "tfidf": (
            lambda pipe: pipe.tfidf("X", table),
            lambda x: _weigh_in_place(_log1p_in_place(_normalize(x)), log_idf),
        ),
        "tfidf as Signac": (
            lambda pipe: pipe.tfidf("X", table, method="signac"),
            lambda x: _log1p_in_place(_weigh_in_place(_normalize(x), idf)),
        ),
        "clr by cell": (lambda pipe: pipe.clr("X"), _clr),
        "clr by feature": (
            lambda pipe: pipe.clr("X", logged),
            lambda x: _log1p_in_place(
                x * centres if isinstance(x, np.ndarray) else _with_data(x, x.data * centres[x.indices])
            ),
        ),
    }
    return {name: (add_stage, plain, plain) for name, (add_stage, plain) in ways.items()}


def each_stage(data: Datasets, scale: Scale) -> dict[str, float]:
    """How many times as fast each stage is alone, on a batch of 256 RNA cells that is already in memory."""
    keep_freed_memory()
    sparse = data.in_memory("rna.h5ad").X[:256]
    genes = recipes.chosen_genes(sparse.shape[1])
    totals = np.asarray(sparse.sum(axis=1)).ravel()
    thin = partial(_downsample, np.random.default_rng(0))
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
        "downsample": (lambda pipe: pipe.downsample("X", 0.5), thin, thin),
        **_stages_with_tables(sparse, totals),
    }
    figures = {}
    for name, (add_stage, *plain_ways) in stages.items():
        for form, rows, plain in zip(
            ("sparse", "dense"), (sparse, sparse.toarray()), plain_ways, strict=True
        ):
            if plain is not None:
                batches = [
                    {"X": cellpipes.CSR(rows) if form == "sparse" else rows, "total": totals}
                ] * _BATCHES
                with add_stage(cellpipes.Batches(IterableWrapper(batches, deepcopy=False))).loader(
                    threads=1
                ) as loader:
                    ours, theirs = _cpu_ratio(
                        partial(drain, loader),
                        lambda p=plain, r=rows: drain(map(p, [r] * _BATCHES)),
                        scale.max_repeats,
                    )
                figures[f"{name}, {form}"] = theirs / ours
    for name, (pipe, epoch) in partners.beside_scipy(data.in_memory("rna.h5ad")).items():
        with pipe.loader(threads=1) as loader:
            ours, theirs = _cpu_ratio(partial(drain, loader), lambda e=epoch: drain(e()), scale.max_repeats)
        figures[f"{name}, sparse"] = theirs / ours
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
            partial(drain, loader),
            lambda: drain(matrix[rows].toarray() for rows in batches),
            scale.max_repeats,
        )
    return {"seconds": ours / len(batches), "scipy_seconds": plain / len(batches)}
