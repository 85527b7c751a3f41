"""A model reads the obs columns that it uses, and no others."""

import pytest

import cellpipes
from cellpipes.simulate import multiome

pytest.importorskip("scvi")
from cellpipes.scvi import SCVI


@pytest.fixture
def cells():
    return cellpipes.open(multiome(60, n_genes=20, n_peaks=10, n_donors=3)["rna"])


def test_the_whole_of_obs_is_never_read(cells, monkeypatch):
    expected = multiome(60, n_genes=20, n_peaks=10, n_donors=3).obs["donor"].cat.codes[10:]
    monkeypatch.setattr(cellpipes.Cells, "obs", property(lambda _: pytest.fail("All of obs was read.")))
    (batch,) = SCVI(cells, batch_key="donor").batches(cells.subset(slice(10, None)))
    assert batch["batch"].ravel().tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore:.*obs:UserWarning")
def test_a_column_that_was_written_into_obs_is_found(cells):
    cells.obs["site"] = ["a", "b"] * 30
    (batch,) = SCVI(cells, batch_key="site").batches()
    assert batch["batch"].ravel().tolist() == [0, 1] * 30


def test_an_edit_of_obs_is_named_as_the_cause(cells):
    cells.obs["donor"] = "one"
    with pytest.raises(ValueError, match=r"cells\.obs was edited in \['donor'\]"):
        SCVI(cells, batch_key="donor")
