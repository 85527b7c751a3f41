"""A team of an executor's or a Dask cluster's workers. Each task is one branch of the tree of parts."""

import contextlib
import math
import os
import pickle
import sys
import threading
from collections import deque
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

import cloudpickle
import torch

from cellpipes._errors import warn
from cellpipes._runtime.machine import format_bytes
from cellpipes._runtime.parts import Progress, Team, Work, halves, merged, run_all, run_branches

T = TypeVar("T")

# Several tasks for each worker even out their speeds. There are fewer if they would send more than this.
_TASKS_FOR_EACH_WORKER, _SENT_BYTES = 4, 256 << 20
# For an executor that does not tell, and for a cluster that starts its workers only when tasks come.
_USUAL_WORKERS = 16
# Work is not sent if it is larger than this, and than this share of what it reads.
_LARGE_BYTES, _LARGE_SHARE = 64 << 20, 1 / 8
# Dask warns of a task above 10 MB.
_PIECE_BYTES = 4 << 20

# Users' code gets the process's global generators, seeded for its batch, so two tasks cannot run it at once.
_USER_CODE = threading.Lock()


def is_pool(candidate: object) -> bool:
    return isinstance(candidate, Executor) or _is_dask(candidate)


def _is_dask(candidate: object) -> bool:
    return "distributed" in sys.modules and isinstance(candidate, sys.modules["distributed"].Client)


class PoolTeam(Team):
    def __init__(self, pool: Any) -> None:
        self._pool, self._is_dask = pool, _is_dask(pool)
        # Otherwise Dask hashes the arguments, and may answer with the result of an earlier call.
        self._options = {"pure": False} if self._is_dask else {}

    def complete(self, work: Work[T], progress: Progress) -> T:
        size = 0 if isinstance(self._pool, ThreadPoolExecutor) else _pickled_size(work)
        if size > max(_LARGE_BYTES, _LARGE_SHARE * work.n_bytes):
            warn(
                f".{work.name}() runs in this process, since each worker would need a copy of "
                f"{format_bytes(size)} from its memory. To divide it, open the cells from a file of CSR or "
                "dense rows that the workers can read."
            )
            return run_all(work, progress)
        depth = self._depth(work.result_bytes + (0 if self._is_dask else size))
        sent, whole = self._send(work) if size else work, range(work.n_parts)
        tasks: deque[tuple[range, Any]] = deque()

        def take() -> Any:
            branch, task = tasks[0]
            result = task.result()
            tasks.popleft()
            progress(work.n_cells * len(branch) // work.n_parts)
            return result

        try:
            for branch in _branches(whole, depth):
                task = self._pool.submit(_run_parts, sent, branch, os.getpid(), **self._options)
                tasks.append((branch, task))
            return merged(work, whole, take, depth)
        finally:
            for _, task in tasks:
                task.cancel()

    def _depth(self, task_bytes: int) -> int:
        """Return the level of the tree whose branches become tasks."""
        pool = self._pool
        known = sum(pool.nthreads().values()) if self._is_dask else getattr(pool, "_max_workers", 0)
        workers, affordable = known or _USUAL_WORKERS, _SENT_BYTES // max(task_bytes, 1)
        return math.ceil(math.log2(min(max(affordable, workers), _TASKS_FOR_EACH_WORKER * workers)))

    def _send(self, work: Work[Any]) -> list[Any]:
        """Return the pickled work in pieces. Dask keeps them, and sends them to each worker once."""
        data = cloudpickle.dumps(work)
        if not self._is_dask:
            return [data]
        # What `scatter` sends is lost with its worker, but the result of a task is made again.
        pieces = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
        return [self._pool.submit(bytes, piece, **self._options) for piece in pieces]


def _pickled_size(work: Work[Any]) -> int:
    """Return the size without copying any array."""
    arrays: list[pickle.PickleBuffer] = []
    try:
        rest = cloudpickle.dumps(work, protocol=5, buffer_callback=arrays.append)
    except (pickle.PicklingError, TypeError) as error:
        error.add_note(f"Workers get a pickled copy of the pipe. Call .{work.name}() outside the block.")
        raise
    return len(rest) + sum(array.raw().nbytes for array in arrays)


def _branches(parts: range, depth: int) -> list[range]:
    if len(parts) == 1 or not depth:
        return [parts]
    return [branch for half in halves(parts) for branch in _branches(half, depth - 1)]


def _run_parts(sent: Work[T] | list[bytes], branch: range, sender: int) -> T:
    """Run on one thread, since the pool gives each of its cores a task."""
    if os.getpid() != sender:
        torch.set_num_threads(1)  # OpenMP would also hang after a fork.
    work: Work[T] = sent if isinstance(sent, Work) else pickle.loads(b"".join(sent))
    with _USER_CODE if work.calls_user_code else contextlib.nullcontext():
        return run_branches(work, [branch], lambda _: None, 1)[0]
