"""A team of an executor's or a Dask cluster's workers. Each task is one branch of the tree of parts."""

import contextlib
import math
import os
import pickle
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import torch

from cellpipes._engine.workers import PickledError
from cellpipes._errors import warn
from cellpipes._runtime.machine import format_bytes
from cellpipes._runtime.parts import Progress, Team, Work, halves, merged, run_all, run_branches

T = TypeVar("T")

# Several tasks for each worker even out their speeds. There are fewer if together they would send more than
# the first size, or if each would read less than the second, since a task faults in buffers of its own.
_TASKS_FOR_EACH_WORKER, _SENT_BYTES, _READ_BYTES = 4, 256 << 20, 1 << 30
# For an executor that does not tell, and for a cluster that starts its workers only when tasks come.
_USUAL_WORKERS = 16
# Work is not sent if it is larger than this, and than this share of what it reads.
_LARGE_BYTES, _LARGE_SHARE = 64 << 20, 1 / 8
# Dask warns of a task above 10 MB.
_PIECE_BYTES = 4 << 20

# Users' code gets the process's global generators, seeded for its batch, so two tasks cannot run it at once.
_USER_CODE = threading.Lock()


@dataclass
class _Failure:
    """An error, in place of a result. One that a process pool cannot unpickle would break that for good."""

    host: str
    error: PickledError


def is_pool(candidate: object) -> bool:
    return isinstance(candidate, Executor) or _is_dask(candidate)


def _is_dask(candidate: object) -> bool:
    return "distributed" in sys.modules and isinstance(candidate, sys.modules["distributed"].Client)


class PoolTeam(Team):
    def __init__(self, pool: Any) -> None:
        self._pool, self._is_dask = pool, _is_dask(pool)
        if self._is_dask and pool.asynchronous:
            raise TypeError("A pass waits for its results, so it needs a Client with asynchronous=False.")
        # Otherwise Dask hashes the arguments, and may answer with the result of an earlier call.
        self._options = {"pure": False} if self._is_dask else {}

    def complete(self, work: Work[T], progress: Progress) -> T:
        if isinstance(self._pool, ThreadPoolExecutor):
            return self._on_threads(work, progress)
        size = _pickled_size(work)
        if size > max(_LARGE_BYTES, _LARGE_SHARE * work.n_bytes):
            warn(
                f".{work.name}() runs in this process, since each worker would need a copy of "
                f"{format_bytes(size)} from its memory. To divide it, open the cells from a file of CSR or "
                "dense rows that the workers can read, and let a .map() load its own model."
            )
            return run_all(work, progress)
        pieces = self._send(work)
        depth = self._depth(work, size if len(pieces) == 1 else 0)
        return self._divide(work, progress, depth, _run_pickled, pieces, os.getpid())

    def _on_threads(self, work: Work[T], progress: Progress) -> T:
        # Users' code would take turns anyway, and only this thread has the caller's modes, such as autocast.
        if work.calls_user_code:
            return run_all(work, progress)
        is_over = threading.Event()

        def go_on(n_cells: int) -> None:
            if is_over.is_set():  # After an error or Ctrl-C, closing the pool would wait for whole tasks.
                raise CancelledError

        try:
            return self._divide(work, progress, self._depth(work, 0), _run_branch, work, go_on)
        finally:
            is_over.set()

    def _divide(
        self, work: Work[T], progress: Progress, depth: int, run: Callable[..., Any], *given: Any
    ) -> T:
        """Submit `run(branch, *given)` for each branch at this depth, and merge the results."""
        whole, tasks = range(work.n_parts), deque[tuple[range, Any]]()

        def take() -> Any:
            branch, task = tasks[0]
            if isinstance(result := task.result(), _Failure):
                raise result.error.rebuild(f"a worker on {result.host}")
            tasks.popleft()
            progress(work.n_cells * len(branch) // work.n_parts)
            return result

        try:
            for branch in _branches(whole, depth):
                tasks.append((branch, self._pool.submit(run, branch, *given, **self._options)))
            return merged(work, whole, take, depth)
        except BrokenExecutor:
            # The pool fails them itself. If Python 3.11's meets a cancelled one, it never ends its workers.
            tasks.clear()
            raise
        finally:
            for _, task in tasks:
                task.cancel()

    def _depth(self, work: Work[Any], sent_bytes: int) -> int:
        """Return the level of the tree whose branches become tasks."""
        pool = self._pool
        known = sum(pool.nthreads().values()) if self._is_dask else getattr(pool, "_max_workers", 0)
        workers = known or _USUAL_WORKERS
        affordable = min(_SENT_BYTES // max(work.result_bytes + sent_bytes, 1), work.n_bytes // _READ_BYTES)
        return math.ceil(math.log2(min(max(affordable, workers), _TASKS_FOR_EACH_WORKER * workers)))

    def _send(self, work: Work[Any]) -> list[Any]:
        """Return the pickled work. Dask keeps a large one in pieces, and sends them to each worker once."""
        data = cloudpickle.dumps(work)
        # Dask puts tasks where their pieces are, and takes about a second to move them to idle workers.
        if not self._is_dask or len(data) <= _PIECE_BYTES:
            return [data]
        # What `scatter` sends is lost with its worker, but the result of a task is made again.
        pieces = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
        return [self._pool.submit(bytes, piece, **self._options) for piece in pieces]


def _pickled_size(work: Work[Any]) -> int:
    """Return the size without copying any array."""
    arrays: list[pickle.PickleBuffer] = []
    try:
        rest = cloudpickle.dumps(work, protocol=5, buffer_callback=arrays.append)
    except Exception as error:
        error.add_note(f"Workers get a pickled copy of the pipe. Call .{work.name}() outside the block.")
        raise
    return len(rest) + sum(array.raw().nbytes for array in arrays)


def _branches(parts: range, depth: int) -> list[range]:
    if len(parts) == 1 or not depth:
        return [parts]
    return [branch for half in halves(parts) for branch in _branches(half, depth - 1)]


def _run_branch(branch: range, work: Work[T], progress: Progress) -> T:
    """Run on one thread, since the pool gives each of its cores a task."""
    return run_branches(work, [branch], progress, 1)[0]


def _run_pickled(branch: range, pieces: list[bytes], sender: int) -> object:
    with contextlib.ExitStack() as stack:
        if os.getpid() != sender:
            stack.callback(torch.set_num_threads, torch.get_num_threads())  # The worker has other uses.
            torch.set_num_threads(1)  # OpenMP would also hang after a fork.
        try:
            work = pickle.loads(b"".join(pieces))
            with _USER_CODE if work.calls_user_code else contextlib.nullcontext():
                return _run_branch(branch, work, lambda _: None)
        except Exception as error:
            return _Failure(socket.gethostname(), PickledError(error, cloudpickle.dumps))
