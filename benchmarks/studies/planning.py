"""The time and memory that it takes to plan an epoch of an atlas."""

import time
from functools import partial
from typing import Any

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import in_fresh_process, proc_sizes
from benchmarks.scale import Scale


def planning(data: Datasets, scale: Scale) -> dict[str, float]:
    figures = {}
    for name, options in {"uniform": {}, "blocks": {"block": 32, "window": 16384}}.items():
        seconds, peak = in_fresh_process(partial(_plan, scale.planned_cells, options))
        figures |= {f"{name}_seconds": seconds, f"{name}_bytes": peak}
    return figures


class _RowNumbers:
    def __init__(self, n_cells: int) -> None:
        self.n_cells = n_cells

    def __len__(self) -> int:
        return self.n_cells

    def __getitem__(self, rows: Any) -> Any:
        return rows


def _plan(n_cells: int, options: dict[str, int]) -> tuple[float, int]:
    before = proc_sizes("self/status")["VmRSS"]
    start = time.perf_counter()
    with cellpipes.indexed(_RowNumbers(n_cells)).shuffle(seed=0, **options).batch(256).loader() as loader:
        next(iter(loader))
        return time.perf_counter() - start, proc_sizes("self/status")["VmHWM"] - before
