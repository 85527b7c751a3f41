"""What an engine runs: a feed, the stages after it, and the batches and jobs that pass through them."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from cellpipes._plan.epoch import EpochSegment, Plan
from cellpipes._runtime.resources import Resources
from cellpipes._types import Allocate, Rows

# Pairs of a stage's name in `stats()` and the seconds that it has spent.
Timings: TypeAlias = tuple[tuple[str, float], ...]


class BatchKey(NamedTuple):
    """All of a batch's randomness follows from these numbers, in this order."""

    seed: int = 0
    epoch: int = 0
    # How many times the world size has changed within the epoch.
    segment: int = 0
    rank: int = 0
    step: int = 0


class BatchInfo(NamedTuple):
    """One batch's place in the run."""

    key: BatchKey
    # None where a third-party datapipe decides the batch.
    rows: Rows | None = None
    is_last: bool = False


class InFlight(NamedTuple):
    """A batch on its way through the stages. Before the first, `value` is the request to read it."""

    value: Any
    info: BatchInfo
    timings: Timings = ()


# Consecutive batches that are made together, so that small ones share Python's cost.
Job: TypeAlias = list[InFlight]


# None comes between jobs where getting the next would wait for work that has been started.
Schedule: TypeAlias = Generator[Job | None, None, None]
Jobs: TypeAlias = Generator[Job, None, None]


class Future(Protocol):
    def result(self) -> Any: ...

    def cancel(self) -> bool: ...


