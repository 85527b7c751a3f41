"""Work that is cut into parts, whose results are merged in an order that depends on their number alone.

The order is a tree: the results of the two halves of any run of parts are merged. A process can so merge most
of its own parts before it sends anything, and sums of floats still come out the same to the bit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Generic, TypeAlias, TypeVar

T = TypeVar("T")

# Is told of some more cells that are done.
Progress: TypeAlias = Callable[[int], object]


class Work(ABC, Generic[T]):
    # At least 1. It follows from the data, and never from the machine.
    n_parts: int

    @abstractmethod
    def results(self, parts: range, progress: Progress) -> Generator[T, None, None]:
        """Yield the result of each of these parts."""

    @abstractmethod
    def merge(self, earlier: T, later: T) -> T:
        """Return the result of two adjacent runs of parts. It may change and reuse either."""


def halves(parts: range) -> tuple[range, range]:
    return parts[: len(parts) // 2], parts[len(parts) // 2 :]


def complete(work: Work[T], progress: Progress) -> T:
    """Return the merged result of all parts."""
    with closing(work.results(range(work.n_parts), progress)) as results:

        def merged(parts: range) -> T:
            return next(results) if len(parts) == 1 else work.merge(*map(merged, halves(parts)))

        return merged(range(work.n_parts))
