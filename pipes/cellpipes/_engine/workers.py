"""Worker processes: the pool in the training process, and the loop that each worker runs.

A worker does one job at a time, until the training process hangs up. Every wait for a worker checks that it
is alive and within its timeout. An error leaves a worker with its type, message, notes and traceback.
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
from typing import Any

import torch

from cellpipes._engine.channel import Channel, Message, SharedPool
from cellpipes._engine.stage import Future, JobContext
from cellpipes._errors import warn
from cellpipes._runtime import pickling
from cellpipes._runtime.pickling import ReceivedPickle, SharedPickle
from cellpipes._runtime.resources import BufferPool, Resources
from cellpipes._runtime.seeding import cpu_by_default
from cellpipes._runtime.threads import ThreadPool
from cellpipes._types import Allocate

# How often a wait checks its worker, and how long a worker may take to exit before it is killed.
_CHECK_SECONDS, _EXIT_SECONDS = 0.25, 1.0
# How long a worker that was hung up on may take to end by itself. It is below `_EXIT_SECONDS`.
_GRACE_SECONDS = 0.5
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
        try:
            payload = job_context if method == "fork" else SharedPickle(job_context)
        except Exception as error:
            error.add_note(
                f"With start_method={method!r}, the dataset and the functions of a pipe are pickled for the "
                'workers. Open files and locks inside them instead, or use start_method="fork" or workers=0.'
            )
            raise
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
            process = context.Process(target=_serve, args=(theirs, payload), daemon=True)
            process.start()
            on_failure.pop_all()
        return process, Channel(ours, self._pool, most_borrowed=_MOST_BORROWED)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        idlest = min(
            self._workers, key=lambda worker: (worker.io_thread.backlog() + worker.is_busy, worker.jobs_sent)
        )
        return self.submit_to(idlest.number, function, *arguments)

    def submit_to(self, number: int, function: Callable[..., Any], *arguments: Any) -> Future:
        worker = self._workers[number % len(self._workers)]
        if not self._has_warned and (self._context_spilled or worker.channel.spilled):
            self._has_warned = True
            warn(
                "Shared memory (/dev/shm) is full, so batches leave the workers through temporary files, "
                "which is slower. Enlarge it (docker run --shm-size=2g), or use workers=0."
            )
        worker.jobs_sent += 1
        return worker.io_thread.submit(worker.call, function, arguments)


class _Worker:
    """One process, and the thread that hands it jobs and waits for its answers."""

    def __init__(self, number: int, process: Any, channel: Channel, timeout: float | None) -> None:
        self.number, self.process, self.channel = number, process, channel
        self.io_thread = ThreadPool(1, delays_fork=False)
        self.jobs_sent = 0
        self.is_busy = self.is_closed = False
        self._timeout = timeout
        self._deadline: float | None = None
        self._is_ready = False
        self.fault: Exception | None = None

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if self.fault is not None:
            raise _repeat(self.fault)
        self.channel.on_silence = self._check
        self.is_busy = True
        try:
            if not self._is_ready:
                self._start_timeout(_START_SECONDS)
                self._unpickle(self.channel.receive())
                self._is_ready = True
            message = self.channel.write((function, arguments))
            self._start_timeout(0.0)
            self.channel.send(message)
            answer = self.channel.receive()
        except (EOFError, ConnectionError):
            self.fault = self._death()
            raise self.fault from None
        except Exception as error:
            self.fault = error
            raise
        finally:
            self.is_busy = False
        return self._unpickle(answer)

    def _start_timeout(self, extra_seconds: float) -> None:
        self._deadline = None if self._timeout is None else time.monotonic() + self._timeout + extra_seconds

    def _unpickle(self, answer: Callable[[], Any]) -> Any:
        value = answer()
        if isinstance(value, PickledError):
            raise value.rebuild(f"worker {self.number}")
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
            if not self._is_ready:
                cause += ' Unless workers are forked, a script needs an `if __name__ == "__main__":` guard.'
        return RuntimeError(f"Worker {self.number} (pid {self.process.pid}) {cause}")


def _repeat(fault: Exception) -> Exception:
    """Copy a fault for a later job. Shared among jobs, its traceback would tie their buffers in a cycle."""
    try:
        again = copy.copy(fault)
    except Exception:
        return fault
    again.args, again.__cause__ = fault.args, fault.__cause__
    return again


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
        # Free its shared memory now, even if a traceback still refers to the worker.
        del worker.channel
        worker.fault = None
    workers.clear()


def _serve(link: socket.socket, payload: JobContext | ReceivedPickle) -> None:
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
            channel.send(_failure(channel, error))
            return
        # Users' code may keep what it sees, so only our own stages build batches in shared memory.
        pool = BufferPool() if any(stage.calls_user_code for stage in context.stages) else shared
        context = context._replace(resources=Resources(pool.allocate))
        channel.send(channel.write(None))
        while True:
            message = _answer(channel, context, channel.receive())
            channel.send(message)
            del message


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
        return _failure(channel, error)


def _failure(channel: Channel, error: Exception) -> Message:
    return channel.write(PickledError(error, lambda form: pickling.dumps(form, channel.parent_class_ids)))


def _exit_on_hangup(link: socket.socket) -> None:
    """End a busy worker whose loader was closed or whose parent was killed."""
    watch = select.poll()
    watch.register(link, select.POLLHUP)
    watch.poll()
    time.sleep(_GRACE_SECONDS)  # An idle worker ends by itself, and flushes its output.
    os._exit(0)


class WorkerTracebackError(Exception):
    """The traceback of an error in a worker, shown as that error's cause."""


class PickledError:
    """An error on its way out of a worker. Many errors pickle badly, so it holds simpler forms too."""

    def __init__(self, error: Exception, dumps: Callable[[object], bytes]) -> None:
        self._summary = "".join(traceback.format_exception_only(error)).strip()
        self._traceback = "".join(traceback.format_exception(error))
        self._message, self._forms = "", []
        with contextlib.suppress(Exception):
            self._message = str(error)
        kind, notes = type(error), {"__notes__": getattr(error, "__notes__", [])}
        parts = [(kind, error.args, vars(error)), (kind, error.args, notes), (kind, (self._message,), notes)]
        # Dask makes these pickle too, through tblib. The frames that it rebuilds would refer to the loader's,
        # in a cycle that keeps shared buffers alive.
        links = error.__traceback__, error.__cause__, error.__context__, error.__suppress_context__
        error.__traceback__ = error.__cause__ = error.__context__ = None
        for form in (error, *parts):
            with contextlib.suppress(Exception):
                self._forms.append(dumps(form))
        error.__traceback__, error.__cause__, error.__context__, error.__suppress_context__ = links

    def rebuild(self, where: str) -> BaseException:
        """Return the fullest form with the same message, or else any: a message may hold an address."""
        same: list[BaseException] = []
        reworded: list[BaseException] = []
        for form in self._forms:
            with contextlib.suppress(Exception):
                error = pickle.loads(form)
                if isinstance(
                    error, tuple
                ):  # `__init__` is skipped: many take other arguments than they store.
                    kind, arguments, attributes = error
                    error = kind.__new__(kind)
                    error.args = arguments
                    vars(error).update(attributes)
                (same if str(error) == self._message else reworded).append(error)
        best: BaseException = [*same, *reworded, RuntimeError(self._summary)][0]
        best.__cause__ = WorkerTracebackError(f"in {where}\n{self._traceback}")
        return best
