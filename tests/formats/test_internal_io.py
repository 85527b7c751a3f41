"""The cache of descriptors, locations, read hints and failed system calls, which only private names reach."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cellpipes._formats.registry import open_container
from cellpipes._io.local import release_files
from cellpipes._io.location import Location
from cellpipes._kernels import read_ranges
from tests.formats.files import (
    counts,
    spare_descriptors,
    write_hdf5,
)
from tests.formats.internals import assert_matrix_reads, open_matrix
from tests.formats.storages import VALUES


@pytest.mark.skipif(not read_ranges.CAN_ADVISE, reason="needs Linux")
@pytest.mark.parametrize("hint", [False, True])
def test_cold_cache(tmp_path, hint):
    values = counts((400, 3000))
    path = write_hdf5(tmp_path / "x", values, chunks=True)
    matrix = open_matrix(path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rows = np.random.default_rng(0).permutation(400)[:100]
    if hint:
        matrix.will_need(rows)
    assert_matrix_reads(matrix, values, rows)


def test_interrupted_kernel_read_is_repeated(tmp_path, monkeypatch):
    matrix = open_matrix(write_hdf5(tmp_path / "x", VALUES))
    pread = os.pread
    monkeypatch.setattr(read_ranges, "read_rows", lambda *_: read_ranges.FAILED)
    monkeypatch.setattr(read_ranges, "read_ranges", lambda *_: read_ranges.FAILED)
    monkeypatch.setattr(os, "pread", lambda descriptor, size, start: pread(descriptor, min(size, 7), start))
    assert_matrix_reads(matrix, VALUES)


@pytest.mark.parametrize("files", [300, pytest.param(1000, marks=pytest.mark.slow)])
def test_more_files_than_descriptors(tmp_path, files):
    values = counts((6, 5))
    first = write_hdf5(tmp_path / "first", values, "dense")
    with spare_descriptors(230):
        matrices = [open_matrix(shutil.copy(first, tmp_path / str(i))) for i in range(files)]

        def read(i):
            assert_matrix_reads(matrices[i % files], values)
            if i % 500 == 499:
                release_files()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(read, range(2 * files)))
        release_files()


def test_locations(tmp_path, publish):
    (tmp_path / "mes données/inner").mkdir(parents=True)
    (tmp_path / "mes données/inner/c").write_bytes(b"c")
    (tmp_path / "mes données/a é.tsv").write_bytes(b"one\ntwo\n")
    folder = pickle.loads(pickle.dumps(Location(publish(tmp_path / "mes données") + "/")))
    file, inner = folder.children()
    assert (folder.basename, file.basename, inner.basename) == ("mes données", "a é.tsv", "inner")
    assert file.parent == folder
    assert [(x.exists(), x.is_dir()) for x in (file, inner, folder / "a")] == [(1, 0), (1, 1), (0, 0)]
    with file.open() as stream:
        assert list(stream) == [b"one\n", b"two\n"]
    assert open_container(folder) is None
    assert open_container(file) is None
    with pytest.raises(FileNotFoundError, match="missing"):
        open_container(folder / "missing")


def test_a_remote_matrix_is_cheap_to_open_and_planned_as_chunks(tmp_path, web):
    values = counts((2000, 1000))
    path = write_hdf5(tmp_path / "x", values, "dense", chunks=None)
    matrix = open_matrix(web.url(path) + "?signature=abc")
    assert matrix.read_profile.chunk_rows > 0
    assert_matrix_reads(matrix, values, [*range(100, 140, 2), *range(1500, 1540)])
    assert web.bytes_sent < path.stat().st_size / 8


def test_large_file_on_a_server_that_ignores_ranges(tmp_path, web, monkeypatch):
    web.serves_ranges = False
    monkeypatch.setattr("cellpipes._io.remote.web.WHOLE_LIMIT", 1000)
    with pytest.raises(OSError, match="ignores range requests"):
        open_matrix(web.url(write_hdf5(tmp_path / "large", VALUES)))
