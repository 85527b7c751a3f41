"""What every storage must do, checked against the numpy array that was stored."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp

import cellpipes
from tests.formats.files import (
    HDF5,
    ZARR,
    assert_reads,
    counts,
    open_object,
    read_dense,
    write_hdf5,
    write_zarr,
)
from tests.formats.storages import DTYPES, VALUES


def test_any_rows(stored):
    rng = np.random.default_rng(0)
    for rows in (None, [], [0], [21, 22], [60, 1], [0, 2, 2], [5, 6, 7, 6, 7, 8], rng.integers(0, 61, 100)):
        assert_reads(stored, VALUES, rows)


@pytest.mark.sweep
def test_strided_read_only_rows(stored):
    rows = np.arange(61)[::-3]
    rows.flags.writeable = False
    assert_reads(stored, VALUES, rows)


def test_pickled(stored):
    assert_reads(pickle.loads(pickle.dumps(stored)), VALUES)


@pytest.mark.sweep
def test_threads(stored):
    batches = np.random.default_rng(1).integers(0, 61, (6, 8))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda rows: assert_reads(stored, VALUES, rows), batches))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.sweep
def test_read_then_fork(stored):
    assert_reads(stored, VALUES, [1, 2])
    child = multiprocessing.get_context("fork").Process(target=assert_reads, args=(stored, VALUES))
    child.start()
    child.join(30)
    outcome = child.exitcode
    child.kill()
    assert outcome == 0
    assert_reads(stored, VALUES, [3, 4])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("encoding", ["csr", "csc", "dense"])
@pytest.mark.sweep
def test_value_types(tmp_path, encoding, dtype):
    values = counts((9, 12), dtype)
    expected = np.dtype({"f2": "f4", "u2": "i4", "u4": "i8", "u8": "i8"}.get(dtype, dtype.lstrip(">")))
    for cells in (
        cellpipes.open(write_hdf5(tmp_path / "plain", values, encoding)),
        cellpipes.open(write_hdf5(tmp_path / "gzip", values, encoding, **HDF5["shuffle-gzip"])),
        cellpipes.open(write_zarr(tmp_path / "zarr", values, encoding, **ZARR["v2-blosc"])),
        open_object(values),
    ):
        assert read_dense(cells, [1]).dtype == expected
        assert_reads(cells, values, [8, 3, 3, 1, 2])


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4", "f8"])
@pytest.mark.parametrize("encoding", ["csr", "csc"])
@pytest.mark.sweep
def test_index_types(tmp_path, encoding, dtype):
    values = counts((9, 12))
    reference = sp.coo_array(values).asformat(encoding)
    replaced = {"indices": reference.indices.astype(dtype), "indptr": reference.indptr.astype(dtype)}
    assert_reads(cellpipes.open(write_hdf5(tmp_path / "x", values, encoding, replaced=replaced)), values)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0), (5, 5)])
@pytest.mark.parametrize("encoding", ["csr", "csc", "dense"])
def test_nothing_stored(tmp_path, encoding, shape):
    values = np.zeros(shape, "f4")
    held = values if encoding == "dense" else sp.coo_array(values).asformat(encoding)
    ad.AnnData(held).write_h5ad(tmp_path / "hdf5")
    ad.AnnData(held).write_h5ad(tmp_path / "gzip", compression="gzip")
    write_zarr(tmp_path / "zarr", values, encoding)
    for cells in (
        *(cellpipes.open(tmp_path / name) for name in ("hdf5", "gzip", "zarr")),
        open_object(held),
    ):
        assert_reads(cells, values)


@pytest.mark.parametrize("encoding", ["csr", "csc"])
def test_unsorted_and_repeated_indices(tmp_path, encoding):
    parts = {
        "data": np.array([1.0, 2, 4, 0, 8]),
        "indices": np.array([2, 0, 2, 1, 0]),
        "indptr": np.array([0, 3, 3, 5]),
    }
    reference = getattr(sp, f"{encoding}_array")(tuple(parts.values()), shape=(3, 3))
    values = reference.toarray()
    assert_reads(cellpipes.open(write_hdf5(tmp_path / "x", values, encoding, replaced=parts)), values)
    assert_reads(open_object(reference), values)
    assert reference.indices.tolist() == [2, 0, 2, 1, 0]
