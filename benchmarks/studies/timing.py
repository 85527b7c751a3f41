"""Timing several actions in turn, so that a change in the machine's load meets them all."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping


def median_seconds(
    actions: Mapping[str, Callable[[], object]], repeats: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Return the median seconds of each, after a round to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(repeats + 1):
        for name, action in actions.items():
            start = clock()
            action()
            seconds[name].append(clock() - start)
    return {name: statistics.median(taken[1:]) for name, taken in seconds.items()}


def drain(batches: Iterable[object]) -> None:
    for _ in batches:
        pass
