"""A small thread pool. Unlike the standard one it is safe to fork beside, and never delays an exit."""

import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

_PATIENCE_SECONDS = 5.0
_SIGNAL_SECONDS = 0.25


class Task:
    """A call that runs at most once, on whichever thread claims it."""

    __slots__ = ("_call", "_claim", "_error", "_unfinished", "_value")

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call: tuple[Callable[..., Any], tuple[Any, ...]] | None = (function, arguments)
        self._claim = threading.Lock()
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._value: Any = None
        self._error: BaseException | None = None

    def run(self) -> None:
        if not self._claim.acquire(blocking=False) or self._call is None:
            return
        try:
            self._value = self._call[0](*self._call[1])
        except BaseException as error:
            self._error = error
        self._call = None
        self._unfinished.release()
        del self  # Through the traceback, an error that nobody asks for would keep its own task alive.

    def cancel(self) -> bool:
        """Keep the call from running, and tell whether that came in time."""
        if not self._claim.acquire(blocking=False):
            return False
        self._call, self._error = None, RuntimeError("The loader was closed while it was in use.")
        self._unfinished.release()
        return True

    def result(self) -> Any:
        """Wait, and hand over the value or raise the error. Call it once."""
        # A Ctrl-C that reaches another thread, or comes just before the wait, does not interrupt it.
        while not self._unfinished.acquire(timeout=_SIGNAL_SECONDS):
            pass
        value, error, self._value, self._error = self._value, self._error, None, None
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # A cycle through the traceback would keep the batches' buffers.


# Each pool thread holds its lock while it works. A fork takes them all, or the child could inherit a
# lock of numba's or HDF5's that nobody will release.
_at_work: dict[int, threading.Lock] = {}
_held_for_fork: list[threading.Lock] = []


def _pause_for_fork() -> None:
    for thread, lock in list(_at_work.items()):
        if thread != threading.get_ident() and lock.acquire(timeout=6 * _PATIENCE_SECONDS):
            _held_for_fork.append(lock)


def _resume_after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


def _forget_threads() -> None:
    _at_work.clear()
    _held_for_fork.clear()


@functools.cache
def _watch_forks() -> None:
    """Register late, and so run first: other modules' hooks take locks that our threads need to finish."""
    os.register_at_fork(
        before=_pause_for_fork, after_in_parent=_resume_after_fork, after_in_child=_forget_threads
    )


def _serve(tasks: "queue.SimpleQueue[Task | None]", delays_fork: bool) -> None:
    working = threading.Lock()
    if delays_fork:
        _at_work[threading.get_ident()] = working
    while (task := tasks.get()) is not None:
        with working:
            task.run()
        del task
    _at_work.pop(threading.get_ident(), None)


def _stop(tasks: "queue.SimpleQueue[Task | None]", threads: list[threading.Thread], owner: int) -> None:
    if os.getpid() != owner:
        return
    with contextlib.suppress(queue.Empty):
        while (task := tasks.get_nowait()) is not None:
            task.cancel()
    for _ in threads:
        tasks.put(None)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))


class ThreadPool:
    """Runs tasks in the order given. It stops when closed or dropped, and at exit."""

    def __init__(self, count: int, *, delays_fork: bool = True) -> None:
        _watch_forks()
        self.count = count
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        threads = [
            threading.Thread(target=_serve, args=(self._tasks, delays_fork), name="cellpipes", daemon=True)
            for _ in range(count)
        ]
        for thread in threads:
            thread.start()
        self.close = weakref.finalize(self, _stop, self._tasks, threads, os.getpid())

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Task:
        task = Task(function, *arguments)
        self._tasks.put(task)
        if not self.close.alive:
            task.cancel()
        return task

    def backlog(self) -> int:
        """Count the tasks that no thread has taken yet."""
        return self._tasks.qsize()

    def split(self, work: Callable[[slice], int], length: int, parts: int) -> list[int]:
        """Call `work` on up to `parts` slices of `range(length)`, with the help of any idle threads."""
        parts = max(1, min(parts, length, 2 * self.count))
        left = [slice(length * part // parts, length * (part + 1) // parts) for part in range(parts)]
        results = []

        def take_parts() -> None:
            while True:
                try:
                    part = left.pop()
                except IndexError:
                    return
                results.append(work(part))

        helpers = [self.submit(take_parts) for _ in range(min(parts, self.count) - 1)]
        take_parts()
        for helper in helpers:
            if not helper.cancel() and (self.close.alive or len(results) < parts):
                helper.result()
        return results
