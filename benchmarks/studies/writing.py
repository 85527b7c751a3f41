"""`write` from a file, against anndata's `write_h5ad` of the same rows from memory."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anndata

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, in_fresh_process, keep_freed_memory, peak_memory
from benchmarks.results import Row
from benchmarks.study import Study, median_seconds
from benchmarks.work import Work

_FILES = ("rna.h5ad", "tenfold.h5ad")


def run(data: Datasets) -> list[Row]:
    for name in _FILES:
        data.prepare(Work(name))
    small, large = map(data.path, _FILES)
    seconds = in_fresh_process(partial(_seconds, small, data.scale.max_repeats))
    memory = {"`write`": _memory(small)}
    return [
        *(Row(label, speed=data.scale.cells / s, memory=memory.get(label)) for label, s in seconds.items()),
        Row("`write`, ten times the cells", memory=_memory(large)),
    ]


def _in_new_folder(write: Callable[[Path], object]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "out.h5ad"))


def _seconds(path: Path, repeats: int) -> dict[str, float]:
    keep_freed_memory()
    cells, held = cellpipes.open(path), anndata.read_h5ad(path)

    def write_and_sync(out: Path) -> None:
        held.write_h5ad(out)
        with out.open("rb") as file:
            os.fsync(file.fileno())

    writers = {
        "`write`": cells.batch().write,
        "anndata's `write_h5ad`": held.write_h5ad,
        "anndata's `write_h5ad`, then `fsync`": write_and_sync,
    }
    return median_seconds(
        {label: partial(_in_new_folder, write) for label, write in writers.items()}, repeats
    )


def _memory(path: Path) -> int:
    def open_and_write() -> None:
        _in_new_folder(cellpipes.open(path).batch().write)

    return peak_memory(partial(Remote, lambda: open_and_write), "__call__")


STUDY = Study(
    "writing",
    "Writing sparse rows",
    "The speed is the median of 5 calls, made in turn in one process after a round to warm up. Each writes "
    "an h5ad to the temporary folder, and deletes it. cellpipes reads the RNA h5ad, and waits until its file "
    "is on the disk. anndata has the matrix in memory, and leaves its file in the page cache. Memory counts "
    "from before opening the file.",
    run,
    lambda data: list(map(data.path, _FILES)),
)
