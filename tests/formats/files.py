"""Small AnnData files, written by h5py and zarr in every layout, and the check that they read back."""

import resource
import zipfile
from contextlib import contextmanager
from functools import cache

import anndata as ad
import h5py
import hdf5plugin
import numcodecs
import numpy as np
import psutil
import pytest
import scipy.sparse as sp
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

import cellpipes
from cellpipes._io.local import release_files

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


def add_tables(root, shape):
    """Give an HDF5 or zarr group the obs and var of an AnnData of this shape, and return it."""
    for table, length in zip(("obs", "var"), shape, strict=True):
        group, names = root.create_group(table), np.arange(length).astype(str).astype(object)
        if isinstance(root, h5py.Group):
            group["_index"] = names.astype("S")
        else:
            group.create_array("_index", shape=(length,), dtype=str)[...] = names
    return root


@cache
def _zarr_tables(shape, zarr_format):
    """Return the files of a store with only obs and var, which zarr takes long to write each time."""
    files = {}
    add_tables(zarr.open_group(files, mode="w", zarr_format=zarr_format), shape)
    return {name: content.to_bytes() for name, content in files.items()}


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
        _write(add_tables(root, values.shape), create, values, encoding, replaced)
    return path


def write_zarr(path, values, encoding="csr", *, replaced=None, zarr_format=3, shards=None, **options):
    transposed, index_location = options.pop("transposed", False), options.pop("index_location", "end")

    def create(group, name, array):
        # Otherwise zarr would store nothing of a run of empty cells, which looks like a loss.
        chosen = {"chunks": _chunks(array), "config": {"write_empty_chunks": array.ndim == 2}} | options
        if shards:
            chosen["shards"] = {
                "shape": tuple(n * shards for n in chosen["chunks"]),
                "index_location": index_location,
            }
        if transposed:
            chosen["filters"] = [TransposeCodec(order=range(array.ndim)[::-1])]
        group.create_array(name, shape=array.shape, dtype=array.dtype, **chosen)[...] = array

    _write(zarr.open_group(path, mode="w", zarr_format=zarr_format), create, values, encoding, replaced)
    for name, content in _zarr_tables(values.shape, zarr_format).items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def write_mtx(folder, content, shape):
    """Write a 10x folder of cells by features, around the bytes of its transposed matrix."""
    (folder / "matrix.mtx").write_bytes(content)
    (folder / "barcodes.tsv").write_text("".join(f"cell{i}\n" for i in range(shape[0])))
    (folder / "genes.tsv").write_text("".join(f"id{i}\tgene{i}\n" for i in range(shape[1])))
    return folder


def zipped(folder, compression=zipfile.ZIP_STORED, prefix=""):
    path = folder.with_suffix(".zip")
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, prefix + str(file.relative_to(folder)))
    return path


class _Holder(ad.AnnData):
    """An AnnData that holds any X as it is. What anndata converts or refuses varies by release."""

    held = None
    X = property(lambda self: self.held, lambda self, value: None)


def open_object(value, shape=None, **options):
    """Open an AnnData whose X is `value`."""
    holder = _Holder(shape=shape or (value.attrs["shape"] if isinstance(value, zarr.Group) else value.shape))
    holder.held = value
    return cellpipes.open(holder, **options)


def read_dense(cells, rows=None):
    """Fetch rows of the only matrix, check their form, and return them as a dense array."""
    rows = np.arange(len(cells)) if rows is None else np.asarray(rows, np.int64)
    asked = rows.copy()
    batch = cells.fetch(rows)
    np.testing.assert_array_equal(rows, asked)
    np.testing.assert_array_equal(batch["index"], asked)
    (key,) = cells.var
    if not isinstance(batch[key], cellpipes.CSR):
        assert batch[key].is_contiguous()
        return batch[key].numpy()
    sparse = batch[key].to_scipy()
    sparse.check_format()
    assert sparse.has_canonical_format
    return sparse.toarray()


def assert_reads(cells, values, rows=None):
    found, expected = read_dense(cells, rows), values if rows is None else values[np.asarray(rows, int)]
    assert (len(cells), found.shape) == (len(values), expected.shape)
    np.testing.assert_array_equal(found, expected)


@contextmanager
def raises_changed(match=None):
    with pytest.raises(OSError, match=match) as caught:
        yield
    assert "FileChangedError" in [kind.__name__ for kind in caught.type.__mro__]


def open_under(folder):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


def close_files(cells):
    """Run a loader and shut it down, which closes the files that reads have left open."""
    with cells.batch().loader() as loader:
        list(loader)


@contextmanager
def spare_descriptors(count):
    """Allow only so many more open files. Earlier tests' idle connections last for some seconds."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    release_files()
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
