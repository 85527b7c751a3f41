"""`cellpipes bench`: measure speed, memory and shuffle quality, and recommend a setting."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import psutil
from numpy.typing import NDArray

import cellpipes
from cellpipes._cli import output
from cellpipes._cli.arguments import parse_sources
from cellpipes._cli.bench import trials
from cellpipes._runtime.progress import progress_bar

# A uniform shuffle, and the blocks that usually suit a plain and a compressed file.
_BLOCKS = (1, 32, 256)
_WORKERS = 2
# With no label, the file counts as sorted into this many classes, as an atlas is into cell types.
_STRETCHES = 64
# The share of a uniform shuffle's entropy that a recommended setting must reach.
_GOOD_MIXING = 0.97
# Short trials vary by about this much, so a setting must win by more to displace a simpler one.
_MARGIN = 1.15
_LARGEST_DENSE_BATCH = 2 << 30


@dataclass(frozen=True)
class Setting:
    block: int
    window: int
    workers: int
    is_default_block: bool


@dataclass(frozen=True)
class Result:
    setting: Setting
    trial: trials.Trial
    mixing: float


def run(options: argparse.Namespace) -> None:
    sources = parse_sources(options.files)
    data = sources[0] if len(sources) == 1 else sources
    opening: dict[str, Any] = {
        "matrices": options.matrix,
        "obs": [options.label] if options.label else [],
        "join": "inner" if len(sources) > 1 else None,
        "missing_chunks": options.missing_chunks,
    }
    cells, size = cellpipes.open(data, **opening), options.batch_size
    if not len(cells):
        raise ValueError("There are no cells to load.")
    classes = _classes(data, options.label, options.missing_chunks) if options.label else None
    widths = {key: measured.shape[1] for key, measured in cells.measured.items()}
    dense = 4 * size * sum(widths.values()) <= _LARGEST_DENSE_BATCH
    shapes = ", ".join(f"{key} ({width:,} features)" for key, width in widths.items())
    print(
        f"{len(cells):,} cells: {shapes}, in {'dense' if dense else 'sparse'} batches of {size}", flush=True
    )

    def pipe_of(chosen: cellpipes.Cells) -> cellpipes.Batches:
        return chosen.batch(size).densify() if dense else chosen.batch(size)

    settings, results = _settings(cells), []
    with progress_bar(total=len(settings), desc="measuring", unit=" settings") as bar:
        # Compile the kernels now, outside the measurements.
        list(pipe_of(cells.subset(np.arange(min(len(cells), size))).shuffle(0)))
        idle = trials.memory_of([psutil.Process()])
        for seed, setting in enumerate(settings):
            # Another seed each time, so that no setting finds just its own rows in the page cache.
            pipe = pipe_of(cells.shuffle(seed, block=setting.block))
            trial = trials.run_trial(pipe, setting.workers, min(setting.window, len(cells)), options.seconds)
            results.append(Result(setting, trial, mixing(trial.batches, classes, len(cells))))
            bar.update()

    best = recommend(results)
    print(f"\n{_table(results, best, trials.patience(options.seconds))}\n")
    print(f"Memory is the peak over all processes, with {output.size(idle)} for Python and the open data.")
    what = options.label or "the cells' places in the file"
    print(f"Mixing is the entropy of {what} in a batch, as a share of a uniform shuffle's.")
    if any(result.trial.is_rough and result.trial.batches for result in results):
        print("~ Time ran out within the first window, so the speed is rough. Raise --seconds to measure it.")
    if best is None:
        raise TimeoutError(
            "No setting gave a batch in time. Raise --seconds, or run `cellpipes repack` first."
        )
    if best.mixing < _GOOD_MIXING:
        print("No setting that gave batches mixes well. After `cellpipes repack`, block=1 is fast.")
    block = "" if best.setting.is_default_block else f", block={best.setting.block}"
    stages = f".shuffle(seed=0{block}).batch({size}){'.densify()' if dense else ''}.pin()"
    print(f"\nRecommended:\n\n{output.pipeline_code(data, opening, stages, best.setting.workers)}")


def _classes(data: object, label: str, missing_chunks: Literal["error", "fill"]) -> NDArray[np.intp]:
    """Read this one column, where `.obs` would read all of an atlas's."""
    cells = cellpipes.open(data, matrices=[], obs=[label], missing_chunks=missing_chunks)
    codes = np.unique(cells.fetch(np.arange(len(cells)))[label].numpy(), return_inverse=True)[1]
    if not codes.any():
        raise ValueError(f"All cells have the same {label!r}, so it cannot show how well they are mixed.")
    return codes


def _settings(cells: cellpipes.Cells) -> list[Setting]:
    """Return the settings to try, with the default first."""

    def setting(block: int | Literal["auto"], workers: int = 0) -> Setting:
        with cells.shuffle(0, block=block).batch().loader() as loader:
            chosen = loader.state_dict()["settings"]
        return Setting(chosen["block"], chosen["window"], workers, block == "auto")

    default = setting("auto")
    others = [setting(block) for block in _BLOCKS if block != default.block and block < len(cells)]
    return [default, *others, setting("auto", _WORKERS)]


def mixing(batches: Sequence[NDArray[np.int64]], classes: NDArray[np.intp] | None, n_cells: int) -> float:
    """Compare the batches' entropy with that of uniform draws of the same sizes.

    With no classes, the file is taken to be sorted into equal ones, which is the hard case for a shuffle.
    """

    def entropy(rows: NDArray[np.int64]) -> float:
        labels = rows * _STRETCHES // n_cells if classes is None else classes[rows]
        counts = np.unique(labels, return_counts=True)[1]
        return float(-(counts * np.log(counts / len(rows))).sum())

    rng = np.random.default_rng(0)
    uniform = sum(entropy(rng.choice(n_cells, len(rows), replace=False)) for rows in batches)
    return sum(map(entropy, batches)) / uniform if uniform else 1.0


def recommend(results: Sequence[Result]) -> Result | None:
    """Choose the earliest setting that mixes well and is about as fast as any other that does."""
    finished = [result for result in results if result.trial.first_batch is not None]
    good = [result for result in finished if result.mixing >= _GOOD_MIXING]
    if not good:
        return max(finished, key=lambda result: result.mixing, default=None)
    fastest = max((result.trial.cells_per_second for result in good if not result.trial.is_rough), default=0)
    return next(result for result in good if result.trial.cells_per_second * _MARGIN >= fastest)


def _table(results: Sequence[Result], best: Result | None, patience: float) -> str:
    rows = [["block", "window", "workers", "cells/s", "first batch", "memory", "mixing", ""]]
    for result in results:
        setting, trial = result.setting, result.trial
        in_time = trial.first_batch is not None
        rows.append(
            [
                f"{'auto: ' if setting.is_default_block else ''}{setting.block}",
                f"{setting.window:,}",
                str(setting.workers),
                f"{'~' * trial.is_rough}{trial.cells_per_second:,.0f}" if in_time else "-",
                f"{trial.first_batch:.2f} s" if in_time else f"over {patience:.0f} s",
                output.size(trial.peak_bytes),
                f"{result.mixing:.1%}" if in_time else "-",
                "<- recommended" if result is best else "",
            ]
        )
    return output.table(rows, ">>>>>>><")
