"""`project` on a device. tests/statistics/test_pca.py compares the host's scores with scanpy's and muon's."""

import anndata
import numpy as np
import pytest
import torch

import cellpipes
from tests.statistics.samples import counts, with_gaps

_BUILDS = {
    "sparse": lambda pipe, table: pipe,
    "dense": lambda pipe, table: pipe.densify(),
    "scaled": lambda pipe, table: pipe.scale("rna", table, max_value=1),
    "scaled and dense": lambda pipe, table: pipe.scale("rna", table, max_value=1).densify(),
    "mapped": lambda pipe, table: pipe.map(dict),
}


def check_scores(device, form):
    parts = [counts(20, 40, seed=1)[:, :35].copy(), counts(17, 40, seed=2)[:, :4:-1].copy()]
    sources = [{"rna": parts[0]}, {"adt": counts(6, 5)}, {"rna": parts[1]}]
    cells = cellpipes.open(sources, join="outer")
    table, genes = cells.batch().statistics("rna"), cells.var["rna"].index[::-2]
    components = _BUILDS[form](cells.batch(), table).select("rna", genes).pca("rna", 3)
    values = with_gaps(parts, genes)
    if "scaled" in form:
        values = ((values - np.nanmean(values, axis=0)) / np.nanstd(values, axis=0, ddof=1)).clip(-1, 1)
    expected = np.nan_to_num(values - np.nanmean(values, axis=0)) @ components.loadings.to_numpy()
    pipe = _BUILDS[form](cells.batch(16).to(device), table).project("rna", components)
    with torch.autocast(device, torch.bfloat16):
        scores = torch.cat([batch["rna"] for batch in pipe])
    assert (scores.device.type, scores.dtype) == (device, torch.float32)
    np.testing.assert_allclose(scores.cpu(), np.insert(expected, [20] * 6, 0, axis=0), atol=1e-4)


@pytest.mark.parametrize("form", _BUILDS)
def test_after_a_move(device, form):
    check_scores(device, form)


@pytest.mark.parametrize("form", ["sparse", "scaled and dense"])
def test_after_packed_rows(packed_device, form):
    check_scores(packed_device, form)


@pytest.mark.parametrize("form", _BUILDS)
def test_it_reads_no_value_back(form):
    """A tensor on the meta device has no values, so whatever would wait for a GPU raises."""
    pipe = cellpipes.open({"rna": counts(20, 40)}).batch(8)
    table = pipe.statistics("rna")
    components = pipe.select("rna", [7, 3, 5]).pca("rna", 2)
    projected = _BUILDS[form](pipe, table).to("meta").project("rna", components)
    assert [tuple(batch["rna"].shape) for batch in projected] == [(8, 2), (8, 2), (4, 2)]


def test_tokens_between_a_scale_and_its_scores_come_from_the_scaled_values():
    values = np.random.default_rng(0).gamma(np.arange(1, 9), size=(30, 8)).astype(np.float32)
    batches = cellpipes.open(anndata.AnnData(values)).batch()
    scaled = batches.scale("X", batches.statistics("X"))
    [batch] = scaled.tokenize("X", 1).project("X", scaled.pca("X", 2))
    expected = ((values - values.mean(axis=0)) / values.std(axis=0)).argmax(axis=1)
    assert batch["X_tokens"][:, 0].tolist() == expected.tolist()
