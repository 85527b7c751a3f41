"""What a cache costs: its size, and the time and memory that building it takes."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, in_fresh_process, keep_freed_memory, memory_in_use
from benchmarks.scale import Scale
from benchmarks.work import Work


def building(data: Datasets, scale: Scale) -> dict[str, float]:
    """A folder from the gzip h5ad, beside a sparse epoch of that file; and memory at ten times the cells."""
    small, large = Work("rna.gzip.h5ad"), Work("tenfold.gzip.h5ad")
    for work in (small, large):
        data.prepare(work)
    figures = in_fresh_process(partial(_time_and_size, data.folder / small.dataset, scale.max_repeats))
    for name, work in (("peak_bytes", small), ("peak_bytes_tenfold", large)):
        before, seen = memory_in_use(), [0]
        with Remote(lambda work=work: partial(_build, data.folder / work.dataset)) as remote:
            remote.call("__call__", meanwhile=lambda seen=seen: seen.append(memory_in_use()))
        figures[name] = max(seen) - before
    return figures


def _build(path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        cellpipes.open(path).cache(folder)


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _time_and_size(path: Path, repeats: int) -> dict[str, float]:
    keep_freed_memory()
    cells, builds, epochs = cellpipes.open(path), [], []
    for _ in range(repeats + 1):
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            builds.append(_seconds(partial(cells.cache, folder)))
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
        epochs.append(_seconds(lambda: sum(1 for _ in cells.shuffle(seed=0, block=32).batch(256))))
    with h5py.File(path) as file:
        n_values = len(file["X/data"])
    return {
        "build_seconds": statistics.median(builds[1:]),
        "epoch_seconds": statistics.median(epochs[1:]),
        "bytes_per_value": size / n_values,
    }
