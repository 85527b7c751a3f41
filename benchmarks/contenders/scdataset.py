"""scDataset over anndata's on-disk sparse matrices, which spares it building an AnnData for each fetch."""

from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import torch
from numpy.typing import NDArray
from scdataset import BlockShuffling, scDataset
from torch.utils.data import DataLoader

from benchmarks.contenders.tensors import as_tensor, columns, densify_in_loop, worker_options
from benchmarks.datasets import Datasets
from benchmarks.work import Feed, Work


def build(work: Work, data: Datasets, *, fetch: int, workers: int = 0, densify: str = "batch") -> Feed:
    """With ``densify="loop"``, workers send sparse batches and the training process densifies them."""
    in_loop = work.output == "dense" and densify == "loop"
    dense = work.output == "dense" and not in_loop
    fetch_factor = max(fetch // work.batch_size, 1)

    def take(fetched: dict[str, Any], rows: NDArray[np.int64]) -> dict[str, torch.Tensor]:
        return {
            key: as_tensor(x[rows], dense=dense) if x.ndim == 2 else torch.from_numpy(x[rows])
            for key, x in fetched.items()
        }

    file = _File(data.path(work.dataset))
    strategy = BlockShuffling(block_size=work.block)
    dataset = scDataset(file, strategy, work.batch_size, fetch_factor, batch_callback=take, seed=0)
    # Its documentation recommends prefetching one batch more than a fetch.
    loader = DataLoader(dataset, batch_size=None, **worker_options(workers, fetch_factor + 1))
    return Feed(loader, dataset.fetch_size * max(workers, 1), densify_in_loop if in_loop else dict)


class _File:
    """An h5ad file, indexed by sorted rows."""

    def __init__(self, path: Path) -> None:
        file = h5py.File(path)
        self.fields = columns(anndata.io.read_elem(file["obs"]))
        self.fields["X"] = anndata.io.sparse_dataset(file["X"], should_cache_indptr=True)

    def __len__(self) -> int:
        return len(self.fields["row"])

    def __getitem__(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        return {key: field[rows] for key, field in self.fields.items()}
