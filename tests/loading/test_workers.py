"""The same, right batches from any workers, which stay right for as long as they are kept."""

import dataclasses
import errno
import gc
import os
import random
import threading
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch

import cellpipes
from cellpipes._errors import CellpipesWarning
from tests.loading.data import assert_right, epochs, numbers, order, right_epoch, slow
from tests.loading.processes import needs_proc, nothing_left, shared_maps


def shuffled(source):
    return cellpipes.open(source).shuffle(0, block=4, window=320).batch(32)


def test_batches_do_not_depend_on_the_workers_or_threads(source, wide):
    pipe = shuffled(source).densify()
    expected = [right_epoch(pipe, wide), order(pipe)]
    assert expected[0] != expected[1]
    for options in ({"threads": 1}, {"threads": 4}, {"workers": 1}, {"workers": 3}):
        with pipe.loader(**options) as loader:
            assert [order(loader), right_epoch(loader, wide)] == expected


@pytest.mark.parametrize("dense", [False, slow(True)])
def test_kept_batches_stay_right(source, wide, workers, dense):
    pipe = shuffled(source)
    with (pipe.densify() if dense else pipe).loader(workers) as loader:
        kept = list(loader)
        order(loader)
    right_epoch(kept, wide)


@pytest.mark.parametrize("dense_in_worker", [False, True])
def test_a_kept_view_keeps_its_buffer(wide, files, workers, dense_in_worker):
    pipe = shuffled(files["gzip"]).densify()
    views = [
        lambda matrix: matrix[-1],
        lambda matrix: matrix.numpy()[-1],
        lambda matrix: matrix.detach().t()[:, -1],
        lambda matrix: np.from_dlpack(matrix)[-1],
        lambda matrix: torch.empty(0).set_(matrix.untyped_storage(), matrix[-1].storage_offset(), (2000,)),
    ]
    with (pipe.map(lambda batch: batch) if dense_in_worker else pipe).loader(workers) as loader:
        kept = [(int(batch["index"][-1]), views[n % 5](batch["X"])) for n, batch in enumerate(loader)]
        order(loader)
    for row, view in kept:
        assert np.array_equal(np.asarray(view), wide.X[row].toarray()[0])


@pytest.mark.slow
def test_writing_to_a_batch_changes_no_other(source, wide, workers):
    with cellpipes.open(source).sample(600, seed=0).batch(32).loader(workers) as loader:
        for batch in [*loader, *loader]:
            assert_right(batch, wide)
            (batch["X"] if isinstance(batch["X"], torch.Tensor) else batch["X"].data).fill_(-1)
            batch["index"].fill_(0)
    assert wide.X.data.min() > 0


@needs_proc
def test_shared_memory_is_reused_and_kept_batches_do_not_fill_it(wide):
    before = shared_maps()
    with cellpipes.open(wide).batch(16).densify().map(lambda batch: batch).loader(workers=1) as loader:
        for _ in range(3):
            order(loader)
        assert 0 < len(shared_maps() - before) <= 8
        kept = list(loader)
        assert len(shared_maps() - before) < len(kept) / 3


