"""The default shuffle of a simulated atlas in Tahoe-100M's layout, against pyarrow reading it in order."""

import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from scipy.sparse import csr_matrix

import cellpipes
import cellpipes.simulate
from benchmarks.datasets import Datasets
from benchmarks.processes import keep_freed_memory
from benchmarks.results import OURS, Row
from benchmarks.scale import Scale
from benchmarks.study import Study, seconds_of
from benchmarks.truth import Truth
from benchmarks.work import Work

_LISTS = ["genes", "expressions"]
# Tahoe-100M's.
_GENES, _GENES_PER_CELL, _PLATES, _FIRST_TOKEN = 62_710, 1_450, 14, 3
# A file is one row group, of 1,000 cells at full scale. An epoch is then more than two shuffle windows.
_FILES_IN_PLATE = 20


def _generate(data: Datasets) -> Path:
    return data.once("tahoe", partial(_write, data.scale))


def _write(scale: Scale, folder: Path) -> None:
    """Draw one file for each plate, and link to it, as drawing all the cells would take minutes."""
    import pyarrow.parquet as pq

    rows, per_cell = scale.cells // _FILES_IN_PLATE, min(_GENES_PER_CELL, scale.genes_per_cell)
    cellpipes.simulate.tahoe(folder, rows * _PLATES, n_genes=_GENES, genes_per_cell=per_cell, file_rows=rows)
    checksums, labels = [], np.repeat(np.arange(_PLATES), scale.cells)
    for plate, drawn in enumerate(sorted(folder.glob("data/*"))):
        table, first = pq.read_table(drawn), drawn.with_name(f"plate-{plate:02}-00.parquet")
        drawn.unlink()
        pq.write_table(table, first)
        for copy in range(1, _FILES_IN_PLATE):
            os.link(first, first.with_name(f"plate-{plate:02}-{copy:02}.parquet"))
        tokens, values = (table[name].combine_chunks() for name in _LISTS)
        by_token = csr_matrix(
            (values.values.to_numpy(), tokens.values.to_numpy(), tokens.offsets.to_numpy()),
            (rows, _FIRST_TOKEN + _GENES),
        )
        checksums += [Truth.of({"X": by_token[:, _FIRST_TOKEN:]}, labels).checksums["X"]] * _FILES_IN_PLATE
    Truth(labels, {"X": _GENES}, {"X": np.concatenate(checksums)}).save(folder.with_suffix(".truth.npz"))


def run(data: Datasets) -> list[Row]:
    keep_freed_memory()
    folder, repeats = _generate(data), min(data.scale.max_repeats, 3)
    files, truth = sorted(folder.glob("data/*")), data.truth(folder.name)
    labels = [f"plate{plate + 1}" for plate in range(_PLATES)]
    cells = cellpipes.open(folder, obs={"cell_type": "plate"}, categories={"cell_type": labels})
    with cells.shuffle(seed=0).batch(256).loader() as loader:
        batches = []
        for batch in loader:
            given = {"X": batch["X"].to_torch(), "cell_type": batch["cell_type"], "row": batch["index"]}
            truth.check_batch(given, Work(folder.name, output="sparse"))
            batches.append(batch["index"].numpy().copy())
        truth.check_rows(batches, whole_epoch=True)
        # Each epoch follows straight on another, so that its early reads gain nothing from a pause.
        ours = statistics.median(seconds_of(partial(_epoch, loader)) for _ in range(repeats))

    ways = [partial(way, rows=rows) for way in (_scanned, _on_threads) for rows in (64, 256, 1024, 1 << 16)]
    best = min(ways, key=lambda way: seconds_of(partial(way, files[:: len(files) // _PLATES])))
    theirs = statistics.median(seconds_of(partial(best, files)) for _ in range(repeats))
    return [
        Row(OURS, speed=len(cells) / ours, entropy=truth.relative_entropy(batches)),
        Row("pyarrow, in order", speed=len(cells) / theirs),
    ]


def _epoch(loader: cellpipes.Loader) -> int:
    return sum(len(batch["X"].to_torch()) for batch in loader)


def _scanned(files: Sequence[Path], rows: int) -> int:
    import pyarrow.dataset

    return sum(map(len, pyarrow.dataset.dataset(files).to_batches(columns=_LISTS, batch_size=rows)))


def _on_threads(files: Sequence[Path], rows: int) -> int:
    import pyarrow.parquet as pq

    def read(path: Path) -> int:
        with pq.ParquetFile(path) as file:
            return sum(map(len, file.iter_batches(rows, columns=_LISTS, use_threads=False)))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return sum(threads.map(read, files))


STUDY = Study(
    "parquet",
    "Parquet in the layout of Tahoe-100M",
    "The atlas has 14 plates of 20,000 cells, with 62,710 genes and about 1,450 non-zeros a cell. Each plate "
    "repeats one row group of 1,000 cells. cellpipes gives sparse batches with the default shuffle, and the "
    "entropy is that of the plates. pyarrow only decodes the two list columns, with the fastest of four "
    "batch sizes, on its dataset scanner or on a thread for each core. The speed is the median of 3 epochs.",
    run,
    _generate,
)
