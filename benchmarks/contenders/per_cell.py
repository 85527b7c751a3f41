"""The usual recipe: a Dataset that returns one sparse cell, and a collate function that densifies."""

from typing import Any

import scipy.sparse
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.contenders.tensors import as_tensor, columns, matrices, worker_options
from benchmarks.datasets import Datasets
from benchmarks.work import Feed, Work


def build(work: Work, data: Datasets, *, workers: int = 0, densify: str = "cell") -> Feed:
    """``densify`` is ``"cell"`` to stack dense cells, or ``"batch"`` to stack sparse cells first."""
    collate = _stack_dense if densify == "cell" else _stack_sparse
    cells = _Cells(data.in_memory(work.dataset))
    loader = DataLoader(cells, work.batch_size, shuffle=True, collate_fn=collate, **worker_options(workers))
    return Feed(loader, work.batch_size * max(workers, 1))


class _Cells(Dataset[dict[str, Any]]):
    def __init__(self, held: Any) -> None:
        self.fields = matrices(held) | columns(held.obs)

    def __len__(self) -> int:
        return len(self.fields["row"])

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {key: field[row] for key, field in self.fields.items()}


def _stack_dense(cells: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    return {
        key: torch.cat([as_tensor(cell[key], dense=True) for cell in cells])
        if scipy.sparse.issparse(first)
        else torch.tensor([cell[key] for cell in cells])
        for key, first in cells[0].items()
    }


def _stack_sparse(cells: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    return {
        key: as_tensor(scipy.sparse.vstack([cell[key] for cell in cells]), dense=True)
        if scipy.sparse.issparse(first)
        else torch.tensor([cell[key] for cell in cells])
        for key, first in cells[0].items()
    }
