"""The start of a pipe, as an engine sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from cellpipes._engine.stage import Future, Job, Stage
from cellpipes._plan.epoch import EpochSegment
from cellpipes._types import Array


class EpochSpec(NamedTuple):
    """Which batches one iteration is to give."""

    epoch: int
    rank: int = 0
    world_size: int = 1
    done_segments: tuple[EpochSegment, ...] = ()
    first_step: int = 0
    # Under another loader's workers: this one's number, and how many take steps in turn.
    worker_shard: tuple[int, int] = (0, 1)
    # For sources that have no seed of their own.
    seed: int = 0


# None comes between jobs where getting the next would wait for work that has been started.
Schedule: TypeAlias = Generator[Job | None, None, None]


class Executor(Protocol):
    """Threads or workers. `submit` calls `function(program, *arguments)` on one of them."""

    depth: int

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future: ...

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Give an array that the whole crew can read and write."""
        ...


class Feed(ABC):
    """The start of a pipe. It decides in the training process what each batch is; `reader` fetches it."""

    reader: Stage
    is_resumable: bool
    # What this feed holds never changes, so one copy in shared memory serves every spawned process.
    is_constant: bool

    @abstractmethod
    def steps(self, epoch: int, world_size: int) -> int:
        """Give each rank's steps in an epoch. Raise TypeError if that is not known."""

    @abstractmethod
    def schedule(self, spec: EpochSpec, executor: Executor, most_batches: int) -> Schedule:
        """Yield jobs of up to `most_batches` requests, which `reader` turns into batches."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Describe the data and options, on which ranks and checkpoints must agree."""

    @abstractmethod
    def release(self) -> None:
        """Close idle files."""

    def is_unchanging(self) -> bool:
        """Tell whether a batch is sure to be the same if it is read before its epoch begins."""
        return False

    def settings(self) -> dict[str, int]:
        """Give the values that the user may have left to us."""
        return {}

    def automatic(self) -> frozenset[str]:
        """Name the settings that were left to us, and "unseeded" if the seed is torch's global draw."""
        return frozenset()

    def with_settings(self, settings: dict[str, int]) -> "Feed":
        """Give this feed with its automatic settings replaced."""
        return self
