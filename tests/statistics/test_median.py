import numpy as np
import pytest
import scanpy
import scipy.sparse
import torch

import cellpipes
from tests.statistics.samples import dense


def values_of(pipe, key="X"):
    return torch.cat([batch[key] for batch in pipe.densify()]).numpy()


def test_as_scanpy_without_empty_cells_and_at_its_place_in_the_pipe(data):
    values = dense(data.X).astype(np.float32) * (np.arange(240) % 3 > 0)[:, None]
    data.X = scipy.sparse.csr_matrix(values)
    found = values_of(cellpipes.open(data).batch(50).select("X", range(100)).normalize("X", None))
    # Dense, because scanpy 1.11 counts the empty cells of a sparse matrix, unlike its other releases.
    expected = data[:, :100].copy()
    expected.X = values[:, :100].copy()
    with pytest.warns(UserWarning, match="Some cells have zero counts"):
        scanpy.pp.normalize_total(expected)
    np.testing.assert_allclose(found, expected.X, rtol=1e-5)


def test_of_a_column_of_totals_over_the_cells_that_have_the_matrix(paired):
    totals = np.arange(1.0, 241)
    pipe = cellpipes.open(paired).assign(total=totals).batch(50).normalize("rna", None, totals="total")
    expected = dense(paired["rna"].X) / totals[40:, None] * np.median(totals[40:])
    np.testing.assert_allclose(values_of(pipe, "rna")[40:], expected, rtol=1e-5)


def test_the_number_is_shown_and_a_checkpoint_must_match_it(data):
    pipe, median = cellpipes.open(data).shuffle(seed=0).batch(50), np.median(dense(data.X).sum(axis=1))
    assert f"target_sum={median:g}" in repr(pipe.normalize("X", None))
    with pipe.normalize("X", None).loader() as loader:
        state = loader.state_dict()
    with pipe.normalize("X", median).loader() as loader:
        loader.load_state_dict(state)
    with pipe.normalize("X").loader() as loader, pytest.raises(ValueError, match=f"{median}. in the state"):
        loader.load_state_dict(state)


def test_empty_cells_alone_have_no_median(data):
    data.X.data[:] = 0
    with pytest.raises(ValueError, match="No cell has a positive total in 'X'"):
        cellpipes.open(data).batch().normalize("X", None)
