"""Executors, and a Dask cluster on loopback."""

import functools
import json
import multiprocessing
import pickle
import threading
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import anndata
import numpy as np
import pytest
import torch

import cellpipes
from cellpipes._parallel import pools
from tests.parallel import jobs
from tests.statistics.samples import assert_statistics, dense

FORK = multiprocessing.get_context("fork")
# A pickled function of this module adds to this very list.
SEEN = []


@pytest.fixture(autouse=True)
def _small_tasks(monkeypatch):
    monkeypatch.setattr(pools, "_READ_BYTES", 1)


class Wire(Executor):
    """Runs each task at once on a pickled copy, and notes the bytes that go out and come back."""

    def __init__(self, n_workers, before=lambda: None):
        self._max_workers, self.before, self.sizes = n_workers, before, []

    def submit(self, function, *arguments):
        self.before()
        sent, future = pickle.dumps(arguments), Future()
        answer = pickle.dumps(function(*pickle.loads(sent)))
        self.sizes.append((len(sent), len(answer)))
        future.set_result(pickle.loads(answer))
        return future


@pytest.mark.parametrize("make", [functools.partial(Wire, 1), functools.partial(ThreadPoolExecutor, 3)])
def test_results_have_the_bits_of_one_process(files, alone, make):
    with make() as pool, cellpipes.parallel(pool):
        assert jobs.results(files) == alone


@pytest.mark.slow
def test_a_pca_of_many_passes_has_the_bits_of_one_process(files):
    with cellpipes.parallel(wire := Wire(1)):
        found = jobs.iterated_pca(files)
    assert len(wire.sizes) > 8
    assert found == jobs.iterated_pca(files)


def note_cells(batch):
    SEEN.extend(batch["index"].tolist())
    return batch


def test_merged_parts_give_numpys_figures_and_each_cell_is_read_once(files):
    path = files / "plain.h5ad"
    pipe = cellpipes.open(path).batch(70).map(note_cells)
    with cellpipes.parallel(wire := Wire(2)):
        assert_statistics(pipe.statistics("X"), dense(anndata.read_h5ad(path).X))
    assert len(wire.sizes) == 8
    assert sorted(SEEN) == list(range(jobs.N_CELLS))


def test_a_function_on_threads_runs_in_the_callers_modes(files):
    weights = torch.rand(500, 8)
    pipe = (
        cellpipes.open(files / "plain.h5ad").batch().densify().map(lambda batch: {"X": batch["X"] @ weights})
    )
    with torch.autocast("cpu"):
        expected = pipe.statistics("X")
        with ThreadPoolExecutor(2) as pool, cellpipes.parallel(pool):
            assert pipe.statistics("X").equals(expected)
    assert not pipe.statistics("X").equals(expected)


def test_threads_stop_reading_after_an_error(files, monkeypatch):
    has_begun, has_failed, steps = threading.Event(), threading.Event(), []

    def prepare(self, batch, info, resources):
        if info.key.step < 2:  # The first task has two batches.
            assert has_begun.wait(60)
            jobs.fail()
        has_begun.set()
        assert has_failed.wait(60)

    monkeypatch.setattr("cellpipes._statistics.passes.Collect.prepare", prepare)
    monkeypatch.setattr("cellpipes._statistics.passes.Collect.add", lambda *given: steps.append(1) or [])
    with ThreadPoolExecutor(2) as pool, cellpipes.parallel(pool):
        with pytest.raises(KeyError, match="a bad cell"):
            cellpipes.open(files / "plain.h5ad").qc("X")
        has_failed.set()
    assert len(steps) <= 2  # One for each thread.


def test_a_process_pool_outlives_any_error_and_keeps_its_threads(files):
    class OddError(Exception):
        def __init__(self, cell, why):
            super().__init__(f"cell {cell} is {why}")

    def fail():
        raise OddError(7, "odd")

    with ProcessPoolExecutor(1, FORK, torch.set_num_threads, (3,)) as pool, cellpipes.parallel(pool):
        with pytest.raises(OddError, match="cell 7 is odd") as caught:
            jobs.statistics_that(fail, files / "plain.h5ad")
        assert pool.submit(torch.get_num_threads).result() == 3
    assert "in fail" in str(caught.value.__cause__)


def test_a_broken_pool_is_left_to_fail_its_own_tasks(files):
    class Breaking(Executor):
        def submit(self, function, *arguments):
            tasks.append(Future())
            if len(tasks) == 1:
                tasks[0].set_exception(BrokenExecutor())
            return tasks[-1]

    tasks = []
    with cellpipes.parallel(Breaking()), pytest.raises(BrokenExecutor):
        cellpipes.open(files / "plain.h5ad").qc("X")
    assert [task.cancelled() for task in tasks] == [False] * 16


def test_a_task_merges_its_parts_and_large_sums_make_fewer_tasks(files, monkeypatch):
    pipe, table_bytes = cellpipes.open(files / "plain.h5ad").batch(), 500 * 32
    for most_bytes, n_tasks in ((1 << 30, 8), (table_bytes, 2)):
        monkeypatch.setattr(pools, "_SENT_BYTES", most_bytes)
        with cellpipes.parallel(wire := Wire(2)):
            pipe.statistics("X")
        assert len(wire.sizes) == n_tasks
        assert all(sent < 50_000 and answer < 1.5 * table_bytes for sent, answer in wire.sizes)


