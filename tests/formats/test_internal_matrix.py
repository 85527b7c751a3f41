"""What the private `Matrix.read` promises its callers, and conversion in blocks and on disk."""

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import cellpipes
from cellpipes._formats.mtx.matrix import read_mtx
from cellpipes._io.location import Location
from cellpipes._matrix import arrays, convert
from cellpipes._matrix.convert import converting_on_disk
from tests.formats import test_conformance
from tests.formats.files import (
    HDF5,
    ZARR,
    add_tables,
    counts,
    open_object,
    write_hdf5,
    write_zarr,
)
from tests.formats.internals import assert_matrix_reads, matrix_of, open_matrix
from tests.formats.storages import VALUES


def check_any_rows(matrix):
    rng = np.random.default_rng(0)
    strided = np.arange(61)[::-3]
    strided.flags.writeable = False
    for rows in (
        np.arange(61),
        [],
        [0],
        [21, 22],
        [60, 1],
        [0, 2, 2],
        [5, 6, 7, 6, 7, 8],
        rng.integers(0, 61, 100),
    ):
        matrix.will_need(np.asarray(rows, np.int64))
        assert_matrix_reads(matrix, VALUES, rows)
    assert_matrix_reads(matrix, VALUES, strided)


@pytest.mark.sweep
def test_any_rows(stored):
    check_any_rows(matrix_of(stored))


def test_without_native_decoders(stored, monkeypatch):
    monkeypatch.setattr(arrays, "native_decoder", lambda steps: None)
    monkeypatch.setattr(arrays, "_GROUP_BYTES", 2000)
    assert_matrix_reads(matrix_of(stored), VALUES, [40, 41, 3, 3, 59, *range(25)])


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8", "f2", ">i4", ">f8"])
@pytest.mark.parametrize("encoding", ["csr", "csc", "dense"])
def test_value_types_that_batches_do_not_show(tmp_path, encoding, dtype):
    values = counts((9, 12), dtype)
    for matrix in (
        open_matrix(write_hdf5(tmp_path / "plain", values, encoding)),
        open_matrix(write_hdf5(tmp_path / "gzip", values, encoding, **HDF5["shuffle-gzip"])),
        open_matrix(write_zarr(tmp_path / "zarr", values, encoding, **ZARR["v2-blosc"])),
        matrix_of(open_object(values)),
    ):
        assert matrix.dtype == np.dtype("f4" if dtype == "f2" else dtype.lstrip(">"))
        assert_matrix_reads(matrix, values, [8, 3, 3, 1, 2])


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0), (5, 5)])
@pytest.mark.parametrize("encoding", ["csr", "csc", "dense"])
def test_nothing_stored(tmp_path, encoding, shape):
    values = np.zeros(shape, "f4")
    for matrix in (
        open_matrix(write_hdf5(tmp_path / "plain", values, encoding)),
        open_matrix(write_hdf5(tmp_path / "gzip", values, encoding, compression="gzip")),
        open_matrix(write_zarr(tmp_path / "zarr", values, encoding)),
        matrix_of(open_object(values if encoding == "dense" else sp.coo_array(values).asformat(encoding))),
    ):
        matrix.will_need(np.arange(shape[0]))
        assert_matrix_reads(matrix, values)


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 6)}, {"chunks": (4, 2), "compression": "gzip"}])
@pytest.mark.parametrize("fill", [{}, {"fillvalue": 2.5, "fill_time": "never"}], ids=str)
def test_unwritten_chunks_overwrite_a_used_buffer(tmp_path, options, fill):
    if "fill_time" in fill:
        pytest.importorskip("h5py", minversion="3.12")
    with h5py.File(tmp_path / "x", "w") as file:
        expected = add_tables(file, (20, 6)).create_dataset("X", (20, 6), "f4", **options, **fill)[:]
    assert_matrix_reads(open_matrix(tmp_path / "x", fills_gaps=True), expected)


@pytest.mark.parametrize("encoding", ["csc", "mtx"])
@pytest.mark.parametrize(("block", "band"), [(50, 1), (33, 100), (10**6, 10**6)])
def test_conversion_in_blocks_and_bands(tmp_path, monkeypatch, encoding, block, band):
    path = write_hdf5(tmp_path / "my file", VALUES, "csc")
    scipy.io.mmwrite(tmp_path / "m.mtx", sp.coo_array(VALUES))
    monkeypatch.setattr(convert, "BLOCK", block)
    monkeypatch.setattr(convert, "BAND", band)

    def load():
        return (
            open_matrix(path)
            if encoding == "csc"
            else read_mtx(Location(tmp_path / "m.mtx"), transpose=False)
        )

    assert_matrix_reads(load(), VALUES)
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "1000")
    with converting_on_disk(tmp_path):
        matrix = load()
        assert (matrix.encoding, matrix.read_profile.in_memory) == (encoding, False)
        assert_matrix_reads(matrix, VALUES)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.mtx", "my file"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_matrix_converted_on_disk_is_like_any_other(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "0")
    with converting_on_disk(tmp_path):
        cells = cellpipes.open(write_hdf5(tmp_path / "x", VALUES, "csc"))
        check_any_rows(matrix_of(cells))
        for check in (
            test_conformance.test_pickled,
            test_conformance.test_threads,
            test_conformance.test_read_then_fork,
        ):
            check(cells)
