"""The limit for dense output: all cores zero one reused batch, and read nothing."""

import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from benchmarks.datasets import Datasets
from benchmarks.work import Feed, Work


def build(work: Work, data: Datasets) -> Feed:
    truth = data.truth(work.dataset)
    return Feed(_Zeroing(len(truth.labels), work.batch_size, sum(truth.widths.values())), work.batch_size)


class _Zeroing:
    def __init__(self, n_cells: int, batch_size: int, width: int) -> None:
        self.rows, self.batch_size = np.arange(n_cells), batch_size
        self.output = np.empty((batch_size, width), np.float32)
        self.cores = len(os.sched_getaffinity(0))
        self.pool = ThreadPoolExecutor(self.cores)

    def __iter__(self) -> Iterator[dict[str, NDArray[np.int64]]]:
        for start in range(0, len(self.rows), self.batch_size):
            rows = self.rows[start : start + self.batch_size]
            own, *others = np.array_split(self.output[: len(rows)], self.cores)
            running = [self.pool.submit(_zero, part) for part in others]
            _zero(own)
            for future in running:
                future.result()
            yield {"row": rows}


def _zero(part: NDArray[np.float32]) -> None:
    ctypes.memset(part.ctypes.data, 0, part.nbytes)  # releases the GIL
