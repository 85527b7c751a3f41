"""How fast each model trains on either loader."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import scvi
from lightning.pytorch.callbacks import LambdaCallback

import cellpipes.scvi
from benchmarks.processes import in_fresh_process, keep_freed_memory

_RUN = {"accelerator": "cpu", "enable_progress_bar": False, "early_stopping": False, "train_size": 1.0}
_LABELS = {"labels_key": "given", "unlabeled_category": "Unknown"}
_ROWS = slice(None, None, 8)  # An epoch of about a second.


def compare(path: Path, models: Sequence[str], repeats: int) -> dict[str, float]:
    return {
        f"{name}, {loader}": in_fresh_process(partial(_cells_per_second, name, loader, path, repeats))
        for name in models
        for loader in ("own", "cellpipes")
    }


def _cells_per_second(name: str, loader: str, path: Path, repeats: int) -> float:
    """Return the median over the epochs after the first. One cell in twenty has a label."""
    keep_freed_memory()
    adata = anndata.read_h5ad(path)[_ROWS].copy()
    adata.obs["given"] = np.where(np.arange(adata.n_obs) % 20, "Unknown", adata.obs["cell_type"].astype(str))
    adata.obs["study"] = "new"
    columns = {key: adata.obs[key].to_numpy() for key in ("given", "study")}
    cells = cellpipes.open(path).subset(_ROWS).assign(**columns)
    if "query" in name:
        with tempfile.TemporaryDirectory() as folder:
            _reference(adata).save(folder, overwrite=True)
            kind, query = (scvi.model.SCANVI, adata) if loader == "own" else (cellpipes.scvi.SCANVI, cells)
            model = kind.load_query_data(query, folder, accelerator="cpu")
        return adata.n_obs / _epoch_seconds(model, repeats, plan_kwargs={"weight_decay": 0.0})
    keys = _LABELS if name == "SCANVI" else {}
    if loader == "own":
        getattr(scvi.model, name).setup_anndata(adata, **keys)
        model = getattr(scvi.model, name)(adata)
    else:
        model = getattr(cellpipes.scvi, name)(cells, **keys)
    return adata.n_obs / _epoch_seconds(model, repeats)


def _reference(query: anndata.AnnData) -> Any:
    known = query[::20].copy()  # The labelled cells, so that it has each of the query's classes.
    known.obs["study"] = "old"
    scvi.model.SCANVI.setup_anndata(known, batch_key="study", **_LABELS)
    reference = scvi.model.SCANVI(known, encode_covariates=True)
    reference.train(1, **_RUN)
    return reference


def _epoch_seconds(model: Any, repeats: int, **options: Any) -> float:
    ends: list[float] = []
    clock = LambdaCallback(on_train_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.train(repeats + 1, callbacks=[clock], **_RUN, **options)
    return float(statistics.median(np.diff(ends)))
