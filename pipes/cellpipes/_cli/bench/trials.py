"""Measuring one setting in a process of its own, whose memory can be read and which can be ended in time."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

import cellpipes

# A trial may take this many times its measuring time, and some seconds to start.
_TIMEOUT_FACTOR = 2
START_SECONDS = 4.0
# Between readings of the memory in use.
_POLL_SECONDS = 0.1
# Measuring starts at this batch, clear of the wait at a window's edge.
_LEAD = 2
# Mixing is judged on this many batches.
_KEPT_BATCHES = 500


@dataclass(frozen=True)
class Trial:
    # Seconds to the first batch, or None if none came in time.
    first_batch: float | None
    cells_per_second: float
    peak_bytes: int
    # The row numbers of the first batches.
    batches: list[NDArray[np.int64]]
    # Whether time ran out within the first window, so that the speed includes the start.
    is_rough: bool


def time_limit(seconds: float) -> float:
    return START_SECONDS + _TIMEOUT_FACTOR * seconds


def run_trial(pipe: cellpipes.Batches, workers: int, period: int, seconds: float) -> Trial:
    """Load for about `seconds`, and for a whole number of `period` cells if there is time.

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
            peak = max(peak, memory_of([psutil.Process(), *family]))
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


def memory_of(processes: list[psutil.Process]) -> int:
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
    signal.setitimer(signal.ITIMER_REAL, time_limit(seconds))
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
