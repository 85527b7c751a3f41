"""SCANVI on simulated data, beside scvi-tools' own model on the whole matrix."""

import numpy as np
import pandas as pd
import pytest
import scvi
from lightning.pytorch.callbacks import LambdaCallback

import cellpipes
from cellpipes.scvi import SCANVI, SCVI
from tests.integrations.scvi_samples import (
    N_CELLS,
    QUIET,
    TINY,
    assert_close,
    assert_same_weights,
    loss_of,
    multiome,
    native_batch,
    record_losses,
    rows_of,
)
from tests.integrations.scvi_warnings import ignore_scvi_warnings

pytestmark = ignore_scvi_warnings
LABELS = {"labels_key": "seed", "unlabeled_category": "Unknown"}
COVARIATES = {
    "batch_key": "donor",
    "categorical_covariate_keys": ["site"],
    "continuous_covariate_keys": ["age"],
}
LABELLED = list(range(0, N_CELLS, 3))


@pytest.fixture
def rna():
    scvi.settings.seed = 0
    return multiome()["rna"].copy()


def test_losses_and_predictions_are_those_of_scvi_tools(rna):
    cells = cellpipes.open(rna)
    model = SCANVI(cells, encode_covariates=True, **LABELS, **COVARIATES, **TINY)
    training, _ = record_losses(model)
    model.train(1, **QUIET)
    assert {"train_classification_loss", "validation_accuracy"} <= model.history.keys()
    model.save("model")

    # Set up apart, so that the codes are scvi-tools' own.
    scvi.model.SCANVI.setup_anndata(rna, **LABELS, **COVARIATES)
    native = scvi.model.SCANVI(rna, encode_covariates=True, **TINY)
    native.module.load_state_dict(model.scvi_model.module.state_dict())
    for batch, labelled in training[:2]:
        theirs = [native_batch(native, rows_of([each])) for each in (batch, labelled)]
        ours = loss_of(model.scvi_model, batch, labelled_tensors=labelled, classification_ratio=50)
        assert ours == loss_of(native, theirs[0], labelled_tensors=theirs[1], classification_ratio=50)

    native.is_trained = True
    native.save("native")
    expected = native.predict(soft=True)
    assert_close(scvi.model.SCANVI.load("model", rna.copy()).predict(soft=True), expected)
    unlabelled = cellpipes.open(rna[:, ::-1].copy()).assign(seed=["new"] * N_CELLS)
    for ours in (model, SCANVI.load("model", unlabelled), SCANVI.load("native", cells)):
        pd.testing.assert_frame_equal(
            ours.predict(soft=True), expected, check_names=False, check_column_type=False
        )
        assert ours.predict(batch_size=70).tolist() == native.predict().tolist()
        assert_close(ours.get_latent_representation(), native.get_latent_representation())


@pytest.mark.slow
def test_each_step_has_labelled_cells_of_its_own_part(rna):
    model = SCANVI(cellpipes.open(rna), **LABELS, **TINY)
    training, validation = record_losses(model)
    model.train(2, train_size=0.75, batch_size=30, **QUIET)
    for steps in (training[:5], training[5:], validation[:2], validation[2:]):
        batches, labelled = zip(*steps, strict=True)
        assert set(rows_of(labelled)) == set(rows_of(batches)) & set(LABELLED)
        for step in labelled:
            np.testing.assert_array_equal(step["X"], rna.X[rows_of([step])].toarray())
    # Of 67 labelled cells, 50 train: two batches, which come again and again, in a new order each epoch.
    rows = [rows_of([labelled]) for _, labelled in training]
    assert len({*rows[0], *rows[1]}) == len(rows[0] + rows[1]) == 50
    assert rows[:2] == rows[2:4] != rows[5:7]


