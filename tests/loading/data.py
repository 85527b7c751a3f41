"""Small data whose right batches are known, and ways to look at an epoch."""

import traceback

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import cellpipes


def slow(*values):
    """Return a case that only the full test run includes."""
    return pytest.param(*values, marks=pytest.mark.slow)


def counts(n_cells, n_genes=40, density=0.3, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 1000, (n_cells, n_genes)) * (rng.random((n_cells, n_genes)) < density)
    return anndata.AnnData(
        scipy.sparse.csr_matrix(values.astype(np.float32)),
        obs=pd.DataFrame(
            {"donor": pd.Categorical(np.arange(n_cells) % 3)},
            index=pd.Index([f"cell{i}" for i in range(n_cells)], dtype=object),
        ),
        var=pd.DataFrame(index=pd.Index([f"gene{i}" for i in range(n_genes)], dtype=object)),
    )


def wide_counts():
    """Batches of 32 of these cells are large enough for the buffer pools and for shared memory."""
    return counts(1500, 2000, 0.3)


def numbers(n_cells):
    """Cells whose batches are their row numbers."""
    return cellpipes.indexed(np.arange(n_cells))


def rows_of(batch):
    return (batch["index"] if isinstance(batch, dict) else batch).tolist()


def order(batches):
    return [rows_of(batch) for batch in batches]


def assert_refused(loader, message):
    """Iterate a torch loader that must raise, and free it at once.

    Left to the garbage collector, it would wait five seconds for each worker, in whichever test runs then.
    """
    with pytest.raises(ValueError, match=message) as raised:
        list(loader)
    traceback.clear_frames(raised.tb)


def flat(batches):
    return [row for batch in batches for row in batch]


def epochs(pipe, count=2, **options):
    with pipe.loader(**options) as loader:
        return [order(loader) for _ in range(count)]


def assert_right(batch, data):
    matrix = batch["X"]
    found = matrix.numpy() if isinstance(matrix, torch.Tensor) else matrix.to_scipy().toarray()
    expected = data.X[batch["index"].numpy()]
    assert np.array_equal(found, expected.toarray() if scipy.sparse.issparse(expected) else expected)


def right_epoch(batches, data):
    """Check each batch's values and that each cell comes once, and give the order."""
    seen = []
    for batch in batches:
        assert_right(batch, data)
        seen.append(rows_of(batch))
    assert sorted(flat(seen)) == list(range(data.n_obs))
    return seen
