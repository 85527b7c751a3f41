"""Cached cells, and batches that are made on the model's device. With no GPU, the CPU stands in."""

import numpy as np
import pytest
import scvi
import torch

import cellpipes
from cellpipes._rowpass.triton_pass import DevicePass
from cellpipes.scvi import MULTIVI, PEAKVI, SCANVI
from tests.integrations.scvi_samples import (
    QUIET,
    TINY,
    as_if_trained,
    assert_close,
    multiome,
    record_inputs,
    record_losses,
    rows_of,
)
from tests.integrations.scvi_warnings import ignore_scvi_warnings
from tests.stages import conftest

pytestmark = ignore_scvi_warnings
packed_device = conftest.packed_device
LABELS = {"labels_key": "seed", "unlabeled_category": "Unknown"}


@pytest.fixture(scope="module")
def data():
    return multiome()


@pytest.fixture
def decoded(monkeypatch):
    """Fills with the number of rows of each dense matrix that is made from packed rows on a device."""
    counts, run = [], DevicePass.run

    def counting(self, rows, labels):
        matrix = run(self, rows, labels)
        if isinstance(matrix, torch.Tensor):
            counts.append(len(matrix))
        return matrix

    monkeypatch.setattr(DevicePass, "run", counting)
    return counts


@pytest.mark.parametrize("place", [None, "folder"], ids=["memory", "folder"])
@pytest.mark.slow
def test_cached_cells_train_the_same_model(data, place):
    def probabilities(cells):
        scvi.settings.seed = 0
        model = SCANVI(cells, batch_key="donor", **LABELS, **TINY)
        model.train(1, order=lambda cells: cells.shuffle(0, block=1), **QUIET)
        return model.predict(soft=True)

    data["rna"].copy().write_h5ad("rna.h5ad", compression="gzip")
    cells = cellpipes.open("rna.h5ad")
    assert_close(probabilities(cells.cache(place)), probabilities(cells))


@pytest.mark.parametrize("is_cached", [False, True], ids=["from the host", "cached there"])
@pytest.mark.slow
def test_sparse_rows_are_densified_on_the_trainers_device(data, packed_device, decoded, is_cached):
    rna, genes = data["rna"][:12].copy(), data["rna"].var_names[::-2]
    rna.obs["seed"] = ["a", "b", "Unknown"] * 4
    cells = cellpipes.open(rna)
    cells = cells.cache(device=packed_device) if is_cached else cells
    model = SCANVI(cells, rna_features=genes, batch_key="donor", **LABELS, **TINY)
    training, validation = record_losses(model)
    decoded.clear()
    model.train(
        1, validation=cells.subset(slice(0, 6)), **QUIET | {"accelerator": packed_device, "devices": 1}
    )
    assert decoded == [12, 8, 6, 4]
    for tensors in (*training[0], *validation[0]):
        assert {tensor.device.type for tensor in tensors.values()} == {packed_device}
        np.testing.assert_array_equal(tensors["X"].cpu(), rna[rows_of([tensors]), genes].X.toarray())

    decoded.clear()
    latent, labels = model.get_latent_representation(), model.predict()
    assert decoded == [12, 12]
    assert_close(latent, model.scvi_model.get_latent_representation(rna[:, genes].copy()))
    assert labels.tolist() == model.scvi_model.predict(rna[:, genes].copy()).tolist()


@pytest.mark.filterwarnings("ignore:.* filled with zeros")
@pytest.mark.slow
def test_a_query_that_is_cached_on_the_device(data, packed_device):
    atac = data["atac"][:12].copy()
    reference = as_if_trained(PEAKVI(cellpipes.open(atac), batch_key="donor", **TINY))
    query = cellpipes.open(atac[:, :4:-1].copy()).assign(donor=["new"] * 12).cache(device=packed_device)
    model = PEAKVI.load_query_data(query, reference, missing="zero", accelerator=packed_device)
    _, training = record_inputs(model)  # scvi-tools trains a query in eval mode.
    model.train(1, train_size=1, **QUIET | {"accelerator": packed_device, "devices": 1})
    expected = atac.X[rows_of(training)].toarray() * (np.arange(atac.n_vars) > 4)
    np.testing.assert_array_equal(training[0]["X"].cpu(), expected)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_tensor_is_on_the_device(data, device):
    model = MULTIVI(cellpipes.open(data), continuous_covariate_keys="age", **TINY)
    with pytest.warns(UserWarning, match="not measured"):
        [batch] = model.batches(cellpipes.open({"rna": data["rna"]}), device=device)
    assert {tensor.device.type for tensor in batch.values()} == {device}
    assert {tensor.device.type for batch in model.batches() for tensor in batch.values()} == {"cpu"}
