"""Work that is cut into parts, whose results are merged in an order that depends on their number alone.

The order is a tree: the results of the two halves of any run of parts are merged. A process can so merge most
of its own parts before it sends anything, and sums of floats still come out the same to the bit.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Generic, TypeAlias, TypeVar

from cellpipes._types import Array

T = TypeVar("T")

# Is told of some more cells that are done.
Progress: TypeAlias = Callable[[int], object]
# What a rank was asked to do, in plain values. The key "call" names the method.
Call: TypeAlias = dict[str, object]


class Work(ABC, Generic[T]):
    """Other processes may get a pickled copy."""

    # The public method that it serves.
    name: str
    # At least 1. It follows from the data, and never from the machine.
    n_parts: int
    # The cells and the bytes that all parts read.
    n_cells: int
    n_bytes: float
    # The size of one part's result, if that does not grow with the cells.
    result_bytes = 0
    calls_user_code = False

    @abstractmethod
    def results(self, parts: range, progress: Progress, n_threads: int | None) -> Generator[T, None, None]:
        """Yield the result of each of these parts. With None, use this process's share of the CPUs."""

    @abstractmethod
    def merge(self, earlier: T, later: T) -> T:
        """Return the result of two adjacent runs of parts. It may change and reuse either."""


class Team(ABC):
    """The processes of a `parallel` block. The defaults serve where only one of them runs the program."""

    @abstractmethod
    def complete(self, work: Work[T], progress: Progress) -> T:
        """Return the merged result of all parts."""

    def agree(self, describe: Callable[[], Call]) -> None:  # noqa: B027
        """Raise unless all that run the program are making the same call."""

    def agree_on_values(self, find: Callable[[], Array]) -> None:  # noqa: B027
        """Raise unless all that run the program get nearly the same numbers from users' code."""

    def lead(self, function: Callable[[], T]) -> T:
        """Call `function` in one process, and return its result to all."""
        return function()


# With the process that it is for, since a loader's workers may be forked inside a block.
_team: ContextVar[tuple[Team | None, int]] = ContextVar("team", default=(None, 0))


def current_team() -> Team | None:
    team, owner = _team.get()
    return team if owner == os.getpid() else None


@contextmanager
def using(team: Team | None) -> Iterator[None]:
    token = _team.set((team, os.getpid()))
    try:
        yield
    finally:
        _team.reset(token)


def halves(parts: range) -> tuple[range, range]:
    return parts[: len(parts) // 2], parts[len(parts) // 2 :]


def merged(work: Work[T], parts: range, take: Callable[[], T], depth: float = float("inf")) -> T:
    """Merge a branch of the tree. `take` gives the results of its branches `depth` levels down, in order."""
    if len(parts) == 1 or not depth:
        return take()
    return work.merge(*(merged(work, half, take, depth - 1) for half in halves(parts)))


def run_branches(
    work: Work[T], branches: Sequence[range], progress: Progress, n_threads: int | None = None
) -> list[T]:
    """Return the merged result of each of some adjacent branches of the tree, from this process alone."""
    parts = range(branches[0].start, branches[-1].stop)
    # A user's function may make a pass of its own, which no other process would join.
    with using(None), closing(work.results(parts, progress, n_threads)) as results:
        return [merged(work, branch, results.__next__) for branch in branches]


def run_all(work: Work[T], progress: Progress) -> T:
    return run_branches(work, [range(work.n_parts)], progress)[0]
