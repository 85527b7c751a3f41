import anndata
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import torch

import cellpipes
from tests.partners.samples import dense, start

COUNTS = np.array([0, 1, 2, 7, 32, 33, 500])


def copies(n_cells, dtype=np.float32):
    return cellpipes.open(
        anndata.AnnData(scipy.sparse.csr_matrix(np.tile(COUNTS, (n_cells, 1)).astype(dtype)))
    )


def values(batches, key="X"):
    return np.vstack([dense(batch[key]) for batch in batches])


def test_what_is_left_of_each_count_is_binomial_and_independent():
    batches = list(copies(4000).batch(500).downsample("X", 0.3, out="a").downsample("X", 0.3, out="b"))
    assert (values(batches) == COUNTS).all()
    assert all((batch["a"].data > 0).all() for batch in batches)
    first, second = values(batches, "a"), values(batches, "b")
    for count, left in zip(COUNTS, first.T, strict=True):
        possible = np.arange(count + 1)
        found = (left[:, None] <= possible).mean(axis=0)
        assert np.abs(found - scipy.stats.binom.cdf(possible, count, 0.3)).max() < 0.03
    series = np.hstack(
        [first[:, 1:], second[:, 1:], np.roll(first[:, 1:], 1, 0), np.roll(first[:, 1:], 500, 0)]
    )
    assert np.abs(np.corrcoef(series.T) - np.eye(24)).max() < 0.07


def test_a_depth_is_met_on_average_and_shallower_cells_are_left_alone():
    counts = np.tile([COUNTS, COUNTS // 10, 0 * COUNTS], (500, 1))
    left = values(cellpipes.open(anndata.AnnData(counts)).batch(256).downsample("X", depth=100))
    assert abs(left[::3].sum(axis=1).mean() - 100) < 1.5
    assert np.array_equal(left[1::3], counts[1::3])
    assert not left[2::3].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_sparse_and_dense_counts_give_the_same_draws_in_their_own_type(device, dtype):
    pipe = copies(20, np.int32).shuffle(0).batch(8)
    expected, found = (
        list(pipe.downsample("X", 0.5)),
        list(pipe.to(device).densify(dtype=dtype).downsample("X", 0.5)),
    )
    assert (expected[0]["X"].dtype, found[0]["X"].dtype) == (torch.int32, dtype)
    assert found[0]["X"].device.type == device
    assert np.array_equal(values(found), values(expected))


def test_draws_follow_from_the_seed_the_epoch_and_the_batch():
    pipe = copies(40).shuffle(0).batch(8)
    thinned = pipe.downsample("X", 0.5)
    with thinned.loader() as loader:
        first, second = values(loader), values(loader)
    assert not np.array_equal(first, second)
    state = start(thinned, 2)[1]
    assert np.array_equal(values(start(thinned, None, state, workers=2)[0]), first[16:])
    with pytest.raises(ValueError, match="other data or options"):
        start(pipe.downsample("X", 0.4), 1, state)


@pytest.mark.parametrize("value", [0.5, -1, np.nan, np.inf])
def test_only_counts_are_thinned(value):
    cells = cellpipes.open(anndata.AnnData(np.array([[1, value]], np.float32)))
    with pytest.raises(ValueError, match="needs raw counts"):
        list(cells.batch().downsample("X", 0.5))


def test_mistakes_are_named():
    pipe = copies(1).batch()
    with pytest.raises(ValueError, match="write depth="):
        pipe.downsample("X", 5000)
    with pytest.raises(ValueError, match="depth must be a positive"):
        pipe.downsample("X", depth=0)
    with pytest.raises(TypeError, match="either a share"):
        pipe.downsample("X")
