"""A cache folder gives the right values whatever has happened to it."""

import errno
import fcntl
import multiprocessing
import os
import resource
import shutil
import signal
import time
import types

import anndata
import numpy as np
import pytest
import scipy.sparse
import zarr

import cellpipes
from cellpipes._cache.build import Build
from cellpipes._cache.drafts import Draft
from cellpipes._io import local
from cellpipes._plan import profile
from tests.cache.samples import counts, dense

FORK = multiprocessing.get_context("fork")
DATA = counts()


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(profile, "_PART_BYTES", 20_000)
    DATA.write_h5ad(tmp_path / "cells.h5ad")
    dense(cellpipes.open(tmp_path / "cells.h5ad").cache())  # Forked processes then inherit the kernels.
    return tmp_path / "cells.h5ad"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "deep" / "cache"


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Counts the builds of this process and its forks."""
    log, write = tmp_path / "builds", Build.write
    log.touch()

    def logged(build, sink, n_threads):
        with log.open("a") as file:
            file.write("caching\n")
        return write(build, sink, n_threads)

    monkeypatch.setattr(Build, "write", logged)
    return lambda: log.read_text().count("caching")


def assert_cached(source, folder, expected=DATA):
    np.testing.assert_array_equal(dense(cellpipes.open(source).cache(folder)), expected.X.toarray())


def kinds(folder):
    return sorted(path.suffix for path in folder.iterdir() if path.suffix != ".lock")


def unsupported(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")


def exit_codes(*targets):
    processes = [FORK.Process(target=target) for target in targets]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def test_a_later_run_reuses_it_for_any_subset_but_not_for_other_features(source, folder, builds):
    assert_cached(source, folder)
    assert_cached([source], str(folder))
    part = cellpipes.open(source, matrices={"rna": "X"}, obs=["donor"]).subset([7, 3]).cache(folder)
    np.testing.assert_array_equal(dense(part, "rna"), DATA.X[[7, 3]].toarray())
    assert builds() == 1
    for genes in ([1, 2], [2, 1], [1, 2]):
        for rows in ([0, 5], [0, 6]):
            narrow = cellpipes.open(source).select("X", genes).subset(rows).cache(folder)
            np.testing.assert_array_equal(dense(narrow), DATA.X[rows][:, genes].toarray())
    assert builds() == 5


def test_data_in_memory_is_known_by_its_values(folder, builds):
    data = counts()
    assert_cached(data, folder, data)
    assert_cached(data.copy(), folder, data)
    assert builds() == 1
    data.X.data[-1] += 1
    assert_cached(data, folder, data)


def test_a_changed_source_is_cached_again_and_only_its_own_old_file_goes(source, folder):
    shutil.copy(source, other := source.with_name("other.h5ad"))
    assert_cached(source, folder), assert_cached(other, folder)
    strangers = ["notes.txt", "mine.packed", "x.partial", f"cellpipes-{'0' * 32}.packed"]
    for name in strangers:
        (folder / name).write_text("not a cache")
    changed = DATA.copy()
    changed.X.data[0] += 1
    changed.write_h5ad(source)
    assert_cached(source, folder, changed)
    assert all((folder / name).read_text() == "not a cache" for name in strangers)
    assert len([path for path in folder.glob("*.packed") if path.name not in strangers]) == 2


def test_one_rewritten_zarr_chunk_counts_as_a_change(tmp_path, folder):
    DATA.write_zarr(store := tmp_path / "cells.zarr")
    assert_cached(store, folder)
    zarr.open_array(store / "X" / "data", mode="r+")[0] = 77
    assert_cached(store, folder, anndata.read_zarr(store))


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.9999])
def test_a_truncated_file_is_built_again(source, folder, share):
    assert_cached(source, folder)
    [file] = folder.glob("*.packed")
    size = file.stat().st_size
    os.truncate(file, int(share * size))
    assert_cached(source, folder)
    assert file.stat().st_size == size


def test_a_file_that_is_truncated_while_in_use_raises(source, folder):
    cells = cellpipes.open(source).cache(folder)
    dense(cells)
    os.truncate(next(folder.glob("*.packed")), 1000)
    with pytest.raises(OSError, match=r"(?s)truncated.*Call \.cache\(\) again"):
        dense(cells)
    assert_cached(source, folder)


@pytest.mark.parametrize("damage", [b"\xff", bytes(4096)], ids=["a byte", "a lost page"])
def test_damaged_rows_raise_and_are_built_again(source, folder, damage):
    assert_cached(source, folder)
    with next(folder.glob("*.packed")).open("r+b") as file:
        file.seek(50_001)
        file.write(damage)
    with pytest.raises(OSError, match="is damaged"):
        assert_cached(source, folder)
    assert_cached(source, folder)


@pytest.mark.parametrize("fault", ["missing", "failing"])
def test_a_system_that_cannot_copy_from_a_map_reads_the_file(source, folder, monkeypatch, fault):
    if fault == "missing":
        monkeypatch.setattr(local.kernels, "CAN_COPY_FROM_MAP", False)
    else:
        monkeypatch.setattr(local.LocalFile, "map_for", lambda *_: types.SimpleNamespace(address=8))
    assert_cached(source, folder)


def test_more_rows_than_one_system_call_takes(folder):
    data = counts(2500, n_genes=30)
    rows = np.random.default_rng(0).permutation(2500)
    found = cellpipes.open(data).cache(folder).fetch(rows)["X"]
    np.testing.assert_array_equal(found.to_dense(), data.X[rows].toarray())


@pytest.fixture
def packed(monkeypatch):
    """Lists the rows that this process packs from their source."""
    rows, pack = [], Build._pack
    monkeypatch.setattr(Build, "_pack", lambda b, slots, *more: rows.extend(slots) or pack(b, slots, *more))
    return rows


def kill_a_build(source, folder, n_rows):
    """Kill a build as soon as it has written this many rows."""

    def build():
        add = Draft.add
        Draft.add = lambda draft, part: (
            os.kill(os.getpid(), signal.SIGKILL) if part.slots[0] >= n_rows else add(draft, part)
        )
        cellpipes.open(source).cache(folder)

    assert exit_codes(build) == [-signal.SIGKILL]


def rows_of_file(folder):
    [file] = folder.glob("*.packed")
    return file.read_bytes()


@pytest.mark.parametrize("change", ["none", "no locks", "another user"])
def test_a_killed_build_goes_on_from_its_finished_parts(source, folder, packed, monkeypatch, change):
    kill_a_build(source, folder, 100)
    kill_a_build(source, folder, 300)
    assert kinds(folder) == [".journal", ".partial"]
    inode = next(folder.glob("*.partial")).stat().st_ino
    if change == "no locks":
        monkeypatch.setattr(fcntl, "flock", unsupported)
    if change == "another user":
        monkeypatch.setattr(os, "getuid", lambda: 12345)
    assert_cached(source, folder)
    assert 300 <= min(packed) < 320
    assert sorted(packed) == list(range(min(packed), 400))
    assert kinds(folder) == [".packed"]
    # Where it may, it goes on in the same file, and copies nothing.
    assert (next(folder.glob("*.packed")).stat().st_ino == inode) == (change == "none")
    assert_cached(source, folder.with_name("at once"))
    assert rows_of_file(folder) == rows_of_file(folder.with_name("at once"))


@pytest.mark.parametrize("suffix", [".partial", ".journal"])
@pytest.mark.parametrize("damage", ["bytes", "truncated", "longer", "deleted"])
def test_damaged_parts_of_a_killed_build_are_packed_again(source, folder, packed, suffix, damage):
    kill_a_build(source, folder, 300)
    [path] = folder.glob(f"*{suffix}")
    data, half = path.read_bytes(), path.stat().st_size // 2
    changed = {"bytes": data[:half] + b"\xff" * 3 + data[half + 3 :], "truncated": data[:half]}
    path.unlink() if damage == "deleted" else path.write_bytes(changed.get(damage, data + b"\xff" * 200_000))
    assert_cached(source, folder)
    assert (0 in packed) == (damage == "deleted")
    assert (min(packed) < 300) == (damage != "longer")
    assert kinds(folder) == [".packed"]


def test_finished_parts_outlast_other_builds_and_a_refusal_but_not_their_source(source, folder, monkeypatch):
    kill_a_build(source, folder, 300)
    assert_cached(counts(50), folder, counts(50))
    with monkeypatch.context() as small:
        small.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=1000))
        with pytest.raises(OSError, match="Only 1 KB is free"):
            cellpipes.open(source).cache(folder)
    assert kinds(folder) == [".journal", ".packed", ".partial"]
    counts(seed=1).write_h5ad(source)
    assert_cached(source, folder, counts(seed=1))
    assert kinds(folder) == [".packed", ".packed"]


def test_a_disk_that_fills_up_leaves_nothing_and_names_the_size(source, folder):
    def run_out_of_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
        with pytest.raises(OSError, match=r"need about 13\d KB in .*cache\. Make room"):
            cellpipes.open(source).cache(folder)

    assert exit_codes(run_out_of_room) == [0]
    assert kinds(folder) == []
    assert_cached(source, folder)


def test_a_disk_that_is_too_small_is_refused_before_writing(source, folder, builds, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=100_000))
    with pytest.raises(OSError, match=r"Only 100 KB is free.*need about 13\d KB") as caught:
        cellpipes.open(source).cache(folder)
    assert (caught.value.errno, builds()) == (errno.ENOSPC, 0)


@pytest.mark.parametrize("has_locks", [True, False])
def test_ranks_that_start_together_share_one_file(source, folder, builds, monkeypatch, has_locks):
    together, pack = FORK.Barrier(3), Build._pack
    monkeypatch.setattr(Build, "_pack", lambda *arguments: time.sleep(0.01) or pack(*arguments))

    def rank():
        cells = cellpipes.open(source)
        together.wait(60)
        cells = cells.cache(folder)
        together.wait(60)
        np.testing.assert_array_equal(dense(cells), DATA.X.toarray())

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    assert exit_codes(rank, rank, rank) == [0, 0, 0]
    assert kinds(folder) == [".packed"]
    assert builds() == 1 or not has_locks


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("was_truncated", [False, True])
def test_without_locks_the_file_of_a_rank_that_just_finished_stays(
    source, folder, monkeypatch, was_truncated, has_links
):
    if was_truncated:
        assert_cached(source, folder)
        os.truncate(next(folder.glob("*.packed")), 1000)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    if not has_links:
        monkeypatch.setattr(os, "link", unsupported)
    ranks = []

    def overtaken(give_name):
        def call(*paths):
            naming.undo()
            ranks.append(cellpipes.open(source).cache(folder))
            give_name(*paths)

        return call

    with monkeypatch.context() as naming:
        for name in ("link", "replace"):
            naming.setattr(os, name, overtaken(getattr(os, name)))
        ranks.append(cellpipes.open(source).cache(folder))
    assert (len(ranks), kinds(folder)) == (2, [".packed"])
    for cells in ranks:
        np.testing.assert_array_equal(dense(cells), DATA.X.toarray())


def test_a_corrupt_source_is_named_and_leaves_nothing(folder):
    matrix = scipy.sparse.csr_matrix(np.eye(3, dtype=np.float32))
    cells = cellpipes.open(anndata.AnnData(matrix))
    matrix.indices[1] = 9
    with pytest.raises(ValueError, match="column index 9"):
        cells.cache(folder)
    assert not folder.exists() or kinds(folder) == []
