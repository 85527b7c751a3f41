"""Time the contenders of one case: choose each one's settings, check it, then run them in turn."""

import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks.contenders import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, RemoteError, in_fresh_process, keep_freed_memory, memory_in_use
from benchmarks.runner import Runner
from benchmarks.scale import Scale
from benchmarks.work import Case, Contender, Setting

Entry = dict[str, Any]


def race(case: Case, data: Datasets, scale: Scale) -> dict[str, Entry]:
    """Each contender's figures, by label. One that fails has an ``error`` in their place."""
    for work in {contender.work for contender in case.contenders}:
        data.prepare(work)
    with suppress(RemoteError):  # the race meets the same error, and records it
        in_fresh_process(partial(_compile_kernels, case, data))
    entries: dict[str, Entry] = {contender.label: {} for contender in case.contenders}
    running: list[tuple[Contender, Remote]] = []
    with ExitStack() as stack:
        for contender in case.contenders:
            with _noting_failure(entries[contender.label]) as entry:
                entry |= _choose_setting(contender, data, scale)
                entry |= {"peak_bytes": _peak_bytes(contender, entry["setting"], data, scale), "speeds": []}
                remote = stack.enter_context(start(contender, entry["setting"], data))
                remote.call("speed", scale.sample_seconds / 4)
                remote.settle()
                if case.cold:
                    remote.call("close")  # pages that a loader has mapped cannot be evicted
                running.append((contender, remote))

        for repeat in range(min(case.repeats, scale.max_repeats)):
            for contender, remote in running[:: -1 if repeat % 2 else 1]:
                if "error" not in entries[contender.label]:
                    with _noting_failure(entries[contender.label]) as entry:
                        if case.cold:
                            data.evict(contender.work)
                            speed, entry["disk_bytes"] = remote.call("speed_from_scratch")
                            remote.call("close")
                        else:
                            remote.call("lead_in")
                            speed = remote.call("speed", scale.sample_seconds)
                        remote.settle()
                        entry["speeds"].append(speed)

        for contender, remote in running:
            if "error" not in (entry := entries[contender.label]):
                entry |= {"speed": statistics.median(entry["speeds"]), "entropy": remote.call("entropy")}
    return entries


def start(contender: Contender, setting: Setting, data: Datasets, *, for_speed: bool = True) -> Remote:
    """A `Runner` for this contender, in a fresh process. For speed, that keeps the memory that it frees."""
    module = import_module(f"benchmarks.contenders.{contender.module}")
    truth = None if contender.module == "zeroing" else data.truth(contender.work.dataset)

    def make() -> Runner:
        if for_speed:
            keep_freed_memory()
        return Runner(partial(module.build, contender.work, data, **setting), contender.work, truth)

    return Remote(make)


def _compile_kernels(case: Case, data: Datasets) -> None:
    """Fill the kernel cache of cellpipes, as its first use after installing would, and any cache folder."""
    for contender in case.contenders:
        if contender.module == "cellpipes":
            feed = cellpipes.build(contender.work, data, **contender.settings[0])
            next(iter(feed.batches))
            feed.close()


def _choose_setting(contender: Contender, data: Datasets, scale: Scale) -> Entry:
    trials = []
    for setting in contender.settings:
        with start(contender, setting, data) as remote:
            trial = {"setting": dict(setting), "first_batch_seconds": remote.call("first_batch")}
            if len(contender.settings) == 1:
                return trial
            remote.settle()
            # The first timing pays for fresh memory, and alone can rule out a peer's best setting.
            remote.call("lead_in")
            speed = max(remote.call("speed", scale.sample_seconds) for _ in range(2))
            trials.append(trial | {"speed": speed})
    best = max(trials, key=lambda trial: trial["speed"])
    return {"setting": best["setting"], "first_batch_seconds": best["first_batch_seconds"], "trials": trials}


def _peak_bytes(contender: Contender, setting: Setting, data: Datasets, scale: Scale) -> int:
    """Run the checking pass, with the default allocator, and return the most memory that it added."""
    before, seen = memory_in_use(), []
    with start(contender, setting, data, for_speed=False) as remote:
        remote.call("check", scale.sample_seconds, meanwhile=lambda: seen.append(memory_in_use()))
        remote.settle()
        return max([*seen, memory_in_use()]) - before


@contextmanager
def _noting_failure(entry: Entry) -> Iterator[Entry]:
    try:
        yield entry
    except RemoteError as error:
        print(error, file=sys.stderr)
        entry.clear()
        entry["error"] = str(error)
