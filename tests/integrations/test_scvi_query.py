"""Mapping simulated queries onto references, beside scvi-tools' own `load_query_data`."""

import mudata
import numpy as np
import pytest
import scipy.sparse
import scvi
import torch
from torch.nn.functional import one_hot

import cellpipes
from cellpipes.scvi import MULTIVI, PEAKVI, SCANVI, SCVI, TOTALVI, _internals
from tests.integrations.scvi_samples import (
    QUIET,
    TINY,
    as_if_trained,
    assert_close,
    assert_same_weights,
    loss_of,
    multiome,
    native_batch,
    proteins_of,
    record_inputs,
    rows_of,
)
from tests.integrations.scvi_warnings import ignore_scvi_warnings

pytestmark = ignore_scvi_warnings
ARCHES = {"use_layer_norm": "both", "use_batch_norm": "none", "encode_covariates": True, **TINY}
LABELS = {"labels_key": "seed", "unlabeled_category": "Unknown"}


@pytest.fixture
def data():
    scvi.settings.seed = 0
    return multiome()


def halves(modality):
    """Return a reference of two donors, and a query of two others."""
    reference, query = modality[:100].copy(), modality[100:].copy()
    query.obs["donor"] = np.tile(["new_b", "new_a"], 50)
    return reference, query


@pytest.mark.parametrize(
    "kind",
    [SCANVI, *(pytest.param(kind, marks=pytest.mark.slow) for kind in (SCVI, PEAKVI))],
    ids=lambda kind: kind.__name__,
)
@pytest.mark.filterwarnings(
    "ignore:Missing labels key", "ignore:.* no column 'seed'", "ignore:.* filled with zeros"
)
def test_a_query_is_mapped_as_scvi_tools_maps_it(data, kind):
    known, query = halves(data["atac" if kind is PEAKVI else "rna"])
    labels = LABELS if kind is SCANVI else {}
    reference = as_if_trained(kind(cellpipes.open(known), batch_key="donor", **labels, **ARCHES))
    reference.save("reference")
    del query.obs["seed"]
    query = query[:, :2:-1].copy()
    with pytest.raises(KeyError, match=r"lacks 3 of the .* Pass missing="):
        kind.load_query_data(cellpipes.open(query), reference)

    with pytest.warns(UserWarning, match="filled with zeros"):
        model = kind.load_query_data(cellpipes.open(query), reference, missing="zero")
    [batch] = model.batches()
    native_kind, padded = type(reference.scvi_model), query.copy()
    native_kind.prepare_query_anndata(padded, "reference")
    native = native_kind.load_query_data(padded, "reference")
    for ours, theirs in zip(model.scvi_model.module.parameters(), native.module.parameters(), strict=True):
        assert (ours.shape, ours.requires_grad) == (theirs.shape, theirs.requires_grad)
    native.module.load_state_dict(model.scvi_model.module.state_dict())
    assert loss_of(model.scvi_model, batch) == loss_of(native, native_batch(native, list(range(100))))

    _, training = record_inputs(model)  # scvi-tools trains a query in eval mode.
    before = model.scvi_model.module.z_encoder.encoder.fc_layers[0][0].weight.clone()
    model.train(1, train_size=1, **QUIET)
    model.save("query")
    loaded = kind.load("query", model.cells)
    assert_close(
        loaded.get_latent_representation(), native_kind.load("query", padded).get_latent_representation()
    )
    loaded.train(1, train_size=1, **QUIET)
    assert sorted(rows_of(training[:1])) == list(range(100))
    for trained in (model, loaded):
        after = trained.scvi_model.module.z_encoder.encoder.fc_layers[0][0].weight
        assert (after != before).any(dim=0).nonzero().ravel().tolist() == [known.n_vars + 2, known.n_vars + 3]
        assert_close(
            trained.get_latent_representation(reference.cells), reference.get_latent_representation()
        )
    assert_same_weights(reference.scvi_model, kind.load("reference").scvi_model)


