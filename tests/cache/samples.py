"""Matrices that are hard to pack, and ways to compare batches."""

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
import torch

import cellpipes

ALL_TYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float32",
    "float64",
]


def any_values(dtype, n_rows=12, width=40_000):
    """Counts among random bits and each type's extremes, in rows from empty to crowded, with long gaps."""
    rng = np.random.default_rng(0)
    sizes = np.resize([1500, 0, 1, 37, 300, 2], n_rows)
    rows = [
        np.append(np.sort(rng.choice(3000, size, replace=False))[:-1], width - 1)[:size] for size in sizes
    ]
    if dtype == "bool":
        data = rng.random(sizes.sum()) < 0.8
    else:
        data = np.frombuffer(rng.bytes(sizes.sum() * np.dtype(dtype).itemsize), dtype).copy()
        data[np.isnan(data)] = np.nan if data.dtype.kind == "f" else 0
        is_count = rng.random(len(data)) < 0.7
        data[is_count] = rng.choice([0, 1, 2, 7, 8, 63, 64, 127], is_count.sum())
        limits = np.finfo(dtype) if data.dtype.kind == "f" else np.iinfo(dtype)
        data[10:12] = limits.min, limits.max
        if data.dtype.kind == "f":
            data[12:17] = -0.0, np.inf, -np.inf, np.nan, 3 + 2 * limits.eps
    arrays = data, np.concatenate(rows), np.cumsum([0, *sizes])
    return scipy.sparse.csr_matrix(arrays, shape=(n_rows, width))


def assert_same_bits(found, expected):
    assert (type(found), found.shape, found.dtype) == (type(expected), expected.shape, expected.dtype)
    if isinstance(found, cellpipes.CSR):
        for part in ("indptr", "indices", "data"):
            assert_same_bits(getattr(found, part), getattr(expected, part))
    else:
        assert found.numpy().tobytes() == expected.numpy().tobytes()


def counts(n_cells=400, seed=0, n_genes=500):
    rng = np.random.default_rng(seed)
    values = rng.poisson(0.4, (n_cells, n_genes)).astype(np.float32)
    obs = pd.DataFrame(
        {"donor": pd.Categorical(np.arange(n_cells) % 3)}, index=[f"c{i}" for i in range(n_cells)]
    )
    var = pd.DataFrame({"length": np.arange(n_genes)}, index=[f"g{i}" for i in range(n_genes)])
    return anndata.AnnData(scipy.sparse.csr_matrix(values), obs=obs, var=var)


def dense(cells, key="X"):
    return torch.cat([batch[key] for batch in cells.batch(64).densify()]).numpy()
