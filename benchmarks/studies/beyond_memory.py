"""Prepared batches from a cache folder of all genes that is larger than the machine's memory."""

import math
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

import cellpipes
from benchmarks import recipes
from benchmarks.datasets import Datasets
from benchmarks.processes import keep_freed_memory
from benchmarks.results import Row
from benchmarks.scale import FULL
from benchmarks.study import Study
from benchmarks.truth import Truth
from benchmarks.work import Work
from cellpipes._runtime.machine import memory_limit

_WORK = Work("rna.h5ad", output="prepared")
_CACHE_TO_MEMORY = 1.25
# The options of `shuffle`, and the seconds after which the epoch is cut short.
_ORDERS = {"In stored order": (None, 60), "The default shuffle": ({}, 60), "`block=1`": ({"block": 1}, 25)}
# One batch in so many counts towards the entropy.
_SAMPLED = 16


def run(data: Datasets) -> list[Row]:
    keep_freed_memory()
    path, truth = data.path(_WORK.dataset), data.truth(_WORK.dataset)
    with tempfile.TemporaryDirectory(dir=data.folder) as name:
        one, folder = Path(name, "one"), Path(name, "all")
        small = cellpipes.open(path, obs=["cell_type", "row"]).cache(one)
        _epoch(small.shuffle(seed=0), truth, 60)  # Compiles the kernels.
        copies = math.ceil(_CACHE_TO_MEMORY * memory_limit() / _size(one)) if data.scale == FULL else 3
        shutil.rmtree(one)
        cells = cellpipes.open([path] * copies, obs=["cell_type", "row"]).cache(folder)
        # A cell's label is its file and its type, by which each file is sorted.
        labels = (np.arange(copies)[:, None] * (truth.labels.max() + 1) + truth.labels).ravel()
        rows = []
        for label, (options, seconds) in _ORDERS.items():
            _evict(folder)
            speed, batches = _epoch(
                cells if options is None else cells.shuffle(seed=0, **options), truth, seconds
            )
            entropy = Truth(labels, {}, {}).relative_entropy(batches)
            rows.append(Row(label, f"{_size(folder) / 2**30:.3g} GiB", speed=speed, entropy=entropy))
        return rows


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _epoch(cells: cellpipes.Cells, truth: Truth, most_seconds: float) -> tuple[float, list[np.ndarray]]:
    """Return the speed, and the rows of some batches. The last batch is checked afterwards."""
    start, n_cells, sampled = time.perf_counter(), 0, []
    with recipes.with_stages(cells.batch(_WORK.batch_size), _WORK.output).loader() as loader:
        for step, batch in enumerate(loader):
            n_cells += len(batch["index"])
            if step % _SAMPLED == 0:
                sampled.append(batch["index"].numpy().copy())
            if (seconds := time.perf_counter() - start) > most_seconds:
                break
    truth.check_batch(batch, _WORK)
    return n_cells / seconds, sampled


STUDY = Study(
    "beyond-memory",
    "A cache folder larger than memory → prepared",
    "The cache holds all genes of a list that names one h5ad many times, and is a quarter larger than the "
    "machine's memory. Each speed is of one epoch that starts with none of it in the page cache, cut short "
    "after 60 s, or 25 s for `block=1`. For the entropy, each cell type of each list item is a label, so "
    "there are thousands.",
    run,
    lambda data: data.path(_WORK.dataset),
)
