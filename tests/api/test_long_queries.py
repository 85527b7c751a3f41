"""Queries on more cells than are evaluated at a time."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import cellpipes

N_CELLS = 270_000


@pytest.fixture(scope="module")
def adata():
    rows = np.arange(N_CELLS)
    drug = np.array(["a", "b", None, "c"], object)[rows % 3 + (rows >= 265_000)]
    obs = pd.DataFrame({"drug": drug, "n": rows, "m": rows[::-1] * 2, "a b": pd.Categorical(drug)})
    return anndata.AnnData(scipy.sparse.csr_matrix((N_CELLS, 1)), obs.set_axis(rows.astype(str)))


@pytest.mark.parametrize(
    "query",
    [
        "drug == 'c'",
        "drug not in @labels and 5 < n <= m or `a b` == 'c'",
        "~(drug != @label) | (n in [0, 269999])",
        "n > n.mean()",
        "n in m",
        "n == @numbers",
    ],
)
def test_a_long_table_is_queried_as_pandas_does_it(adata, query):
    labels, label, numbers = ["a"], "b", np.arange(N_CELLS) // 2 * 2  # noqa: F841
    chosen = cellpipes.open(adata, obs="n").subset(query)
    expected = adata.obs.query(query, engine="python")["n"]
    assert len(expected) == len(chosen) > 0
    np.testing.assert_array_equal(next(iter(chosen.batch(N_CELLS)))["n"], expected)
