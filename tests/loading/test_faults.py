"""Each fault ends with a clear error, and leaves no process, thread, descriptor or shared memory."""

import os
import shutil
import signal
import socket
import threading
import time
import traceback

import pytest

import cellpipes
from tests.loading.data import assert_right, epochs, order, right_epoch, rows_of, slow
from tests.loading.processes import children, has_ended, needs_proc, nothing_left, wait_for

pytestmark = needs_proc


@pytest.fixture(autouse=True)
def tidy(files):
    with nothing_left():
        yield


@pytest.fixture(params=["plain", slow("gzip")])
def pipe(request, files):
    return cellpipes.open(files[request.param]).shuffle(0, block=4, window=320).batch(32)


def striking(pipe, fault, step=12):
    """Have `fault(batch)` make one batch of the first epoch."""
    rows = epochs(pipe, 1)[0][step]
    return pipe.map(lambda batch: fault(batch) if rows_of(batch) == rows else batch)


def fail(loader, kind, match):
    """Iterate up to the error, which alone must free everything. Give the batches' count and its text."""
    count = 0
    with nothing_left():
        try:
            for _ in loader:
                count += 1
            pytest.fail("The epoch ended with no error.")
        except kind as error:
            assert type(error) is kind or kind is Exception  # noqa: PT017
            text = "".join(traceback.format_exception(error))
        _ = None
    assert match in text
    return count, text


def die_while_writing(batch):
    send = socket.socket.send

    def send_half(link, data, *_):
        send(link, bytes(data)[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    socket.socket.send = send_half
    socket.send_fds = lambda link, parts, descriptors: send_half(link, parts[0])
    return {**batch, "padding": bytes(100_000)}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda batch: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9"),
        (die_while_writing, "killed by signal 9"),
        (lambda batch: os._exit(3), "exited with code 3"),
    ],
    ids=["killed", "killed in mid-write", "exits"],
)
def test_a_worker_dies(pipe, wide, fault, message):
    with striking(pipe, fault).loader(workers=2) as loader:
        assert fail(loader, RuntimeError, message)[0] <= 12
        assert right_epoch(loader, wide) == epochs(pipe)[1]


def test_a_worker_is_killed_between_epochs(pipe, wide):
    others = children()
    with pipe.loader(workers=2) as loader:
        order(loader)
        victim = min(children() - others)
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda: has_ended(victim))
        fail(loader, RuntimeError, f"(pid {victim}) was killed")
        right_epoch(loader, wide)


def test_a_worker_dies_while_its_own_child_holds_the_socket(small):
    reading, writing = os.pipe()

    def leave_an_heir(batch):
        os.close(writing)
        if os.fork() == 0:
            os.read(reading, 1)
        os._exit(4)

    try:
        pipe = striking(cellpipes.open(small).batch(5), leave_an_heir)
        with pipe.loader(workers=1, start_method="fork") as loader:  # The worker inherits the descriptors.
            fail(loader, RuntimeError, "exited with code 4")
    finally:
        os.close(reading), os.close(writing)


@pytest.mark.parametrize(
    "fault",
    [lambda batch: time.sleep(1000), slow(lambda batch: os.kill(os.getpid(), signal.SIGSTOP))],
    ids=["asleep", "frozen"],
)
def test_a_worker_is_stuck_past_the_timeout(small, fault):
    with striking(cellpipes.open(small).batch(5), fault, 0).loader(workers=2, timeout=0.5) as loader:
        fail(loader, TimeoutError, "timeout=0.5")


@pytest.mark.slow
def test_the_timeout_does_not_count_the_training_step(small):
    with cellpipes.open(small).batch(10).loader(workers=1, timeout=2) as loader:
        batches = iter(loader)
        first = next(batches)
        time.sleep(2.5)
        right_epoch([first, *batches], small)


@pytest.mark.parametrize("state", ["asleep", slow("frozen")])
def test_closing_does_not_wait_for_a_stuck_worker(small, tmp_path, state):
    def stick(batch):
        (tmp_path / "stuck").touch()
        return time.sleep(1000) if state == "asleep" else os.kill(os.getpid(), signal.SIGSTOP)

    with striking(cellpipes.open(small).batch(5), stick, 1).loader(workers=1) as loader:
        next(iter(loader))
        wait_for((tmp_path / "stuck").exists)


def test_another_thread_closes_a_loader_that_is_waiting(small, tmp_path):
    def stick(batch):
        (tmp_path / "stuck").touch()
        time.sleep(1000)

    def close():
        wait_for((tmp_path / "stuck").exists)
        loader.shutdown()

    loader = cellpipes.open(small).batch(5).map(stick).loader(workers=2)
    batches = iter(loader)
    closer = threading.Thread(target=close)
    closer.start()
    with pytest.raises(RuntimeError, match="was closed"):
        next(batches)
    closer.join()


def divide_by_zero(batch):
    return 1 / 0


def test_a_stage_raises_with_its_traceback_and_the_loader_goes_on(pipe, wide, workers):
    with striking(pipe, divide_by_zero).densify().loader(workers) as loader:
        count, text = fail(loader, ZeroDivisionError, "in divide_by_zero\n    return 1 / 0")
        assert count == 12
        assert "In the stage map(" in text
        assert "at step 12 of epoch 0" in text
        assert loader.state_dict()["legs"] == [[1, 12]]
        assert right_epoch(loader, wide) == epochs(pipe)[1]


