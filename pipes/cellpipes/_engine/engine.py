"""Run one feed and its compiled stages, on threads and perhaps workers."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cellpipes._engine.feed import EpochSpec, Executor, Feed
from cellpipes._engine.prefetch import InFlights, Jobs, Prefetcher, as_jobs, map_inline
from cellpipes._engine.stage import Future, Job, JobContext, Stage, device_index_of, run_batch, run_job
from cellpipes._engine.workers.pool import WorkerPool
from cellpipes._runtime.buffers import BufferPool
from cellpipes._runtime.machine import usable_cpus
from cellpipes._runtime.resources import DEFAULT_RESOURCES, Resources
from cellpipes._runtime.threads import ThreadPool
from cellpipes._types import Allocate

# Jobs that are under way hold at most this much, unless one alone is larger.
_PREFETCH_BYTES = 1 << 30


@dataclass(frozen=True)
class ExecutionOptions:
    """The options of `Loader` that change where batches are made, and never what they hold."""

    workers: int = 0
    threads: int | None = None
    start_method: str | None = None
    timeout: float | None = None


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


class _EarlyReads(NamedTuple):
    """The first reads of the epoch that is expected next."""

    # All that they depend on: the feed, the epoch and the accelerator.
    key: tuple[Feed, EpochSpec, int | None]
    reads: Prefetcher


class Engine:
    """Owns a pipe's threads, workers and buffers. They start with its first epoch and last until `stop`.

    `compile_pipe` is called at each start, since pin handlers may have been registered in between.
    """

    def __init__(self, feed: Feed, compile_pipe: Callable[[], Compiled], options: ExecutionOptions) -> None:
        self.feed = feed
        self._compile_pipe, self._options = compile_pipe, options
        self._compiled: Compiled | None = None
        self._threads: ThreadPool | None = None
        self._workers: WorkerPool | None = None
        self._early: _EarlyReads | None = None
        self._buffers = BufferPool()
        self._owner = os.getpid()

    @property
    def compiled(self) -> Compiled:
        if self._compiled is None:
            self._compiled = self._compile_pipe()
        return self._compiled

    def start_workers(self) -> None:
        if self._owner != os.getpid():  # After a fork, the threads and workers are the parent's.
            self.stop()
        (place, stages), options = self.compiled.runs[0], self._options
        if place == "workers" and self._workers is None:
            context = JobContext(stages, DEFAULT_RESOURCES, self.feed.job_data)
            self._workers = WorkerPool(context, options.workers, options.start_method, options.timeout)

    def stop(self) -> None:
        self._take_early_reads(None)
        for pool in (self._workers, self._threads):
            if pool is not None:
                pool.close()
        self._threads = self._workers = self._compiled = None
        self._buffers = BufferPool()
        self._owner = os.getpid()
        self.feed.release()

    def run(self, spec: EpochSpec, *, expect_more: bool = False) -> InFlights:
        """Return one epoch's batches. With `expect_more`, the next epoch's reads start as these run out."""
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
            jobs = _scheduled(self.feed, spec, on_threads(()))
        if self._workers is not None:
            jobs = self._workers.warning_if_spilled(jobs)

        for run in runs:
            work = functools.partial(run_batch, JobContext(run.stages, resources))
            if run.place == "threads":
                jobs = Prefetcher(
                    jobs, functools.partial(on_threads(run.stages).submit, run_job), depth
                ).results()
            elif run.place == "device" and (launch := run.stages[0].launcher()) is not None:
                start = functools.partial(_launch, launch, work)
                jobs = Prefetcher(as_jobs(map_inline(jobs)), start, 1).results()
            elif run is runs[-1]:
                return map_inline(jobs, work)
            else:
                jobs = as_jobs(map_inline(jobs, work))
        return map_inline(jobs)

    def _read(self, spec: EpochSpec, executor: Executor, device: int | None, read_early: bool) -> Jobs:
        """Return the feed's jobs as the first run leaves them."""
        feed, batches_per_job = self.feed, self.compiled.batches_per_job
        if feed.drives_workers:
            return _scheduled(feed, spec, executor)
        following = EpochSpec(spec.epoch + 1, spec.rank, spec.world_size, seed=spec.seed)

        def begin(which: EpochSpec) -> Prefetcher:
            schedule = feed.schedule(which, executor, batches_per_job)
            return Prefetcher(schedule, functools.partial(executor.submit, run_job), executor.depth)

        def begin_following(room: int) -> None:
            if self._early is None and feed.can_read_early():
                self._early = _EarlyReads((feed, following, device), begin(following))
            if self._early is not None:
                self._early.reads.fill(room, wait=False)

        reads = self._take_early_reads((feed, spec, device)) or begin(spec)
        return reads.results(begin_following if read_early else None)

    def _take_early_reads(self, key: object) -> Prefetcher | None:
        """Return the reads that were started early if they are the ones wanted, and otherwise drop them."""
        early, self._early = self._early, None
        if early is not None and early.key != key:
            early.reads.close()
        return early.reads if early is not None and early.key == key else None


def _scheduled(feed: Feed, spec: EpochSpec, executor: Executor) -> Jobs:
    """Yield the feed's jobs when they are due, a batch in each."""
    with contextlib.closing(feed.schedule(spec, executor, 1)) as schedule:
        yield from filter(None, schedule)


def _launch(launch: Callable[[Callable[[], Any]], Future], work: Callable[..., Any], job: Job) -> Future:
    return launch(functools.partial(work, job.pop()))
