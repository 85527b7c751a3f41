"""Start, feed and stop worker processes. Every wait checks the worker's life and its timeout."""

import contextlib
import copy
import multiprocessing
import os
import signal
import socket
import time
import weakref
from collections.abc import Callable
from typing import Any

from cellpipes._engine.prefetch import Jobs
from cellpipes._engine.stage import Future, JobContext
from cellpipes._engine.workers.channel import Channel, SharedPool
from cellpipes._engine.workers.errors import WorkerError
from cellpipes._engine.workers.process import serve
from cellpipes._errors import warn
from cellpipes._runtime.shared_pickle import SharedPickle
from cellpipes._runtime.threads import ThreadPool
from cellpipes._types import Allocate

# How often a wait checks its worker, and how long a worker may take to exit before it is killed.
_CHECK_SECONDS, _EXIT_SECONDS = 0.25, 1.0
# Added to the first job's timeout, since a spawned worker must first import torch.
_START_SECONDS = 120.0
# Once the training loop keeps this many of a worker's results, further ones are copied out of shared memory.
_MOST_BORROWED = 16

# A forked child closes these, or a worker would not see its parent hang up.
_parent_ends: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_parent_ends() -> None:
    for link in list(_parent_ends):
        link.close()


os.register_at_fork(after_in_child=_close_parent_ends)


def _repeat(fault: Exception) -> Exception:
    """Copy a fault for a later job. Shared among jobs, its traceback would tie their buffers in a cycle."""
    try:
        again = copy.copy(fault)
    except Exception:
        return fault
    again.args, again.__cause__ = fault.args, fault.__cause__
    return again


class _Worker:
    """One process, and the thread that hands it jobs and waits for its answers."""

    def __init__(self, number: int, process: Any, channel: Channel, timeout: float | None) -> None:
        self.number, self.process, self.channel = number, process, channel
        self.io_thread = ThreadPool(1, delays_fork=False)
        self.jobs_sent = 0
        self.is_busy = self.is_closed = False
        self._timeout = timeout
        self._deadline: float | None = None
        self._ready = False
        self._fault: Exception | None = None

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if self._fault is not None:
            raise _repeat(self._fault)
        self.channel.on_silence = self._check
        self.is_busy = True
        try:
            if not self._ready:
                self._allow(_START_SECONDS)
                self._open(self.channel.receive())
                self._ready = True
            message = self.channel.write((function, arguments))
            self._allow(0.0)
            self.channel.send(message)
            answer = self.channel.receive()
        except (EOFError, ConnectionError):
            self._fault = self._death()
            raise self._fault from None
        except Exception as error:
            self._fault = error
            raise
        finally:
            self.is_busy = False
        return self._open(answer)

    def forget(self) -> None:
        """Drop the maps and the fault now, even if a traceback still refers to this worker."""
        del self.channel
        self._fault = None

    def _allow(self, extra_seconds: float) -> None:
        self._deadline = None if self._timeout is None else time.monotonic() + self._timeout + extra_seconds

    def _open(self, answer: Callable[[], Any]) -> Any:
        value = answer()
        if isinstance(value, WorkerError):
            raise value.rebuild(self.number)
        return value

    def _check(self) -> None:
        if not self.process.is_alive():
            raise EOFError
        if self._deadline is not None and time.monotonic() > self._deadline:
            self.process.kill()
            raise TimeoutError(
                f"Worker {self.number} (pid {self.process.pid}) gave no answer within "
                f"timeout={self._timeout} seconds, and was stopped. Look for a stage that is stuck, or raise "
                "the timeout."
            )

    def _death(self) -> RuntimeError:
        if self.is_closed:
            return RuntimeError("The loader was closed while it was in use.")
        self.process.join(5 * _EXIT_SECONDS)
        code = self.process.exitcode
        if code is not None and code < 0:
            cause = f"was killed by signal {-code} ({signal.strsignal(-code)})."
            if -code == signal.SIGKILL:
                cause += " If the system ran out of memory, use fewer workers or smaller batches."
        else:
            cause = f"exited with code {code}."
            if not self._ready:
                cause += ' Unless workers are forked, a script needs an `if __name__ == "__main__":` guard.'
        return RuntimeError(f"Worker {self.number} (pid {self.process.pid}) {cause}")


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        worker.is_closed = True
        with contextlib.suppress(OSError):
            worker.channel.link.shutdown(socket.SHUT_RDWR)
    deadline = time.monotonic() + _EXIT_SECONDS
    for worker in workers:
        worker.io_thread.close()
        worker.process.join(max(0.0, deadline - time.monotonic()))
        if worker.process.is_alive():
            worker.process.kill()
            worker.process.join(5 * _EXIT_SECONDS)
        with contextlib.suppress(ValueError):
            worker.process.close()
        worker.channel.link.close()
        worker.forget()
    workers.clear()


