import numpy as np
import pytest
import scipy.stats
import torch

import cellpipes
from tests.stages.token_data import allowed_bins, cells_of, counts, joined


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(("kind", "bins"), [("counts", 51), ("counts", 3), ("signed", 51), ("signed", 65)])
def test_bins_follow_the_quantiles_of_each_cell(device, dense, kind, bins):
    # Cells of every length: at some, an edge falls on a value but for rounding.
    values = (
        counts(301) if kind == "counts" else np.tril(np.random.default_rng(0).normal(size=(301, 300)), -1)
    )
    values = values.astype(np.float32)
    pipe = cells_of(values).batch(128).to(device)
    pipe = (pipe.densify() if dense else pipe).bin("X", bins, out="bins")
    assert isinstance(next(iter(pipe))["bins"], torch.Tensor if dense else cellpipes.CSR)
    kept, found = joined(pipe, "X", "bins")
    np.testing.assert_array_equal(kept, values)
    lowest, highest = np.stack([allowed_bins(row, bins) for row in values], axis=1)
    assert ((lowest <= found) & (found <= highest) & (found % 1 == 0)).all()


def test_whole_numbers_get_the_very_bins_that_fractions_do():
    values = counts(60)
    # Small counts are tallied and all else is sorted, cell by cell. Dividing by 64 rounds nothing.
    values[::2, 5] = np.resize([2047, 2048, 1e9, -1, 0.5, np.nan], 30)
    whole, fractions = (joined(cells_of(each).batch(16).bin("X"), "X") for each in (values, values / 64))
    np.testing.assert_array_equal(whole, fractions)
    assert np.nanmax(whole) == 50


def test_equal_values_spread_evenly_over_their_bins(device):
    values = np.tile(np.array([1, 1, 1, 1, 2, 2, 3, 10, 0], "f4"), (1000, 1))
    found = joined(cells_of(values).batch(250).to(device).bin("X"), "X").astype(int)
    assert (found[:, 6:] == [43, 50, 0]).all()
    for equal, expected in ((found[:, :4], range(1, 23)), (found[:, 4:6], range(29, 37))):
        bins, seen = np.unique(equal, return_counts=True)
        assert bins.tolist() == list(expected)
        assert scipy.stats.chisquare(seen).pvalue > 1e-3
    assert scipy.stats.binomtest((found[:, 4] == found[:, 5]).sum(), 1000, 1 / 8).pvalue > 1e-3


def test_a_cell_with_one_gene_gets_any_bin(device):
    found = joined(cells_of(np.full((1000, 1), 7, "f4")).batch(500).to(device).bin("X"), "X")
    assert np.unique(found).tolist() == list(range(1, 51))


def test_nan_stays_and_infinities_take_the_outer_bins(device):
    values = np.array([[np.inf, np.nan, 2, -np.inf, 0, 3]], "f4")
    found = joined(cells_of(values).batch().to(device).bin("X", 5), "X")
    np.testing.assert_array_equal(found, [[4, np.nan, 2, 1, 0, 3]])


def test_later_stages_and_statistics_see_the_bins():
    pipe = cells_of(np.tile(np.array([900, 5, 70], "u2"), (10, 1))).batch(4).bin("X", 4)
    assert "sparse float32" in repr(pipe)
    assert next(iter(pipe))["X"].dtype == torch.float32
    assert joined(pipe.select("X", ["gene2", "gene0"]).densify(), "X").tolist() == [[2, 3]] * 10
    assert pipe.statistics("X")["mean"].tolist() == [3, 1, 2]


@pytest.mark.parametrize("bins", [2, 7.5, "Y", 1 << 30])
def test_bad_numbers_of_bins(bins):
    with pytest.raises(ValueError, match="bins must be an integer from 3"):
        cells_of(counts()).batch().bin("X", bins)