def test_an_epoch_is_retried_from_the_batch_that_failed(small, workers, tmp_path):
    pipe = cellpipes.open(small).shuffle(0).batch(5)
    with striking(pipe, lambda batch: (tmp_path / "flag").stat() and batch).loader(workers) as loader:
        fail(loader, FileNotFoundError, "flag")
        (tmp_path / "flag").touch()
        loader.load_state_dict(loader.state_dict())
        assert order(loader) == order(pipe)[12:]


class TwoPartError(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} because {why}")


class PrefixedError(Exception):
    def __init__(self, what):
        super().__init__(f"bad {what}")


class LockedError(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    "make",
    [lambda: TwoPartError("this", "that"), lambda: PrefixedError("gene"), LockedError, lambda: KeyError("k")],
)
def test_an_error_that_pickles_badly_keeps_its_type_and_message(small, make):
    def throw(batch):
        raise make()

    with cellpipes.open(small).batch(5).map(throw).loader(workers=1) as loader:
        text = fail(loader, type(make()), "in throw")[1]
    assert text.splitlines()[-2].endswith(f"Error: {make()}")
    assert text.splitlines()[-1].startswith("In the stage map(throw)")


def test_a_stray_stop_iteration_does_not_pass_for_the_end(small, workers):
    with striking(cellpipes.open(small).batch(5), lambda batch: next(iter(()))).loader(workers) as loader:
        fail(loader, RuntimeError, "StopIteration")


def test_a_batch_cannot_be_pickled(pipe, wide):
    with striking(pipe, lambda batch: {**batch, "lock": threading.Lock()}).loader(workers=2) as loader:
        count, text = fail(loader, TypeError, "A batch cannot be pickled")
        assert count == 12
        assert "_thread.lock" in text
        right_epoch(loader, wide)


class Unloadable:
    def __reduce__(self):
        return divide_by_zero, (None,)


def test_a_batch_cannot_be_unpickled(pipe):
    with striking(pipe, lambda batch: {**batch, "odd": Unloadable()}).loader(workers=2) as loader:
        assert fail(loader, ZeroDivisionError, "in divide_by_zero")[0] == 12


def test_a_function_cannot_be_pickled_for_spawning(small):
    lock = threading.Lock()
    pipe = cellpipes.open(small).batch(5).map(lambda batch: lock and batch)
    with pipe.loader(workers=2, start_method="spawn") as loader:
        fail(loader, TypeError, 'use start_method="fork"')


def test_the_second_worker_cannot_start(small, monkeypatch):
    forks, others = [os.fork], children()

    def fork_once():
        if not forks:
            raise MemoryError("no room to fork")
        return forks.pop()()

    pair = socket.socketpair
    monkeypatch.setattr(socket, "socketpair", lambda: pair() if forks else fork_once())
    monkeypatch.setattr(os, "fork", fork_once)
    with cellpipes.open(small).batch(5).loader(workers=2, start_method="fork") as loader:
        with pytest.raises(MemoryError) as held, nothing_left():
            iter(loader)
        assert "no room" in str(held.value)
        assert not children() - others


def test_ctrl_c_while_waiting_for_a_batch(small, workers):
    trainer = os.getpid()

    def interrupt(batch):
        os.kill(trainer, signal.SIGINT)
        time.sleep(1000)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with striking(cellpipes.open(small).shuffle(0).batch(5), interrupt, 0).loader(workers) as loader:
            fail(loader, KeyboardInterrupt, "KeyboardInterrupt")
            right_epoch(loader, small)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_workers_leave_ctrl_c_to_the_training_process(pipe, wide):
    others = children()
    with pipe.loader(workers=2) as loader:
        order(loader)
        for worker in children() - others:
            os.kill(worker, signal.SIGINT)
        right_epoch(loader, wide)


@pytest.mark.parametrize("taken", [0, 3, 47])
def test_a_dropped_loader_closes_itself(pipe, workers, taken):
    with nothing_left():
        batches = iter(pipe.densify().loader(workers))
        for _ in range(taken):
            next(batches)
        del batches


def test_a_dropped_direct_iteration_closes_itself(pipe):
    with nothing_left():
        assert len(next(iter(pipe.densify()))["index"]) == 32


@pytest.mark.slow
def test_epochs_that_are_broken_off_leave_the_next_one_right(pipe, wide, workers):
    with pipe.loader(workers) as loader:
        for stop in (0, 9, 10, 25):
            for step, batch in enumerate(loader):
                assert_right(batch, wide)
                if step == stop:
                    break
        assert right_epoch(loader, wide) == epochs(pipe, 5)[4]


def truncate(path):
    os.truncate(path, path.stat().st_size // 3)


def replace(path):
    other = path.with_suffix(".new")
    other.write_bytes(bytes(path.stat().st_size))
    other.replace(path)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("kind", ["plain", slow("gzip")])
@pytest.mark.parametrize("damage", [truncate, replace, slow(overwrite), slow(os.unlink)])
def test_the_file_changes_in_mid_epoch(files, wide, tmp_path, workers, kind, damage):
    path = tmp_path / "cells.h5ad"
    shutil.copy2(files[kind], path)
    os.utime(path, (0, 0))

    def batches(loader):
        for step, batch in enumerate(loader):
            assert_right(batch, wide)
            if step == 2:
                damage(path)
            yield

    with cellpipes.open(path).shuffle(0, block=4, window=320).batch(32).loader(workers, threads=2) as loader:
        assert fail(batches(loader), Exception, f"{path} has changed since it was opened")[0] > 2
