import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from cellpipes._io.local import release_files
from cellpipes._runtime.machine import usable_cpus
from cellpipes._runtime.threads import ThreadPool


@pytest.fixture
def threads():
    pool = ThreadPool(3)
    yield pool
    pool.close()


def test_results_and_errors_come_back(threads):
    tasks = [threads.submit(divmod, 7, number) for number in (2, 0)]
    assert tasks[0].result() == (3, 1)
    with pytest.raises(ZeroDivisionError):
        tasks[1].result()


def test_a_cancelled_task_never_runs_and_closing_ends_the_threads():
    before, ran, gate = set(threading.enumerate()), [], threading.Event()
    pool = ThreadPool(1)
    pool.submit(gate.wait)
    assert pool.submit(ran.append, "cancelled").cancel()
    gate.set()
    pool.submit(ran.append, "wanted").result()
    pool.close()
    with pytest.raises(RuntimeError, match="closed"):
        pool.submit(ran.append, "late").result()
    assert ran == ["wanted"]
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(("length", "parts"), [(0, 4), (1, 4), (10, 3), (1000, 100)])
def test_split_covers_the_range_once_even_when_every_thread_splits(threads, length, parts):
    def split():
        return [n for part in threads.split(lambda part: range(length)[part], length, parts) for n in part]

    for task in [threads.submit(split) for _ in range(9)]:
        assert sorted(task.result()) == list(range(length))


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_signal_that_reaches_another_thread_interrupts_a_wait(threads, error):
    gate = threading.Event()

    def handle(*_):
        raise error

    def interrupt():
        time.sleep(0.1)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        return gate.wait(20)

    previous = signal.signal(signal.SIGINT, handle)
    waited = []
    try:
        with pytest.raises(error):
            threads.submit(lambda: waited.append(interrupt())).result()
        assert not waited
    finally:
        gate.set()
        signal.signal(signal.SIGINT, previous)


def test_a_fork_lets_a_running_task_finish_with_the_locks_of_other_fork_hooks(threads):
    began, done = threading.Event(), []

    def work():
        began.set()
        time.sleep(0.2)
        release_files()
        done.append(True)

    threads.submit(work)
    began.wait()
    if (child := os.fork()) == 0:
        os._exit(0 if done else 1)
    assert os.waitpid(child, 0)[1] == 0


FORK_AFTER_A_LATE_IMPORT = """
import os, sys, threading, time
from cellpipes._runtime.threads import ThreadPool

assert "h5py" not in sys.modules
ThreadPool(1).close()
import h5py

pool, began, done = ThreadPool(1), threading.Event(), []
pool.submit(lambda: (began.set(), time.sleep(0.2), done.append(h5py.h5p.create(h5py.h5p.FILE_ACCESS))))
began.wait()
if (child := os.fork()) == 0:
    os._exit(0 if done else 1)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.slow
def test_a_fork_lets_a_task_finish_in_h5py_that_was_imported_after_the_first_pool():
    subprocess.run([sys.executable, "-c", FORK_AFTER_A_LATE_IMPORT], check=True)


def test_ranks_on_one_machine_share_its_cpus(monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    alone = usable_cpus()
    for ranks, expected in [("4096", 1), ("0", alone), ("many", alone)]:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        assert usable_cpus() == expected
