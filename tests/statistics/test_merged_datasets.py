"""A format's `measured`: one source whose cells come from datasets that measured different features."""

from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cellpipes
from cellpipes import formats
from cellpipes._formats import registry

TABLE = np.array([[1, 1, 1, 0], [0, 1, 1, 1], [1, 1, 0, 0]], bool)
ROWS = np.array([2, 2, 0, 1, 1, 1, 0, 0, 2, 0, 1, 2])
VALUES = np.random.default_rng(0).poisson(2, (12, 4)).astype(np.float32) * TABLE[ROWS]
KNOWN = np.where(TABLE[ROWS], VALUES, np.nan)
OBS = pd.DataFrame(index=[f"c{i}" for i in range(12)])
MERGED = formats.Modality(
    OBS, pd.DataFrame(index=list("abcd")), {"X": sp.csr_array(VALUES)}, lambda: (TABLE, ROWS)
)


@pytest.fixture(autouse=True)
def _modalities_open(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    formats.register("as it is", lambda source: source if isinstance(source, formats.Modality) else None)


def test_statistics_and_scaling_leave_out_what_was_not_measured():
    cells = cellpipes.open(MERGED)
    table = cells.batch(5).statistics("X")
    mean, var = np.nanmean(KNOWN, 0), np.nanvar(KNOWN, 0, ddof=1)
    np.testing.assert_allclose(table[["mean", "var"]].T, [mean, var], rtol=1e-6)
    (batch,) = cells.batch(12).scale("X", table)
    np.testing.assert_allclose(batch["X"], np.nan_to_num((KNOWN - mean) / np.sqrt(var)), atol=1e-5)


def test_it_follows_a_stack_a_subset_and_a_selection():
    other = ad.AnnData(np.ones((2, 2), np.float32), var=pd.DataFrame(index=list("ea")))
    known = np.full((16, 5), np.nan)  # Over e, a, b, c and d.
    known[:2, :2], known[2:14, 1:], known[14:, :2] = 1, KNOWN, 1
    cells = cellpipes.open([other, MERGED, other], join="outer")
    assert cells.measured_row["X"].tolist() == [0, 0, *(ROWS + 1), 4, 4]
    some, known = cells.subset(np.arange(15, 0, -1)).select("X", ["d", "a"]), known[:0:-1, [4, 1]]
    np.testing.assert_array_equal(some.measured["X"][some.measured_row["X"]], ~np.isnan(known))
    np.testing.assert_allclose(some.batch(4).statistics("X")["mean"], np.nanmean(known, 0), rtol=1e-6)


def test_it_follows_the_pairing_of_modalities():
    first = ad.AnnData(np.ones((13, 1), np.float32), pd.DataFrame(index=["new", *OBS.index[::-1]]))
    cells = cellpipes.open({"first": first, "rna": MERGED})
    assert cells.measured_row["rna"][1:].tolist() == ROWS[::-1].tolist()
    np.testing.assert_allclose(cells.batch(4).statistics("rna")["mean"], np.nanmean(KNOWN, 0), rtol=1e-6)


@pytest.mark.parametrize("answer", [(TABLE[:, :3], ROWS), (TABLE, ROWS[1:]), (TABLE, ROWS + 1)])
def test_a_mask_that_does_not_fit_is_refused(answer):
    with pytest.raises(ValueError, match="mask of datasets by its 4 features"):
        cellpipes.open(replace(MERGED, measured=lambda: answer)).measured["X"]
