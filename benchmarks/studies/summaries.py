"""`qc`, `statistics` and `highly_variable` from a file, against scanpy on the matrix in memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import anndata
import numpy as np

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, in_fresh_process, keep_freed_memory, peak_memory
from benchmarks.results import Row
from benchmarks.study import Study, drain, median_seconds
from benchmarks.work import Work

# As many as there are mitochondrial genes.
_GROUP = np.arange(13)
# One gene in so many is chosen as variable, which is about 2,000 at full scale.
_ONE_IN = 18
_FILES = ("rna.h5ad", "fivefold.h5ad", "tenfold.h5ad")

Call = Callable[[cellpipes.Cells], object]
_CALLS: dict[str, Call] = {
    "`qc`": lambda cells: cells.qc("X", mt=_GROUP),
    "`statistics`": lambda cells: cells.batch().statistics("X"),
    "`highly_variable`": lambda cells: cells.highly_variable("X", len(cells.var["X"]) // _ONE_IN),
}


def run(data: Datasets) -> list[Row]:
    for name in _FILES:
        data.prepare(Work(name))
    small, medium, large = map(data.path, _FILES)
    seconds = in_fresh_process(partial(_seconds, small, data.scale.max_repeats))
    grouped = in_fresh_process(partial(_seconds, medium, data.scale.max_repeats, "1,000 groups"))
    memory = {label: _memory(call, small) for label, call in _CALLS.items()}
    return [
        *(Row(label, speed=data.scale.cells / s, memory=memory.get(label)) for label, s in seconds.items()),
        *(
            Row(f"{label}, five times the cells", speed=5 * data.scale.cells / s)
            for label, s in grouped.items()
        ),
        *(
            Row(f"{label}, ten times the cells", memory=_memory(call, large))
            for label, call in _CALLS.items()
        ),
    ]


def _seconds(path: Path, repeats: int, only: str = "") -> dict[str, float]:
    import scanpy

    keep_freed_memory()
    cells, held = cellpipes.open(path), anndata.read_h5ad(path)
    held.var["mt"] = np.isin(np.arange(held.n_vars), _GROUP)
    groups = np.arange(held.n_obs) % 1000
    grouped = anndata.AnnData(held.X, {"group": groups.astype(str)})
    actions = {
        **{label: partial(call, cells) for label, call in _CALLS.items()},
        "`statistics` of 1,000 groups": lambda: (
            cells.assign(group=groups).batch().statistics("X", by="group")
        ),
        "Reading the sparse batches in order": lambda: drain(cells.batch()),
        "scanpy's `calculate_qc_metrics`": partial(
            scanpy.pp.calculate_qc_metrics, held, qc_vars=["mt"], percent_top=None
        ),
        "scanpy's `highly_variable_genes`": partial(
            scanpy.pp.highly_variable_genes,
            held,
            n_top_genes=held.n_vars // _ONE_IN,
            flavor="seurat_v3",
            inplace=False,
        ),
        "scanpy's `aggregate` of 1,000 groups": partial(
            scanpy.get.aggregate, grouped, "group", ["mean", "var", "count_nonzero", "sum"]
        ),
    }
    return median_seconds({label: action for label, action in actions.items() if only in label}, repeats)


def _memory(call: Call, path: Path) -> int:
    def open_and_call() -> None:
        call(cellpipes.open(path))

    return peak_memory(partial(Remote, lambda: open_and_call), "__call__")


STUDY = Study(
    "statistics",
    "QC, statistics and variable genes",
    "The speed is the median of 5 calls, made in turn in one process after a round to warm up. cellpipes "
    "reads the RNA h5ad, which is open already, and scanpy has its matrix in memory. scanpy runs with "
    "`percent_top=None` and `seurat_v3`. The QC group is 13 adjacent genes, as the mitochondrial ones are. "
    "Memory counts from before opening the file, and includes the result.",
    run,
    lambda data: list(map(data.path, _FILES)),
)
