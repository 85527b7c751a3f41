"""What a user waits for: compiling the kernels, and the batches of a training loop."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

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
cells.qc("X")
genes = cells.highly_variable("X", 2000)
pipe = cells.cache().shuffle(seed=0).batch(256).normalize("X").log1p("X").select("X", genes)
next(iter(pipe.scale("X", pipe.statistics("X"))))
print(time.process_time())
"""


def compiling(data: Datasets) -> list[Row]:
    command = [sys.executable, "-c", _FIRST_USE, data.path(_RNA.dataset)]
    with tempfile.TemporaryDirectory() as kernels:
        environment = os.environ | {"NUMBA_CACHE_DIR": kernels}
        first, second = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
    return [
        Row("The first run after installing", seconds=first),
        Row("The second run", seconds=second),
        Row("Compiling, which is the difference", seconds=first - second),
    ]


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
        "The first run starts with an empty cache of kernels.",
        compiling,
        _generate,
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
