"""Time the contenders of one case: choose each one's settings, check it, then run them in turn."""

import gc
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import ModuleType

from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, RemoteError, keep_freed_memory, peak_memory
from benchmarks.results import Row
from benchmarks.runner import Runner
from benchmarks.work import Case, Contender, Setting


@dataclass
class _Lane:
    """A contender that is running, and what has been measured of it."""

    remote: Remote
    figures: dict[str, object]
    speeds: list[float] = field(default_factory=list)


def race(case: Case, data: Datasets) -> list[Row]:
    """Return a row for each contender. One that fails has an error in place of its figures."""
    for contender in case.contenders:
        _module(contender)
        data.prepare(contender.work)
    # Otherwise a collection in a fork would walk, and so copy, every object of every imported library.
    gc.freeze()
    lanes: dict[str, _Lane] = {}
    rows: dict[str, Row] = {}

    @contextmanager
    def noting_failure(label: str) -> Iterator[None]:
        try:
            yield
        except RemoteError as error:
            print(error, file=sys.stderr)
            rows[label] = Row(label, error=str(error))
            lanes.pop(label, None)

    with ExitStack() as stack:
        for contender in case.contenders:
            with noting_failure(contender.label):
                lanes[contender.label] = _enter(contender, data, stack, cold=case.cold)
        works = {contender.label: contender.work for contender in case.contenders}
        for repeat in range(min(case.repeats, data.scale.max_repeats)):
            for label, lane in list(lanes.items())[:: -1 if repeat % 2 else 1]:
                with noting_failure(label):
                    if case.cold:
                        data.evict(works[label])
                        lane.speeds.append(lane.remote.call("speed_from_scratch"))
                    else:
                        lane.speeds.append(take_turn(lane.remote, data))
        for label, lane in lanes.items():
            speeds = {
                "speed": statistics.median(lane.speeds),
                "speed_range": (min(lane.speeds), max(lane.speeds)),
            }
            rows[label] = Row(label, entropy=lane.remote.call("entropy"), **speeds, **lane.figures)
    return [rows[contender.label] for contender in case.contenders]


def start(contender: Contender, setting: Setting, data: Datasets, *, for_speed: bool = True) -> Remote:
    """Return a `Runner` in a fresh process. For speed, that process keeps the memory that it frees."""
    build = partial(_module(contender).build, contender.work, data, **setting)
    truth = data.truth(contender.work.dataset)

    def make() -> Runner:
        if for_speed:
            keep_freed_memory()
        return Runner(build, contender.work, truth)

    return Remote(make)


def take_turn(remote: Remote, data: Datasets) -> float:
    """Time one repeat, and wait until the loader is idle."""
    remote.call("lead_in")
    speed = remote.call("speed", data.scale.sample_seconds)
    remote.settle()
    return speed


def _module(contender: Contender) -> ModuleType:
    return import_module(f"benchmarks.contenders.{contender.module}")


def _enter(contender: Contender, data: Datasets, stack: ExitStack, *, cold: bool) -> _Lane:
    """Choose the setting, check the batches while measuring memory, and warm up a process for timing."""
    seconds = data.scale.sample_seconds
    if contender.module == "cellpipes":
        # Compile its kernels and build any cache folder, as a first use does.
        _trial(contender, contender.settings[0], data)
    trials = [(*_trial(contender, setting, data), setting) for setting in contender.settings]
    _, first_batch, setting = max(trials, key=lambda trial: trial[0])
    memory = peak_memory(partial(start, contender, setting, data, for_speed=False), "check", seconds)
    remote = stack.enter_context(start(contender, setting, data))
    remote.call("speed", seconds / 4)
    if cold:
        remote.call("close")  # Pages that a loader has mapped cannot be evicted.
    remote.settle()
    chosen = ", ".join(f"{key}={value}" for key, value in setting.items()) or None
    return _Lane(remote, {"setting": chosen, "first_batch": first_batch, "memory": memory})


def _trial(contender: Contender, setting: Setting, data: Datasets) -> tuple[float, float]:
    """Return a setting's speed, or 0 if it is the only one, and its seconds to the first batch."""
    with start(contender, setting, data) as remote:
        first_batch = remote.call("first_batch")
        if len(contender.settings) == 1:
            return 0, first_batch
        remote.settle()
        remote.call("lead_in")
        # The first timing pays for page faults, and alone could rule out a peer's best setting.
        return max(remote.call("speed", data.scale.sample_seconds) for _ in range(2)), first_batch
