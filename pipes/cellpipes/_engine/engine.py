"""Running one compiled chain of stages, on threads and perhaps workers."""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cellpipes._datapipes import external_feeds
from cellpipes._engine.feed import EpochSpec, Executor, Feed
from cellpipes._engine.prefetch import Items, Jobs, Prefetcher, as_jobs, one_by_one
from cellpipes._engine.stage import (
    BatchInfo,
    Compiled,
    Future,
    InFlight,
    Job,
    JobContext,
    Stage,
    run_job,
    run_stages,
)
from cellpipes._engine.workers.pool import WorkerPool
from cellpipes._runtime.buffers import BufferPool
from cellpipes._runtime.machine import usable_cpus
from cellpipes._runtime.resources import DEFAULT_RESOURCES, Resources
from cellpipes._runtime.threads import ThreadPool

_LOOKAHEAD_BYTES = 1 << 30


@dataclass(frozen=True)
class ExecutionOptions:
    """Who does the work."""

    workers: int = 0
    threads: int | None = None
    start_method: str | None = None
    timeout: float | None = None


class _ThreadExecutor:
    def __init__(self, threads: ThreadPool, job_context: JobContext, buffers: BufferPool, depth: int) -> None:
        self.depth = depth
        self.allocate = buffers.allocate
        self._threads, self._job_context = threads, job_context

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        return self._threads.submit(function, self._job_context, *arguments)


class _HeadStart(NamedTuple):
    """The first reads of the epoch that is expected next, and all that they depend on."""

    key: tuple[Feed, EpochSpec, int | None]
    reads: Prefetcher


