"""What a stage may use while it makes a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cellpipes._types import Array


def _unsplit(work: Callable[[slice], int], length: int, parts: int) -> list[int]:
    return [work(slice(0, length))]


class Resources(NamedTuple):
    """By default: fresh memory, and the calling thread alone."""

    allocate: Callable[[tuple[int, ...], np.dtype[Any]], Array] = np.empty
    split: Callable[[Callable[[slice], int], int, int], list[int]] = _unsplit
    # The accelerator of the training thread, which pinning on another thread must use too.
    device_index: int | None = None
    # True if results are to be built in pinned memory.
    pins: bool = False


DEFAULT_RESOURCES = Resources()
