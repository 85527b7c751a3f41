"""On simulated data. The references are scvi-tools' own models, loaded onto the whole matrices."""

import anndata
import mudata
import numpy as np
import pytest
import scipy.sparse
import scvi

import cellpipes
from cellpipes.scvi import MULTIVI, PEAKVI, SCVI, TOTALVI
from tests.integrations.scvi_samples import (
    N_CELLS,
    QUIET,
    as_if_trained,
    assert_close,
    loss_of,
    multiome,
    native_batch,
    proteins_of,
    record_inputs,
    rows_of,
)
from tests.integrations.scvi_warnings import ignore_scvi_warnings

pytestmark = ignore_scvi_warnings


@pytest.fixture(autouse=True)
def _seeded():
    scvi.settings.seed = 0


@pytest.fixture
def data():
    return multiome()


@pytest.fixture
def rna(data):
    return data["rna"].copy()


@pytest.fixture
def proteins(rna):
    return proteins_of(rna)


def test_scvi_trains_saves_loads_and_embeds(rna):
    rna.write_h5ad("rna.h5ad")
    keys = {"categorical_covariate_keys": ["site"], "continuous_covariate_keys": ["age"]}
    cells = cellpipes.open("rna.h5ad")
    model = SCVI(
        cells, batch_key="donor", labels_key="cell_type", encode_covariates=True, sample_size=64, **keys
    )
    assert model.scvi_model.adata.n_obs < N_CELLS / 2
    model.train(2, **QUIET)
    assert len(model.history["elbo_validation"]) == 2
    model.save("model")

    native = scvi.model.SCVI.load("model", adata=rna)
    expected = native.get_latent_representation()
    assert_close(model.get_latent_representation(batch_size=7), expected)
    assert_close(SCVI.load("model").get_latent_representation(cells), expected)
    assert_close(model.get_latent_representation(cells.subset([150, 3, 77, 3])), expected[[150, 3, 77, 3]])
    assert model.get_elbo() == pytest.approx(float(native.get_elbo()), rel=0.02)
    expression = model.scvi_model.get_normalized_expression(dataloader=model.batches(), return_numpy=True)
    assert expression.shape == rna.shape

    loaded = SCVI.load("model", cells)
    loaded.train(1, **QUIET)
    assert len(loaded.history["elbo_train"]) == 3


