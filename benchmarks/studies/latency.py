"""How long the training loop waits: for its first batch, and between steps."""

import statistics
import time
from functools import partial

from benchmarks.cases import ours
from benchmarks.contenders.cellpipes import build
from benchmarks.datasets import Datasets
from benchmarks.processes import in_fresh_process, keep_freed_memory
from benchmarks.race import start
from benchmarks.scale import Scale
from benchmarks.work import Work

STEP_SECONDS = 0.02


def first_batch(data: Datasets, scale: Scale) -> dict[str, float]:
    """From ``open`` of the h5mu to a dense batch, in a process that has yet to load the compiled kernels."""
    work = Work("multiome.h5mu", block="auto")
    data.prepare(work)
    seconds = []
    for _ in range(scale.max_repeats + 1):
        with start(ours(work), {}, data) as remote:
            seconds.append(remote.call("first_batch"))
    return {"seconds": statistics.median(seconds[1:])}  # the first may have had to compile


def waiting(data: Datasets, scale: Scale) -> dict[str, float]:
    """The share of a second epoch spent waiting, with a step that sleeps, as if for a GPU."""
    work = Work("rna.h5ad", block="auto")
    data.prepare(work)
    figures = {}
    for workers in (0, 2):
        measured, reported = in_fresh_process(partial(_wait_shares, work, data, workers))
        figures |= {f"measured_{workers}": measured, f"reported_{workers}": reported}
    return figures


def _wait_shares(work: Work, data: Datasets, workers: int) -> tuple[float, float]:
    keep_freed_memory()
    with build(work, data, workers=workers).batches as loader:
        for _ in loader:
            pass
        stepping = 0.0
        began = time.perf_counter()
        for _ in loader:
            step_began = time.perf_counter()
            time.sleep(STEP_SECONDS)
            stepping += time.perf_counter() - step_began
        return 1 - stepping / (time.perf_counter() - began), loader.stats().wait_share
