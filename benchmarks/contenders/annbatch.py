"""annbatch, with the zarrs codecs that its documentation asks for."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import torch
import zarr
from annbatch import DatasetCollection, Loader
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.contenders.tensors import as_tensor, columns, densify_in_loop, worker_options
from benchmarks.datasets import Datasets
from benchmarks.work import Feed, Work

_ZARRS = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}
_OBS = ["cell_type", "row"]


def convert(sources: list[Path], store: Path) -> None:
    """Write its shuffled, sharded store, with its defaults."""
    with zarr.config.set(_ZARRS), anndata.settings.override(remove_unused_categories=False):
        DatasetCollection(store).add_adatas(sources, rng=np.random.default_rng(0))


def build(work: Work, data: Datasets, *, chunk: int, preload: int, workers: int = 0) -> Feed:
    zarr.config.set(_ZARRS)
    preload = max(preload, work.batch_size)
    dense = work.output == "dense"
    if not workers:
        return Feed(_Batches(work, data, chunk, preload, dense=dense), preload)
    batches = _Batches(work, data, chunk, preload, dense=False)
    options = worker_options(workers, preload // work.batch_size + 1)
    loader = DataLoader(batches, batch_size=None, **options)
    return Feed(loader, preload * workers, densify_in_loop if dense else dict, drops_cells=True)


def on_device(store: Path, batch_size: int, preload: int, device: torch.device) -> Any:
    """A loader of torch CSR tensors, which it assembles on the GPU with CuPy."""
    zarr.config.set(_ZARRS)
    loader = Loader(
        batch_size=batch_size,
        chunk_size=512,
        preload_nchunks=preload // 512,
        shuffle=True,
        preload_to_gpu=device.type == "cuda",
        to="torch",
        rng=np.random.default_rng(0),
    )
    for part in DatasetCollection(zarr.open_group(store, mode="r")):
        loader.add_dataset(anndata.io.sparse_dataset(part["X"]), obs=_read_obs(part))
    return loader


class _Batches(IterableDataset[dict[str, torch.Tensor]]):
    """Opens the store in the process that iterates, because the threads of zarrs do not survive a fork."""

    def __init__(self, work: Work, data: Datasets, chunk: int, preload: int, *, dense: bool) -> None:
        self.work, self.data, self.chunk, self.preload, self.dense = work, data, chunk, preload, dense

    @cached_property
    def loader(self) -> Any:
        loader = Loader(
            batch_size=self.work.batch_size,
            chunk_size=self.chunk,
            preload_nchunks=self.preload // self.chunk,
            shuffle=True,
            drop_last=get_worker_info() is not None,  # it refuses workers otherwise
            preload_to_gpu=False,
            to=None,
            rng=np.random.default_rng(0),
        )
        for part in DatasetCollection(zarr.open_group(self.data.path(self.work.dataset), mode="r")):
            loader.add_dataset(anndata.io.sparse_dataset(part["X"]), obs=_read_obs(part))
        return loader

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for batch in self.loader:
            labels = {key: torch.from_numpy(value) for key, value in columns(batch["obs"]).items()}
            yield {"X": as_tensor(batch["X"], dense=self.dense), **labels}


def _read_obs(group: zarr.Group) -> Any:
    # pandas would otherwise slice the barcodes for each batch, and nobody asks for them.
    return anndata.io.read_elem(group["obs"])[_OBS].reset_index(drop=True)
