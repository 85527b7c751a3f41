"""Small simulated counts, and what numpy and scanpy make of them."""

import warnings

import anndata
import numpy as np
import pandas as pd
import scanpy
import scipy.sparse


def counts(n_cells=240, n_genes=400, seed=0):
    """Overdispersed counts, with genes named "MT-0" to "MT-4", "RPS5", "RPL6" and then "g7" onwards."""
    random = np.random.default_rng(seed)
    rates = random.lognormal(0, 1.3, n_genes) * random.lognormal(0, 0.3, (n_cells, 1))
    shapes = random.uniform(0.3, 6, n_genes)
    values = random.poisson(rates * random.gamma(shapes, 1 / shapes, rates.shape)).astype(np.float32)
    names = [*(f"MT-{i}" for i in range(5)), "RPS5", "RPL6", *(f"g{i}" for i in range(7, n_genes))]
    obs = pd.DataFrame(
        {"donor": pd.Categorical(random.choice(["b", "a", "c"], n_cells)), "day": np.arange(n_cells) % 2},
        index=[f"cell{i}" for i in range(n_cells)],
    )
    return anndata.AnnData(scipy.sparse.csr_matrix(values), obs, pd.DataFrame(index=names[:n_genes]))


def dense(matrix):
    return np.asarray(matrix.toarray() if scipy.sparse.issparse(matrix) else matrix, np.float64)


def with_gaps(parts, names):
    """The parts' values, stacked over these features, with NaN for those that a part lacks."""
    return np.vstack(
        [pd.DataFrame(dense(part.X), columns=part.var_names).reindex(columns=names) for part in parts]
    )


def assert_statistics(table, values, rtol=1e-12):
    """Compare with numpy's figures for `values`, in which NaN stands for a value that was not measured."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        mean, var = np.nanmean(values, axis=0), np.nanvar(values, axis=0, ddof=1)
    assert list(table) == ["mean", "var", "n_cells", "total"]
    np.testing.assert_allclose(table["mean"], mean, rtol)
    np.testing.assert_allclose(table["var"], var, rtol)
    np.testing.assert_allclose(table["total"], np.nansum(values, axis=0), rtol)
    np.testing.assert_array_equal(table["n_cells"], np.count_nonzero(np.nan_to_num(values), axis=0))
    assert table["n_cells"].dtype == np.int64


def assert_as_scanpy(table, data, **masks):
    data = anndata.AnnData(dense(data.X), data.obs[[]], pd.DataFrame(masks, data.var_names))
    expected = scanpy.pp.calculate_qc_metrics(data, qc_vars=list(masks), percent_top=None, log1p=False)[0]
    pd.testing.assert_frame_equal(
        table, expected, check_dtype=False, check_names=False, check_index_type=False, rtol=1e-12
    )


def by_scanpy(data, n, flavor, batch=None):
    data = anndata.AnnData(scipy.sparse.csr_matrix(data.X, dtype=np.float64), data.obs.copy(), data.var[[]])
    if flavor != "seurat_v3":
        scanpy.pp.normalize_total(data, target_sum=1e4)
        scanpy.pp.log1p(data)
    scanpy.pp.highly_variable_genes(data, n_top_genes=n, flavor=flavor, batch_key=batch)
    table = data.var.rename(columns={"variances_norm": "score", "dispersions_norm": "score"})
    return _merged(table, data, n, batch) if flavor == "seurat_v3" and batch else table


def _merged(batched, data, n, batch):
    """Merge scanpy's calls on each batch, as its batched call does.

    The newest scanpy rounds that call's moments otherwise, which the loess magnifies to 0.5% of a score.
    """
    groups = data.obs.groupby(batch, observed=True).indices.values()
    parts = [by_scanpy(data[rows], n, "seurat_v3") for rows in groups]
    ranks = pd.concat([part["highly_variable_rank"] for part in parts], axis=1)
    order = pd.DataFrame({"rank": ranks.median(axis=1), "lacking": ranks.isna().sum(axis=1)})
    is_chosen = batched.index.isin(order.sort_values(["rank", "lacking"]).index[:n])
    assert batched["highly_variable"][is_chosen].mean() >= 0.95
    return batched.assign(highly_variable=is_chosen, score=np.mean([part["score"] for part in parts], axis=0))


def chosen(table):
    return table.index[table["highly_variable"]]
