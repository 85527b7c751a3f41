"""A thread pool that is safe beside fork, and at exit.

`ThreadPoolExecutor` is as fast, but a fork can catch its threads inside numba's or HDF5's locks. It also
waits for its threads at exit, even for one whose worker is stuck, and refuses work once the main thread ends.
"""

import contextlib
import functools
import os
import queue
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
U = TypeVar("U")

# How long closing waits for running tasks, and a fork for each thread. Tasks take milliseconds.
_CLOSE_SECONDS, _FORK_SECONDS = 5.0, 30.0
# The longest that Ctrl-C can go unnoticed.
_SIGNAL_SECONDS = 0.25
_CLOSED = "The loader was closed while it was in use."


class Task(Future[Any]):
    """A future whose `result` is taken once, and which Ctrl-C always interrupts."""

    def result(self, timeout: float | None = None) -> Any:
        try:
            while not self.done():
                # A signal that reaches another thread, or comes just before a wait, does not interrupt it.
                # `Future`'s own timeout could not be told from a TimeoutError of the user's SIGALRM handler.
                with self._condition:
                    self._condition.wait_for(self.done, _SIGNAL_SECONDS)
            if self.cancelled():
                raise RuntimeError(_CLOSED)
            if self._exception is not None:  # The base class would pass over an error that is falsy.
                raise self._exception
            return self._result
        finally:
            self._result = self._exception = None  # Or a traceback's cycle would keep the batches' buffers.


_Calls: TypeAlias = "queue.SimpleQueue[tuple[Task, list[Callable[[], Any]]] | None]"

# Each pool thread holds its lock while it works, and a fork takes them all.
_at_work: dict[int, threading.Lock] = {}
_held_for_fork: list[threading.Lock] = []


def _pause_for_fork() -> None:
    for thread, lock in list(_at_work.items()):
        may_run = thread != threading.get_ident() and lock not in _held_for_fork
        if may_run and lock.acquire(timeout=_FORK_SECONDS):
            _held_for_fork.append(lock)


def _resume_after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


def _forget_threads() -> None:
    _at_work.clear()
    _held_for_fork.clear()


@functools.cache
def _watch_forks(*, after_h5py: bool) -> None:
    """Register late, and so run first: other modules' hooks take locks that our threads need to finish.

    h5py has such a hook and is imported on first use, so the first pool after that import registers again.
    """
    os.register_at_fork(
        before=_pause_for_fork, after_in_parent=_resume_after_fork, after_in_child=_forget_threads
    )


def _run(task: Task, call: list[Callable[[], Any]]) -> None:
    """Run the call, which is taken from its list, so that its buffers are free before the waiter wakes."""
    try:
        if task.set_running_or_notify_cancel():
            task.set_result(call.pop()())
    except BaseException as error:
        task.set_exception(error)
        del task  # Through the traceback, an error that nobody asks for would keep its own task alive.


class _OwnPool(threading.local):
    # Set once this thread's pool is closed. None on other threads.
    closed: threading.Event | None = None


_own_pool = _OwnPool()


def is_pool_thread() -> bool:
    return _own_pool.closed is not None


def raise_if_closed() -> None:
    """End a task whose pool has been closed. One that may wait for long calls this now and then."""
    if _own_pool.closed is not None and _own_pool.closed.is_set():
        raise RuntimeError(_CLOSED)


def run_detached(function: Callable[[], Any]) -> Task:
    """Run a call on a thread of its own, which nothing waits for at exit."""
    task = Task()
    threading.Thread(target=_run, args=(task, [function]), daemon=True).start()
    return task


def _serve(calls: _Calls, closed: threading.Event, delays_fork: bool) -> None:
    _own_pool.closed = closed
    working = threading.Lock()
    if delays_fork:
        _at_work[threading.get_ident()] = working
    while (queued := calls.get()) is not None:
        with working:
            _run(*queued)
        del queued
    _at_work.pop(threading.get_ident(), None)


def _stop(calls: _Calls, closed: threading.Event, threads: list[threading.Thread], owner: int) -> None:
    if os.getpid() != owner:
        return
    closed.set()
    with contextlib.suppress(queue.Empty):
        while (queued := calls.get_nowait()) is not None:
            queued[0].cancel()
    for _ in threads:
        calls.put(None)
    deadline = time.monotonic() + _CLOSE_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))


class ThreadPool:
    """Runs tasks in the order given. It stops when closed or dropped, and at exit."""

    def __init__(self, count: int, *, delays_fork: bool = True) -> None:
        _watch_forks(after_h5py="h5py" in sys.modules)
        self.count = count
        self._calls: _Calls = queue.SimpleQueue()
        closed = threading.Event()
        threads = [
            threading.Thread(
                target=_serve, args=(self._calls, closed, delays_fork), name="cellpipes", daemon=True
            )
            for _ in range(count)
        ]
        for thread in threads:
            thread.start()
        self.close = weakref.finalize(self, _stop, self._calls, closed, threads, os.getpid())

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Task:
        task = Task()
        self._calls.put((task, [functools.partial(function, *arguments)]))
        if not self.close.alive:
            task.cancel()
        return task

    def backlog(self) -> int:
        """Return the number of tasks that no thread has taken yet."""
        return self._calls.qsize()

    def split(self, work: Callable[[slice], T], length: int, parts: int) -> list[T]:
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
            if not helper.cancel():
                helper.result()
        return results


def map_on_threads(
    work: Callable[[T], U], items: Iterable[T], n_threads: int, ahead: int = 0
) -> Generator[U, None, None]:
    """Yield each item's result in order, with a task under way for each thread, or up to `ahead` in all."""
    pending: deque[Task] = deque()
    with contextlib.closing(ThreadPool(n_threads)) as threads:
        for item in items:
            pending.append(threads.submit(work, item))
            if len(pending) > max(n_threads, ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
