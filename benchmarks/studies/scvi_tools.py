"""How fast the models of scvi-tools train on their own loader and on cellpipes."""

import logging
import time
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path

import anndata
import numpy as np

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import in_fresh_process, keep_freed_memory
from benchmarks.results import Row
from benchmarks.study import Study

_RUN = {"accelerator": "cpu", "enable_progress_bar": False, "early_stopping": False, "train_size": 1.0}
_ROWS = slice(None, None, 8)  # An epoch of about a second.


def run(data: Datasets) -> list[Row]:
    import_module("cellpipes.scvi")  # Once, for all the forks. No other study needs it.
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    speed = partial(_cells_per_second, data.path("narrow.h5ad"), data.scale.max_repeats)
    return [
        Row(f"{name}, on {loader}", speed=in_fresh_process(partial(speed, name, loader)))
        for name in ("SCVI", "SCANVI", "PEAKVI")
        for loader in ("its own loader", "cellpipes")
    ]


def _cells_per_second(path: Path, repeats: int, name: str, loader: str) -> float:
    import scvi
    from lightning.pytorch.callbacks import LambdaCallback

    keep_freed_memory()
    adata = anndata.read_h5ad(path)[_ROWS].copy()
    adata.obs["given"] = np.where(np.arange(adata.n_obs) % 20, "Unknown", adata.obs["cell_type"].astype(str))
    keys = {"labels_key": "given", "unlabeled_category": "Unknown"} if name == "SCANVI" else {}
    if loader == "cellpipes":
        cells = cellpipes.open(path).subset(_ROWS).assign(given=adata.obs["given"].to_numpy())
        model = getattr(cellpipes.scvi, name)(cells, **keys)
    else:
        getattr(scvi.model, name).setup_anndata(adata, **keys)
        model = getattr(scvi.model, name)(adata)
    ends: list[float] = []
    clock = LambdaCallback(on_train_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.train(repeats + 1, callbacks=[clock], **_RUN)
    return adata.n_obs / float(np.median(np.diff(ends)))


STUDY = Study(
    "scvi-tools",
    "Training the models of scvi-tools",
    "The data is 2,500 simulated cells by 2,000 features, and one cell in twenty has a label. cellpipes "
    "reads an h5ad, and the loader of scvi-tools has the cells in memory. The speed is the median of 5 "
    "epochs after a first, with each model's default size and batches of 128.",
    run,
    lambda data: data.path("narrow.h5ad"),
)
