"""Whether memory grows with the epochs or multiplies with the workers."""

from dataclasses import replace
from typing import Any

from benchmarks.cases import ours
from benchmarks.datasets import Datasets
from benchmarks.processes import memory_in_use
from benchmarks.race import start
from benchmarks.scale import Scale
from benchmarks.work import Work

_ONE_EPOCH = 1e-9  # seconds: a timing of cellpipes always runs to the end of its epoch
_READINGS = 20


def over_epochs(data: Datasets, scale: Scale) -> dict[str, float]:
    """The most memory in use during the first and the last quarter of many epochs."""
    work = Work("tenth.h5ad", batch_size=64)
    data.prepare(work)
    figures = {}
    for workers in (0, 2):
        before, readings = memory_in_use(), []
        with start(ours(work), {"workers": workers}, data, for_speed=False) as remote:
            for _ in range(_READINGS):
                for _ in range(scale.epochs // _READINGS):
                    remote.call("epoch")
                readings.append(memory_in_use() - before)
        quarter = _READINGS // 4
        figures |= {f"early_{workers}": max(readings[:quarter]), f"late_{workers}": max(readings[-quarter:])}
    return figures


def over_workers(data: Datasets, scale: Scale) -> dict[str, float]:
    """How many copies of the data, or of the shuffle window, each worker from the second to the fourth adds.

    A worker costs memory of its own, an interpreter at least. The same growth with a tenth of the data, or
    of the window, is subtracted to leave that out.
    """
    held = Work("rna.h5ad", in_memory=True, output="sparse", batch_size=64)
    tenth = replace(held, dataset="tenth.h5ad")
    gzip = replace(held, dataset="rna.gzip.h5ad", in_memory=False, block=32)
    for work in (held, tenth, gzip):
        data.prepare(work)
    matrix = data.in_memory(held.dataset).X
    matrix_bytes = matrix.data.nbytes + matrix.indices.nbytes

    figures = {}
    for method in ("fork", "spawn"):
        large, small = (_growth(work, data, start_method=method) for work in (held, tenth))
        figures[f"data_{method}"] = (large - small) / (0.9 * matrix_bytes)
    large, small = (_growth(gzip, data, window=scale.cells // share) for share in (2, 20))
    figures["window"] = (large - small) / (0.9 * matrix_bytes / 2)
    return figures


def _growth(work: Work, data: Datasets, **setting: Any) -> float:
    """Bytes for each added worker."""
    one, four = (_peak(work, data, workers=workers, **setting) for workers in (1, 4))
    return (four - one) / 3


def _peak(work: Work, data: Datasets, **setting: Any) -> int:
    before, seen = memory_in_use(), []
    with start(ours(work), setting, data, for_speed=False) as remote:
        remote.call("first_batch")
        remote.call("check", _ONE_EPOCH, meanwhile=lambda: seen.append(memory_in_use()))
        return max([*seen, memory_in_use()]) - before
