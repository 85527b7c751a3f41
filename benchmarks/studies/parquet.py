"""The default shuffle of a simulated atlas in Tahoe-100M's layout, against pyarrow reading it in order."""

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from scipy.sparse import csr_matrix, vstack

import cellpipes
import cellpipes.simulate
from benchmarks.datasets import Datasets
from benchmarks.processes import keep_freed_memory
from benchmarks.scale import Scale
from benchmarks.truth import Truth
from benchmarks.work import Work

_LISTS = ["genes", "expressions"]
# Tahoe-100M's.
_GENES, _GENES_PER_CELL, _PLATES, _FIRST_TOKEN = 62_710, 1_450, 14, 3
# A file is one row group: at full scale, of 1,000 cells, which are read whole, or of 4,000, read in parts.
_FILES_IN_PLATE = {"small": 20, "large": 5}
_MOST_REPEATS = 3


def shuffled(data: Datasets, scale: Scale) -> dict[str, float]:
    """Cells a second, and the plates' entropy. At full scale an epoch is more than two shuffle windows."""
    keep_freed_memory()
    figures = {}
    with tempfile.TemporaryDirectory(dir=data.folder) as scratch:
        drawn = cellpipes.simulate.tahoe(
            Path(scratch, "drawn"),
            scale.cells // 20 * _PLATES,
            n_genes=_GENES,
            genes_per_cell=min(_GENES_PER_CELL, scale.genes_per_cell),
            file_rows=scale.cells // 20,
        )
        for name, n_files in _FILES_IN_PLATE.items():
            folder, rows = Path(scratch, name), scale.cells // n_files
            truth = _enlarge(drawn, folder, rows, scale.cells)
            found = _race(folder, truth, min(scale.max_repeats, _MOST_REPEATS)) | {"rows": rows}
            figures |= {f"{name}_{key}": value for key, value in found.items()}
    return figures


def _enlarge(drawn: Path, folder: Path, group_rows: int, plate_cells: int) -> Truth:
    """Repeat each plate's cells, as drawing them all would take minutes."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    shutil.copytree(drawn / "metadata", folder / "metadata")
    plates, rows = [], []
    for plate, path in enumerate(sorted(drawn.glob("data/*"))):
        table = pq.read_table(path)
        first = folder / f"train-{plate:02}-000.parquet"
        pq.write_table(pa.concat_tables([table] * (group_rows // len(table))), first)
        for copy in range(1, plate_cells // group_rows):
            os.link(first, folder / f"train-{plate:02}-{copy:03}.parquet")
        tokens, values = (table[name].combine_chunks() for name in _LISTS)
        by_token = csr_matrix(
            (values.values.to_numpy(), tokens.values.to_numpy(), tokens.offsets.to_numpy()),
            (len(table), _FIRST_TOKEN + _GENES),
        )
        plates.append(by_token[:, _FIRST_TOKEN:])
        rows.append(plate * len(table) + np.arange(plate_cells) % len(table))
    labels = np.repeat(np.arange(_PLATES), plate_cells)
    checksums = Truth.of({"X": vstack(plates, "csr")}, labels).checksums["X"]
    return Truth(labels, {"X": _GENES}, {"X": checksums[np.concatenate(rows)]})


def _race(folder: Path, truth: Truth, repeats: int) -> dict[str, float]:
    files, n_cells = sorted(folder.glob("*.parquet")), len(truth.labels)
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
        ours = statistics.median(_seconds(partial(_epoch, loader)) for _ in range(repeats))

    ways = [partial(way, rows=rows) for way in (_scanned, _on_threads) for rows in (64, 256, 1024, 1 << 16)]
    best = min(ways, key=lambda way: _seconds(partial(way, files[:: len(files) // _PLATES])))
    theirs = statistics.median(_seconds(partial(best, files)) for _ in range(repeats))
    return {
        "speed": n_cells / ours,
        "pyarrow_speed": n_cells / theirs,
        "entropy": truth.relative_entropy(batches),
    }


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


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
