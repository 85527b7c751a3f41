"""The one budget for what readers keep in memory without being asked."""

import gc
import multiprocessing
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import anndata
import numpy as np
import pytest
import scipy.sparse as sp

import cellpipes
from cellpipes._runtime import kept
from tests.formats.files import write_zarr
from tests.formats.servers import web_server

MB = 1 << 20


@pytest.fixture
def small_budget(monkeypatch):
    """Leave room for three values of a megabyte."""
    monkeypatch.setattr(kept, "BUDGET", 4 * MB)
    monkeypatch.setattr(kept, "_ledger", kept._Ledger())


def test_readers_share_the_budget_and_the_least_recently_used_goes(small_budget):
    first, second = kept.Kept(), kept.Kept()
    first.put("a", 1, MB)
    second.put("a", 2, MB)
    first.put("b", 3, MB)
    assert first.get("a") == 1
    second.put("c", 4, MB)
    assert (first.keys(), second.keys(), second.get("a")) == (["a", "b"], ["c"], None)


def test_a_value_that_is_replaced_or_taken_out_frees_its_room(small_budget):
    values = kept.Kept()
    values.put("stays", 0, MB)
    for number in range(10):
        values.put("replaced", number, MB)
        values.put("taken", number, MB)
        assert (values.pop("taken"), values.pop("taken")) == (number, None)
    assert (values.get("stays"), values.get("replaced")) == (0, 9)


def test_values_go_with_their_reader_and_are_not_pickled(small_budget):
    values, array = kept.Kept(), np.zeros(3)
    values.put("a", array, MB)
    assert pickle.loads(pickle.dumps(values)).keys() == []
    watched = weakref.ref(array)
    del values, array
    gc.collect()
    assert watched() is None
    others = kept.Kept()
    for key in range(3):
        others.put(key, key, MB)
    assert others.keys() == [0, 1, 2]


def test_threads_and_a_forked_child_keep_within_the_budget(small_budget):
    values = kept.Kept()

    def use(first=0):
        for number in range(first, first + 500):
            values.put(number % 7, number, MB)
            values.get(number % 5)
            assert len(values.keys()) <= 3

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(4)))
    child = multiprocessing.get_context("fork").Process(target=use)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_a_pipe_shows_a_matrix_that_was_converted(tmp_path, layout):
    anndata.AnnData(sp.eye(100, dtype="f4", format=layout)).write_h5ad(tmp_path / "a.h5ad")
    cells = cellpipes.open(tmp_path / "a.h5ad").select("X", [3, 1])
    assert ("held in memory: 1.6 KB, converted from CSC" in repr(cells.batch(8))) == (layout == "csc")
    assert "held in memory" not in repr(cells.cache().batch(8))


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_pipe_shows_a_download(tmp_path, serves_ranges):
    anndata.AnnData(sp.eye(100, dtype="f4", format="csr")).write_h5ad(tmp_path / "a.h5ad")
    with web_server(tmp_path) as server:
        server.serves_ranges = serves_ranges
        shown = repr(cellpipes.open(server.url(tmp_path / "a.h5ad")).batch(8))
    assert ("budget of 1 GiB: downloaded files" in shown) != serves_ranges


@pytest.mark.parametrize("budget", [kept.BUDGET, 0])
def test_shard_indexes_are_shown_and_can_be_read_again(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(kept, "BUDGET", budget)
    values = np.arange(1, 2001, dtype="f4").reshape(100, 20)
    write_zarr(tmp_path / "a.zarr", values, shards=3)
    pipe = cellpipes.open(tmp_path / "a.zarr").batch(100)
    assert "shard indexes" in repr(pipe)
    for _ in range(2):
        np.testing.assert_array_equal(next(iter(pipe))["X"].to_dense(), values)
