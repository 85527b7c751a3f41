import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import cellpipes


@pytest.fixture
def adata():
    """600 cells of 12 donors, half of them ill. A cell's first value is its row number plus one."""
    rng = np.random.default_rng(0)
    values = rng.poisson(0.3, (600, 20)).astype(np.float32)
    values[:, 0] = np.arange(600) + 1
    donor = rng.integers(12, size=600)
    obs = pd.DataFrame(
        {
            "donor": pd.Categorical([f"d{number}" for number in donor]),
            "ill": donor % 2 == 0,
            "cell type": pd.Categorical(rng.choice(["B", "NK", "T"], 600, p=[0.1, 0.2, 0.7])),
            "depth": values[:, 1:].sum(axis=1),
        },
        index=[f"cell{row}" for row in range(600)],
    )
    return anndata.AnnData(scipy.sparse.csr_matrix(values), obs=obs)


@pytest.fixture
def cells(adata):
    return cellpipes.open(adata, obs={"label": "cell type"})
