"""cellpipes, through its public API and its loader."""

from typing import Any

import cellpipes
from benchmarks import recipes
from benchmarks.datasets import Datasets
from benchmarks.work import Feed, Work


def build(work: Work, data: Datasets, *, workers: int = 0, mapped: bool = False) -> Feed:
    source = data.in_memory(work.dataset) if work.in_memory else data.path(work.dataset)
    cells = cellpipes.open(source, obs=["cell_type", "row"])
    if work.cache == "narrow":
        cells = cells.assign(total=cells.qc("X")["total_counts"].to_numpy())
        cells = cells.select("X", recipes.chosen_genes(len(cells.var["X"])))
    if work.cache:
        cells = cells.cache(data.cache_folder(work) if work.cache == "folder" else None)
    pipe = cells.shuffle(seed=0, block=work.block).batch(work.batch_size)
    if work.cache == "narrow":
        pipe = pipe.normalize("X", totals="total").log1p("X").densify()
    else:
        pipe = recipes.with_stages(pipe, work.output)
    loader = (pipe.map(lambda batch: batch) if mapped else pipe).loader(workers=workers)
    finish = _as_torch if work.output == "sparse" else dict
    return Feed(loader, finish=finish, close=loader.shutdown, starts_early=True)


def _as_torch(batch: dict[str, Any]) -> dict[str, Any]:
    return {**batch, "X": batch["X"].to_torch()}
