"""The start of a pipe, which tells an engine what each batch is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from cellpipes._engine.stage import Future, Job, Stage
from cellpipes._plan.epoch import EpochSegment, Plan
from cellpipes._types import Allocate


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


# None comes between jobs where getting the next would wait for work that has been started.
Schedule: TypeAlias = Generator[Job | None, None, None]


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
