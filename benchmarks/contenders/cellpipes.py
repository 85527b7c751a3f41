"""cellpipes, through its public API and its loader."""

from typing import Any

import cellpipes
from benchmarks import recipes
from benchmarks.datasets import Datasets
from benchmarks.work import Feed, Work


def build(
    work: Work, data: Datasets, *, workers: int = 0, window: int | str = "auto", **options: Any
) -> Feed:
    cells = cellpipes.open(_source(work, data), obs=["cell_type", "row"])
    if work.output == "narrow":
        cells = cells.select("X", recipes.chosen_genes(len(cells.var["X"])))
    if work.cache:
        cells = cells.cache(data.cache_folder(work) if work.cache == "folder" else None)
    pipe = cells.shuffle(seed=0, block=work.block, window=window).batch(work.batch_size)
    loader = recipes.with_stages(pipe, work.output).loader(workers=workers, **options)
    finish = _as_torch if work.output == "sparse" else dict
    return Feed(loader, finish=finish, close=loader.shutdown, starts_early=True)


def _source(work: Work, data: Datasets) -> Any:
    if work.in_memory:
        return data.in_memory(work.dataset)
    paths = data.paths(work.dataset)
    if ".annbatch." in work.dataset:
        paths = sorted(paths[0].glob("dataset_*"))
    return paths if len(paths) > 1 else paths[0]


def _as_torch(batch: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value.to_torch() if isinstance(value, cellpipes.CSR) else value for key, value in batch.items()
    }
