"""Run one feed and its compiled stages, on threads and perhaps workers, and time them.

A feed yields jobs, and each run of stages is one generator over the jobs of the run before it. The generators
keep no reference to what they have yielded, so a batch's buffer is free once the training loop drops it.
"""

import contextlib
import functools
import multiprocessing
import operator
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from cellpipes._engine.stage import (
    EpochSpec,
    Executor,
    Feed,
    Future,
    InFlight,
    Job,
    JobContext,
    Jobs,
    Schedule,
    Stage,
    device_index_of,
    run_job,
)
from cellpipes._engine.workers import WorkerPool
from cellpipes._runtime.machine import usable_cpus
from cellpipes._runtime.resources import DEFAULT_RESOURCES, BufferPool, Resources
from cellpipes._runtime.threads import ThreadPool
from cellpipes._types import Allocate

# Jobs that are under way hold at most this much, unless one alone is larger.
_PREFETCH_BYTES = 1 << 30
# Far above any machine's CPUs. Each worker or thread holds memory for its batches.
_MOST_WORKERS = 1024


@dataclass(frozen=True)
class ExecutionOptions:
    """The options of `Loader` that change where batches are made, and never what they hold."""

    workers: int = 0
    threads: int | None = None
    start_method: str | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        for name, count, least in (("workers", self.workers, 0), ("threads", self.threads, 1)):
            if count is not None and not least <= operator.index(count) <= _MOST_WORKERS:
                raise ValueError(
                    f"{name} must be at most {_MOST_WORKERS:,} and at least {least}, not {count:,}. More "
                    "than one for each CPU seldom helps."
                )
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, or None, not {self.timeout}.")
        methods = multiprocessing.get_all_start_methods()
        if self.start_method not in (None, *methods):
            raise ValueError(f"start_method must be one of {methods}, not {self.start_method!r}.")


class Run(NamedTuple):
    """Consecutive stages that run in one place. "inline" is the iterating thread, when a batch is due."""

    place: Literal["workers", "threads", "inline", "device"]
    stages: tuple[Stage, ...]


class Compiled(NamedTuple):
    """A pipe as an engine runs it. Only the first run may be on workers."""

    runs: list[Run]
    # The keys of `stats().stage_seconds`.
    names: list[str]
    batches_per_job: int = 1
    # The most host memory that a job takes. If that is not known, two jobs run at a time.
    job_bytes: int | None = None


