"""Sets of cells with a control each, from one h5ad, by cellpipes and by cell-load."""

import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import numpy as np

import cellpipes
from benchmarks import recipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, in_fresh_process, keep_freed_memory
from benchmarks.scale import Scale
from benchmarks.studies.partners import BY, SET_SIZE, SETS, as_screen, cells_per_second, treated_and_controls
from benchmarks.targets import CELL_LOAD_WAYS, OUR_SCREEN_WAYS, SCREEN_MATRICES
from benchmarks.truth import WrongBatchError

# cell-load's default mode reads cell by cell in Python. It is slow, so it gets only two epochs, on 2 workers.
_BY_CELL = CELL_LOAD_WAYS[0]
_MOST_REPEATS = 3
# Its consecutive mode fails where a cell type has fewer controls than a set has cells.
_FEWEST_CELLS = 6000


def write_screen(rna: anndata.AnnData, path: Path) -> anndata.AnnData:
    screen = as_screen(rna)
    screen.obsm["X_hvg"] = recipes.prepare(screen.X)
    with anndata.settings.override(allow_write_nullable_strings=False):  # cell-load cannot read those.
        screen.write_h5ad(path)
    return screen


def our_loader(path: Path, matrix: str, *, cached: bool) -> cellpipes.Loader:
    screen = cellpipes.open(path, matrices={"X": matrix}, obs=[*BY, "donor"])
    treated, controls = treated_and_controls(screen.cache() if cached else screen)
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


def check_ours(screen: anndata.AnnData, matrix: str, build: Callable[[], cellpipes.Loader]) -> None:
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

    def speed() -> float:
        if starts_early:
            cells_per_second(loader, 0)
        return cells_per_second(loader, seconds, key)

    return speed


def beside_cell_load(data: Datasets, scale: Scale) -> dict[str, float]:
    """Cells a second, each with its control, by matrix and loader. cell-load has its fastest workers."""
    import cell_load.data_modules  # noqa: F401  (once, for all the forks)

    rna = data.in_memory("rna.h5ad")
    if rna.n_obs < _FEWEST_CELLS:
        rna = rna[np.arange(rna.n_obs).repeat(-(-_FEWEST_CELLS // rna.n_obs))].copy()
        rna.obs_names = [f"cell{row}" for row in range(rna.n_obs)]
    with tempfile.TemporaryDirectory(dir=data.folder) as folder:
        path = Path(folder).resolve() / "screen.h5ad"
        screen = write_screen(rna, path)
        return {
            f"{name}: {label}": speed
            for name, matrix in SCREEN_MATRICES.items()
            for label, speed in _race(screen, path, matrix, scale).items()
        }


def _race(screen: anndata.AnnData, path: Path, matrix: str, scale: Scale) -> dict[str, float]:
    timer, timers = partial(_timer, seconds=scale.sample_seconds), {}
    for label, cached in zip(OUR_SCREEN_WAYS, (False, True), strict=True):
        build = partial(our_loader, path, matrix, cached=cached)
        in_fresh_process(partial(check_ours, screen, matrix, build))
        timers[label, 0] = partial(timer, build, "index", starts_early=True)
    for label in CELL_LOAD_WAYS:
        build = partial(_their_loader, path, matrix, use_consecutive_loading=label != _BY_CELL)
        in_fresh_process(partial(_check_theirs, screen, matrix, build))
        for workers in (2,) if label == _BY_CELL else (0, 2):
            loader = partial(build, num_workers=workers)
            timers[label, workers] = partial(timer, loader, "batch", starts_early=False)

    with ExitStack() as stack:
        remotes = {setting: stack.enter_context(Remote(make)) for setting, make in timers.items()}

        def speed(setting: tuple[str, int]) -> float:
            found: float = remotes[setting].call("__call__")
            remotes[setting].settle()
            return found

        # The first epoch starts the workers and fills cell-load's caches of rows, so each gets a second.
        trials = {setting: max(speed(setting), speed(setting)) for setting in remotes}
        best = {label: (label, workers) for label, workers in sorted(trials, key=trials.__getitem__)}
        speeds = {_BY_CELL: [trials[best.pop(_BY_CELL)]]}
        for _ in range(min(scale.max_repeats, _MOST_REPEATS)):
            for label, setting in best.items():
                speeds.setdefault(label, []).append(speed(setting))
    return {label: statistics.median(found) for label, found in speeds.items()}
