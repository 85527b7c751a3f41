"""What a study is, and the ways of timing that several studies share."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from benchmarks.datasets import Datasets
from benchmarks.results import Row


@dataclass(frozen=True)
class Study:
    """Measurements that make one table. `run` is called in a fresh process."""

    name: str
    title: str
    method: str
    run: Callable[[Datasets], list[Row]]
    # Writes the data that `run` keeps between runs, so that it can be done beforehand.
    generate: Callable[[Datasets], object]


def seconds_of(action: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    action()
    return clock() - start


def median_seconds(
    actions: Mapping[str, Callable[[], object]], repeats: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Time the actions in turn, after a round to warm up, so that a change in the load meets them all."""
    rounds = [{name: seconds_of(each, clock) for name, each in actions.items()} for _ in range(repeats + 1)]
    return {name: statistics.median(taken[name] for taken in rounds[1:]) for name in actions}


def drain(batches: Iterable[object]) -> None:
    for _ in batches:
        pass