@pytest.mark.slow
def test_many_labelled_batches_start_again_within_an_epoch(rna):
    rna.obs["seed"] = ["a", "b", "Unknown", "Unknown"] * (N_CELLS // 4)
    model = SCANVI(cellpipes.open(rna[:72].copy()), **LABELS, **TINY)
    training, _ = record_losses(model)
    model.train(1, train_size=1, batch_size=4, **QUIET)
    rows = [rows_of([labelled]) for _, labelled in training]
    assert rows[:9] == rows[9:]
    assert sorted(np.ravel(rows[:9])) == [row for row in range(72) if row % 4 < 2]


@pytest.mark.slow
def test_a_few_cells_of_each_label_are_drawn_in_each_epoch(rna):
    model = SCANVI(cellpipes.open(rna), **LABELS, **TINY)
    training, _ = record_losses(model)
    model.train(2, train_size=1, batch_size=100, n_samples_per_label=4, **QUIET)
    drawn = [sorted(rows_of([labelled])) for _, labelled in training]
    assert drawn[0] == drawn[1] != drawn[2] == drawn[3]
    expected = rna.obs["seed"].iloc[LABELLED].value_counts().clip(upper=4).to_dict()
    assert [rna.obs["seed"].iloc[rows].value_counts().to_dict() for rows in drawn] == [expected] * 4


@pytest.mark.slow
def test_a_checkpoint_resumes_with_the_next_labelled_batch(rna):
    def save(trainer, *_):
        if trainer.global_step == 8:
            trainer.save_checkpoint("step.ckpt")

    def steps(**options):
        model = SCANVI(cellpipes.open(rna), **LABELS, **TINY)
        training, _ = record_losses(model)
        model.train(2, train_size=1, batch_size=40, **options, **QUIET)
        return [[rows_of([each]) for each in step] for step in training]

    whole = steps(callbacks=[LambdaCallback(on_train_batch_end=save)])
    assert steps(ckpt_path="step.ckpt") == whole[8:]


@pytest.mark.slow
def test_from_a_trained_scvi(rna):
    genes = rna.var_names[::2]
    source = SCVI(cellpipes.open(rna), rna_features=genes, use_observed_lib_size=False, **COVARIATES, **TINY)
    with pytest.raises(ValueError, match="untrained"):
        SCANVI.from_scvi_model(source, **LABELS)
    source.train(1, **QUIET)
    source.save("scvi")
    model = SCANVI.from_scvi_model(source, "Unknown", "seed", linear_classifier=True)
    native = scvi.model.SCANVI.from_scvi_model(
        source.scvi_model, adata=rna[:, genes].copy(), linear_classifier=True, **LABELS
    )
    assert model.scvi_model.init_params_ == native.init_params_
    for ours in (model, SCANVI.from_scvi_model("scvi", cells=source.cells, **LABELS)):
        assert_same_weights(ours.scvi_model, native, source.scvi_model.module.state_dict())

    training, _ = record_losses(model)
    model.train(train_size=1, batch_size=N_CELLS, **QUIET)
    assert [sorted(rows_of([batch])) for batch, _ in training] == [list(range(N_CELLS))] * 10
    assert_same_weights(source.scvi_model, SCVI.load("scvi").scvi_model)

    with pytest.raises(ValueError, match="without a labels_key"):
        SCANVI.from_scvi_model(source, "Unknown")
    with pytest.raises(ValueError, match="weights are for n_latent=3"):
        SCANVI.from_scvi_model(source, n_latent=5, **LABELS)
    with pytest.raises(TypeError, match=r"Expected a cellpipes\.scvi\.SCVI"):
        SCANVI.from_scvi_model(source.scvi_model, **LABELS)


@pytest.mark.parametrize(
    ("column", "unlabeled", "classes"),
    [
        (["b", "a", "c", "a"], "Unknown", ["a", "b", "c"]),
        (["b", None, "?", "a"], "?", ["b", "a"]),
        (pd.Categorical(["b", "a", None, "a"], ["?", "b", "unused", "a"]), "?", ["b", "a"]),
        ([2, -1, 0, 7], -1, [7, 0, 2]),
    ],
    ids=["all labelled", "missing values", "unused categories", "numbers"],
)
def test_kinds_of_labels(rna, column, unlabeled, classes):
    rna.obs["kind"] = pd.Series(column).iloc[np.arange(N_CELLS) % 4].array
    SCANVI(cellpipes.open(rna), labels_key="kind", unlabeled_category=unlabeled, **TINY).save("model")
    model = SCANVI.load("model", cellpipes.open(rna))
    model.scvi_model.is_trained = True
    assert model.predict(soft=True).columns.tolist() == classes
    codes = next(iter(model.batches()))["labels"].ravel()[:4].tolist()
    assert codes == [classes.index(label) if label in classes else len(classes) for label in column]


@pytest.mark.filterwarnings("ignore:.*cells.obs")
@pytest.mark.slow
def test_labels_that_were_edited_in_obs_are_those_trained_on(rna):
    cells = cellpipes.open(rna)
    cells.obs["mine"] = ["a", "b"] + ["Unknown"] * (N_CELLS - 2)
    model = SCANVI(cells, labels_key="mine", unlabeled_category="Unknown", **TINY)
    training, _ = record_losses(model)
    model.train(1, **QUIET)
    assert [set(rows_of([labelled])) for _, labelled in training] == [{0, 1}] * 2


def test_bad_input(rna):
    cells = cellpipes.open(rna)
    with pytest.raises(KeyError, match="no obs column 'sed'"):
        SCANVI(cells, labels_key="sed", unlabeled_category="Unknown")
    with pytest.raises(ValueError, match="needs cells of two labels"):
        SCANVI(cells.subset("seed == 'Unknown'"), **LABELS)
    with pytest.raises(TypeError, match="mix text with numbers"):
        SCANVI(cells, labels_key="site", unlabeled_category="Unknown")
    with pytest.raises(ValueError, match="both the labels and a batch"):
        SCANVI(cells, batch_key="seed", **LABELS)
    model = SCANVI(cells, **LABELS, **TINY)
    with pytest.raises(RuntimeError, match="untrained"):
        model.predict()
    with pytest.raises(ValueError, match="n_samples_per_label must be 1 or more"):
        model.train(n_samples_per_label=0)
    _, validation = record_losses(model)
    with pytest.warns(UserWarning, match=r"no classes for the 'seed' labels \['new'\]"):
        model.train(1, validation=cells.assign(seed=["new"] * N_CELLS), **QUIET)
    assert [labelled for _, labelled in validation] == [None, None]
