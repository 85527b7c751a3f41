"""No call of scvi-tools trains on, or answers for, the few cells on which a model was built."""

import copy
import os
import pickle

import pytest
import scvi

import cellpipes
from cellpipes.scvi import MULTIVI, PEAKVI, SCANVI, SCVI, TOTALVI
from tests.integrations.scvi_samples import (
    N_CELLS,
    QUIET,
    TINY,
    as_if_trained,
    assert_close,
    multiome,
    proteins_of,
)
from tests.integrations.scvi_warnings import ignore_scvi_warnings

pytestmark = ignore_scvi_warnings


def refused():
    return pytest.raises(RuntimeError, match="only stands in for your cells")


@pytest.fixture(scope="module")
def data():
    return multiome()


def trained(kind, cells, **options):
    return as_if_trained(kind(cells, batch_key="donor", **options, **TINY))


@pytest.mark.parametrize("kind", [SCVI, SCANVI, PEAKVI, MULTIVI, TOTALVI], ids=lambda kind: kind.__name__)
def test_methods_that_are_given_no_data(data, kind):
    cells = cellpipes.open({"rna": data["rna"], "atac": data["atac"], "protein": proteins_of(data["rna"])})
    model = trained(
        kind, cells, **({"labels_key": "seed", "unlabeled_category": "Unknown"} if kind is SCANVI else {})
    )
    model.save("model")
    for native in (model.scvi_model, kind.load("model").scvi_model):
        for method in (native.get_latent_representation, native.get_elbo, native.get_normalized_expression):
            with refused():
                method()
    with refused():
        model.scvi_model.train(1, **QUIET)
    assert len(model.get_latent_representation()) == N_CELLS


def test_models_and_files_that_are_made_from_ours(data):
    model = trained(SCVI, cellpipes.open(data["rna"]), labels_key="seed")
    native = model.scvi_model
    for call in (
        lambda: scvi.model.SCANVI.from_scvi_model(native, "Unknown"),
        lambda: scvi.external.SOLO.from_scvi_model(native, restrict_to_batch="donor_0"),
        lambda: scvi.model.SCVI.load_query_data(native.adata, native),
        lambda: native.differential_expression(groupby="donor"),
        lambda: native.get_latent_representation(native.adata[:5].copy()),
        lambda: copy.deepcopy(native).get_latent_representation(),
        lambda: pickle.loads(pickle.dumps(native)).get_latent_representation(),
    ):
        with refused():
            call()
    assert len(model.get_latent_representation()) == N_CELLS


@pytest.mark.parametrize("kind", [SCVI, MULTIVI], ids=lambda kind: kind.__name__)
def test_saving_with_the_data_is_refused_and_keeps_the_weights(data, kind):
    cells = cellpipes.open(data)
    model = trained(kind, cells)
    with refused():
        model.scvi_model.save("with_data", save_anndata=True)
    model.save("model")
    assert os.listdir("model") == ["model.pt"]
    assert_close(kind.load("model", cells).get_latent_representation(), model.get_latent_representation())


def test_a_layer_of_a_model_that_scvi_tools_saved(data):
    rna = data["rna"].copy()
    rna.layers["counts"] = rna.X.copy()
    scvi.model.SCVI.setup_anndata(rna, layer="counts")
    scvi.model.SCVI(rna, **TINY).save("model")
    with refused():
        SCVI.load("model").scvi_model.get_elbo()


def test_scvi_model_works_on_data_that_it_is_given(data):
    rna = data["rna"].copy()
    model = trained(SCVI, cellpipes.open(rna), labels_key="seed")
    native = model.scvi_model
    assert_close(native.get_latent_representation(rna), model.get_latent_representation())
    assert native.adata.var_names.equals(rna.var_names)
    assert "donor" in repr(native.adata)
    assert scvi.model.SCANVI.from_scvi_model(native, "Unknown", adata=rna.copy()).adata.n_obs == N_CELLS
    assert scvi.model.SCVI.load_query_data(rna.copy(), native).adata.n_obs == N_CELLS
    native.adata = rna
    native.train(1, **QUIET)
    assert len(native.train_indices) + len(native.validation_indices) == N_CELLS
