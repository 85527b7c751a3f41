"""cellpipes, through its public API and its loader."""

from typing import Any

import cellpipes
from benchmarks import recipes
from benchmarks.datasets import Datasets
from benchmarks.work import Feed, Work


def build(work: Work, data: Datasets, *, workers: int = 0, mapped: bool = False, copies: int = 1) -> Feed:
    """With ``copies``, the source is a list that names the file so many times."""
    source = data.in_memory(work.dataset) if work.in_memory else data.path(work.dataset)
    cells = cellpipes.open([source] * copies if copies > 1 else source, obs=["cell_type", "row"])
    if work.cache in ("memory", "folder"):
        cells = cells.cache(data.cache_folder(work) if work.cache == "folder" else None)
    pipe = recipes.with_stages(cells.shuffle(seed=0, block=work.block).batch(work.batch_size), work.output)
    pipe = pipe.cache() if work.cache == "narrow" else pipe
    loader = (pipe.map(lambda batch: batch) if mapped else pipe).loader(workers=workers)
    finish = _as_torch if work.output == "sparse" else dict
    return Feed(loader, finish=finish, close=loader.shutdown, starts_early=True)


def _as_torch(batch: dict[str, Any]) -> dict[str, Any]:
    return {**batch, "X": batch["X"].to_torch()}