class Stage:
    """A function from batch to batch, with what `compile_pipe` must know in order to place it."""

    name: str
    # For a stage that does the work of several: their names, which share its time in `stats()`.
    names: tuple[str, ...]
    # It never runs in a worker, and so nor does anything after it.
    main_process_only = False
    # It makes batches much larger, so it is better run after they have crossed from a worker.
    grows_batch = False
    # Its results lie on a device, whose work is queued from the iterating thread.
    moves_to_device = False
    # It sends batches to its `device_index`, so the stages that only pin must work for that GPU.
    chooses_device = False
    # It keeps state from batch to batch, so the iterating thread gives it each batch once, in order.
    needs_order = False

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        """Process one batch. Not needed by a stage with its own `run`, or one that is always fused."""
        raise NotImplementedError

    def run(self, job: Job, resources: Resources) -> Job:
        """Process all of a job's batches, and add the time spent."""
        done, names = [], getattr(self, "names", None) or (self.name,)
        for value, info, timings in job:
            began = time.perf_counter()
            value = self(value, info, resources)
            done.append(InFlight(value, info, timings + shared_among(names, time.perf_counter() - began)))
        return done

    @property
    def calls_user_code(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"{self.name}()"

    def identity(self) -> str | None:
        """Return the options that a checkpoint must match, in words that never change."""
        return None

    def in_torch_worker(self) -> tuple["Stage", ...]:
        """Return what runs in its place in a worker of torch's DataLoader."""
        return (self,)

    def device_index(self) -> int | None:
        """Return the iterating thread's accelerator, if the stage needs it on other threads."""
        return None

    def launcher(self) -> Callable[[Callable[[], InFlight]], Future] | None:
        """Return a way to start this stage's work one batch early, if it has its own."""
        return None


class JobContext(NamedTuple):
    """What an executor passes to each of its jobs."""

    stages: tuple[Stage, ...]
    resources: Resources
    # `Feed.job_data`, for the calls that a feed submits itself.
    feed_data: Any = None


class RunSinglyError(Exception):
    """A stage cannot make this job's batches together."""


def run_job(context: JobContext, job: Job) -> Job:
    """Run the stages. If a job of several batches fails, return none, so that they are tried one by one."""
    for stage in context.stages:
        try:
            job = stage.run(job, context.resources)
        except Exception as error:
            if len(job) > 1:
                return []
            key = job[0].info.key
            error.add_note(f"In the stage {stage!r}, at step {key.step} of epoch {key.epoch}.")
            raise
    return job


def device_index_of(stages: Iterable[Stage]) -> int | None:
    """Return the GPU that batches go to, or else the one to pin for. Call it on the iterating thread."""
    ordered = sorted(stages, key=lambda stage: not stage.chooses_device)
    indices = [stage.device_index() for stage in ordered]  # All are asked, since each checks its device.
    return next((index for index in indices if index is not None), None)


def shared_among(names: Sequence[str], seconds: float) -> Timings:
    """Divide time equally, since the stages of one pass cannot be timed apart."""
    if len(names) == 1:  # It is called for each batch.
        return ((names[0], seconds),)
    return tuple(zip(names, itertools.repeat(seconds / len(names))))


def replace_values(job: Job, values: Iterable[Any], spent: Timings) -> Job:
    """Return the job with new values. Its first batch carries the time that was spent on all."""
    done = [InFlight(value, batch.info, batch.timings) for batch, value in zip(job, values, strict=True)]
    done[0] = done[0]._replace(timings=done[0].timings + spent)
    return done


class EpochSpec(NamedTuple):
    """Which batches one iteration is to yield."""

    epoch: int
    rank: int = 0
    world_size: int = 1
    # The steps of this epoch that were taken on other world sizes.
    done_segments: tuple[EpochSegment, ...] = ()
    first_step: int = 0
    # In a worker of torch's or torchdata's loader: its number, and how many take steps in turn.
    worker_shard: tuple[int, int] = (0, 1)
    # For feeds that have no seed of their own.
    seed: int = 0


class Executor(Protocol):
    """Threads or workers."""

    # How many jobs to keep under way.
    depth: int

    @property
    def allocate(self) -> Allocate:
        """For arrays that all of its threads or workers can read and write."""
        ...

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        """Call `function(job_context, *arguments)` on one of them."""
        ...

    def submit_to(self, number: int, function: Callable[..., Any], *arguments: Any) -> Future:
        """Do the same in one process for all calls with this `number`, which may be any."""
        ...


class Feed(ABC):
    """Decides in the training process what each batch is. Threads or workers then run `reader` on that."""

    # Turns a request into a batch. None if `schedule` yields the batches themselves.
    reader: Stage | None = None
    # What fixes the batches before any is read, unless a sampler or a third-party datapipe decides them.
    plan: Plan | None = None
    # Its epochs may differ in order.
    is_shuffled = False
    # Its data never changes, so one copy in shared memory serves every spawned process.
    is_constant = False
    can_use_workers = True
    # `schedule` has the workers run their stages, and yields what they return.
    drives_workers = False

    @abstractmethod
    def steps(self, spec: EpochSpec) -> int:
        """Return a rank's steps in the whole epoch. Raise TypeError if that is not known."""

    @abstractmethod
    def schedule(self, spec: EpochSpec, executor: Executor, batches_per_job: int) -> Schedule:
        """Yield the epoch's jobs, each of up to `batches_per_job` requests."""

    @property
    def job_data(self) -> object:
        """What the calls that `schedule` submits need. Each worker gets a copy."""
        return self.reader

    def identity(self) -> dict[str, Any]:
        """Return the data and options on which ranks and checkpoints must agree."""
        return {}

    def release(self) -> None:  # noqa: B027
        """Close idle files."""

    def can_read_early(self) -> bool:
        """Return whether a batch is sure to be the same if it is read before its epoch begins."""
        return False

    def settings(self) -> dict[str, int]:
        """Return the values that the user may have left to us, such as the seed and the window."""
        return {}

    def automatic(self) -> frozenset[str]:
        """Return the settings that were left to us, and "unseeded" if the seed is torch's global draw."""
        return frozenset()

    def with_settings(self, settings: dict[str, int]) -> Self:
        """Return this feed with its automatic settings replaced."""
        return self