class WorkerPool:
    """An executor of processes. They stop when it is closed or dropped, and at exit."""

    def __init__(
        self, job_context: JobContext, count: int, start_method: str | None, timeout: float | None
    ) -> None:
        self.depth = 2 * count
        self._pool = SharedPool()
        self.allocate: Allocate = self._pool.allocate_pooled
        self._has_warned = False
        self._workers: list[_Worker] = []
        self.close = weakref.finalize(self, _stop, self._workers, os.getpid())
        method = start_method or multiprocessing.get_start_method(allow_none=True)
        method = method or multiprocessing.get_all_start_methods()[0]
        context: Any = multiprocessing.get_context(method)
        payload = job_context if method == "fork" else _pickle_for_spawn(job_context, method)
        self._context_spilled = isinstance(payload, SharedPickle) and payload.segment.spilled
        started = []
        try:
            for _ in range(count):
                started.append(self._start(context, payload))
        finally:  # The threads start after the last fork.
            self._workers += [_Worker(number, *pair, timeout) for number, pair in enumerate(started)]
            if len(started) < count:
                self.close()

    def _start(self, context: Any, payload: JobContext | SharedPickle) -> tuple[Any, Channel]:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            _parent_ends.add(ours)
            ours.settimeout(_CHECK_SECONDS)
            theirs.settimeout(None)
            process = context.Process(target=serve, args=(theirs, payload), daemon=True)
            process.start()
            on_failure.pop_all()
        return process, Channel(ours, self._pool, most_borrowed=_MOST_BORROWED)

    def warning_if_spilled(self, jobs: Jobs) -> Jobs:
        """Pass the jobs on, and warn once if shared memory has been too small for them."""
        try:
            for job in jobs:
                if not self._has_warned and (
                    self._context_spilled or any(worker.channel.spilled for worker in self._workers)
                ):
                    self._has_warned = True
                    warn(
                        "Shared memory (/dev/shm) is full, so batches leave the workers through temporary "
                        "files, which is slower. Enlarge it (docker run --shm-size=2g), or use workers=0."
                    )
                ready = [job]
                del job
                yield ready.pop()
        finally:
            jobs.close()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        idlest = min(
            self._workers, key=lambda worker: (worker.io_thread.backlog() + worker.is_busy, worker.jobs_sent)
        )
        return self.submit_to(idlest.number, function, *arguments)

    def submit_to(self, number: int, function: Callable[..., Any], *arguments: Any) -> Future:
        worker = self._workers[number % len(self._workers)]
        worker.jobs_sent += 1
        return worker.io_thread.submit(worker.call, function, arguments)


def _pickle_for_spawn(job_context: JobContext, method: str) -> SharedPickle:
    try:
        return SharedPickle(job_context)
    except Exception as error:
        error.add_note(
            f"With start_method={method!r}, the dataset and the functions of a pipe are pickled for the "
            'workers. Open files and locks inside them instead, or use start_method="fork" or workers=0.'
        )
        raise
