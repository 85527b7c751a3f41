"""A small simulated screen with a graph, and ways to look at its batches."""

import json

import numpy as np
import pandas as pd
import scipy.sparse
import torch

import cellpipes
from tests.loading.data import counts

COLUMNS = ["line", "gene", "plate", "total"]
# Part of the warning for partners in compressed files.
SLOW = "scattered rows are slow to read"


def make_screen(n_cells=240, seed=0):
    rng, data = np.random.default_rng(seed), counts(n_cells, 30, seed=seed)
    genes = rng.choice(["control", "a", "b", "c"], n_cells, p=[0.3, 0.4, 0.25, 0.05])
    data.obs["gene"] = pd.Categorical(genes)
    data.obs["line"] = pd.Categorical(rng.choice(["x", "y", "z"], n_cells))
    data.obs["plate"] = rng.integers(2, size=n_cells)
    data.obs["total"] = np.ravel(data.X.sum(axis=1)) + 100
    data.obsm["embedding"] = rng.normal(size=(n_cells, 4)).astype(np.float32)
    # Cells have from no neighbour to about ten.
    is_edge = rng.random((n_cells, n_cells)) < rng.integers(0, 9, (n_cells, 1)) / n_cells
    data.obsp["graph"] = scipy.sparse.csr_matrix(is_edge * (1 + rng.random(is_edge.shape)))
    return data


def treated_and_controls(data, **options):
    cells = cellpipes.open(data, obs=COLUMNS, **options)
    return cells.subset("gene != 'control'"), cells.subset("gene == 'control'")


def dense(matrix):
    if isinstance(matrix, cellpipes.CSR):
        matrix = matrix.to_dense()
    return matrix.cpu().numpy() if isinstance(matrix, torch.Tensor) else matrix.toarray()


def rows_of(values, index):
    """Return these rows, with zeros at -1."""
    index = index.cpu().numpy()
    values = values.toarray() if scipy.sparse.issparse(values) else np.asarray(values)
    return np.where((index >= 0)[:, None], values[index], 0)


def lists(batches, *keys):
    return [[batch[key].tolist() for key in keys] for batch in batches]


def joined(batches, *keys):
    batches = list(batches)
    return [np.concatenate([batch[key].cpu().numpy() for batch in batches]) for key in keys]


def start(pipe, steps, state=None, **options):
    """Return a loader's next batches, all if `steps` is None, and its state after them as JSON has it."""
    with pipe.loader(**options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        batches = iter(loader)
        taken = list(batches) if steps is None else [next(batches) for _ in range(steps)]
        return taken, json.loads(json.dumps(loader.state_dict()))
