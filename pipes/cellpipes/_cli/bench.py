"""`cellpipes bench`: measure speed, memory and shuffle quality, and recommend a setting."""

import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

import cellpipes
from cellpipes._cli import output
from cellpipes._cli.sources import Sources
from cellpipes._runtime.machine import format_bytes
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
# A trial may take this many times its measuring time, and some seconds to start.
_TIMEOUT_FACTOR = 2
START_SECONDS = 4.0
# Between readings of the memory in use.
_POLL_SECONDS = 0.1
# Measuring starts at this batch, clear of the wait at a window's edge.
_LEAD = 2
# Mixing is judged on this many batches.
_KEPT_BATCHES = 500


class Setting(NamedTuple):
    block: int
    window: int
    workers: int
    is_default_block: bool


class Trial(NamedTuple):
    # Seconds to the first batch, or None if none came in time.
    first_batch: float | None
    cells_per_second: float
    peak_bytes: int
    # The row numbers of the first batches.
    batches: list[NDArray[np.int64]]
    # Whether time ran out within the first window, so that the speed includes the start.
    is_rough: bool


class Result(NamedTuple):
    setting: Setting
    trial: Trial
    mixing: float


def run(sources: Sources, options: argparse.Namespace) -> None:
    join = options.join or ("inner" if len(sources.data) > 1 else None)
    sources = sources.using(obs=[options.label] if options.label else None, join=join)
    cells, size = sources.open(), options.batch_size
    if not len(cells):
        raise ValueError("There are no cells to load.")
    classes = _classes(sources, options.label) if options.label else None
    widths = {key: measured.shape[1] for key, measured in cells.measured.items()}
    dense = 4 * size * sum(widths.values()) <= _LARGEST_DENSE_BATCH
    shapes = ", ".join(f"{output.plain(key)} ({width:,} features)" for key, width in widths.items())
    form = "dense" if dense else "sparse"
    print(f"{len(cells):,} cells: {shapes}, in {form} batches of {size}", flush=True)

    def pipe_of(chosen: cellpipes.Cells) -> cellpipes.Batches:
        return chosen.batch(size).densify() if dense else chosen.batch(size)

    settings, results = _settings(cells), []
    with progress_bar(total=len(settings), desc="measuring", unit=" settings") as bar:
        # Compile the kernels now, outside the measurements.
        list(pipe_of(cells.subset(np.arange(min(len(cells), size))).shuffle(0)))
        idle = _memory_of([psutil.Process()])
        for seed, setting in enumerate(settings):
            # Another seed each time, so that no setting finds just its own rows in the page cache.
            pipe = pipe_of(cells.shuffle(seed, block=setting.block))
            trial = run_trial(pipe, setting.workers, min(setting.window, len(cells)), options.seconds)
            results.append(Result(setting, trial, mixing(trial.batches, classes, len(cells))))
            bar.update()

    best = recommend(results)
    print(f"\n{_table(results, best, _time_limit(options.seconds))}\n")
    print(f"Memory is the peak over all processes, with {format_bytes(idle)} for Python and the open data.")
    what = output.plain(options.label or "the cells' places in the file")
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
    print(f"\nRecommended:\n\n{sources.script(stages, best.setting.workers)}")


def _classes(sources: Sources, label: str) -> NDArray[np.intp]:
    """Read this one column, where `.obs` would read all of an atlas's."""
    cells = sources.open(matrices=[])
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


def _table(results: Sequence[Result], best: Result | None, limit: float) -> str:
    heading, rows = ["block", "window", "workers", "cells/s", "first batch", "memory", "mixing", ""], []
    for setting, trial, mixed in results:
        block = f"{'auto: ' if setting.is_default_block else ''}{setting.block}"
        speed, start, share = "-", f"over {limit:.0f} s", "-"
        if trial.first_batch is not None:
            speed = f"{'~' * trial.is_rough}{trial.cells_per_second:,.0f}"
            start, share = f"{trial.first_batch:.2f} s", f"{mixed:.1%}"
        memory = format_bytes(trial.peak_bytes)
        mark = "<- recommended" if best and setting is best.setting else ""
        rows.append([block, f"{setting.window:,}", str(setting.workers), speed, start, memory, share, mark])
    return output.table(heading, rows, ">>>>>>><")


def _time_limit(seconds: float) -> float:
    return START_SECONDS + _TIMEOUT_FACTOR * seconds


def run_trial(pipe: cellpipes.Batches, workers: int, period: int, seconds: float) -> Trial:
    """Load for about `seconds`, and for a whole number of `period` cells if there is time.

    It runs in a process of its own, whose memory can be read and which can be ended in time.
    A window is read at once and then served from memory, so part of one says little about the speed.
    """
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_load, args=(sender, pipe, workers, period, seconds))
    process.start()
    sender.close()
    child, peak = psutil.Process(process.pid), 0
    family = [child]
    try:
        while True:
            with contextlib.suppress(psutil.Error):
                family = [child, *child.children(recursive=True)]
            peak = max(peak, _memory_of([psutil.Process(), *family]))
            if receiver.poll(_POLL_SECONDS):
                break
        answer = receiver.recv()
    except EOFError:
        raise RuntimeError("The process that was loading died, perhaps for lack of memory.") from None
    finally:
        with contextlib.suppress(psutil.Error):
            family = [child, *child.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.join()
        receiver.close()
    if isinstance(answer, Exception):
        raise answer
    arrivals, batches, elapsed = answer
    if not arrivals:
        return Trial(None, 0.0, peak, [], is_rough=True)
    steady = steady_speed(arrivals, period)
    return Trial(arrivals[0][0], steady or arrivals[-1][1] / elapsed, peak, batches, steady is None)


def _memory_of(processes: list[psutil.Process]) -> int:
    """Count a shared page once where the system tells who shares it, as Linux does."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss if sys.platform == "linux" else process.memory_info().rss
    return total


def steady_speed(arrivals: list[tuple[float, int]], period: int) -> float | None:
    """Return cells per second over whole periods, from each batch's time and the cells delivered by then."""
    times, cells = (np.array(column) for column in zip(*arrivals, strict=True))
    first = min(_LEAD, len(times) - 1)
    periods = (cells[-1] - cells[first]) // period
    if not periods:
        return None
    last = cells.searchsorted(cells[first] + periods * period)
    return float((cells[last] - cells[first]) / (times[last] - times[first]))


def _load(sender: Connection, pipe: cellpipes.Batches, workers: int, period: int, seconds: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    arrivals: list[tuple[float, int]] = []
    batches: list[NDArray[np.int64]] = []
    began = time.perf_counter()

    def answer(error: Exception | None = None) -> None:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        try:
            sender.send(error or (arrivals, batches, time.perf_counter() - began))
        finally:
            os._exit(0)  # Closing the loader would wait for the window that it is reading.

    signal.signal(signal.SIGALRM, lambda *_: answer())
    signal.setitimer(signal.ITIMER_REAL, _time_limit(seconds))
    try:
        loader, cells = pipe.loader(workers=workers), 0
        while True:
            for batch in loader:
                cells += len(batch["index"])
                arrivals.append((time.perf_counter() - began, cells))
                if len(batches) < _KEPT_BATCHES:
                    batches.append(batch["index"].numpy().copy())
                if len(arrivals) > _LEAD:
                    since, before = arrivals[_LEAD]
                    if arrivals[-1][0] - since >= seconds and cells - before >= period:
                        answer()
    except Exception as error:
        answer(error)
