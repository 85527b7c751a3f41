"""Time cellpipes from this tree and from another checkout in turn, on the same data and benchmark code."""

import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, silence_advice
from benchmarks.race import start, take_turn
from benchmarks.scale import Scale
from benchmarks.tables import markdown, rounded, times
from benchmarks.work import Case, Contender


def compare(cases: list[Case], data: Datasets, other: Path) -> str:
    """Return a table of each contender's speed in both trees, and the ratios of turns taken side by side."""
    rows = []
    with ExitStack() as stack:
        trees = [_start_tree(root, data, stack) for root in (Path(__file__).parent.parent, other)]
        for case in cases:
            for contender in (each for each in case.contenders if each.module == "cellpipes"):
                print(f"{case.title}: {contender.label}", flush=True)
                data.path(contender.work.dataset)
                with ThreadPoolExecutor() as threads:  # Nothing is timed yet, so both may compile at once.
                    for entering in [threads.submit(tree.call, "enter", contender) for tree in trees]:
                        entering.result()
                speeds = {tree: [] for tree in trees}
                for repeat in range(data.scale.max_repeats):
                    for tree in trees[:: -1 if repeat % 2 else 1]:
                        speeds[tree].append(tree.call("take_turn"))
                ratios = [here / there for here, there in zip(*speeds.values(), strict=True)]
                medians = (rounded(statistics.median(found)) for found in speeds.values())
                spread = f"{times(min(ratios))} to {times(max(ratios))}"
                rows.append([case.title, contender.label, *medians, times(statistics.median(ratios)), spread])
    return markdown(["Case", "", "Cells/s, this tree", str(other), "Ratio", "Range"], rows)


def _start_tree(root: Path, data: Datasets, stack: ExitStack) -> Remote:
    """Start an interpreter that imports cellpipes from `root`, with empty caches of rows and of kernels."""
    source = root.resolve() / "pipes"
    scratch = stack.enter_context(tempfile.TemporaryDirectory())
    # A spawned process starts with this one's import path and environment.
    with (
        mock.patch.object(sys, "path", [str(source), *sys.path]),
        mock.patch.dict(os.environ, NUMBA_CACHE_DIR=scratch),
    ):
        return stack.enter_context(Remote(partial(_Tree, source, data.folder, data.scale, scratch), "spawn"))


class _Tree:
    """Runs one contender at a time, in a fork of the interpreter that has one checkout's cellpipes."""

    def __init__(self, source: Path, folder: Path, scale: Scale, scratch: str) -> None:
        if not Path(cellpipes.__file__).is_relative_to(source):
            raise ImportError(f"cellpipes was imported from {cellpipes.__file__}, and not from {source}.")
        multiprocessing.set_start_method(None, force=True)  # It inherited "spawn", unlike a user's program.
        silence_advice()
        self.data, self.running = Datasets(folder, scale, Path(scratch)), ExitStack()

    def enter(self, contender: Contender) -> None:
        self.close()
        self.data.prepare(contender.work)
        self.remote = self.running.enter_context(start(contender, contender.settings[0], self.data))
        self.remote.call("check", 0)
        self.remote.settle()

    def take_turn(self) -> float:
        return take_turn(self.remote, self.data)

    def close(self) -> None:
        self.running.close()
