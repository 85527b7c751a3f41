"""What a pipe is made of, as the loader sees it."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from cellpipes._runtime.resources import Resources
from cellpipes._types import Array


class BatchInfo(NamedTuple):
    """One batch's place in the run."""

    # Seed, epoch, leg, rank and step: all of the batch's randomness follows from these.
    key: tuple[int, int, int, int, int]
    rows: Array | None = None
    is_last: bool = False


class InFlight(NamedTuple):
    """A batch on its way through the stages, with the seconds that each has spent on it."""

    value: Any
    step: BatchInfo
    seconds: tuple[tuple[str, float], ...] = ()


# Consecutive batches that are made together, so that small ones share Python's cost.
Job: TypeAlias = list[InFlight]


class Future(Protocol):
    def result(self) -> Any: ...

    def cancel(self) -> bool: ...


class Stage:
    """A function from batch to batch, with what the loader must know in order to place it."""

    name: str
    # If it does the work of several stages: their names, which share its time in `stats()`.
    names: tuple[str, ...]
    # It never runs in a worker, and so nor does anything after it.
    main_process_only = False
    # It makes batches much larger, so it is better run after they have crossed from a worker.
    grows_batch = False
    # Its results lie on a device, whose work is queued from the iterating thread.
    moves_to_device = False

    def __call__(self, batch: Any, step: BatchInfo, resources: Resources) -> Any:
        """Process one batch. Not needed by a stage with its own `run`, or one that is always fused."""
        raise NotImplementedError

    def run(self, job: Job, resources: Resources) -> Job:
        """Process all of a job's batches, and add the time spent."""
        done, names = [], getattr(self, "names", None) or (self.name,)
        for value, step, seconds in job:
            began = time.perf_counter()
            value = self(value, step, resources)
            done.append(InFlight(value, step, seconds + shared_among(names, time.perf_counter() - began)))
        return done

    @property
    def calls_user_code(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"{self.name}()"

    def identity(self) -> str | None:
        """Describe the options that a checkpoint must match, in words that never change."""
        return None

    def in_torch_worker(self) -> tuple["Stage", ...]:
        """Give what runs in its place in a worker of torch's DataLoader."""
        return (self,)

    def device_index(self) -> int | None:
        """Give the iterating thread's accelerator, if the stage needs it on other threads."""
        return None

    def launcher(self) -> Callable[[Callable[[], InFlight]], Future] | None:
        """Give a way to start this stage's work one batch early, if it has its own."""
        return None


class Run(NamedTuple):
    """Consecutive stages that run in one place within the training process."""

    place: Literal["threads", "inline", "device"]
    stages: tuple[Stage, ...]


class Compiled(NamedTuple):
    """A pipe as an engine runs it. The first stage is the feed's reader, or stands for it."""

    # None if no workers are needed.
    in_workers: tuple[Stage, ...] | None
    runs: list[Run]
    # The keys of `stats().stage_seconds`.
    names: list[str]
    batches_per_job: int = 1
    # The most host memory that a job takes. If that is not known, two jobs run at a time.
    job_bytes: int | None = None


class JobContext(NamedTuple):
    """What a crew holds for as long as it lives."""

    stages: tuple[Stage, ...]
    resources: Resources
    # What its other jobs need: a feed's reader, or a datapipe to pull from.
    source: Any = None


def shared_among(names: Sequence[str], seconds: float) -> tuple[tuple[str, float], ...]:
    """Divide time equally, since the stages of one pass cannot be timed apart."""
    return tuple(zip(names, itertools.repeat(seconds / len(names))))


def with_values(job: Job, values: Iterable[Any], spent: tuple[tuple[str, float], ...]) -> Job:
    """Return the job with new values. Its first batch carries the time that was spent on all."""
    done = [InFlight(value, item.step, item.seconds) for item, value in zip(job, values, strict=True)]
    done[0] = done[0]._replace(seconds=done[0].seconds + spent)
    return done


def run_job(job_context: JobContext, job: Job) -> Job:
    """Run the stages. If a job of several batches fails, return none, so that they are tried one by one."""
    for stage in job_context.stages:
        try:
            job = stage.run(job, job_context.resources) if job else job
        except Exception as error:
            if len(job) > 1:
                return []
            key = job[0].step.key
            error.add_note(f"In the stage {stage!r}, at step {key[4]} of epoch {key[1]}.")
            raise
    return job


def run_stages(job_context: JobContext, item: InFlight) -> InFlight:
    return run_job(job_context, [item])[0]
