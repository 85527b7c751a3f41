"""What to write instead of another library's option, or of a call in the wrong place."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_REMEDIES = {
    "num_workers": "Write workers=, as in .loader(workers=2). The default of 0 is usually the fastest.",
    "batch_size": "Write cells.batch(256).",
    "drop_last": "Write cells.batch(256, drop_last=True).",
    "shuffle": "Write cells.shuffle().batch(256), or leave .shuffle() out for the stored order.",
    "sampler": "Write cells.sample(...) or cells.batch_from(batch_sampler). The loader shards by itself.",
    "batch_sampler": "Write cells.batch_from(batch_sampler).",
    "collate_fn": "Write .map(fn) after .batch(), or cellpipes.itemwise(dataset, collate).",
    "pin_memory": "Write .pin() after .batch().",
    "persistent_workers": "Leave it out: workers last until the loader closes.",
    "prefetch_factor": "Leave it out: the loader reads ahead by itself.",
    "multiprocessing_context": 'Write .loader(start_method="spawn").',
    "generator": "Write cells.shuffle(seed=generator).",
    "random_state": "Write seed=.",
    **dict.fromkeys(
        ("layer", "layers"), 'Write cellpipes.open(data, matrices={"X": "layers/counts"}), and use that key.'
    ),
    "use_raw": 'Write cellpipes.open(data, matrices={"X": "raw/X"}).',
    "backed": "Leave it out: files are always read in place.",
}


def refuse_unknown_options(options: Iterable[str], caller: str) -> None:
    for name in options:
        if name in _REMEDIES:
            raise TypeError(f"{caller}() takes no {name}=. {_REMEDIES[name]}")


def with_hints(function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` answer another library's option with the remedy."""
    own = inspect.signature(function).parameters.keys()
    caller = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def checked(*arguments: P.args, **options: P.kwargs) -> T:
        refuse_unknown_options((name for name in options if name not in own), caller)
        return function(*arguments, **options)

    return checked


class Categories(dict[str, Any]):
    """The labels of each coded column."""

    def __missing__(self, key: object) -> NoReturn:
        others = f", only for {list(self)}" if self else ""
        raise KeyError(
            f"The batches have no codes for {key!r}{others}. A column is coded only if it holds labels and "
            f"is asked for, as in cellpipes.open(data, obs=[{key!r}]). For any column's values, see "
            f"cells.obs[{key!r}]."
        )


_SIZES = "Write len(cells) for the number of cells, and len(cells.var[key]) for a matrix's features."
# What an AnnData has, and `Cells` has not.
ANNDATA_HINTS = {
    **dict.fromkeys(("shape", "n_obs", "n_vars"), _SIZES),
    "obs_names": "Write cells.obs.index.",
    "var_names": "Write cells.var[key].index.",
    **dict.fromkeys(
        ("X", "layers", "obsm"),
        "Name the matrices in cellpipes.open(data, matrices=...), and read rows with cells.fetch(positions).",
    ),
}

_ON_CELLS = "works on cells, before .batch(): write cells.{name}(...).batch(256)."
MISUSE_HINTS = {
    **dict.fromkeys(("shuffle", "sample", "subset", "assign", "join"), _ON_CELLS),
    **dict.fromkeys(("map_features", "map_regions", "mask"), _ON_CELLS),
    "split": "works on cells, before .batch(): write train, test = cells.split(...), and batch each.",
    **dict.fromkeys(
        ("batch", "batch_sets", "batch_from"), "is called once, and this pipe is already batched."
    ),
    **dict.fromkeys(
        ("fetch", "collect", "positions", "qc", "highly_variable"),
        "belongs to the cells: write cells.{name}(...).",
    ),
    "sharding_filter": "is not needed and would lose cells: .loader() shards among workers and ranks.",
    "pin_memory": "is torchdata's stage, which breaks custom types: write .pin().",
}
