"""Start jobs before their batches are asked for.

The generators here keep no reference to what they have yielded, so that a batch's buffer is free as soon as
the training loop drops it.
"""

from collections import deque
from collections.abc import Callable, Generator
from typing import TypeAlias

from cellpipes._engine.feed import Schedule
from cellpipes._engine.stage import Future, InFlight, Job

InFlights: TypeAlias = Generator[InFlight, None, None]
Jobs: TypeAlias = Generator[Job, None, None]


class Prefetcher:
    """Keeps `depth` jobs under way, and yields their results in order. An error waits for its batch."""

    def __init__(self, jobs: Schedule, start: Callable[[Job], Future], depth: int) -> None:
        self._jobs, self._start, self._depth = jobs, start, depth
        # A job of several batches is kept beside its future, in case it must be run again.
        self._pending: deque[tuple[Future, Job]] = deque()
        self._failure: Exception | None = None
        self._is_exhausted = self._would_wait = False

    def fill(self, depth: int, *, wait: bool = True) -> None:
        """Have `depth` jobs under way, or without `wait` as many as can start at once."""
        try:
            while len(self._pending) < depth and not self._is_exhausted and (wait or not self._would_wait):
                job = next(self._jobs)
                self._would_wait = job is None
                if job is not None:
                    self._pending.append((self._start(job), job if len(job) > 1 else []))
        except StopIteration:
            self._is_exhausted = True
        except Exception as error:
            self._failure, self._is_exhausted = error, True

    def results(self, use_room: Callable[[int], None] | None = None) -> Jobs:
        """Yield the results. Once all jobs have started, `use_room` is told how many more would fit."""
        try:
            self.fill(self._depth)
            while self._pending:
                future, job = self._pending.popleft()
                ready = [future.result()]
                if not ready[0]:
                    # One of its batches failed. Those before it are due first, and the error names its step.
                    self._pending.extendleft((self._start([batch]), []) for batch in reversed(job))
                    continue
                del future, job
                self.fill(self._depth)
                if use_room and self._is_exhausted and self._failure is None:
                    use_room(self._depth - len(self._pending))
                yield ready.pop()
            if self._failure is not None:
                raise self._failure
        finally:
            self.close()

    def close(self) -> None:
        for future, _ in self._pending:
            future.cancel()
        self._pending.clear()
        self._failure = None
        self._jobs.close()


def map_inline(jobs: Jobs, work: Callable[[InFlight], InFlight] | None = None) -> InFlights:
    """Yield each batch of each job. The iterating thread does `work` on it, when it is asked for."""
    try:
        for job in jobs:
            job.reverse()
            while job:
                yield job.pop() if work is None else work(job.pop())
    finally:
        jobs.close()


def as_jobs(batches: InFlights) -> Jobs:
    """Yield each batch as a job of its own."""
    try:
        for batch in batches:
            job = [batch]
            del batch
            yield job
    finally:
        batches.close()