class Engine:
    """Owns a pipe's threads, workers and buffers. They start with its first epoch and last until `stop`.

    `compile_pipe` is called at each start, since pin handlers may have been registered in between.
    """

    def __init__(self, feed: Feed, compile_pipe: Callable[[], Compiled], options: ExecutionOptions) -> None:
        self.feed = feed
        self._compile_pipe, self._options = compile_pipe, options
        self._threads: ThreadPool | None = None
        self._workers: WorkerPool | None = None
        # The first reads of the epoch that is expected next, with their feed, epoch and accelerator.
        self._early: _Prefetcher | None = None
        self._early_key: tuple[Feed, EpochSpec, int | None] | None = None
        self._buffers = BufferPool()
        self._owner = os.getpid()

    @functools.cached_property
    def compiled(self) -> Compiled:
        return self._compile_pipe()

    def start_workers(self) -> None:
        if self._owner != os.getpid():  # After a fork, the threads and workers are the parent's.
            self.stop()
        (place, stages), options = self.compiled.runs[0], self._options
        if place == "workers" and self._workers is None:
            context = JobContext(stages, DEFAULT_RESOURCES, self.feed.job_data)
            self._workers = WorkerPool(context, options.workers, options.start_method, options.timeout)

    def stop(self) -> None:
        for running in (self._early, self._workers, self._threads):
            if running is not None:
                running.close()
        self._early = self._threads = self._workers = None
        vars(self).pop("compiled", None)
        self._buffers = BufferPool()
        self._owner = os.getpid()
        self.feed.release()

    def run(self, spec: EpochSpec, *, expect_more: bool = False) -> Jobs:
        """Return one epoch's batches, each as a job of its own.

        With `expect_more`, the next epoch's reads start as these run out.
        """
        self.start_workers()
        threads = self._threads = self._threads or ThreadPool(self._options.threads or usable_cpus())
        runs, size = list(self.compiled.runs), self.compiled.job_bytes
        device = device_index_of(stage for run in runs if run.place != "workers" for stage in run.stages)
        resources = Resources(self._buffers.allocate, threads.split, device)
        depth = 2 if size is None else min(max(_PREFETCH_BYTES // max(size, 1), 1), threads.count + 1)
        # With a job for every thread, splitting each as well would only add hand-overs.
        per_job = resources._replace(split=DEFAULT_RESOURCES.split) if depth > threads.count else resources

        def on_threads(stages: tuple[Stage, ...]) -> Executor:
            context = JobContext(stages, per_job, self.feed.job_data)
            return _ThreadExecutor(threads, context, self._buffers.allocate, depth)

        if runs[0].place in ("workers", "threads"):
            first = runs.pop(0)
            # Users' code may depend on what happens between epochs, or have effects, so it never runs early.
            early = expect_more and not any(stage.calls_user_code for stage in first.stages)
            jobs = self._read(spec, self._workers or on_threads(first.stages), device, early)
        else:
            jobs = _when_due(self.feed, spec, on_threads(()))

        for run in runs:
            context = JobContext(run.stages, resources)
            if run.place == "threads":
                start = functools.partial(on_threads(run.stages).submit, run_job)
                jobs = _Prefetcher(jobs, start, depth).results()
            elif run.place == "device" and (launch := run.stages[0].launcher()) is not None:
                jobs = _Prefetcher(
                    _one_by_one(jobs), functools.partial(_launch, launch, context), 1
                ).results()
            else:
                jobs = _one_by_one(jobs, context)
        return jobs if runs and runs[-1].place != "threads" else _one_by_one(jobs)

    def _read(self, spec: EpochSpec, executor: Executor, device: int | None, read_early: bool) -> Jobs:
        """Return the feed's jobs as the first run leaves them."""
        feed, batches_per_job = self.feed, self.compiled.batches_per_job
        if feed.drives_workers:
            return _when_due(feed, spec, executor)
        following = EpochSpec(spec.epoch + 1, spec.rank, spec.world_size, seed=spec.seed)

        def begin(which: EpochSpec) -> _Prefetcher:
            schedule = feed.schedule(which, executor, batches_per_job)
            return _Prefetcher(schedule, functools.partial(executor.submit, run_job), executor.depth)

        def begin_following(room: int) -> None:
            if self._early is None and feed.can_read_early():
                self._early, self._early_key = begin(following), (feed, following, device)
            if self._early is not None:
                self._early.fill(room, wait=False)

        reads, self._early = self._early, None
        if reads is not None and self._early_key != (feed, spec, device):
            reads.close()
            reads = None
        return (reads or begin(spec)).results(begin_following if read_early else None)


@dataclass
class _ThreadExecutor:
    threads: ThreadPool
    context: JobContext
    allocate: Allocate
    depth: int

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        return self.threads.submit(function, self.context, *arguments)

    def submit_to(self, number: int, function: Callable[..., Any], *arguments: Any) -> Future:
        return self.submit(function, *arguments)


class _Prefetcher:
    """Keeps `depth` jobs under way, and yields their results in order. An error waits for its batch."""

    def __init__(self, jobs: Schedule, start: Callable[[Job], Future], depth: int) -> None:
        self._jobs, self._start, self._depth = jobs, start, depth
        # A job of several batches is kept beside its future, in case it must be run again.
        self._pending: deque[tuple[Future, Job]] = deque()
        self._failure: Exception | None = None
        self._is_exhausted = self._would_wait = False

    def fill(self, depth: int, *, wait: bool = True) -> None:
        """Have up to `depth` jobs under way. Wait for the feed only if there is none, and `wait` allows."""
        try:
            while len(self._pending) < depth and not self._is_exhausted:
                if self._would_wait and (self._pending or not wait):
                    return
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
                self.fill(self._depth, wait=False)
                if use_room and self._is_exhausted and self._failure is None:
                    use_room(self._depth - len(self._pending))
                yield ready.pop()
                if not self._pending:
                    self.fill(self._depth)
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


def _when_due(feed: Feed, spec: EpochSpec, executor: Executor) -> Jobs:
    """Yield the feed's jobs with no reading ahead, a batch in each."""
    with contextlib.closing(feed.schedule(spec, executor, 1)) as schedule:
        yield from filter(None, schedule)


def _one_by_one(jobs: Jobs, context: JobContext | None = None) -> Jobs:
    """Yield each batch as a job of its own. The iterating thread runs the stages of `context` on it."""
    with contextlib.closing(jobs):
        for job in jobs:
            job.reverse()
            while job:
                yield [job.pop()] if context is None else run_job(context, [job.pop()])


def _launch(launch: Callable[[Callable[[], InFlight]], Future], context: JobContext, job: Job) -> Future:
    return launch(lambda: run_job(context, [job.pop()])[0])


@dataclass
class Stats:
    """Figures for this rank's current or last epoch.

    Attributes
    ----------
    cells, batches : int
        What was delivered. Third-party datapipes count no cells.
    seconds : float
        From the request for the first batch to the last request.
    wait_seconds : float
        The part of `seconds` in which the training loop waited for a batch.
    stage_seconds : dict
        Time in each stage, summed over threads and workers, so it can exceed `seconds`. Stages that
        are fused into one pass share its time equally.
    """

    cells: int = 0
    batches: int = 0
    seconds: float = 0.0
    wait_seconds: float = 0.0
    stage_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def cells_per_second(self) -> float:
        return self.cells / self.seconds if self.seconds else 0.0

    @property
    def wait_share(self) -> float:
        """The share of the time in which the training loop waited for data."""
        return self.wait_seconds / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        stages = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in self.stage_seconds.items())
        return (
            f"{self.cells:,} cells in {self.batches:,} batches and {self.seconds:.3f} s: "
            f"{self.cells_per_second:,.0f} cells/s, {self.wait_share:.1%} waiting for data ({stages})"
        )
