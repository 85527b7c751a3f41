"""What each model learns on either loader.

The files have counts in `layers/counts`, and the columns `cell_type` and `batch`, which has two labels.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import scvi
import torch

import cellpipes
from cellpipes.scvi import PEAKVI, SCANVI, SCVI

# By measure: the figure before training, on the loader of scvi-tools, and on cellpipes.
Figures = dict[str, tuple[float, float, float]]

_RUN = {"accelerator": "cpu", "enable_progress_bar": False, "train_size": 1.0}
_LABELS = {"labels_key": "given", "unlabeled_category": "Unknown"}
# What scvi-tools' tutorial on scArches gives a reference.
_ARCHES = {"use_layer_norm": "both", "use_batch_norm": "none", "encode_covariates": True}


class _Data:
    """A file as `Cells` and as an AnnData. The column `given` has the type of every second cell."""

    def __init__(self, path: Path) -> None:
        stored = anndata.read_h5ad(path)
        given = np.where(np.arange(stored.n_obs) % 2, "Unknown", stored.obs["cell_type"].astype(str))
        self.cells = cellpipes.open(path, matrices="layers/counts").assign(given=given)
        obs = stored.obs.assign(given=given)
        self._whole = anndata.AnnData(stored.layers["counts"].tocsr(), obs, stored.var[[]])

    def adata(self, cells: cellpipes.Cells) -> anndata.AnnData:
        return self._whole[cells.obs.index].copy()


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Measure with the same random numbers each time, and leave the model's training as it would be."""
    was_training = model.module.training
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model.module.eval()
        yield
    model.module.train(was_training)


def _elbo(model: Any, adata: anndata.AnnData) -> float:
    with _evaluating(model):
        return float(model.get_elbo(adata.copy()))


def _accuracy(model: Any, adata: anndata.AnnData) -> float:
    with _evaluating(model):
        return 100 * float(np.mean(model.predict(adata.copy()) == adata.obs["cell_type"].to_numpy()))


def scanvi(path: Path, seed: int, epochs: int) -> Figures:
    """SCVI and then SCANVI, on four fifths of the cells."""
    data = _Data(path)
    train, held_out = data.cells.split(0.8)
    known, test = data.adata(train), data.adata(held_out)
    # A held-out cell may have a type that no labelled cell has, and neither measure reads its label.
    test.obs["given"] = "Unknown"

    scvi.settings.seed = seed
    scvi.model.SCVI.setup_anndata(known, batch_key="batch")
    their_scvi = scvi.model.SCVI(known)
    untrained = _elbo(their_scvi, test)
    their_scvi.train(epochs, **_RUN)
    theirs = scvi.model.SCANVI.from_scvi_model(their_scvi, **_LABELS)
    before = _accuracy(theirs, test), _elbo(theirs, test)
    theirs.train(epochs, **_RUN)

    scvi.settings.seed = seed
    our_scvi = SCVI(train, batch_key="batch")
    our_scvi.train(epochs, **_RUN)
    ours = SCANVI.from_scvi_model(our_scvi, **_LABELS)
    ours.train(epochs, **_RUN)
    both = (theirs, ours.scvi_model)
    return {
        "SCVI: held-out ELBO": (untrained, _elbo(their_scvi, test), _elbo(our_scvi.scvi_model, test)),
        "SCANVI: held-out accuracy, %": (before[0], *(_accuracy(each, test) for each in both)),
        "SCANVI: held-out ELBO": (before[1], *(_elbo(each, test) for each in both)),
    }


def peakvi(path: Path, seed: int, epochs: int) -> Figures:
    data = _Data(path)
    train, held_out = data.cells.split(0.8)
    known, test = data.adata(train), data.adata(held_out)
    run = _RUN | {"lr": 1e-2, "early_stopping": False}  # The default rate is meant for 500 epochs.

    scvi.settings.seed = seed
    scvi.model.PEAKVI.setup_anndata(known, batch_key="batch")
    theirs = scvi.model.PEAKVI(known)
    before = _elbo(theirs, test)
    theirs.train(epochs, **run)

    scvi.settings.seed = seed
    ours = PEAKVI(train, batch_key="batch")
    ours.train(epochs, **run)
    return {"PEAKVI: held-out ELBO": (before, _elbo(theirs, test), _elbo(ours.scvi_model, test))}


def query(path: Path, seed: int, epochs: int) -> Figures:
    """One batch, with no labels, mapped onto one SCANVI of the other batch and all its labels."""
    data = _Data(path)
    is_first = (data.cells.obs["batch"] == data.cells.obs["batch"].mode()[0]).to_numpy()
    known = data.adata(data.cells.subset(is_first))
    cells = data.cells.subset(~is_first).assign(given=["Unknown"] * (~is_first).sum())
    new = data.adata(cells)
    known.obs["given"], new.obs["given"] = known.obs["cell_type"], "Unknown"

    scvi.settings.seed = seed
    scvi.model.SCANVI.setup_anndata(known, batch_key="batch", **_LABELS)
    reference = scvi.model.SCANVI(known, **_ARCHES)
    reference.train(2 * epochs, **_RUN)
    with tempfile.TemporaryDirectory() as folder:
        reference.save(folder, overwrite=True)
        theirs = scvi.model.SCANVI.load_query_data(new, folder, accelerator="cpu")
        ours = SCANVI.load_query_data(cells, folder, accelerator="cpu")
    ours.scvi_model.module.load_state_dict(theirs.module.state_dict())  # The new batch's weights are random.
    before = _accuracy(theirs, new), _elbo(theirs, new)
    theirs.train(2 * epochs, plan_kwargs={"weight_decay": 0.0}, **_RUN)
    ours.train(2 * epochs, **_RUN)
    both = (theirs, ours.scvi_model)
    return {
        "A query onto SCANVI: accuracy, %": (before[0], *(_accuracy(each, new) for each in both)),
        "A query onto SCANVI: ELBO": (before[1], *(_elbo(each, new) for each in both)),
    }
