"""HDF5's rarer ways to lay out a dataset, which must read as h5py reads them."""

import ctypes
import itertools
import os

import anndata as ad
import h5py
import hdf5plugin
import numpy as np
import pytest

import cellpipes
from tests.formats.files import (
    assert_reads,
    compressed,
    counts,
    write_hdf5,
)

VALUES = counts((60, 50)) + 1
DONT_FILTER_PARTIAL_CHUNKS = 2


def h5ad_without_x(path, shape=VALUES.shape, **options):
    with h5py.File(path, "w", **options) as file:
        table = ad.AnnData(shape=shape)
        ad.io.write_elem(file, "obs", table.obs)
        ad.io.write_elem(file, "var", table.var)
    return h5py.File(path, "r+", libver=options.get("libver"))


def epoch(path, **options):
    return np.concatenate([batch["X"] for batch in cellpipes.open(path, **options).batch(7).densify()])


@pytest.mark.parametrize(("width", "compression"), [(20, None), (20, "gzip"), (50, None)])
@pytest.mark.parametrize("libver", [None, "latest"])
@pytest.mark.parametrize("maxshape", list(itertools.product([60, 90, None], [50, 90, None])), ids=str)
def test_every_kind_of_chunk_index(tmp_path, maxshape, libver, width, compression):
    values = VALUES[:, :width]
    with h5ad_without_x(tmp_path / "x", values.shape, libver=libver) as file:
        file.create_dataset("X", data=values, chunks=(10, 20), maxshape=maxshape, compression=compression)
    np.testing.assert_array_equal(epoch(tmp_path / "x"), values)


@pytest.mark.parametrize("rows", [slice(0, 20), slice(10, 20), slice(0, 40), slice(0, 10)], ids=str)
@pytest.mark.parametrize("columns", [5, 10])
def test_chunks_that_are_listed_at_wrong_places_inside_the_shape(tmp_path, rows, columns):
    with h5ad_without_x(tmp_path / "x", libver="latest") as file:
        dataset = file.create_dataset("X", VALUES.shape, "f4", chunks=(10, 5), maxshape=(60, None))
        dataset[rows, :columns] = 7
        expected = dataset[:]
    np.testing.assert_array_equal(epoch(tmp_path / "x", missing_chunks="fill"), expected)


def create_with_unfiltered_edges(group, name, values, chunks, filters):
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_chunk(chunks)
    for add in filters:
        getattr(options, f"set_{add}")()
    # h5py does not wrap this call.
    set_chunk_opts = ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts
    assert set_chunk_opts(ctypes.c_int64(options.id), DONT_FILTER_PARTIAL_CHUNKS) == 0
    kind, space = h5py.h5t.py_create(values.dtype), h5py.h5s.create_simple(values.shape)
    h5py.Dataset(h5py.h5d.create(group.id, name.encode(), kind, space, options))[...] = values


@pytest.mark.parametrize("filters", ["shuffle", "deflate", "shuffle deflate", "shuffle fletcher32"])
@pytest.mark.parametrize("chunks", [(7, 50), (10, 20), (7, 20), (53,)], ids=str)
def test_partial_chunks_that_skip_the_filters(tmp_path, chunks, filters):
    values = VALUES.copy()
    values[:30] = 0  # The first partial chunks read the same either way.
    with h5ad_without_x(tmp_path / "x") as file:
        if len(chunks) == 2:
            create_with_unfiltered_edges(file, "X", values, chunks, filters.split())
        else:
            file.create_group("X").attrs.update({"encoding-type": "csr_matrix", "shape": values.shape})
            for name, array in compressed(values).items():
                create_with_unfiltered_edges(file["X"], name, array, chunks, filters.split())
    np.testing.assert_array_equal(epoch(tmp_path / "x"), values)


def test_shuffled_partial_chunks_that_start_with_zeros(tmp_path):
    values = VALUES.copy()
    values[:30] = 0
    path = write_hdf5(tmp_path / "x", values, "dense", chunks=(7, 20), shuffle=True)
    assert_reads(cellpipes.open(path), values)


@pytest.mark.parametrize("shuffle", [0, 1, 2])
@pytest.mark.parametrize("name", ["blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd"])
def test_every_compressor_of_blosc(tmp_path, name, shuffle):
    with h5ad_without_x(tmp_path / "x") as file:
        file.create_dataset("X", data=VALUES, chunks=(25, 50), **hdf5plugin.Blosc(name, 5, shuffle))
        assert file["X"].id.get_storage_size() < VALUES.nbytes
    np.testing.assert_array_equal(epoch(tmp_path / "x"), VALUES)


@pytest.mark.parametrize("name", ["Bitshuffle", "Blosc2", "BZip2", "LZ4", "Zstd"])
def test_other_filter_plugins(tmp_path, name):
    path = write_hdf5(tmp_path / "x", VALUES, "dense", chunks=(25, 50), **getattr(hdf5plugin, name)())
    assert_reads(cellpipes.open(path), VALUES)


def test_a_fill_value_that_is_never_written(tmp_path):
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_chunk((10, 6))
    options.set_fill_value(np.array(2.5, "f4"))
    options.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    with h5ad_without_x(tmp_path / "x", (20, 6)) as file:
        h5py.h5d.create(file.id, b"X", h5py.h5t.NATIVE_FLOAT, h5py.h5s.create_simple((20, 6)), options)
        expected = file["X"][:]
    assert_reads(cellpipes.open(tmp_path / "x", missing_chunks="fill"), expected)


@pytest.mark.parametrize("home", [".", "other"])
def test_a_virtual_dataset_whose_source_file_lacks_its_part(tmp_path, home):
    write_hdf5(tmp_path / "other", VALUES, "dense")
    with h5ad_without_x(tmp_path / "x") as file:
        layout = h5py.VirtualLayout(VALUES.shape, "f4")
        layout[:] = h5py.VirtualSource(home, "renamed", VALUES.shape)
        file.create_virtual_dataset("X", layout)
    with pytest.raises(ValueError, match="renamed, which is missing"):
        cellpipes.open(tmp_path / "x")


def test_external_storage_that_is_cut_short(tmp_path):
    parts = [(str(tmp_path / "a"), 16, 4000), (str(tmp_path / "b"), 0, h5py.h5f.UNLIMITED)]
    with h5ad_without_x(tmp_path / "x") as file:
        file.create_dataset("X", data=VALUES, external=parts)
    assert_reads(cellpipes.open(tmp_path / "x"), VALUES)
    os.truncate(tmp_path / "b", VALUES.nbytes - 4001)
    with pytest.raises(ValueError, match="b, which is truncated"):
        cellpipes.open(tmp_path / "x")