class Engine:
    """Owns a chain's threads, workers and buffers. They start with its first epoch and last until `stop`.

    `origin` is one of our feeds, a datapipe that workers share out, or any other iterable. `compile_pipe`
    takes the feed, if it is one, the stages, and whether there are workers.
    """

    def __init__(
        self,
        origin: Feed | external_feeds.ShardedPipeFeed | Iterable[Any],
        stages: Sequence[Stage],
        options: ExecutionOptions,
        compile_pipe: Callable[[Feed | None, Sequence[Stage], bool], Compiled],
    ) -> None:
        self.origin = origin
        self.stages = tuple(stages)
        self.options = options
        self._compile_pipe = compile_pipe
        self._compiled: Compiled | None = None
        self._threads: ThreadPool | None = None
        self._workers: WorkerPool | None = None
        self._head_start: _HeadStart | None = None
        self._buffers = BufferPool()
        self._owner = os.getpid()
        self._warned = False

    @property
    def compiled(self) -> Compiled:
        if self._compiled is None:
            feed = self.origin if isinstance(self.origin, Feed) else None
            has_workers = self.options.workers > 0 and isinstance(
                self.origin, Feed | external_feeds.ShardedPipeFeed
            )
            self._compiled = self._compile_pipe(feed, self.stages, has_workers)
        return self._compiled

    def start_workers(self) -> None:
        if self._owner != os.getpid():  # After a fork, the threads and workers are the parent's.
            self.stop()
        if self.compiled.in_workers is not None and self._workers is None:
            source = self.origin.reader if isinstance(self.origin, Feed) else self.origin
            job_context, options = (
                JobContext(self.compiled.in_workers, DEFAULT_RESOURCES, source),
                self.options,
            )
            self._workers = WorkerPool(job_context, options.workers, options.start_method, options.timeout)

    def stop(self) -> None:
        self._take_head_start(None)
        for executor in (self._workers, self._threads):
            if executor is not None:
                executor.close()
        self._threads = self._workers = self._compiled = None
        self._buffers = BufferPool()
        self._owner = os.getpid()
        if isinstance(self.origin, Feed):
            self.origin.release()

    def run(self, spec: EpochSpec, *, expect_more: bool = False) -> Items:
        """Give one epoch's batches. With `expect_more`, the next epoch's reads start as these run out."""
        self.start_workers()
        if self._threads is None:
            self._threads = ThreadPool(self.options.threads or usable_cpus())
        threads, workers, origin, compiled = self._threads, self._workers, self.origin, self.compiled
        runs = list(compiled.runs)
        devices = [
            index for run in runs for stage in run.stages if (index := stage.device_index()) is not None
        ]
        resources = Resources(self._buffers.allocate, threads.split, devices[0] if devices else None)
        size = compiled.job_bytes
        depth = 2 if size is None else min(max(_LOOKAHEAD_BYTES // max(size, 1), 1), threads.count + 1)
        # With a job for every thread, splitting each as well would only add hand-overs.
        on_threads = resources._replace(split=DEFAULT_RESOURCES.split) if depth > threads.count else resources

        def executor_for(stages: tuple[Stage, ...]) -> Executor:
            job_context = JobContext(stages, on_threads, origin.reader if isinstance(origin, Feed) else None)
            return _ThreadExecutor(threads, job_context, self._buffers, depth)

        jobs: Jobs
        if isinstance(origin, Feed) and (workers is not None or runs[0].place == "threads"):
            executor = workers or executor_for(runs.pop(0).stages)
            jobs = self._read(origin, spec, executor, resources.device_index, expect_more)
        elif isinstance(origin, Feed):
            jobs = _without_pauses(origin.schedule(spec, executor_for(()), 1))
        elif isinstance(origin, external_feeds.ShardedPipeFeed) and workers is not None:
            jobs = as_jobs(external_feeds.pull_from_workers(workers, spec))
        else:
            jobs = as_jobs(_numbered(origin, spec))
        if workers is not None:
            jobs = self._warning_if_spilled(jobs)

        for place, stages in runs:
            work = functools.partial(run_stages, JobContext(stages, resources))
            if place == "threads":
                jobs = Prefetcher(
                    jobs, functools.partial(executor_for(stages).submit, run_job), depth
                ).results()
            elif place == "device" and (launch := stages[0].launcher()) is not None:
                jobs = Prefetcher(
                    as_jobs(one_by_one(jobs)), functools.partial(_launch, launch, work), 1
                ).results()
            elif stages is runs[-1].stages:
                return one_by_one(jobs, work)
            else:
                jobs = as_jobs(one_by_one(jobs, work))
        return one_by_one(jobs)

    def _read(
        self, feed: Feed, spec: EpochSpec, executor: Executor, device: int | None, expect_more: bool
    ) -> Jobs:
        compiled = self.compiled
        following = EpochSpec(spec.epoch + 1, spec.rank, spec.world_size, seed=spec.seed)

        def begin(which: EpochSpec) -> Prefetcher:
            schedule = feed.schedule(which, executor, compiled.batches_per_job)
            return Prefetcher(schedule, functools.partial(executor.submit, run_job), executor.depth)

        def use_room(room: int) -> None:
            if self._head_start is None and feed.is_unchanging():
                self._head_start = _HeadStart((feed, following, device), begin(following))
            if self._head_start is not None:
                self._head_start.reads.fill(room, wait=False)

        # Users' code may depend on what happens between epochs, or have effects, so it never runs early.
        may_start_early = expect_more and not any(
            stage.calls_user_code for stage in compiled.in_workers or ()
        )
        reads = self._take_head_start((feed, spec, device)) or begin(spec)
        return reads.results(use_room if may_start_early else None)

    def _take_head_start(self, key: object) -> Prefetcher | None:
        """Return the reads that were started early if they are the ones wanted, and otherwise drop them."""
        early, self._head_start = self._head_start, None
        if early is not None and early.key != key:
            early.reads.close()
        return early.reads if early is not None and early.key == key else None

    def _warning_if_spilled(self, jobs: Jobs) -> Jobs:
        try:
            for job in jobs:
                if not self._warned and self._workers is not None and self._workers.spilled:
                    self._warned = True
                    warnings.warn(
                        "Shared memory (/dev/shm) is full, so batches leave the workers through temporary "
                        "files, which is slower. Enlarge it (docker run --shm-size=2g), or use workers=0.",
                        stacklevel=1,
                    )
                ready = [job]
                del job
                yield ready.pop()
        finally:
            jobs.close()


def _launch(
    launch: Callable[[Callable[[], InFlight]], Future], work: Callable[[InFlight], InFlight], job: Job
) -> Future:
    return launch(functools.partial(work, job.pop()))


def _without_pauses(schedule: Iterable[Job | None]) -> Jobs:
    yield from filter(None, schedule)


def _numbered(values: Iterable[Any], spec: EpochSpec) -> Items:
    for number, value in zip(itertools.count(*spec.worker_shard), values):
        yield InFlight(value, BatchInfo((spec.seed, spec.epoch, 0, spec.rank, number)))
