"""The plain loop: `X[rows].toarray()`, or a recipe in scipy and numpy, on matrices in memory."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks import recipes
from benchmarks.contenders.tensors import as_tensor, columns, matrices
from benchmarks.datasets import Datasets
from benchmarks.work import Feed, Work


def build(work: Work, data: Datasets, *, beforehand: bool = False) -> Feed:
    """With ``beforehand``, all cells are prepared at once, and a batch is only sliced and densified."""
    return Feed(_Slices(work, data, beforehand), work.batch_size)


class _Slices:
    def __init__(self, work: Work, data: Datasets, beforehand: bool) -> None:
        held = data.in_memory(work.dataset)
        self.work, self.matrices, self.columns = work, matrices(held), columns(held.obs)
        self.rng = np.random.default_rng(0)
        if beforehand:
            self.work = replace(work, output="dense")
            self.matrices = {key: recipes.prepare(x, key) for key, x in self.matrices.items()}

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        order = self.rng.permutation(len(self.columns["row"]))
        for start in range(0, len(order), self.work.batch_size):
            rows = order[start : start + self.work.batch_size]
            batch = self._values(rows)
            yield batch | {key: torch.from_numpy(column[rows]) for key, column in self.columns.items()}

    def _values(self, rows: NDArray[np.int64]) -> dict[str, torch.Tensor]:
        if self.work.output == "tokens":
            return {"X_tokens": torch.from_numpy(recipes.tokenize(self.matrices["X"], rows))}
        if self.work.output == "prepared":
            return {
                key: as_tensor(recipes.prepare(x[rows], key), dense=True) for key, x in self.matrices.items()
            }
        return {
            key: as_tensor(x[rows], dense=self.work.output != "sparse") for key, x in self.matrices.items()
        }
