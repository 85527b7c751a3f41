"""scDataset over anndata's on-disk sparse matrices, which spares it building an AnnData for each fetch."""

from pathlib import Path
from typing import Any

import anndata
import h5py
import hdf5plugin  # noqa: F401  (registers the Blosc and zstd filters)
import numpy as np
import pandas as pd
import scipy.sparse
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

    files = _Files(data.paths(work.dataset))
    strategy = BlockShuffling(block_size=work.block)
    dataset = scDataset(files, strategy, work.batch_size, fetch_factor, batch_callback=take, seed=0)
    # Its documentation recommends prefetching one batch more than a fetch.
    loader = DataLoader(dataset, batch_size=None, **worker_options(workers, fetch_factor + 1))
    return Feed(loader, dataset.fetch_size * max(workers, 1), densify_in_loop if in_loop else dict)


class _Files:
    """h5ad or h5mu files, stacked, and indexed by sorted rows."""

    def __init__(self, paths: list[Path]) -> None:
        files = [h5py.File(path) for path in paths]
        tables = [anndata.io.read_elem(file["obs"]) for file in files]
        self.columns = columns(pd.concat(tables))
        self.starts = np.cumsum([0, *map(len, tables)])
        elements = {key: f"mod/{key}/X" for key in files[0].get("mod", [])} or {"X": "X"}
        self.matrices = {
            key: [anndata.io.sparse_dataset(file[element], should_cache_indptr=True) for file in files]
            for key, element in elements.items()
        }

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        per_file = np.split(rows, rows.searchsorted(self.starts[1:-1]))
        fetched = {key: column[rows] for key, column in self.columns.items()}
        for key, parts in self.matrices.items():
            read = [parts[i][wanted - self.starts[i]] for i, wanted in enumerate(per_file) if len(wanted)]
            fetched[key] = scipy.sparse.vstack(read) if len(read) > 1 else read[0]
        return fetched
