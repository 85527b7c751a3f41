"""What a stage may use while it makes a batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cellpipes._types import Allocate


def _unsplit(work: Callable[[slice], object], length: int, parts: int) -> list[object]:
    return [work(slice(0, length))]


class Resources(NamedTuple):
    """By default: fresh memory, and the calling thread alone."""

    allocate: Allocate = np.empty
    # `split(work, length, parts)` calls `work` on up to `parts` slices, with the help of idle threads.
    split: Callable[[Callable[[slice], object], int, int], object] = _unsplit
    # The accelerator of the training thread, which pinning on another thread must use too.
    device_index: int | None = None
    # True if results are to be built in pinned memory.
    pins: bool = False


DEFAULT_RESOURCES = Resources()
