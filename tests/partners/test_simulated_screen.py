import numpy as np
import pytest

from cellpipes import simulate


def test_knock_downs_lower_their_targets_in_every_line_unless_they_failed():
    data = simulate.screen(3000, n_genes=200, n_targets=4, n_failed=1, n_cell_lines=2, genes_per_cell=80)
    assert (data.X.format, data.X.dtype, data.X.has_canonical_format) == ("csr", np.float32, True)
    control, *working, failed = data.obs["gene"].cat.categories
    is_control = (data.obs["gene"] == control).to_numpy()
    assert control == "non-targeting"
    assert is_control.mean() == pytest.approx(0.2, abs=0.03)
    assert np.diff(data.X.indptr)[is_control].mean() == pytest.approx(80, rel=0.05)
    means = data.to_df().groupby([data.obs["gene"], data.obs["cell_line"]], observed=True).mean()
    for gene in working:
        assert (means.loc[gene, gene] < 0.2 * means.loc[control, gene]).all()
    np.testing.assert_allclose(means.loc[failed, failed], means.loc[control, failed], rtol=0.2)


def test_the_seed_decides_the_screen():
    first, again, other = (simulate.screen(50, seed=seed) for seed in (1, 1, 2))
    assert (first.X != again.X).nnz == 0
    assert first.obs.equals(again.obs)
    assert (first.X != other.X).nnz > 0


@pytest.mark.parametrize("options", [{"n_targets": 501}, {"n_failed": 13}, {"n_plates": 0}])
def test_bad_sizes_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        simulate.screen(**options)
