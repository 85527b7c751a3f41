"""cellstream, which has no loader: each of two threads gathers whole batches from its converted archive."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import anndata
import cellstream
import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks import recipes
from benchmarks.contenders.tensors import as_tensor, columns
from benchmarks.datasets import Datasets
from benchmarks.work import Feed, Work


def convert(sources: list[Path], store: Path) -> None:
    (source,) = sources
    cellstream.write_sharded(source, store, layout="cell", overwrite=True)


def build(work: Work, data: Datasets, *, threads: int) -> Feed:
    batches = _Batches(work, data, threads)
    return Feed(batches, close=batches.pool.shutdown)


class _Batches:
    def __init__(self, work: Work, data: Datasets, threads: int) -> None:
        self.work, path = work, data.path(work.dataset)
        paths = {key: path / key for key in ("rna", "atac")} if path.suffix == ".stores" else {"X": path}
        self.stores = {key: cellstream.open(each) for key, each in paths.items()}
        with h5py.File(data.path("rna.h5ad")) as file:
            self.columns = columns(anndata.io.read_elem(file["obs"]))
        self.pool, self.depth, self.rng = ThreadPoolExecutor(threads), 2 * threads, np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        order = self.rng.permutation(len(self.columns["row"]))
        pending: deque[Future[dict[str, torch.Tensor]]] = deque()
        for start in range(0, len(order), self.work.batch_size):
            pending.append(self.pool.submit(self._batch, order[start : start + self.work.batch_size]))
            if len(pending) > self.depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _batch(self, rows: NDArray[np.int64]) -> dict[str, torch.Tensor]:
        batch = {key: torch.from_numpy(column[rows]) for key, column in self.columns.items()}
        for key, store in self.stores.items():
            counts = store.gather_rows(rows, n_threads=1)
            values = recipes.prepare(counts, key) if self.work.output == "prepared" else counts
            batch[key] = as_tensor(values, dense=self.work.output != "sparse")
        return batch
