"""Carry an error out of a worker, with its type, message, notes and traceback.

A worker process: it does one job at a time, until the training process hangs up.

Start, feed and stop worker processes. Every wait checks the worker's life and its timeout.
"""

import contextlib
import copy
import gc
import multiprocessing
import os
import pickle
import select
import signal
import socket
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cellpipes._engine.channel import Channel, Message, SharedPool
from cellpipes._engine.stage import Future, JobContext, Jobs
from cellpipes._errors import warn
from cellpipes._runtime import pickling
from cellpipes._runtime.pickling import ReceivedPickle, SharedPickle
from cellpipes._runtime.resources import BufferPool, Resources
from cellpipes._runtime.seeding import cpu_by_default
from cellpipes._runtime.threads import ThreadPool
from cellpipes._types import Allocate


class WorkerTracebackError(Exception):
    """The traceback of an error in a worker, shown as that error's cause."""


class WorkerError(NamedTuple):
    """An error on its way out of a worker."""

    # Pickles of it, the most complete first.
    forms: list[bytes]
    message: str
    summary: str
    traceback: str

    def rebuild(self, worker: int) -> BaseException:
        error = self._unpickle()
        error.__cause__ = WorkerTracebackError(f"in worker {worker}\n{self.traceback}")
        return error

    def _unpickle(self) -> BaseException:
        reworded = []
        for form in self.forms:
            with contextlib.suppress(Exception):
                error: BaseException = pickle.loads(form)
                if str(error) == self.message:
                    return error
                reworded.append(error)  # Its message may hold an address.
        return reworded[0] if reworded else RuntimeError(self.summary)


class _Uninitialised(NamedTuple):
    """Unpickles as an error whose `__init__` is skipped: many take other arguments than they store."""

    kind: type[BaseException]
    arguments: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, tuple(self)


def _assemble(
    kind: type[BaseException], arguments: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error


def describe_error(error: Exception, parent_class_ids: dict[type, int] | None) -> WorkerError:
    message, forms = "", []
    with contextlib.suppress(Exception):
        message = str(error)
    notes = {"__notes__": getattr(error, "__notes__", [])}
    for form in (
        error,
        _Uninitialised(type(error), error.args, vars(error)),
        _Uninitialised(type(error), error.args, notes),
        _Uninitialised(type(error), (message,), notes),
    ):
        with contextlib.suppress(Exception):
            forms.append(pickling.dumps(form, parent_class_ids))
    summary = "".join(traceback.format_exception_only(error)).strip()
    return WorkerError(forms, message, summary, "".join(traceback.format_exception(error)))


# Below the time after which the training process kills a worker.
_GRACE_SECONDS = 0.5


def _exit_on_hangup(link: socket.socket) -> None:
    """End a busy worker whose loader was closed or whose parent was killed."""
    watch = select.poll()
    watch.register(link, select.POLLHUP)
    watch.poll()
    time.sleep(_GRACE_SECONDS)  # An idle worker ends by itself, and flushes its output.
    os._exit(0)


def _answer(channel: Channel, context: JobContext, job: Any) -> Message:
    try:
        function, arguments = job()
        result = function(context, *arguments)
        try:
            return channel.write(result)
        except OSError:
            raise
        except Exception as error:
            raise TypeError(
                f"A batch cannot be pickled, so it cannot leave its worker: {error}. "
                "Leave that value out, add it with .attach(), or use workers=0."
            ) from error
    except Exception as error:
        return channel.write(describe_error(error, channel.parent_class_ids))


def serve(link: socket.socket, payload: JobContext | ReceivedPickle) -> None:
    """Run in the worker. `payload` is inherited after a fork, and pickled otherwise."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The training process decides what Ctrl-C means.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    gc.freeze()  # A collection would copy the parent's pages, and finalize its garbage a second time.
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    threading.Thread(target=_exit_on_hangup, args=(link,), daemon=True).start()
    shared = SharedPool()
    channel = Channel(link, shared)
    with contextlib.suppress(EOFError, ConnectionError), cpu_by_default():
        try:
            context, channel.parent_class_ids = (
                payload.load() if isinstance(payload, ReceivedPickle) else (payload, None)
            )
        except Exception as error:
            channel.send(channel.write(describe_error(error, channel.parent_class_ids)))
            return
        # Users' code may keep what it sees, so only our own stages build batches in shared memory.
        pool = BufferPool() if any(stage.calls_user_code for stage in context.stages) else shared
        context = context._replace(resources=Resources(pool.allocate))
        channel.send(channel.write(None))
        while True:
            message = _answer(channel, context, channel.receive())
            channel.send(message)
            del message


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
