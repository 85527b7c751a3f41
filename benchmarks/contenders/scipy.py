"""The plain loop: `X[rows].toarray()` on matrices in memory."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.contenders.tensors import as_tensor, columns, matrices
from benchmarks.datasets import Datasets
from benchmarks.work import Feed, Work


def build(work: Work, data: Datasets) -> Feed:
    return Feed(_Slices(work, data), work.batch_size)


class _Slices:
    def __init__(self, work: Work, data: Datasets) -> None:
        held = data.in_memory(work.dataset)
        self.work, self.matrices, self.columns = work, matrices(held), columns(held.obs)
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        order = self.rng.permutation(len(self.columns["row"]))
        dense = self.work.output == "dense"
        for start in range(0, len(order), self.work.batch_size):
            rows = order[start : start + self.work.batch_size]
            batch = {key: as_tensor(x[rows], dense=dense) for key, x in self.matrices.items()}
            yield batch | {key: torch.from_numpy(column[rows]) for key, column in self.columns.items()}
