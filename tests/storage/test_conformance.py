"""What every storage must do, checked against the numpy array that was stored."""

import multiprocessing
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anndata as ad
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import zarr

from cellpipes._storage import Location, as_matrix, chunked, converting_on_disk, read_mtx
from tests.storage.files import HDF5, ZARR, assert_reads, counts, open_matrix, write_hdf5, write_zarr, zipped
from tests.storage.servers import web_server

VALUES = counts()
BOTH = ("csr", "dense")
STORAGES = [
    *(
        f"memory/{kind}/"
        for kind in ("csr", "csc", "coo", "lil", "dok", "bsr", "dia", "C", "F", "matrix", "memmap")
    ),
    *(f"hdf5/{encoding}/{layout}" for encoding in BOTH for layout in HDF5),
    *(f"zarr/{encoding}/{layout}" for encoding in BOTH for layout in ZARR),
    *(
        f"{kind}/{encoding}/v3-sharded-blosc"
        for kind in ("zip", "zip-deflated", "s3-zarr")
        for encoding in BOTH
    ),
    *(f"{kind}/{encoding}/chunked" for kind in ("user-block", "backed", "web", "s3") for encoding in BOTH),
    *(f"{kind}/{encoding}/v2-blosc" for kind in ("zarr-object", "dask", "web-zarr") for encoding in BOTH),
    *("hdf5/csc/gzip", "zarr/csc/v3-zstd", "backed/csc/chunked", "dask/csc/v2-blosc", "on-disk/csc/chunked"),
    *("user-block/csr/gzip", "user-block/dense/contiguous", "zip/csr/v2-lzma", "mtx//"),
    *("web/csr/gzip", "web/csr/bzip2", "web-zip/csr/v3-sharded-blosc", "web-zarr/csr/v3-sharded-blosc"),
]
SLOW = ("s3", "dask", "web-z")


def in_memory(kind, folder):
    if kind == "memmap":
        np.save(folder / "x.npy", VALUES)
        return np.load(folder / "x.npy", mmap_mode="r")
    if kind == "matrix":
        return sp.csr_matrix(VALUES).todense()
    return np.array(VALUES, order=kind) if kind in "CF" else sp.coo_array(VALUES).asformat(kind)


def build(storage, folder, stack, request):
    kind, encoding, layout = storage.split("/")
    if kind == "memory":
        return as_matrix(in_memory(encoding, folder), "X")
    if kind == "mtx":
        scipy.io.mmwrite(folder / "x.mtx", sp.coo_array(VALUES.T))
        return read_mtx(Location(folder / "x.mtx"), transpose=True)
    if layout in HDF5:
        file_options = {"userblock_size": 512} if kind == "user-block" else {}
        path = write_hdf5(folder / "x", VALUES, encoding, file_options=file_options, **HDF5[layout])
    else:
        path = write_zarr(folder / "x", VALUES, encoding, **ZARR[layout])
    if kind in ("backed", "zarr-object"):
        node = (
            stack.enter_context(h5py.File(path)) if kind == "backed" else zarr.open_group(path, mode="r")
        )["X"]
        return as_matrix(node if encoding == "dense" else ad.io.sparse_dataset(node), "X")
    if kind == "dask":
        pytest.importorskip("dask")
        root = zarr.open_group(path)
        if encoding == "dense":
            root["X"].attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
        chunks = {"csr": (25, -1), "csc": (-1, 25), "dense": (25, 25)}[encoding]
        return as_matrix(ad.experimental.read_elem_lazy(root["X"], chunks=chunks), "X")
    if kind == "on-disk":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CELLPIPES_CONVERT_LIMIT", "0")
            stack.enter_context(converting_on_disk(folder))
            return open_matrix(path)
    if "zip" in kind:
        path = zipped(path, zipfile.ZIP_DEFLATED if "deflated" in kind else zipfile.ZIP_STORED)
    if kind.startswith("web"):
        path = stack.enter_context(web_server(folder)).url(path)
    return open_matrix(request.getfixturevalue("s3").upload(path) if kind.startswith("s3") else path)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * name.startswith(SLOW)) for name in STORAGES],
)
def matrix(request, tmp_path_factory):
    with ExitStack() as stack:
        yield build(request.param, tmp_path_factory.mktemp("conformance"), stack, request)


