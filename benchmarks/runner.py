"""Drive one loader, inside its own process."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.truth import Truth
from benchmarks.work import Feed, Work


@dataclass(frozen=True)
class _Pass:
    rows: list[NDArray[np.int64]]
    seconds: float
    whole_epoch: bool


class Runner:
    """Builds a loader when first needed, and times it."""

    def __init__(self, build: Callable[[], Feed], work: Work, truth: Truth) -> None:
        self._build, self._work, self._truth = build, work, truth
        self._feed: Feed | None = None
        self._stopped_early = False
        self._rows: list[NDArray[np.int64]] = []

    def first_batch(self) -> float:
        """Seconds from opening the data to holding a batch."""
        start = time.perf_counter()
        feed = self._open()
        batches = iter(feed.batches)
        feed.finish(next(batches))
        self._stopped_early = True
        return time.perf_counter() - start

    def check(self, seconds: float) -> None:
        """An untimed pass that compares the batches with scipy's, and warms the loader."""
        self._check_rows(self._pass(seconds, lambda batch: self._truth.check_batch(batch, self._work)))

    def lead_in(self) -> None:
        """Give a loader that is timed on parts of epochs a few untimed batches.

        A virtual machine may hand idle memory back to its host, and touching it again then costs tens of
        times as much. A loader that allocates each batch would pay that after every wait for its turn.
        """
        feed = self._open()
        if feed.cycle:
            for raw in islice(feed.batches, 3):
                _held_as_in_a_loop = feed.finish(raw)
            self._stopped_early = True

    def speed(self, seconds: float) -> float:
        """Cells a second, over at least this long."""
        lead = [self._pass(0)] if self._open().starts_early else []
        passes, elapsed = [], 0.0
        while elapsed < seconds:
            passes.append(self._pass(seconds - elapsed))
            elapsed += passes[-1].seconds
        self._check_rows(*lead, *passes)  # Only now, or a loader could work on while the clock stands.
        return sum(len(rows) for done in passes for rows in done.rows) / elapsed

    def speed_from_scratch(self) -> float:
        """Cells a second from opening the data to the end of an epoch. It leaves the loader closed.

        A part of an epoch would mislead here, because the page cache fills as the epoch goes on.
        """
        start = time.perf_counter()
        self._open()
        opening = time.perf_counter() - start
        done = self._pass(float("inf"))
        self._check_rows(done)
        self.close()
        return sum(map(len, done.rows)) / (opening + done.seconds)

    def entropy(self) -> float:
        return self._truth.relative_entropy(self._rows)

    def close(self) -> None:
        if self._feed:
            self._feed.close()
        self._feed, self._stopped_early = None, False

    def _open(self) -> Feed:
        self._feed = self._feed or self._build()
        return self._feed

    def _pass(self, seconds: float, inspect: Callable[[Any], None] | None = None) -> _Pass:
        """Start an epoch, and stop at its end or at the first end of a cycle after this many seconds."""
        feed = self._open()
        start = time.perf_counter()
        batches = iter(feed.batches)
        if self._stopped_early:
            # Throwing away what was prefetched for the last pass is our doing, not the loader's.
            start = time.perf_counter()
        rows, cells, self._stopped_early = [], 0, False
        for raw in batches:
            batch = feed.finish(raw)
            if inspect:
                inspect(batch)
            rows.append(np.asarray(batch["row"]).flatten())
            cells += len(rows[-1])
            if feed.cycle and cells % feed.cycle == 0 and time.perf_counter() - start >= seconds:
                self._stopped_early = True
                break
        return _Pass(rows, time.perf_counter() - start, not self._stopped_early)

    def _check_rows(self, *passes: _Pass) -> None:
        for done in passes:
            self._truth.check_rows(done.rows, whole_epoch=done.whole_epoch and not self._open().drops_cells)
            self._rows += done.rows