def test_a_map_fetches_other_cells(source, wide, workers):
    cells = cellpipes.open(source)
    pipe = cells.subset(range(200)).shuffle(0).batch(32)
    with pipe.map(lambda batch: (batch, cells.fetch(batch["index"] // 2 + 700))).loader(workers) as loader:
        pairs = list(loader)
    assert len(pairs) == 7
    for batch, controls in pairs:
        assert torch.equal(controls["index"], batch["index"] // 2 + 700)
        assert_right(batch, wide)
        assert_right(controls, wide)


def test_reading_in_the_parent_and_then_forking(source, wide):
    cells = cellpipes.open(source)
    assert_right(cells.fetch([5, 1400, 5]), wide)
    pipe = cells.shuffle(0).batch(100).densify()
    unfinished = iter(pipe)
    first = next(unfinished)
    with pipe.loader(workers=2, start_method="fork") as loader:
        assert right_epoch(loader, wide) == right_epoch([first, *unfinished], wide)


@pytest.mark.parametrize(("train_workers", "validation_workers"), [slow(0, 0), slow(0, 2), (2, 2)])
def test_training_and_validation_loaders_are_alive_together(files, wide, train_workers, validation_workers):
    train, validation = cellpipes.open(files["gzip"]).split([0.9, 0.1])
    pipe, checks = train.shuffle(0, window=320).batch(128).densify(), validation.batch(64).densify()
    with pipe.loader(train_workers) as loader, checks.loader(validation_workers) as checker:
        seen = []
        for step, batch in enumerate(loader):
            seen.append(batch)
            if step % 4 == 0:
                held_out = list(checker)
        assert order(seen) == order(pipe)
    right_epoch(seen + held_out, wide)


@pytest.mark.slow
def test_a_fork_waits_for_reading_threads_without_blocking_them(files, wide):
    with cellpipes.open(files["plain"]).shuffle(0).batch(32).densify().loader(threads=4) as loader:
        seen = []
        for step, batch in enumerate(loader):
            seen.append(batch)
            if step % 6 == 0:
                assert epochs(numbers(2).batch(2), 1, workers=1) == [[[0, 1]]]
    right_epoch(seen, wide)


def test_a_forked_process_can_use_its_parents_running_loader(wide, workers):
    pipe = shuffled(wide)
    expected = epochs(pipe)
    # Python does not let a forked process use its parent's fork server.
    with pipe.loader(workers, start_method="fork") as loader:
        batches = iter(loader)
        first = next(batches)
        if (child := os.fork()) == 0:
            try:
                os._exit(0 if right_epoch(loader, wide) == expected[1] else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert right_epoch([first, *batches], wide) == expected[0]


def test_local_types_come_back_as_themselves(workers):
    class Pair(NamedTuple):
        left: object
        right: object

    @dataclasses.dataclass
    class Record:
        pair: Pair

    class Mine(dict):
        pass

    pipe = numbers(6).batch(3).map(lambda rows: Mine(record=Record(Pair(rows, np.full(50_000, rows[0])))))
    with pipe.loader(workers) as loader:
        _, last = loader
    assert (type(last), type(last["record"]), type(last["record"].pair)) == (Mine, Record, Pair)
    assert last["record"].pair.left.tolist() == [3, 4, 5]
    assert (last["record"].pair.right == 3).all()


def test_a_dataset_that_reuses_its_buffer_is_not_read_ahead_of_its_use(workers):
    buffer = np.empty(50_000)

    class Reusing:
        def __len__(self):
            return 20

        def __getitem__(self, rows):
            buffer[:] = rows[0]
            return {"values": buffer}

    with cellpipes.indexed(Reusing()).batch(1).densify().loader(workers) as loader:
        assert [set(batch["values"]) for batch in loader] == [{row} for row in range(20)]


def test_workers_run_what_comes_before_the_first_stage_that_stays(small):
    def note(key):
        return lambda batch: {**batch, key: (os.getpid(), type(batch["X"]))}

    pipe = cellpipes.open(small).batch(10).map(note("sparse")).densify().map(note("dense"))
    with pipe.pin().map(note("late")).loader(workers=2) as loader:
        batches = list(loader)
    assert len({batch["sparse"][0] for batch in batches} - {os.getpid()}) == 2
    for batch in batches:
        assert batch["sparse"] == (batch["dense"][0], cellpipes.CSR)
        assert batch["dense"][1] is torch.Tensor
        assert batch["late"][0] == os.getpid()


@needs_proc
def test_a_trailing_densify_runs_in_the_training_process(wide):
    with cellpipes.open(wide).batch(32).densify().loader(workers=1) as loader:
        address = next(iter(loader))["X"].data_ptr()
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in shared_maps()]
    assert spans
    assert not any(start <= address < stop for start, stop in spans)


def test_callables_run_on_the_iterating_thread(small):
    threads = []

    def note(value, *_):
        threads.append(threading.get_ident())
        return value

    pipes = [
        cellpipes.open(small).batch(10).map(note).densify().map(note).pin({cellpipes.Batch: note}),
        cellpipes.itemwise(range(33), collate=note).batch(1),
    ]
    for pipe in pipes:
        threads.clear()
        list(pipe.loader(threads=4))
        assert threads == [threading.get_ident()] * 33


def draws(*_):
    return random.random(), np.random.random(), torch.rand(()).item()


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers(12).shuffle(0).batch(2).map(draws),
        lambda: numbers(12).shuffle(0).batch(2).pin().map(draws),
        lambda: cellpipes.itemwise(range(12), collate=draws).shuffle(0).batch(2),
    ],
    ids=["map", "map in the training process", "collate"],
)
def test_global_generators_are_seeded_for_each_batch_and_restored(make):
    def seed_all(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)

    found = []
    for workers in (0, 1, 3):
        seed_all(workers)
        undisturbed = [draws() for _ in range(12)]
        seed_all(workers)
        with make().loader(workers) as loader:
            inside, outside = zip(*[(drawn, draws()) for _ in range(2) for drawn in loader], strict=True)
        assert list(outside) == undisturbed
        found.append(inside)
    assert found[0] == found[1] == found[2]
    assert len(set(np.ravel(found[0]))) == 36
    on_ranks = [list(make().loader(rank=rank, world_size=2)) for rank in range(2)]
    assert not set(on_ranks[0]) & set(on_ranks[1])


def test_callables_see_the_cpu_and_the_loop_keeps_its_default_device(small, workers):
    pipe = cellpipes.open(small).shuffle(0).batch(10).map(lambda batch: {**batch, "new": torch.zeros(1)})
    expected, seen = epochs(pipe, 1), []
    with torch.device("meta"), pipe.densify().loader(workers) as loader:
        for batch in loader:
            assert batch["new"].is_cpu
            assert torch.zeros(1).is_meta
            seen.append(batch)
    assert [right_epoch(seen, small)] == expected


@needs_proc
@pytest.mark.parametrize("kind", [slow("plain"), "gzip"])
def test_full_shared_memory_gives_one_warning_and_right_batches(files, wide, monkeypatch, kind):
    reserve = os.posix_fallocate

    def reserve_elsewhere(descriptor, offset, size):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith("/dev/shm/#"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        reserve(descriptor, offset, size)

    monkeypatch.setattr(os, "posix_fallocate", reserve_elsewhere)
    gc.collect()
    with nothing_left(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        with shuffled(files[kind]).loader(workers=2) as loader:
            assert right_epoch(loader, wide) != right_epoch(loader, wide)
    assert ["--shm-size" in str(w.message) for w in caught if w.category is CellpipesWarning] == [True]
