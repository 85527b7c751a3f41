"""Sets of cells with a control each, from one h5ad, by cellpipes and by cell-load."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd

import cellpipes
from benchmarks import recipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, in_fresh_process, keep_freed_memory
from benchmarks.results import OURS, Row
from benchmarks.study import Study
from benchmarks.truth import WrongBatchError

SETS, SET_SIZE = 4, 64
BY = ["cell_type", "gene"]
CONTROL = "non-targeting"
_TARGETS, _CONTROL_SHARE = 12, 0.232  # At full scale, each group is two sets.
# cell-load's consecutive mode fails where a cell type has fewer controls than a set has cells.
_FEWEST_CELLS = 6000


def generate(data: Datasets) -> Path:
    return data.once("screen.h5ad", lambda path: _write(data.in_memory("rna.h5ad"), path))


def _write(rna: anndata.AnnData, path: Path) -> None:
    """Label the RNA cells as a screen. Each group is a run of rows, which cell-load's fastest mode needs."""
    rows = np.arange(rna.n_obs).repeat(-(-_FEWEST_CELLS // rna.n_obs))
    obs = rna.obs.iloc[rows].set_axis([f"cell{row}" for row in range(len(rows))])
    by_type = obs.groupby("cell_type", observed=True)["row"]
    place = (by_type.cumcount() + 0.5) / by_type.transform("size")
    codes = np.ceil((place - _CONTROL_SHARE).clip(0) / (1 - _CONTROL_SHARE) * _TARGETS).astype(int)
    obs["gene"] = pd.Categorical.from_codes(codes, [CONTROL, *rna.var_names[:_TARGETS]])
    screen = anndata.AnnData(rna.X[rows], obs, rna.var)
    screen.obsm["X_hvg"] = recipes.prepare(screen.X).toarray()
    with anndata.settings.override(allow_write_nullable_strings=False):  # cell-load cannot read those.
        screen.write_h5ad(path)


def our_loader(path: Path, matrix: str, *, cached: bool) -> cellpipes.Loader:
    screen = cellpipes.open(path, matrices={"X": matrix}, obs=[*BY, "donor"])
    screen = screen.cache() if cached else screen
    treated, controls = (screen.subset(f"gene {sign} {CONTROL!r}") for sign in ("!=", "=="))
    sets = treated.shuffle(seed=0).batch_sets(SETS, SET_SIZE, by=BY)
    return sets.pair(controls, on="cell_type").densify().loader()


def _their_loader(path: Path, matrix: str, **options: Any) -> Any:
    from cell_load.data_modules import PerturbationDataModule

    config = path.with_suffix(".toml")
    config.write_text(f"[datasets]\nscreen = '''{path}'''\n[training]\nscreen = 'train'\n", encoding="utf-8")
    module = PerturbationDataModule(
        str(config),
        batch_size=SETS,
        cell_sentence_len=SET_SIZE,
        batch_col="donor",
        embed_key=None if matrix == "X" else matrix.removeprefix("obsm/"),
        output_space="all" if matrix == "X" else "gene",
        should_yield_control_cells=False,
        use_consecutive_loading=True,
        **options,
    )
    module.setup()
    return module.train_dataloader()


def check(screen: anndata.AnnData, matrix: str, rows: Any, values: Any, controls: Any, theirs: Any) -> None:
    """Compare one batch with the data: its values, its sets and its controls."""
    for index, found in ((rows, values), (controls, theirs)):
        expected = screen.X[index].toarray() if matrix == "X" else screen.obsm["X_hvg"][index]
        if not np.array_equal(found, expected):
            raise WrongBatchError(f"{matrix} differs from anndata's")
    types, genes = (screen.obs[name].cat.codes.to_numpy() for name in BY)
    if np.ptp(np.stack([types[rows], genes[rows]]).reshape(2, SETS, SET_SIZE), axis=2).any():
        raise WrongBatchError("a set has cells of several groups")
    if genes[controls].any() or (types[controls] != types[rows]).any():
        raise WrongBatchError("a partner is not a control of the cell's type")


def _check_ours(screen: anndata.AnnData, matrix: str, build: Callable[[], cellpipes.Loader]) -> None:
    with build() as loader:
        batch = next(iter(loader))
    check(screen, matrix, *(batch[key].numpy() for key in ("index", "X", "control_index", "control_X")))


def _check_theirs(screen: anndata.AnnData, matrix: str, build: Callable[..., Any]) -> None:
    batch, row_of = next(iter(build(num_workers=0, barcode=True))), screen.obs_names.get_indexer
    cells, controls = ((row_of(batch[f"{k}_cell_barcode"]), batch[f"{k}_cell_emb"]) for k in ("pert", "ctrl"))
    check(screen, matrix, *cells, *controls)


def _timer(build: Callable[[], Any], key: str, seconds: float, *, starts_early: bool) -> Callable[[], float]:
    keep_freed_memory()
    loader = build()

    def cells_per_second(at_least: float) -> float:
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < at_least:
            count += sum(len(batch[key]) for batch in loader)
        return count / (time.perf_counter() - start)

    def speed() -> float:
        if starts_early:
            cells_per_second(0)  # Uses up what it has read early.
        return cells_per_second(seconds)

    return speed


def run(matrix: str, data: Datasets) -> list[Row]:
    import cell_load.data_modules  # noqa: F401  (once, for all the forks)

    path = generate(data)
    screen, timer, timers = anndata.read_h5ad(path), partial(_timer, seconds=data.scale.sample_seconds), {}
    for label, cached in ((OURS, False), (f"{OURS}, cached", True)):
        build = partial(our_loader, path, matrix, cached=cached)
        in_fresh_process(partial(_check_ours, screen, matrix, build))
        timers[label, 0] = partial(timer, build, "index", starts_early=True)
    build = partial(_their_loader, path, matrix)
    in_fresh_process(partial(_check_theirs, screen, matrix, build))
    for n in (0, 2):
        timers["cell-load", n] = partial(timer, partial(build, num_workers=n), "batch", starts_early=False)

    with ExitStack() as stack:
        remotes = {setting: stack.enter_context(Remote(make)) for setting, make in timers.items()}

        def speed(setting: tuple[str, int]) -> float:
            found: float = remotes[setting].call("__call__")
            remotes[setting].settle()
            return found

        # The first epoch starts the workers and fills cell-load's caches of rows, so each gets a second.
        trials = {setting: max(speed(setting), speed(setting)) for setting in remotes}
        best = {
            label: max((each for each in trials if each[0] == label), key=trials.get) for label, _ in trials
        }
        turns = [{k: speed(each) for k, each in best.items()} for _ in range(min(data.scale.max_repeats, 3))]
    return [Row(label, speed=statistics.median(turn[label] for turn in turns)) for label in best]


STUDIES = [
    Study(
        "screen-all-genes",
        "Sets and controls, all genes → dense",
        "The RNA cells are labelled as a screen of 12 perturbations and 23% controls, in a plain h5ad. A "
        "batch is 4 sets of 64 cells, and a cell and its control count as one. The speed is the median of 3 "
        "turns at whole epochs. Each loader's first batch is checked against the file.",
        partial(run, "X"),
        generate,
    ),
    Study(
        "screen-obsm",
        "Sets and controls, 2,000 genes in obsm → dense",
        "This is the same screen. cell-load has no stages, so its users store the prepared genes in obsm.",
        partial(run, "obsm/X_hvg"),
        generate,
    ),
]
