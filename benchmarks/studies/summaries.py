"""`qc`, `statistics` and `highly_variable` from a file, against scanpy and scipy on the matrix in memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import numpy as np

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, keep_freed_memory, memory_in_use
from benchmarks.scale import Scale
from benchmarks.studies.timing import median_seconds
from benchmarks.work import Work

# As many as there are mitochondrial genes.
_GROUP = np.arange(13)
_MANY_GROUPS = 1000


def _qc(cells: cellpipes.Cells) -> Any:
    return cells.qc("X", mt=_GROUP)


def _statistics(cells: cellpipes.Cells) -> Any:
    return cells.batch().statistics("X")


def _highly_variable(cells: cellpipes.Cells) -> Any:
    return cells.highly_variable("X", len(cells.var["X"]) // 18)  # About 2,000 at full scale.


def _pseudobulk(cells: cellpipes.Cells) -> Any:
    return cells.assign(group=np.arange(len(cells)) % _MANY_GROUPS).batch().statistics("X", by="group")


CALLS = {"qc": _qc, "statistics": _statistics, "highly_variable": _highly_variable}


def _scipy_qc(matrix: Any) -> Any:
    return matrix.count_nonzero(axis=1), matrix.sum(axis=1), matrix[:, _GROUP].sum(axis=1)


def _scipy_statistics(matrix: Any) -> Any:
    n, total = matrix.shape[0], np.ravel(matrix.sum(axis=0, dtype=np.float64))
    squares = np.ravel(matrix.power(2).sum(axis=0, dtype=np.float64))
    return total / n, (squares - total**2 / n) / (n - 1), matrix.count_nonzero(axis=0), total


def ways(path: Path) -> dict[str, Callable[[], Any]]:
    """Return each piece of work by name. Ours start from the open file, and the others from memory."""
    import scanpy

    cells, held = cellpipes.open(path), anndata.read_h5ad(path)
    held.var["mt"] = np.isin(np.arange(held.n_vars), _GROUP)
    grouped = anndata.AnnData(held.X, {"group": (np.arange(held.n_obs) % _MANY_GROUPS).astype(str)})
    return {
        **{name: partial(call, cells) for name, call in CALLS.items()},
        "pseudobulk": partial(_pseudobulk, cells),
        "scanpy_qc": partial(scanpy.pp.calculate_qc_metrics, held, qc_vars=["mt"], percent_top=None),
        "scanpy_highly_variable": partial(
            scanpy.pp.highly_variable_genes,
            held,
            n_top_genes=held.n_vars // 18,
            flavor="seurat_v3",
            inplace=False,
        ),
        "scanpy_pseudobulk": partial(
            scanpy.get.aggregate, grouped, "group", ["mean", "var", "count_nonzero", "sum"]
        ),
        "scipy_qc": partial(_scipy_qc, held.X),
        "scipy_statistics": partial(_scipy_statistics, held.X),
    }


def speed(data: Datasets, scale: Scale) -> dict[str, float]:
    """The median seconds of each, taken in turn after a round to warm up."""
    keep_freed_memory()
    return median_seconds(ways(data.folder / "rna.h5ad"), scale.max_repeats)


def memory(data: Datasets, scale: Scale) -> dict[str, float]:
    """The most bytes in use from opening the file to holding the result, and at ten times the cells."""
    figures = {}
    for suffix, work in (("", Work("rna.h5ad")), ("_tenfold", Work("tenfold.h5ad"))):
        data.prepare(work)
        for name, call in CALLS.items():
            before, seen = memory_in_use(), []
            with Remote(
                lambda call=call, work=work: partial(_run, call, data.folder / work.dataset)
            ) as remote:
                remote.call("__call__", meanwhile=lambda seen=seen: seen.append(memory_in_use()))
                figures[name + suffix] = max([*seen, memory_in_use()]) - before
    return figures


def _run(call: Callable[[cellpipes.Cells], Any], path: Path) -> None:
    call(cellpipes.open(path))
