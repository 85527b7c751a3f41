"""What a user waits for: compiling the kernels, and the batches of a training loop."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np

from benchmarks.contenders.cellpipes import build
from benchmarks.datasets import Datasets
from benchmarks.processes import in_fresh_process, keep_freed_memory
from benchmarks.results import OURS, Row
from benchmarks.study import Study, drain, seconds_of
from benchmarks.work import Work

_RNA = Work("rna.h5ad", block="auto")
_FIRST_USE = """
import sys, time, cellpipes
cells = cellpipes.open(sys.argv[1])
[key] = cells.var
cells.qc(key)
genes = cells.highly_variable(key, 2000)
pipe = cells.cache().shuffle(seed=0).batch(256).normalize(key).log1p(key).select(key, genes)
next(iter(pipe.scale(key, pipe.statistics(key))))
print(time.process_time())
"""


def compiling(data: Datasets) -> list[Row]:
    with tempfile.TemporaryDirectory() as kernels:

        def run_twice(path: Path, **variables: str) -> list[float]:
            command = [sys.executable, "-c", _FIRST_USE, path]
            environment = os.environ | {"NUMBA_CACHE_DIR": kernels, **variables}
            return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]

        earlier = run_twice(data.path(_RNA.dataset), PYTHONPATH=str(data.earlier_source()))
        first, second = run_twice(data.path(_RNA.dataset))
        later = {label: run_twice(path) for label, path in _other_files(data).items()}
    return [
        Row("The first run after installing", seconds=first),
        Row("The second run", seconds=second),
        Row("Compiling, which is the difference", seconds=first - second),
        Row("Compiling, in an earlier release", seconds=earlier[0] - earlier[1]),
        *(
            Row(f"Compiling after that, for {label}", seconds=one - two)
            for label, (one, two) in later.items()
        ),
    ]


def _other_files(data: Datasets) -> dict[str, Path]:
    """They have few cells, so that the time of reading them does not drown the difference."""

    def some_cells() -> anndata.AnnData:
        return anndata.read_h5ad(data.path(_RNA.dataset), backed="r")[:1000].to_memory()

    return {
        "a gzip h5ad": data.once("few.gzip.h5ad", lambda to: some_cells().write_h5ad(to, compression="gzip")),
        "a 10x file": data.once("few.h5", lambda to: _write_10x(some_cells(), to)),
    }


def _write_10x(cells: anndata.AnnData, path: Path) -> None:
    """Use Cell Ranger's types and filters."""
    genes = np.array(cells.var_names, "S")
    arrays = {
        "data": cells.X.data.astype(np.int32),
        "indices": cells.X.indices.astype(np.int64),
        "indptr": cells.X.indptr.astype(np.int64),
        "shape": np.array(cells.shape[::-1], np.int32),
        "barcodes": np.array(cells.obs_names, "S"),
        "features/id": genes,
        "features/name": genes,
        "features/feature_type": np.full(len(genes), b"Gene Expression"),
    }
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(f"matrix/{name}", data=values, compression="gzip", shuffle=True)


def waiting(data: Datasets) -> list[Row]:
    data.prepare(_RNA)
    return [
        Row(label, wait_share=in_fresh_process(partial(_wait_share, data, workers)))
        for label, workers in ((OURS, 0), (f"{OURS}, 2 workers", 2))
    ]


def _wait_share(data: Datasets, workers: int) -> float:
    keep_freed_memory()
    with build(_RNA, data, workers=workers).batches as loader:
        drain(loader)
        began = time.perf_counter()
        stepping = sum(seconds_of(partial(time.sleep, 0.02)) for _ in loader)
        return 1 - stepping / (time.perf_counter() - began)


def _generate(data: Datasets) -> None:
    data.path(_RNA.dataset)


STUDIES = [
    Study(
        "compiling",
        "Compiling the kernels",
        "The figures are the CPU time of a whole program on the RNA h5ad, imports included. It runs `qc`, "
        "`highly_variable`, `cache` and `statistics`, and takes one normalised, logged and scaled batch. "
        "The first run starts with an empty cache of kernels. The same program then reads 1,000 of the cells "
        "from other files, with the kernels that it has by then.",
        compiling,
        lambda data: (_other_files(data), data.earlier_source()),
    ),
    Study(
        "waiting",
        "Waiting in a training loop",
        "The loop takes dense batches from the RNA h5ad, and its step sleeps for 20 ms, as if for a GPU. The "
        "figure is the share of the second epoch that it spends outside that step.",
        waiting,
        _generate,
    ),
]