def test_a_reference_that_scvi_tools_saved_and_options_of_freezing(data):
    known, query = halves(data["rna"])
    known.layers["counts"] = query.layers["counts"] = known.X.copy()
    scvi.model.SCVI.setup_anndata(known, layer="counts", batch_key="donor")
    native = scvi.model.SCVI(known, **TINY)
    native.is_trained = True
    native.save("reference")
    for options in ({"unfrozen": True}, {"freeze_batchnorm_encoder": False}):
        SCVI.load_query_data(cellpipes.open(query), "reference", **options).save("query", overwrite=True)
        ours, theirs = (
            [parameter.requires_grad for parameter in each.module.parameters()]
            for each in (
                SCVI.load("query").scvi_model,
                scvi.model.SCVI.load_query_data(query, "reference", **options),
            )
        )
        assert ours == theirs


@pytest.mark.parametrize("one_donor", [False, True])
def test_new_labels_leave_each_covariates_weights_in_place(data, one_donor):
    known, query = halves(data["rna"])
    known.obs["donor"] = "only" if one_donor else known.obs["donor"]
    query.obs["site"] = np.tile([5, 10], 50)
    keys = {"batch_key": "donor", "categorical_covariate_keys": "site", "continuous_covariate_keys": "age"}
    reference = as_if_trained(SCVI(cellpipes.open(known), n_layers=2, **keys, **ARCHES))
    model = as_if_trained(SCVI.load_query_data(cellpipes.open(query), reference))
    assert next(iter(model.batches()))["extra_categorical_covs"][:2].tolist() == [[3], [0]]
    losses = [
        loss_of(each.scvi_model, next(iter(each.batches(reference.cells)))) for each in (model, reference)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_a_query_from_the_references_own_split_gets_its_priors(data):
    rna = data["rna"].copy()
    known, query = cellpipes.open(rna, obs="donor").split(0.5, by="donor")
    reference = as_if_trained(SCVI(known, batch_key="donor", use_observed_lib_size=False, **TINY))
    model = SCVI.load_query_data(query, reference)
    sizes = np.log(np.asarray(rna.X.sum(axis=1)).ravel())
    expected = [sizes[rna.obs["donor"] == donor].mean() for donor in ("donor_0", "donor_1")]
    assert_close(model.scvi_model.module.library_log_means.ravel(), expected)
    assert len(model.batches()) == 1
    with pytest.raises(ValueError, match="untrained"):
        reference.batches(query)


@pytest.mark.slow
def test_labels_of_a_query_take_part_in_training(data):
    known, query = halves(data["rna"])
    reference = as_if_trained(SCANVI(cellpipes.open(known), batch_key="donor", **LABELS, **TINY))
    query.obs["seed"] = known.obs["seed"].iloc[0]
    model = SCANVI.load_query_data(cellpipes.open(query), reference)
    model.train(1, **QUIET)
    assert "train_classification_loss" in model.history
    assert model.predict(soft=True).columns.equals(reference.predict(soft=True).columns)


@pytest.mark.filterwarnings("ignore:Some proteins have all 0 counts", "ignore:.* taken as not measured")
@pytest.mark.slow
def test_totalvi_maps_a_query_without_proteins(data):
    known, query = halves(data["rna"])
    proteins = proteins_of(known)
    proteins.X[(known.obs["donor"] == "donor_1").to_numpy(), 0] = 0
    cells = cellpipes.open({"rna": known, "protein": proteins})
    reference = as_if_trained(TOTALVI(cells, batch_key="donor", **TINY))
    with pytest.raises(KeyError, match=r"reads the matrices \['protein'\]"):
        TOTALVI.load_query_data(cellpipes.open({"rna": query}), reference)
    model = TOTALVI.load_query_data(cellpipes.open({"rna": query}), reference, missing="zero")
    model.train(1, **QUIET)
    model.save("query")
    for each in (model, TOTALVI.load("query", model.cells)):
        masks = each.scvi_model.module.protein_batch_mask
        assert [masks[code].sum() for code in "0123"] == [6, 5, 0, 0]
        assert_close(each.get_latent_representation(cells), reference.get_latent_representation())


@pytest.mark.filterwarnings("ignore:.* taken as not measured")
@pytest.mark.slow
def test_multivi_maps_a_query_of_one_modality(data):
    (rna, query), (atac, peaks) = halves(data["rna"]), halves(data["atac"])
    cells = cellpipes.open({"rna": rna, "atac": atac})
    reference = as_if_trained(MULTIVI(cells, batch_key="donor", **TINY))
    model = MULTIVI.load_query_data(cellpipes.open({"rna": query}), reference)
    model.train(1, **QUIET)
    model.save("query")
    latent = MULTIVI.load("query", model.cells).get_latent_representation()
    peaks.X = scipy.sparse.csr_matrix(peaks.shape, dtype=np.float32)
    whole = mudata.MuData({"rna": query, "atac": peaks})
    whole.obs["donor"] = query.obs["donor"]
    assert_close(latent, scvi.model.MULTIVI.load("query", whole).get_latent_representation())
    with pytest.raises(ValueError, match="no weights for a query's cells"):
        MULTIVI.load_query_data(cells, as_if_trained(MULTIVI(cells, modality_weights="cell", **TINY)))


def test_bad_input(data):
    known, query = halves(data["rna"])
    reference, cells = SCVI(cellpipes.open(known), batch_key="donor", **TINY), cellpipes.open(query)
    with pytest.raises(ValueError, match="untrained"):
        SCVI.load_query_data(cells, reference)
    as_if_trained(reference)
    with pytest.raises(TypeError, match="not AnnData"):
        SCVI.load_query_data(query, reference)
    with pytest.raises(TypeError, match=r"Expected a cellpipes\.scvi\.SCANVI"):
        SCANVI.load_query_data(cells, reference)
    with pytest.raises(TypeError, match="mix text with numbers"):
        SCVI.load_query_data(cells.assign(donor=np.arange(100) % 2), reference)
    with pytest.raises(ValueError, match="missing must be"):
        SCVI.load_query_data(cells, reference, missing="zeros")
    del query.obs["donor"]
    with pytest.raises(KeyError, match="no obs column 'donor'"):
        SCVI.load_query_data(cellpipes.open(query), reference)


def query_with_two_covariates(data):
    known, query = halves(data["rna"])
    keys = {"batch_key": "donor", "categorical_covariate_keys": "site"}
    return cellpipes.open(query), as_if_trained(SCVI(cellpipes.open(known), **keys, **ARCHES))


def test_another_order_of_covariates_in_scvi_tools_is_refused(data, monkeypatch):
    def forward(self, x, *codes):
        blocks = [one_hot(own[:, 0], size) for own, size in zip(codes, self.n_cat_list, strict=True)]
        return self.fc_layers[0][0](torch.cat([x, *reversed(blocks)], dim=1))

    query, reference = query_with_two_covariates(data)
    monkeypatch.setattr(scvi.nn.FCLayers, "forward", forward)
    with pytest.raises(RuntimeError, match="changed the order of a layer's covariates"):
        SCVI.load_query_data(query, reference)


def test_other_layers_for_covariates_in_scvi_tools_are_refused(data, monkeypatch):
    query, reference = query_with_two_covariates(data)
    monkeypatch.setattr(_internals, "FCLayers", type("Unused", (), {}))
    with pytest.raises(RuntimeError, match="changed the layers that take covariates"):
        SCVI.load_query_data(query, reference)


def test_a_renamed_prior_or_factory_of_scvi_tools_is_refused(data, monkeypatch):
    known, query = cellpipes.open(data["rna"].copy(), obs="donor").split(0.5, by="donor")
    reference = as_if_trained(SCVI(known, batch_key="donor", use_observed_lib_size=False, **TINY))
    monkeypatch.setattr(_internals, "_LIBRARY_PRIORS", ("older_name",))
    with pytest.raises(RuntimeError, match="changed the prior older_name"):
        SCVI.load_query_data(query, reference)
    for base in scvi.model.SCVI.__mro__:
        if "_data_splitter_cls" in vars(base):
            monkeypatch.delattr(base, "_data_splitter_cls")
    with pytest.raises(RuntimeError, match=r"changed SCVI\._data_splitter_cls"):
        reference.train(1, **QUIET)