def test_a_short_pass_makes_one_task_for_each_worker(files, monkeypatch):
    monkeypatch.setattr(pools, "_READ_BYTES", 1 << 30)
    with cellpipes.parallel(wire := Wire(2)):
        cellpipes.open(files / "plain.h5ad").qc("X")
    assert len(wire.sizes) == 2


def test_much_data_in_memory_is_not_sent(files, monkeypatch):
    monkeypatch.setattr(pools, "_LARGE_BYTES", 1 << 20)
    cells = cellpipes.open(anndata.read_h5ad(files / "plain.h5ad"))
    with (
        cellpipes.parallel(wire := Wire(2)),
        pytest.warns(UserWarning, match=r"\.qc\(\) runs in this process"),
    ):
        found = cells.qc("X")
    assert found.equals(cells.qc("X"))
    assert not wire.sizes


@pytest.mark.usefixtures("small_parts")
def test_a_cache_is_the_file_of_one_process_and_is_not_built_twice(files, tmp_path, monkeypatch):
    monkeypatch.setattr(cellpipes._cache.packing, "_PARTS_IN_DRAFT", 2)
    for n_tasks in (4, 0):
        with cellpipes.parallel(wire := Wire(1)):
            jobs.assert_caches(files / "plain.h5ad", tmp_path / "divided")
        assert len(wire.sizes) == n_tasks
    jobs.assert_caches(files / "plain.h5ad", tmp_path / "alone")
    divided, alone = (
        {p.name: p.read_bytes() for p in (tmp_path / name).iterdir()} for name in ("divided", "alone")
    )
    assert divided == alone


@pytest.mark.usefixtures("small_parts")
def test_a_pipes_cache_keeps_the_totals_that_workers_found(files, tmp_path):
    values = dense(anndata.read_h5ad(files / "plain.h5ad").X)
    pipe = cellpipes.open(files / "plain.h5ad").batch().normalize("X", 1).select("X", range(200)).densify()
    with cellpipes.parallel(wire := Wire(1)):
        found = np.vstack([batch["X"] for batch in pipe.cache(tmp_path)])
    assert len(wire.sizes) > 1
    np.testing.assert_allclose(found, (values / values.sum(axis=1, keepdims=True))[:, :200], rtol=1e-6)


@pytest.mark.usefixtures("small_parts")
def test_another_builder_may_finish_between_two_tasks(files, tmp_path):
    path, builders = files / "plain.h5ad", []

    def overtake():
        if len(wire.sizes) == 2:  # Another thread is outside the block.
            builders.append(other.submit(cellpipes.open(path).cache, tmp_path).result())

    with ThreadPoolExecutor(1) as other, cellpipes.parallel(wire := Wire(1, overtake)):
        jobs.assert_caches(path, tmp_path)
    np.testing.assert_array_equal(
        builders[0].fetch([5])["X"].to_dense(), anndata.read_h5ad(path).X[5].toarray()
    )
    assert sorted(each.suffix for each in tmp_path.iterdir()) == [".lock", ".packed"]


def test_a_folder_that_workers_cannot_see_is_named(files, tmp_path):
    wire = Wire(1, lambda: (tmp_path / "cache").rename(tmp_path / "elsewhere"))
    with cellpipes.parallel(wire), pytest.raises(FileNotFoundError, match="a folder that all machines share"):
        cellpipes.open(files / "plain.h5ad").cache(tmp_path / "cache")


def test_a_pass_inside_a_map_is_that_workers_own(files):
    cells = cellpipes.open(files / "plain.h5ad")
    with cellpipes.parallel(wire := Wire(1)):
        jobs.statistics_that(lambda: cells.qc("X"), files / "plain.h5ad")
    assert len(wire.sizes) == 4


def test_mistakes_are_named(files, monkeypatch):
    with (
        pytest.raises(TypeError, match=r"takes a dask\.distributed Client.*got a int"),
        cellpipes.parallel(4),
    ):
        pass
    lock = threading.Lock()
    with cellpipes.parallel(Wire(1)), pytest.raises(TypeError, match="Workers get a pickled copy"):
        jobs.statistics_that(lambda: lock, files / "plain.h5ad")
    with cellpipes.parallel():  # With no ranks, it is this process alone.
        assert len(cellpipes.open(files / "plain.h5ad").qc("X")) == jobs.N_CELLS
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="not initialised"), cellpipes.parallel():
        pass


@pytest.mark.slow
@pytest.mark.usefixtures("small_parts")
def test_processes_give_the_bits_and_report_errors_and_deaths(files, alone, tmp_path):
    path = files / "plain.h5ad"
    with ProcessPoolExecutor(2, FORK) as pool, cellpipes.parallel(pool):
        assert jobs.results(files) == alone
        jobs.assert_caches(path, tmp_path)
        with pytest.raises(KeyError, match="a bad cell"):
            jobs.statistics_that(jobs.fail, path)
        with pytest.raises(BrokenExecutor):
            jobs.statistics_that(jobs.die, path)


@pytest.mark.slow
def test_a_dask_cluster_gives_the_bits_even_if_a_worker_is_killed(python, files, alone, tmp_path):
    pytest.importorskip("distributed")
    code = "import pathlib, sys, tests.parallel.cluster as c; c.main(*map(pathlib.Path, sys.argv[1:]))"
    assert json.loads(python.output("-c", code, files, tmp_path)) == alone
    assert (tmp_path / "died").exists()