def test_any_rows(matrix):
    rng = np.random.default_rng(0)
    for rows in (None, [], [0], [21, 22], [60, 1], [0, 2, 2], [5, 6, 7, 6, 7, 8], rng.integers(0, 61, 100)):
        matrix.will_need(np.asarray(rows if rows is not None else [3], np.int64))
        assert_reads(matrix, VALUES, rows)


def test_strided_read_only_rows(matrix):
    rows = np.arange(61)[::-3]
    rows.flags.writeable = False
    assert_reads(matrix, VALUES, rows)


def test_pickled(matrix):
    assert_reads(pickle.loads(pickle.dumps(matrix)), VALUES)


def test_threads(matrix):
    batches = np.random.default_rng(1).integers(0, 61, (6, 8))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda rows: assert_reads(matrix, VALUES, rows), batches))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_read_then_fork(matrix):
    assert_reads(matrix, VALUES, [1, 2])
    child = multiprocessing.get_context("fork").Process(target=assert_reads, args=(matrix, VALUES))
    child.start()
    child.join(30)
    outcome = child.exitcode
    child.kill()
    assert outcome == 0
    assert_reads(matrix, VALUES, [3, 4])


def test_without_native_decoders(matrix, monkeypatch):
    monkeypatch.setattr(chunked, "native_decoder", lambda steps: None)
    monkeypatch.setattr(chunked, "_GROUP_BYTES", 2000)
    assert_reads(matrix, VALUES, [40, 41, 3, 3, 59, *range(25)])


DTYPES = ["bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ">i4", ">f4", ">f8"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("encoding", ["csr", "csc", "dense"])
def test_value_types(tmp_path, encoding, dtype):
    values = counts((9, 12), dtype)
    expected = np.dtype("f4" if dtype == "f2" else dtype.lstrip(">"))
    for matrix in (
        open_matrix(write_hdf5(tmp_path / "plain", values, encoding)),
        open_matrix(write_hdf5(tmp_path / "gzip", values, encoding, **HDF5["shuffle-gzip"])),
        open_matrix(write_zarr(tmp_path / "zarr", values, encoding, **ZARR["v2-blosc"])),
        as_matrix(values, "X"),
    ):
        assert matrix.dtype == expected
        assert_reads(matrix, values, [8, 3, 3, 1, 2])


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4", "f8"])
@pytest.mark.parametrize("encoding", ["csr", "csc"])
def test_index_types(tmp_path, encoding, dtype):
    values = counts((9, 12))
    reference = sp.coo_array(values).asformat(encoding)
    replaced = {"indices": reference.indices.astype(dtype), "indptr": reference.indptr.astype(dtype)}
    assert_reads(open_matrix(write_hdf5(tmp_path / "x", values, encoding, replaced=replaced)), values)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0), (5, 5)])
@pytest.mark.parametrize("encoding", ["csr", "csc", "dense"])
def test_nothing_stored(tmp_path, encoding, shape):
    values = np.zeros(shape, "f4")
    held = values if encoding == "dense" else sp.coo_array(values).asformat(encoding)
    ad.AnnData(held).write_h5ad(tmp_path / "hdf5")
    ad.AnnData(held).write_h5ad(tmp_path / "gzip", compression="gzip")
    write_zarr(tmp_path / "zarr", values, encoding)
    for matrix in (
        *(open_matrix(tmp_path / name) for name in ("hdf5", "gzip", "zarr")),
        as_matrix(held, "X"),
    ):
        matrix.will_need(np.arange(shape[0]))
        assert_reads(matrix, values)


@pytest.mark.parametrize("encoding", ["csr", "csc"])
def test_unsorted_and_repeated_indices(tmp_path, encoding):
    parts = {
        "data": np.array([1.0, 2, 4, 0, 8]),
        "indices": np.array([2, 0, 2, 1, 0]),
        "indptr": np.array([0, 3, 3, 5]),
    }
    reference = getattr(sp, f"{encoding}_array")(tuple(parts.values()), shape=(3, 3))
    values = reference.toarray()
    assert_reads(open_matrix(write_hdf5(tmp_path / "x", values, encoding, replaced=parts)), values)
    assert_reads(as_matrix(reference, "X"), values)
    assert reference.indices.tolist() == [2, 0, 2, 1, 0]