def test_training_sees_each_cell_once_an_epoch_with_its_own_values(rna):
    model = SCVI(cellpipes.open(rna), batch_key="donor", labels_key="site", sample_size=64)
    training, validation = record_inputs(model)
    model.train(2, train_size=0.8, batch_size=53, **QUIET)
    first, second, held_out = rows_of(training)[:160], rows_of(training)[160:], rows_of(validation)[:40]
    assert first != second
    assert sorted(first + held_out) == sorted(second + held_out) == list(range(N_CELLS))
    for step in training + validation:
        own = rna[rows_of([step])]
        assert 3 <= own.n_obs <= 53
        np.testing.assert_array_equal(step["X"], own.X.toarray())
        assert step["batch"].ravel().tolist() == own.obs["donor"].str[-1].astype(int).tolist()
        assert step["labels"].ravel().tolist() == (own.obs["site"] // 10 - 1).tolist()


def test_validation_on_other_donors_is_refused(rna):
    train, held_out = cellpipes.open(rna).split(0.5, by="donor")
    with pytest.raises(ValueError, match="would rest on untrained weights"):
        SCVI(train, batch_key="donor").train(1, validation=held_out, **QUIET)


def test_validation_cells_and_a_chosen_order(rna):
    train, held_out = cellpipes.open(rna).split(0.5, stratify="donor")
    model = SCVI(train, batch_key="donor")
    training, validation = record_inputs(model)
    model.train(1, validation=held_out, order=lambda cells: cells.sample(30), **QUIET)
    assert len(rows_of(training)) == 30
    assert rna.obs_names[rows_of(validation)].equals(held_out.obs.index)


@pytest.mark.parametrize(
    "keys",
    [
        {"batch_key": "donor"},
        {"categorical_covariate_keys": "donor"},
        {"labels_key": "donor", "dispersion": "gene-label"},
    ],
    ids=str,
)
def test_a_label_that_only_another_split_has_is_refused(rna, keys):
    reference, query = cellpipes.open(rna, obs="donor").split(0.5, by="donor")
    model = SCVI(reference, **keys)
    for method in (model.get_latent_representation, model.get_elbo, model.batches):
        with pytest.raises(
            ValueError, match=f"does not know the 'donor' labels .'{query.obs['donor'].iloc[0]}'"
        ):
            method(query)
    assert len(model.batches(reference)) == 1


def test_a_saved_model_refuses_a_donor_until_it_has_trained_on_it(rna):
    cells = cellpipes.open(rna)
    reference, query = cells.split(0.5, by="donor")
    model = SCVI(reference, batch_key="donor")
    model.train(1, **QUIET)
    model.save("model")
    model = SCVI.load("model", cells)
    with pytest.raises(ValueError, match="untrained"):
        model.get_latent_representation(query)
    model.train(1, **QUIET)
    assert len(model.get_latent_representation(query)) == len(query)


def test_new_data_is_matched_by_name(rna):
    genes = rna.var_names[::-2]
    model = SCVI(cellpipes.open(rna), rna_features=genes, batch_key="donor", encode_covariates=True)
    model.train(1, **QUIET)
    model.save("model")
    model = SCVI.load("model")
    expected = scvi.model.SCVI.load("model", adata=rna[:, genes].copy()).get_latent_representation()

    new = rna[:, np.random.default_rng(0).permutation(rna.n_vars)].copy()
    new.obs["donor"] = new.obs["donor"].cat.set_categories(["other", "donor_1", "donor_0"])
    assert_close(model.get_latent_representation(cellpipes.open(new, matrices={"counts": "X"})), expected)

    fewer = cellpipes.open(rna[:, :-1])
    with pytest.raises(KeyError, match="lacks 1 of the 20 features"):
        model.get_latent_representation(fewer)
    zeroed = rna.copy()
    zeroed.X = scipy.sparse.csr_matrix(rna.X.multiply(np.arange(40) < 39), dtype=np.float32)
    with pytest.warns(UserWarning, match="filled with zeros"):
        filled = model.get_latent_representation(fewer, missing="zero")
    assert_close(filled, model.get_latent_representation(cellpipes.open(zeroed)))

    new.obs.loc[new.obs_names[0], "donor"] = "other"
    with pytest.raises(ValueError, match=r"does not know the 'donor' labels \['other'\]"):
        model.get_latent_representation(cellpipes.open(new))


def test_a_model_that_scvi_tools_saved(rna):
    rna.layers["counts"] = rna.X.copy()
    scvi.model.SCVI.setup_anndata(rna, layer="counts", batch_key="donor")
    native = scvi.model.SCVI(rna)
    native.train(1, **QUIET)
    native.save("model")
    latent = SCVI.load("model", cellpipes.open(rna, matrices="layers/counts")).get_latent_representation()
    assert_close(latent, native.get_latent_representation())
    with pytest.raises(ValueError, match="holds a SCVI model, not TOTALVI"):
        TOTALVI.load("model")


def test_a_model_with_the_notes_of_the_first_release(rna):
    """Those notes have no more than where the features were found."""
    cells = cellpipes.open(rna)
    model = as_if_trained(SCVI(cells, rna_features=rna.var_names[::2], batch_key="donor"))
    model.scvi_model.cellpipes_ = {"modalities": {"rna": {"key": "X", "source": "", "columns": None}}}
    model.save("model")
    expected = model.scvi_model.get_latent_representation(rna[:, ::2].copy())
    assert_close(SCVI.load("model", cells).get_latent_representation(), expected)
    query = as_if_trained(SCVI.load_query_data(cells.assign(donor=["new"] * N_CELLS), "model"))
    assert_close(query.get_latent_representation(cells), expected)


def test_library_priors_come_from_each_batchs_cells(rna):
    is_deep = (rna.obs["donor"] == "donor_1").to_numpy()
    rna.X = scipy.sparse.csr_matrix(rna.X.multiply(np.where(is_deep, 20, 1)[:, None]), dtype=np.float32)
    model = SCVI(cellpipes.open(rna), batch_key="donor", use_observed_lib_size=False, sample_size=100)
    sizes = np.log(np.asarray(rna.X.sum(axis=1)).ravel())
    means = model.scvi_model.module.library_log_means.ravel()
    np.testing.assert_allclose(means, [sizes[~is_deep].mean(), sizes[is_deep].mean()], atol=0.15)


def test_peakvi_has_the_loss_and_the_answers_of_scvi_tools(data):
    atac = data["atac"][:, 10:].copy()
    keys = {"batch_key": "donor", "categorical_covariate_keys": ["site"]}
    model = PEAKVI(cellpipes.open(data), atac_features=atac.var_names, **keys)
    training, validation = record_inputs(model)
    model.train(1, **QUIET)
    assert sorted(rows_of(training + validation)) == list(range(N_CELLS))
    model.save("model")

    scvi.model.PEAKVI.setup_anndata(atac, **keys)
    native = scvi.model.PEAKVI(atac)
    native.module.load_state_dict(scvi.model.PEAKVI.load("model", atac.copy()).module.state_dict())
    assert loss_of(model.scvi_model, training[0]) == loss_of(
        native, native_batch(native, rows_of(training[:1]))
    )
    native.is_trained = True
    native.save("native")
    asked = {"transform_batch": "donor_1", "region_list": list(atac.var_names[3:9]), "normalize_cells": True}
    for ours in (model, PEAKVI.load("model", model.cells), PEAKVI.load("native", model.cells)):
        assert_close(ours.get_latent_representation(), native.get_latent_representation())
        assert_close(ours.get_library_size_factors(), native.get_library_size_factors())
        assert_close(ours.get_normalized_accessibility(), native.get_normalized_accessibility())
        assert_close(ours.get_normalized_accessibility(**asked), native.get_normalized_accessibility(**asked))


def test_multivi_takes_cells_that_lack_a_modality(data):
    cells = cellpipes.open({"rna": data["rna"][:150], "atac": data["atac"][60:]})
    model = MULTIVI(cells, batch_key="donor", sample_size=64)
    training, _ = record_inputs(model)
    model.train(2, train_size=1, **QUIET)
    assert sorted(rows_of(training)) == sorted([*range(N_CELLS)] * 2)
    model.save("model")

    for name, has in (("rna", np.arange(N_CELLS) < 150), ("atac", np.arange(N_CELLS) >= 60)):
        data[name].X = scipy.sparse.csr_matrix(data[name].X.multiply(has[:, None]), dtype=np.float32)
    native = scvi.model.MULTIVI.load("model", adata=data)
    for modality in ("joint", "accessibility"):
        expected = native.get_latent_representation(modality=modality)
        assert_close(model.get_latent_representation(modality=modality), expected)
        assert_close(MULTIVI.load("model", cells).get_latent_representation(modality=modality), expected)
    with pytest.warns(UserWarning, match="not measured"):
        latent = model.get_latent_representation(cellpipes.open({"rna": data["rna"][:60]}))
    assert_close(latent, native.get_latent_representation()[:60])
    assert np.isfinite(model.get_elbo())


def test_multivi_has_a_weight_for_each_cell(data):
    cells = cellpipes.open(data).subset(slice(50, None))
    model = MULTIVI(cells, modality_weights="cell", sample_size=32)
    training, validation = record_inputs(model)
    model.train(1, lr=0.05, weight_decay=0, **QUIET)
    has_moved = (model.scvi_model.module.mod_weights != 1).any(dim=1)
    assert has_moved.nonzero().ravel().tolist() == sorted(rows_of(training))
    assert sorted(rows_of(training + validation)) == list(range(150))
    model.save("model")
    expected = scvi.model.MULTIVI.load("model", adata=data[50:].copy()).get_latent_representation()
    assert_close(MULTIVI.load("model", cells).get_latent_representation(), expected)
    with pytest.raises(ValueError, match="serves only the cells"):
        model.get_latent_representation(cells.subset(slice(None, None, -1)))


@pytest.mark.slow
@pytest.mark.parametrize("absent", ["rna", "atac", None])
def test_multivi_with_proteins(data, proteins, absent):
    modalities = {"rna": data["rna"], "atac": data["atac"], "protein": proteins}
    modalities.pop(absent, None)
    cells = cellpipes.open(modalities)
    model = MULTIVI(cells, protein="protein", **({absent: None} if absent else {}))
    model.train(1, **QUIET)
    model.save("model")
    expected = scvi.model.MULTIVI.load("model", adata=mudata.MuData(modalities)).get_latent_representation()
    assert_close(MULTIVI.load("model", cells).get_latent_representation(), expected)


@pytest.mark.filterwarnings("ignore:Some proteins have all 0 counts")
def test_totalvi_masks_just_the_proteins_that_a_batch_lacks(rna, proteins):
    is_first = (rna.obs["donor"] == "donor_0").to_numpy()
    proteins.X[is_first, 0] = 0
    proteins.X[:, 1:3] = 0
    proteins.X[[np.flatnonzero(is_first)[-1], np.flatnonzero(~is_first)[5]], 1:3] = 1
    cells = cellpipes.open({"rna": rna, "adt": proteins})
    model = TOTALVI(cells, protein="adt", batch_key="donor", sample_size=1)
    assert model.scvi_model.adata.n_obs < 70
    model.train(1, **QUIET)
    assert model.scvi_model.trainer.lightning_module.n_steps_kl_warmup == 0.75 * N_CELLS
    model.save("model")

    whole = mudata.MuData({"rna": rna, "protein": proteins})
    whole.obs["donor"] = rna.obs["donor"]
    native, loaded = scvi.model.TOTALVI.load("model", adata=whole), TOTALVI.load("model", cells)
    for built in (model.scvi_model, loaded.scvi_model, native):
        masks = {code: mask.tolist() for code, mask in built.module.protein_batch_mask.items()}
        assert masks == {"0": [False] + [True] * 5, "1": [True] * 6}
    assert_close(loaded.get_latent_representation(), native.get_latent_representation())


@pytest.mark.filterwarnings("ignore:Some proteins have all 0 counts")
def test_totalvi_takes_a_batch_without_proteins_but_not_part_of_one(rna, proteins):
    cells = cellpipes.open({"rna": rna, "protein": proteins[rna.obs["donor"] == "donor_0"]})
    model = TOTALVI(cells, batch_key="donor")
    model.train(1, train_size=1, **QUIET)
    assert not model.scvi_model.module.protein_batch_mask["1"].any()
    assert np.isfinite(model.get_latent_representation()).all()
    with pytest.raises(ValueError, match="100 cells lack 'protein' while others of their batch have it"):
        TOTALVI(cells)


def test_totalvi_on_one_matrix_whose_names_repeat(rna, proteins):
    both = anndata.concat([rna, proteins], axis=1)
    both.var_names = [*rna.var_names, *rna.var_names[:6]]
    cells, is_gene = cellpipes.open(both), np.arange(46) < 40
    model = TOTALVI(cells, rna="X", protein="X", rna_features=is_gene, protein_features=~is_gene)
    model.save("model")
    for built in (model, TOTALVI.load("model", cells)):
        batch = next(iter(built.batches()))
        np.testing.assert_array_equal(batch["X"], rna.X.toarray())
        np.testing.assert_array_equal(batch["proteins"], proteins.X)
    with pytest.raises(ValueError, match="more than once"):
        model.batches(cellpipes.open(both[:, ::-1]))


@pytest.mark.filterwarnings("ignore:Some proteins have all 0 counts")
def test_totalvi_trains_on_a_batch_that_its_sample_lacked(rna, proteins, tmp_path):
    proteins.X[:, 0] = 0
    cells = cellpipes.open({"rna": rna, "protein": proteins})
    TOTALVI(cells.split(0.5, by="donor")[0], batch_key="donor").save(tmp_path / "model")
    model = TOTALVI.load(tmp_path / "model", cells)
    model.train(1, **QUIET)
    assert np.isfinite(model.history["elbo_validation"].to_numpy(float)).all()


@pytest.mark.slow
def test_workers_train_the_same_model(rna):
    latents = []
    for workers in (0, 2):
        scvi.settings.seed = 0
        model = SCVI(cellpipes.open(rna), batch_key="donor")
        model.train(2, workers=workers, **QUIET)
        latents.append(model.get_latent_representation())
    assert_close(*latents)


def test_bad_input(data, rna):
    cells = cellpipes.open(rna)
    with pytest.raises(TypeError, match="not AnnData"):
        SCVI(rna)
    with pytest.raises(ValueError, match=r"without .shuffle\(\)"):
        SCVI(cells.shuffle())
    with pytest.raises(KeyError, match=r"rna='rna' is not a matrix of these cells. They have \['X'\]"):
        MULTIVI(cells)
    with pytest.raises(KeyError, match="no obs column 'dnor'"):
        SCVI(cells, batch_key="dnor")
    with pytest.raises(ValueError, match="100 cells have no 'half'"):
        SCVI(cells.assign(half=["a", None] * 100), batch_key="half")
    with pytest.raises(ValueError, match="100 cells have no finite 'half'"):
        SCVI(cells.assign(half=[1, np.nan] * 100), continuous_covariate_keys="half")
    with pytest.raises(TypeError, match="does not take layer"):
        SCVI(cells, layer="counts")
    with pytest.raises(ValueError, match="50 cells lack 'rna'"):
        SCVI(cellpipes.open({"rna": rna[:150], "atac": data["atac"]}))
    model = SCVI(cells)
    with pytest.raises(TypeError, match="validation_size is for scvi-tools' own loader"):
        model.train(validation_size=0.1)
    with pytest.raises(ValueError, match="not both"):
        model.train(validation=cells, train_size=0.5)
    model.save("model")
    with pytest.raises(ValueError, match="loaded without cells"):
        SCVI.load("model").train()
