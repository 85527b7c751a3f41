"""Denoised and imputed values from `Cells` equal those of scvi-tools on the same weights and cells."""

import mudata
import numpy as np
import pandas as pd
import pytest
import scvi
import torch
from scipy.sparse import issparse

import cellpipes
from cellpipes.scvi import MULTIVI, PEAKVI, SCVI, TOTALVI
from tests.integrations.scvi_samples import N_CELLS, TINY, as_if_trained, assert_close, multiome, proteins_of
from tests.integrations.scvi_warnings import ignore_scvi_warnings

pytestmark = ignore_scvi_warnings

GENES, REGIONS = ["gene_7", "gene_2"], ["chr1:9001-9500", "chr1:1-500"]


@pytest.fixture(scope="module")
def data():
    return multiome()


def both(kind, cells, theirs):
    """Return our model, and scvi-tools' own with the same weights."""
    model = as_if_trained(kind(cells, batch_key="donor", **TINY))
    model.save("model")
    return model, getattr(scvi.model, kind.__name__).load("model", theirs, accelerator="cpu")


def seeded(forward):
    """The modules sample, and the two loaders leave torch's generator in different states."""

    def run(*arguments, **options):
        torch.manual_seed(0)
        return forward(*arguments, **options)

    return run


def assert_same(model, native, method, **options):
    results = []
    for each, module in ((model, model.scvi_model.module), (native, native.module)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, "forward", seeded(module.forward))
            found = getattr(each, method)(batch_size=64, **options)
        results.append(found if isinstance(found, tuple) else [found])
    for ours, theirs in zip(*results, strict=True):
        assert type(ours) is type(theirs)
        if isinstance(ours, pd.DataFrame):
            assert (list(ours.index), list(ours.columns)) == (list(theirs.index), list(theirs.columns))
        assert_close(*(np.float32(each.toarray() if issparse(each) else each) for each in (ours, theirs)))


def test_multivi_imputes_the_modality_that_cells_lack(data):
    rna, atac = data["rna"], data["atac"].copy()
    cells = cellpipes.open({"rna": rna, "atac": atac[:150]})
    atac.X = atac.X.multiply(np.arange(N_CELLS)[:, None] < 150).tocsr().astype(np.float32)
    theirs = mudata.MuData({"rna": rna.copy(), "atac": atac})
    theirs.obs["donor"] = rna.obs["donor"]
    models = both(MULTIVI, cells, theirs)
    for options in ({}, {"gene_list": GENES, "transform_batch": "donor_1"}, {"return_numpy": True}):
        assert_same(*models, "get_normalized_expression", **options)
    assert_same(*models, "get_normalized_expression", n_samples=2, use_z_mean=False, return_numpy=True)
    # That release labels these columns with the genes, and so fails to make its own table.
    form = {"return_numpy": True} if scvi.__version__.startswith("1.4.0") else {}
    for options in ({}, {"region_list": REGIONS, "transform_batch": "donor_1"}, {"threshold": 0.5}):
        assert_same(*models, "get_normalized_accessibility", **options, **form)
    lacking = models[0].get_normalized_accessibility(cells.subset(~cells.present["atac"]))
    expected = models[1].get_normalized_accessibility(indices=np.arange(150, N_CELLS), **form)
    assert (list(lacking.index), list(lacking)) == (list(rna.obs_names[150:]), list(atac.var_names))
    assert_close(lacking, expected)

    # Each route that the error names must work.
    with pytest.raises(RuntimeError, match=r"get_normalized_expression.*your own adata"):
        models[0].scvi_model.get_normalized_expression()
    assert_close(
        models[0].scvi_model.get_normalized_expression(theirs), models[0].get_normalized_expression()
    )


def test_totalvi(data):
    rna, protein = data["rna"].copy(), proteins_of(data["rna"])
    theirs = mudata.MuData({"rna": rna, "protein": protein})
    theirs.obs["donor"] = rna.obs["donor"]
    models = both(TOTALVI, cellpipes.open({"rna": rna, "protein": protein}), theirs)
    chosen = {"gene_list": GENES, "protein_list": ["CD4", "CD1"], "transform_batch": ["donor_0", "donor_1"]}
    for options in ({}, chosen, {"n_samples": 2}, {"n_samples": 2, "return_mean": False}):
        assert_same(*models, "get_normalized_expression", **options)


@pytest.mark.filterwarnings("ignore:Some proteins have all 0 counts")
def test_totalvi_imputes_the_proteins_that_a_batch_lacks(data):
    rna, protein = data["rna"].copy(), proteins_of(data["rna"])
    has_proteins = (rna.obs["donor"] == "donor_0").to_numpy()
    cells = cellpipes.open({"rna": rna, "protein": protein[has_proteins].copy()})
    protein.X[~has_proteins] = 0
    theirs = mudata.MuData({"rna": rna, "protein": protein})
    theirs.obs["donor"] = rna.obs["donor"]
    models = both(TOTALVI, cells, theirs)
    assert_same(*models, "get_normalized_expression", transform_batch="donor_0")
    _, imputed = models[0].get_normalized_expression(cells.subset(~has_proteins), transform_batch="donor_0")
    assert imputed.index.tolist() == rna.obs_names[~has_proteins].tolist()
    assert (imputed.to_numpy() > 0).all()


def test_peakvi_refuses_what_it_cannot_estimate(data):
    cells = cellpipes.open(data["atac"], obs="donor").subset("donor == 'donor_0'")
    model = as_if_trained(PEAKVI(cells, batch_key="donor", **TINY))
    with pytest.raises(KeyError, match="no 'chr9:1-2' of region_list="):
        model.get_normalized_accessibility(region_list=[*REGIONS, "chr9:1-2"])
    with pytest.raises(ValueError, match="transform_batch= cannot be 'donor_1'"):
        model.get_normalized_accessibility(transform_batch="donor_1")


def test_scvi(data):
    models = both(SCVI, cellpipes.open(data["rna"]), data["rna"].copy())
    for options in ({}, {"gene_list": GENES, "transform_batch": "donor_1", "library_size": 1e4}):
        assert_same(*models, "get_normalized_expression", **options)


def test_what_a_model_cannot_estimate_is_refused(data):
    cells = cellpipes.open({"rna": data["rna"], "protein": proteins_of(data["rna"])}, obs="donor")
    model = as_if_trained(
        MULTIVI(cells.subset("donor == 'donor_0'"), atac=None, protein="protein", batch_key="donor", **TINY)
    )
    assert list(model.get_normalized_expression(gene_list="gene_12")) == ["gene_12"]
    with pytest.raises(KeyError, match="no 'CD19' of gene_list="):
        model.get_normalized_expression(gene_list=["gene_1", "CD19"])
    with pytest.raises(ValueError, match="transform_batch= cannot be 'donor_1'"):
        model.get_normalized_expression(transform_batch="donor_1")
    with pytest.raises(ValueError, match="built without atac"):
        model.get_normalized_accessibility()


def test_multivi_without_rna(data):
    cells = cellpipes.open({"atac": data["atac"], "protein": proteins_of(data["rna"])})
    model = as_if_trained(MULTIVI(cells, rna=None, protein="protein", **TINY))
    some = model.get_normalized_accessibility(region_list=REGIONS)
    pd.testing.assert_frame_equal(some, model.get_normalized_accessibility()[REGIONS[::-1]])
