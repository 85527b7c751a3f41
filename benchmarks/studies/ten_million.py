"""Prepared batches from `Batches.cache()` at the size of an atlas, beside those from one file."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import islice

from benchmarks.contenders import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import keep_freed_memory
from benchmarks.results import OURS, Row
from benchmarks.study import Study, median_seconds
from benchmarks.truth import WrongBatchError
from benchmarks.work import Feed, Work

_WORK = Work("rna.h5ad", output="prepared", cache="narrow", block="auto")
_PEERS_WORK = replace(_WORK, dataset="rna.cellstream.shad")
_SMALL, _PEER = f"{OURS}, 20,000 cells", "cellstream, 20,000 cells"


def run(data: Datasets) -> list[Row]:
    keep_freed_memory()
    cellstream, copies = (
        import_module("benchmarks.contenders.cellstream"),
        data.scale.atlas_cells // data.scale.cells,
    )
    # For each loader: how to build it, its cells, and the epochs in a turn, so that each lasts long enough.
    loaders = {
        (_SMALL, None): (partial(cellpipes.build, _WORK, data), data.scale.cells, 50),
        (OURS, None): (partial(cellpipes.build, _WORK, data, copies=copies), copies * data.scale.cells, 1),
    }
    for threads in (2, 3):
        build = partial(cellstream.build, _PEERS_WORK, data, threads=threads)
        loaders[_PEER, f"threads={threads}"] = build, data.scale.cells, 4
    actions, waits, truth = {}, {}, data.truth(_WORK.dataset)
    with ExitStack() as stack:
        for name, (build, n_cells, epochs) in loaders.items():
            start = time.perf_counter()
            stack.callback((feed := build()).close)
            for batch in islice(feed.batches, 8):
                waits.setdefault(name, time.perf_counter() - start)
                truth.check_batch(batch, _WORK)
            actions[name] = partial(_run_epochs, feed, n_cells, epochs)
        seconds = median_seconds(actions, min(data.scale.max_repeats, 3))
    rows = [
        Row(*name, speed=n_cells * epochs / seconds[name], first_batch=waits[name])
        for name, (_, n_cells, epochs) in loaders.items()
    ]
    return [rows[1], rows[0], max(rows[2:], key=lambda row: row.speed)]


def _run_epochs(feed: Feed, n_cells: int, epochs: int) -> None:
    if (found := sum(len(batch["row"]) for _ in range(epochs) for batch in feed.batches)) != n_cells * epochs:
        raise WrongBatchError(f"{epochs} epochs gave {found} of {n_cells * epochs} cells")


STUDY = Study(
    "ten-million",
    "Ten million cells, `Batches.cache()` → prepared",
    "The source is a list that names one h5ad of 20,000 cells 500 times, and the cache is in memory. The "
    "time to the first batch includes building it, from the page cache. The speed is the median of 3 repeats "
    "of whole epochs. cellstream reads only the one file, converted.",
    run,
    lambda data: [data.path(work.dataset) for work in (_WORK, _PEERS_WORK)],
)
