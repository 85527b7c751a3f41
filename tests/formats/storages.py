"""One cells in every storage, opened as `Cells`."""

import zipfile
from contextlib import ExitStack

import anndata as ad
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import zarr

import cellpipes
from tests.formats.files import (
    HDF5,
    ZARR,
    counts,
    open_object,
    write_hdf5,
    write_mtx,
    write_zarr,
    zipped,
)
from tests.formats.servers import refusing_other_hosts, web_server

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
    *("hdf5/csc/gzip", "zarr/csc/v3-zstd", "backed/csc/chunked", "dask/csc/v2-blosc"),
    *("user-block/csr/gzip", "user-block/dense/contiguous", "zip/csr/v2-lzma", "mtx//"),
    *("web/csr/gzip", "web/csr/bzip2", "web-zip/csr/v3-sharded-blosc", "web-zarr/csr/v3-sharded-blosc"),
]
DTYPES = ["bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ">i4", ">f4", ">f8"]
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
        return open_object(in_memory(encoding, folder))
    if kind == "mtx":
        scipy.io.mmwrite(folder / "x.mtx", sp.coo_array(VALUES.T))
        return cellpipes.open(write_mtx(folder, (folder / "x.mtx").read_bytes(), VALUES.shape) / "matrix.mtx")
    if layout in HDF5:
        file_options = {"userblock_size": 512} if kind == "user-block" else {}
        path = write_hdf5(folder / "x", VALUES, encoding, file_options=file_options, **HDF5[layout])
    else:
        path = write_zarr(folder / "x", VALUES, encoding, **ZARR[layout])
    if kind in ("backed", "zarr-object"):
        node = (
            stack.enter_context(h5py.File(path)) if kind == "backed" else zarr.open_group(path, mode="r")
        )["X"]
        return open_object(node if encoding == "dense" else ad.io.sparse_dataset(node))
    if kind == "dask":
        pytest.importorskip("dask")
        root = zarr.open_group(path)
        if encoding == "dense":
            root["X"].attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
        chunks = {"csr": (25, -1), "csc": (-1, 25), "dense": (25, 25)}[encoding]
        return open_object(ad.experimental.read_elem_lazy(root["X"], chunks=chunks))
    if "zip" in kind:
        path = zipped(path, zipfile.ZIP_DEFLATED if "deflated" in kind else zipfile.ZIP_STORED)
    if kind.startswith("web"):
        path = stack.enter_context(web_server(folder)).url(path)
    if kind.startswith("s3"):
        bucket = request.getfixturevalue("s3")
        with refusing_other_hosts():
            return cellpipes.open(bucket.upload(path))
    return cellpipes.open(path)


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=[pytest.mark.slow] * name.startswith(SLOW)) for name in STORAGES],
)
def stored(request, tmp_path_factory):
    with ExitStack() as stack:
        yield build(request.param, tmp_path_factory.mktemp("conformance"), stack, request)
