"""Simulated data for the tests of cellpipes.scvi, and ways to watch a model."""

import anndata
import numpy as np
import pandas as pd
import torch

from cellpipes import simulate

QUIET = {"accelerator": "cpu", "enable_progress_bar": False}
TINY = {"n_hidden": 8, "n_latent": 3}
N_CELLS = 200


def multiome():
    """Every third cell has its type in the column `seed`."""
    data = simulate.multiome(
        N_CELLS, n_genes=40, n_peaks=60, n_donors=2, genes_per_cell=20, peaks_per_cell=20
    )
    for obs in (data.obs, data["rna"].obs, data["atac"].obs):
        obs[["donor", "cell_type"]] = data["rna"].obs[["donor", "cell_type"]]
        obs["age"] = np.linspace(0, 1, N_CELLS)
        obs["site"] = np.tile([30, 10, 20, 10], N_CELLS // 4)
        obs["seed"] = np.where(np.arange(N_CELLS) % 3, "Unknown", obs["cell_type"].astype(str))
    return data


def proteins_of(rna):
    counts = np.random.default_rng(0).poisson(np.arange(1, 7) ** 2, (rna.n_obs, 6)).astype(np.float32)
    return anndata.AnnData(counts, rna.obs[[]], pd.DataFrame(index=[f"CD{i}" for i in range(6)]))


def as_if_trained(model):
    """Spare a test the training of a model whose weights may be any."""
    model.scvi_model.is_trained, model.scvi_model.history_ = True, {}
    model.scvi_model.module.eval()
    return model


def record_inputs(model):
    """Return lists that fill with the tensors of each training and validation step."""
    seen = {True: [], False: []}
    module = model.scvi_model.module
    module.register_forward_pre_hook(lambda module, inputs: seen[module.training].append(inputs[0]))
    return seen[True], seen[False]


def rows_of(steps):
    return torch.cat([step["ind_x"] for step in steps]).ravel().tolist()


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def record_losses(model):
    """Return lists that fill with the tensors of each step of SCANVI, and those of its labelled cells."""
    seen = {True: [], False: []}

    def record(module, inputs, options):
        seen[module.training].append((inputs[0], options["loss_kwargs"]["labelled_tensors"]))

    model.scvi_model.module.register_forward_pre_hook(record, with_kwargs=True)
    return seen[True], seen[False]


def loss_of(scvi_model, tensors, **options):
    torch.manual_seed(0)
    return scvi_model.module.eval()(tensors, loss_kwargs=options)[2].loss.item()


def native_batch(scvi_model, rows):
    """Return these rows of a model's own data as scvi-tools' loader gives them."""
    [batch] = scvi_model._make_data_loader(scvi_model.adata, rows, batch_size=len(rows))
    return batch


def assert_same_weights(ours, theirs, names=None):
    ours, theirs = ours.module.state_dict(), theirs.module.state_dict()
    for name in names or theirs:
        assert torch.equal(ours[name], theirs[name]), name
