"""Batches of Python objects from worker processes, by cellpipes and by torch's DataLoader."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader

import cellpipes
from benchmarks.contenders.tensors import worker_options
from benchmarks.datasets import Datasets, Specimen
from benchmarks.work import Feed, Work


def build(work: Work, data: Datasets, *, way: str, workers: int) -> Feed:
    """``way`` is ``"DataLoader"``, or for cellpipes ``"attached"`` or ``"returned"``."""
    objects = data.in_memory(work.dataset)
    if way == "DataLoader":
        options = worker_options(workers)
        return Feed(DataLoader(objects, work.batch_size, shuffle=True, collate_fn=_collate, **options))
    dataset = _Dataset(objects, with_objects=way == "returned")
    pipe = cellpipes.indexed(dataset).shuffle(seed=0).batch(work.batch_size)
    loader = (pipe.attach("X", objects) if way == "attached" else pipe).loader(workers=workers)
    return Feed(loader, close=loader.shutdown)


def _collate(objects: list[Specimen]) -> dict[str, Any]:
    labels = np.array([specimen.cell_type for specimen in objects])
    return {"X": objects, "cell_type": labels, "row": np.array([specimen.row for specimen in objects])}


class _Dataset:
    def __init__(self, objects: list[Specimen], *, with_objects: bool) -> None:
        self.objects, self.with_objects = objects, with_objects

    def __len__(self) -> int:
        return len(self.objects)

    def __getitem__(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        batch = _collate([self.objects[row] for row in rows])
        if not self.with_objects:
            del batch["X"]
        return batch
