"""Sparse matrices that lack a chunk: lost ones are reported, and those that zarr left out are read."""

import pickle

import anndata as ad
import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import zarr

import cellpipes
from tests.formats.files import (
    ZARR,
    assert_reads,
    compressed,
    counts,
    open_object,
    read_dense,
    write_hdf5,
    write_zarr,
    zipped,
)

pytestmark = pytest.mark.filterwarnings("error:.*(missing chunk|never written)")
VALUES = counts()
LAYOUTS = ["v2-blosc", "v2-lzma", "v3-zstd", "v3-sharded-blosc"]


def chunk_file(path, part, number):
    return next(file for file in (path / "X" / part).rglob(str(number)) if file.is_file())


@pytest.fixture(params=["folder", "zip", "web", "own store"])
def opener(request):
    def in_own_store(path):
        store = zarr.storage.WrapperStore(zarr.storage.LocalStore(path, read_only=True))
        return open_object(zarr.open_group(store, mode="r")["X"])

    return {
        "folder": cellpipes.open,
        "zip": lambda path: cellpipes.open(zipped(path)),
        "web": lambda path: cellpipes.open(request.getfixturevalue("web").url(path)),
        "own store": in_own_store,
    }[request.param]


@pytest.mark.parametrize("encoding", ["csr", "csc"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lost_indices_are_an_error(tmp_path, opener, layout, encoding):
    path = write_zarr(tmp_path / "x", VALUES, encoding, **ZARR[layout])
    chunk_file(path, "indices", 1).unlink()
    with pytest.raises(FileNotFoundError, match=r"X/indices is missing chunk 1.*Copy or download"):
        read_dense(opener(path))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_data_that_may_be_lost_or_zero_is_read_with_one_warning(tmp_path, opener, layout):
    data = compressed(VALUES)["data"]
    data[:320] = 0
    path = write_zarr(tmp_path / "x", VALUES, replaced={"data": data}, **ZARR[layout])
    with pytest.warns(UserWarning, match=r"X/data is missing chunk \d") as caught:
        found = read_dense(opener(path))
    np.testing.assert_array_equal(found, ad.io.read_elem(zarr.open_group(path)["X"]).toarray())
    assert sum("missing chunk" in str(each.message) for each in caught) == 1


def test_the_start_of_an_indptr(tmp_path, opener):
    path = write_zarr(tmp_path / "x", VALUES)
    chunk_file(path, "indptr", 0).unlink()
    with pytest.warns(UserWarning, match="X/indptr is missing chunk 0"):
        opener(path)


@pytest.mark.parametrize(("indices", "indptr"), [([0, 0, 0, 0], [0, 1, 2, 3, 4]), ([0, 0, 0, 0], [0, 3, 4])])
def test_indices_that_are_truly_the_fill_value(tmp_path, indices, indptr):
    matrix = sp.csr_matrix(([1.0, 2, 3, 4], indices, indptr), (len(indptr) - 1, 5))
    path = write_zarr(
        tmp_path / "x", matrix.toarray(), replaced={"data": matrix.data, "indices": indices, "indptr": indptr}
    )
    with pytest.warns(UserWarning, match="X/indices is missing chunk 0"):
        assert_reads(cellpipes.open(path), matrix.toarray())


@pytest.mark.parametrize(
    "values", [np.ones((200, 1), "f4"), np.zeros((200, 5), "f4")], ids=["narrow", "empty"]
)
def test_chunks_that_can_only_be_the_fill_value_are_read_in_silence(tmp_path, opener, values):
    assert_reads(opener(write_zarr(tmp_path / "x", values)), values)


@pytest.mark.parametrize("options", [{"shards": 3}, {"config": {"write_empty_chunks": True}}], ids=str)
def test_zeros_that_the_store_vouches_for_are_read_in_silence(tmp_path, opener, options):
    data = compressed(VALUES)["data"]
    data[53:106] = 0
    path = write_zarr(tmp_path / "x", VALUES, replaced={"data": data}, **options)
    assert_reads(opener(path), ad.io.read_elem(zarr.open_group(path)["X"]).toarray())


def test_a_server_that_loses_a_chunk_after_opening(tmp_path, web):
    path = write_zarr(tmp_path / "x", VALUES)
    cells = pickle.loads(pickle.dumps(cellpipes.open(web.url(path))))
    assert_reads(cells, VALUES)
    chunk_file(path, "indices", 2).unlink()
    with pytest.raises(FileNotFoundError, match="missing chunk 2"):
        read_dense(cells)


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_interrupted_copy_of_what_anndata_writes(tmp_path, web, is_remote):
    path = tmp_path / "x.zarr"
    ad.AnnData(sp.csr_matrix(counts((600, 900)))).write_zarr(path)

    def epoch():
        return list(cellpipes.open(web.url(path) if is_remote else path).batch(64))

    chunk_file(path, "data", 0).unlink()
    with pytest.warns(UserWarning, match="X/data is missing chunk 0"):
        epoch()
    chunk_file(path, "indices", 0).unlink()
    with pytest.raises(FileNotFoundError, match="X/indices is missing chunk 0"):
        epoch()


@pytest.mark.parametrize("chunks", [None, (53,)])
def test_hdf5_whose_writer_stopped_early(tmp_path, chunks):
    with h5py.File(write_hdf5(tmp_path / "x", VALUES), "r+") as file:
        data = file["X"].pop("data")[:]
        unfinished = file["X"].create_dataset("data", data.shape, data.dtype, chunks=chunks)
        if chunks:
            unfinished[:100] = data[:100]
    with pytest.warns(UserWarning, match="X/data was never written"):
        cellpipes.open(tmp_path / "x")


def test_blosc_with_a_compressor_that_zarr_lacks(tmp_path):
    settings = write_zarr(tmp_path / "x", VALUES, "dense", **ZARR["v2-blosc"]) / "X/.zarray"
    settings.write_text(settings.read_text().replace('"lz4"', '"snappy"'))
    with pytest.raises(ValueError, match=r"Blosc with snappy.*Write it again"):
        cellpipes.open(tmp_path / "x")
