"""Cells and vocabularies for the tests of tokens."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import cellpipes

GENES = [f"gene{number}" for number in range(300)]
# It lacks every seventh gene, and its order is not that of the columns.
VOCABULARY = {name: 4 + number * 37 % 300 for number, name in enumerate(GENES) if number % 7}
PAD, MASK, CLS, EOS = range(4)

ignore_dropped = pytest.mark.filterwarnings("ignore:The vocabulary lacks")


def counts(n_cells=48, seed=0):
    """Cells from empty to nearly full, with many ties."""
    rng = np.random.default_rng(seed)
    density = rng.permutation(np.linspace(0, 1, n_cells) ** 2)[:, None]
    return (rng.geometric(0.3, (n_cells, 300)) * (rng.random((n_cells, 300)) < density)).astype(np.float32)


def cells_of(values, names=None):
    """Sparse rows in which some zeros are stored too."""
    rows, columns = np.nonzero((values != 0) | (np.random.default_rng(0).random(values.shape) < 0.05))
    matrix = scipy.sparse.csr_matrix((values[rows, columns], (rows, columns)), values.shape)
    var = pd.DataFrame(index=GENES[: values.shape[1]] if names is None else names)
    return cellpipes.open(anndata.AnnData(matrix, var=var))


def joined(pipe, *keys):
    """Return these keys of all batches, as dense arrays."""
    batches = list(pipe)
    dense = lambda value: value.to_dense() if isinstance(value, cellpipes.CSR) else value  # noqa: E731
    arrays = [torch.cat([dense(batch[key]).cpu() for batch in batches]).numpy() for key in keys]
    return arrays if len(keys) > 1 else arrays[0]


def allowed_bins(row, bins=51):
    """The lowest and the highest bin that scGPT's recipe can give each value of a cell."""
    if not row.any():
        return row, row
    edges = np.quantile(row[row != 0].astype(np.float64), np.linspace(0, 1, bins - 1))
    below, up_to = (edges < row[:, None]).sum(axis=1), (edges <= row[:, None]).sum(axis=1)
    return np.minimum(below + 1, up_to) * (row != 0), up_to * (row != 0)
