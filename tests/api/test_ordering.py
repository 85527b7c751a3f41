import itertools

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import torch

import cellpipes


def epoch_of(pipe):
    return [batch["index"].tolist() for batch in pipe]


def test_torch_manual_seed_governs_an_unseeded_shuffle(cells):
    orders = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        orders.append(epoch_of(cells.shuffle().batch(100)))
    assert orders[0] == orders[1] != orders[2]


def test_branches_count_their_own_epochs(cells):
    trunk = cells.shuffle(seed=0).batch(100)
    first, second = epoch_of(trunk), epoch_of(trunk)
    assert first != second
    pairs = list(zip(trunk.densify(), trunk.log1p("X"), strict=True))
    assert [a["index"].tolist() for a, _ in pairs] == [b["index"].tolist() for _, b in pairs] == first


def test_sample_follows_weights(cells):
    drawn = np.concatenate(
        epoch_of(cells.subset([7, 8, 9]).sample(8000, weights=[1, 0, 3], seed=0).batch(500))
    )
    assert set(drawn) == {7, 9}
    assert (drawn == 9).mean() == pytest.approx(0.75, abs=0.02)
    assert (drawn[:500] == 9).mean() == pytest.approx(0.75, abs=0.08)


def test_balance_evens_out_classes_and_draws_anew_each_epoch(cells):
    pipe = cells.sample(9000, balance="cell type", weights=cells.obs["ill"], seed=0).batch(9000)
    [batch], [again] = pipe, pipe
    np.testing.assert_allclose(np.bincount(batch["label"]) / 9000, 1 / 3, atol=0.02)
    assert cells.obs["ill"].iloc[batch["index"].numpy()].all()
    assert not torch.equal(batch["index"], again["index"])


@pytest.mark.parametrize("weights", [np.zeros(600), np.full(600, -1), np.full(600, np.nan)])
def test_bad_weights(cells, weights):
    with pytest.raises(ValueError, match="weights must be"):
        cells.sample(weights=weights)


def test_batches_by_group_are_pure_and_interleaved(cells, adata):
    donors = [
        set(adata.obs["donor"].iloc[rows]) for rows in epoch_of(cells.shuffle(seed=0).batch(8, by="donor"))
    ]
    assert all(len(donor) == 1 for donor in donors)
    assert sum(a != b for a, b in itertools.pairwise(donors)) > len(donors) / 2


def test_min_size_leaves_no_batch_of_one(cells):
    assert [len(rows) for rows in epoch_of(cells.subset(slice(129)).batch(128, min_size=2))] == [65, 64]
    with pytest.raises(ValueError, match="drop_last=True"):
        epoch_of(cells.subset([0]).batch(128, min_size=2))


@pytest.mark.parametrize(("n_cells", "n_samples"), [(3000, 10), (60_000, 10), (60_000, 200)])
def test_default_shuffle_of_a_sorted_compressed_file_is_nearly_uniform(tmp_path, n_cells, n_samples):
    rng = np.random.default_rng(0)
    samples = np.sort(rng.choice(n_samples, n_cells, p=rng.dirichlet(np.full(n_samples, 3))))
    values = scipy.sparse.csr_matrix(np.arange(1, n_cells + 1, dtype=np.float32)[:, None])
    obs = pd.DataFrame({"sample": pd.Categorical(samples)}, index=np.arange(n_cells).astype(str))
    anndata.AnnData(values, obs=obs).write_h5ad(tmp_path / "sorted.h5ad", compression="gzip")
    pipe = cellpipes.open(tmp_path / "sorted.h5ad").shuffle(seed=0).batch(256, drop_last=True).densify()
    assert "block=1," not in repr(pipe)

    def entropy(batches):
        return np.mean([scipy.stats.entropy(np.bincount(samples[rows])) for rows in batches])

    uniform = entropy([rng.choice(n_cells, 256, replace=False) for _ in range(200)])
    for world_size in (1, 4):
        for rank in range(world_size):
            with pipe.loader(rank=rank, world_size=world_size) as loader:
                batches, second = list(loader), epoch_of(loader)
            assert all(torch.equal(batch["X"][:, 0].long(), batch["index"] + 1) for batch in batches)
            first = epoch_of(batches)
            assert entropy(first) >= 0.98 * uniform
            assert max(len(set(first[0]) & set(rows)) for rows in second) < 128
