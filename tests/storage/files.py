"""Small matrices, written by h5py and zarr in every layout, and the check that they read back."""

import zipfile

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import scipy.sparse as sp
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

from cellpipes._storage import Location, open_container

# Options of h5py's `create_dataset`; `chunks` is filled in unless it is given.
HDF5 = {
    "contiguous": {"chunks": None},
    "chunked": {},
    "gzip": {"compression": "gzip"},
    "shuffle": {"shuffle": True},
    "shuffle-gzip": {"compression": "gzip", "shuffle": True},
    "fletcher32": {"fletcher32": True},
    "shuffle-gzip-fletcher32": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "shuffle-lzf": {"compression": "lzf", "shuffle": True},
    "blosc": dict(hdf5plugin.Blosc()),
    "blosc-zstd-bits": dict(hdf5plugin.Blosc(cname="zstd", shuffle=hdf5plugin.Blosc.BITSHUFFLE)),
    "zstd": dict(hdf5plugin.Zstd()),
    "bzip2": dict(hdf5plugin.BZip2()),
}
# Options of zarr's `create_array`; `shards` is the number of chunks in one, along each axis.
ZARR = {
    "v2-blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "v2-zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib(), "filters": [numcodecs.Shuffle(1)]},
    "v2-none": {"zarr_format": 2, "compressors": None},
    "v2-fortran": {"zarr_format": 2, "order": "F"},
    "v2-lzma": {"zarr_format": 2, "compressors": numcodecs.LZMA()},
    "v3-zstd": {},
    "v3-gzip": {"compressors": GzipCodec()},
    "v3-checksums": {"compressors": [ZstdCodec(checksum=True), Crc32cCodec()]},
    "v3-big-endian": {"serializer": BytesCodec(endian="big")},
    "v3-transposed": {"transposed": True},
    "v3-sharded-blosc": {"shards": 3, "compressors": BloscCodec(cname="lz4", shuffle="shuffle")},
    "v3-sharded-index-first": {"shards": 3, "index_location": "start"},
}


def counts(shape=(61, 37), dtype="float32", seed=0):
    """A dense array with some empty rows, among them the first and the last."""
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 100, shape) * (rng.random(shape) < 0.3)
    values[:1] = values[-1:] = values[20:35] = 0
    return values.astype(dtype)


def compressed(values, encoding="csr", index_dtype="int32"):
    """The three arrays of a sparse matrix, in types that scipy may not have."""
    pattern = sp.csr_array(values != 0) if encoding == "csr" else sp.csc_array(values != 0)
    data = values[values != 0] if encoding == "csr" else values.T[values.T != 0]
    return {
        "data": data,
        "indices": pattern.indices.astype(index_dtype),
        "indptr": pattern.indptr.astype("int64"),
    }


def _chunks(array):
    return tuple(
        max(1, min(pair)) for pair in zip(array.shape, (53,) if array.ndim == 1 else (7, 10), strict=True)
    )


def _write(root, create, values, encoding, replaced):
    if encoding == "dense":
        return create(root, "X", values)
    group = root.create_group("X")
    group.attrs.update({"encoding-type": f"{encoding}_matrix", "encoding-version": "0.1.0"})
    group.attrs["shape"] = list(values.shape)
    for name, array in (compressed(values, encoding) | (replaced or {})).items():
        create(group, name, np.asarray(array))
    return None


def write_hdf5(path, values, encoding="csr", *, replaced=None, file_options=None, **options):
    def create(group, name, array):
        chosen = {"chunks": _chunks(array)} | options if array.size else {}
        group.create_dataset(name, data=array, **chosen)

    with h5py.File(path, "w", **(file_options or {})) as root:
        _write(root, create, values, encoding, replaced)
    return path


def write_zarr(path, values, encoding="csr", *, replaced=None, zarr_format=3, shards=None, **options):
    transposed, index_location = options.pop("transposed", False), options.pop("index_location", "end")

    def create(group, name, array):
        chosen = {"chunks": _chunks(array)} | options
        if shards:
            chosen["shards"] = {
                "shape": tuple(n * shards for n in chosen["chunks"]),
                "index_location": index_location,
            }
        if transposed:
            chosen["filters"] = [TransposeCodec(order=range(array.ndim)[::-1])]
        group.create_array(name, shape=array.shape, dtype=array.dtype, **chosen)[...] = array

    _write(zarr.open_group(path, mode="w", zarr_format=zarr_format), create, values, encoding, replaced)
    return path


def zipped(folder, compression=zipfile.ZIP_STORED, prefix=""):
    path = folder.with_suffix(".zip")
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, prefix + str(file.relative_to(folder)))
    return path


def open_matrix(path, element="X", **options):
    return open_container(Location(path)).matrix(element, **options)


def read_dense(matrix, rows=None):
    """Read rows, check what `Matrix.read` promises, and give them as a dense array."""
    rows = np.arange(matrix.shape[0]) if rows is None else np.asarray(rows, np.int64)
    asked = rows.copy()
    got = matrix.read(rows, lambda shape, dtype: np.full(shape, 77, dtype))
    np.testing.assert_array_equal(rows, asked)
    for array in (got.indices, got.data) if matrix.is_sparse else (got,):
        assert type(array) is np.ndarray
        assert array.flags.c_contiguous
        assert array.dtype.isnative
    if not matrix.is_sparse:
        assert (got.shape, got.dtype) == ((len(rows), matrix.shape[1]), matrix.dtype)
        return got
    assert (got.starts.dtype, got.ends.dtype, got.data.dtype) == (np.int64, np.int64, matrix.dtype)
    assert np.all((got.starts >= 0) & (got.starts <= got.ends) & (got.ends <= len(got.data)))
    assert np.all(got.ends - got.starts <= matrix.row_sizes(rows))
    dense = np.zeros((len(rows), matrix.shape[1]), matrix.dtype)
    for row, start, end in zip(dense, got.starts, got.ends, strict=True):
        np.add.at(row, got.indices[start:end], got.data[start:end])
    return dense


def assert_reads(matrix, values, rows=None):
    assert matrix.shape == values.shape
    np.testing.assert_array_equal(
        read_dense(matrix, rows), values if rows is None else values[np.asarray(rows, int)]
    )
