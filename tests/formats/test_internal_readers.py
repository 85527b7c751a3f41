"""Which reader a layout gets and how much it does. No batch shows that, so these tests use private names."""

import gzip
import itertools

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

from cellpipes._formats.containers.hdf5 import index
from cellpipes._formats.containers.zarr import store as zarr_arrays
from cellpipes._formats.mtx.matrix import describe_mtx
from cellpipes._formats.registry import open_container
from cellpipes._io.location import Location
from cellpipes._matrix.arrays import LibraryArray
from tests.formats.files import HDF5, ZARR, add_tables, counts, open_object, write_hdf5, write_zarr
from tests.formats.internals import assert_matrix_reads, matrix_of, open_matrix
from tests.formats.storages import VALUES


def test_a_container_refuses_elements_that_open_never_asks_for(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        file["layers/counts"] = VALUES
        file.create_dataset("none", data=h5py.Empty("f4")).attrs["encoding-type"] = "null"
    container = open_container(Location(tmp_path / "x"))
    with pytest.raises(ValueError, match="saved as None"):
        container.matrix("none")
    with pytest.raises(KeyError, match=r"there is: \['counts'\]"):
        container.matrix("layers/count")


@pytest.mark.parametrize("user_block", [0, 512, 4096])
@pytest.mark.parametrize("layout", HDF5)
def test_known_filters_are_read_without_h5py(tmp_path, layout, user_block):
    options = {"userblock_size": user_block, "libver": "latest" if user_block == 4096 else None}
    matrix = open_matrix(write_hdf5(tmp_path / "x", VALUES, file_options=options, **HDF5[layout]))
    assert isinstance(matrix._data, LibraryArray) == (layout == "bzip2")
    assert (matrix.read_profile.chunk_rows == 0) == (layout in ("contiguous", "chunked"))
    assert_matrix_reads(matrix, VALUES)


def test_rows_come_compact_and_owned(tmp_path):
    reference = sp.csr_array(VALUES)[[9, 2, 2, 0, 40]]
    got = open_matrix(write_hdf5(tmp_path / "x", VALUES)).read(np.array([9, 2, 2, 0, 40]))
    assert got.owned
    np.testing.assert_array_equal([*got.starts, got.ends[-1]], reference.indptr)
    np.testing.assert_array_equal(got.data, reference.data)


@pytest.mark.parametrize("encoding", ["csr", "csc", "dense"])
def test_describe_converts_nothing(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "0")
    path = write_hdf5(tmp_path / "x", VALUES, encoding, **HDF5["shuffle-gzip"])
    found = open_container(Location(path)).describe("X")
    assert (found.shape, found.dtype, found.encoding, found.compression) == (
        VALUES.shape,
        "f4",
        encoding,
        "gzip",
    )
    assert found.stored_values == (VALUES.size if encoding == "dense" else np.count_nonzero(VALUES))
    assert found.sample.sum() == VALUES.sum()


def test_describe_mtx(tmp_path):
    (tmp_path / "m").write_bytes(
        gzip.compress(
            b"%%MatrixMarket matrix coordinate integer general\n% \xc3\xa9\n3 2 3\n1 1 5\n3 2 70\n3 2 1\n"
        )
    )
    found = describe_mtx(Location(tmp_path / "m"), transpose=True)
    assert (found.shape, found.compression, found.sample.tolist()) == ((2, 3), "gzip", [5, 70, 1])


@pytest.mark.parametrize("chunks", [(4, 1500), (4, 600), (3, 2000)])
def test_wide_dense_chunks_are_read_by_row(tmp_path, chunks):
    path = write_hdf5(tmp_path / "x", counts((10, 1500)), "dense", chunks=chunks, maxshape=(None, None))
    assert open_matrix(path).read_profile.chunk_rows == 0


@pytest.mark.parametrize(("width", "compression"), [(20, None), (20, "gzip"), (50, None)])
@pytest.mark.parametrize("libver", [None, "latest"])
def test_chunk_indexes_that_are_read_without_h5py(tmp_path, libver, width, compression):
    values = counts((60, 50))[:, :width] + 1
    for maxshape in itertools.product([60, 90, None], [50, 90, None]):
        if not libver or maxshape[0] is None or maxshape[1] is not None:
            options = {"chunks": (10, 20), "maxshape": maxshape, "compression": compression}
            path = write_hdf5(tmp_path / "x", values, "dense", file_options={"libver": libver}, **options)
            assert not isinstance(open_matrix(path)._array, LibraryArray), maxshape


def test_a_user_block_before_a_large_chunk_that_starts_with_zeros(tmp_path):
    values = np.zeros((1100, 1024), "f4")
    values[100:] = np.arange(1024)
    with h5py.File(tmp_path / "x", "w", userblock_size=512) as file:
        add_tables(file, values.shape)
        file.create_dataset("padding", data=np.zeros(4096))
        dataset = file.create_dataset("X", data=values, chunks=values.shape)
        file.flush()
        assert dataset.id.get_storage_size() > 4 << 20
    content = (tmp_path / "x").read_bytes()
    start = content.index(values[:101].tobytes())
    assert not any(content[start - 512 : start])
    matrix = open_matrix(tmp_path / "x")
    assert not isinstance(matrix._array, LibraryArray)
    assert_matrix_reads(matrix, values, [0, 99, 100, 1099])


def test_more_chunks_than_a_table_should_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "MOST_CHUNKS", 5)
    assert_matrix_reads(open_matrix(write_hdf5(tmp_path / "x", VALUES, "dense")), VALUES)


def test_csr_is_not_copied():
    source = sp.csr_array(VALUES)
    got = matrix_of(open_object(source)).read(np.array([4, 2]))
    assert got.data is source.data
    assert not got.owned


@pytest.mark.parametrize("layout", ZARR)
def test_known_codecs_are_read_without_zarr(tmp_path, layout):
    matrix = open_matrix(write_zarr(tmp_path / "x", VALUES[:9], "dense", **ZARR[layout]))
    assert isinstance(matrix._array, LibraryArray) == (layout in ("v2-fortran", "v2-lzma", "v3-transposed"))
    assert matrix.read_profile.chunk_rows == 7


def test_each_chunk_is_fetched_once_in_a_read(tmp_path, monkeypatch):
    matrix = open_matrix(write_zarr(tmp_path / "x", VALUES, "dense"))
    fetched, fetch = [], zarr_arrays._Chunks.fetch
    monkeypatch.setattr(zarr_arrays._Chunks, "fetch", lambda self, n: fetched.extend(n) or fetch(self, n))
    assert_matrix_reads(matrix, VALUES, [1, 50, 2, 51, 1])
    assert sorted(fetched) == [0, 1, 2, 3, 28, 29, 30, 31]


def test_a_deep_version_2_b_tree(tmp_path, web):
    """Two axes with no limit give this index, and 12,000 chunks give it three levels."""
    values = counts((120, 100)) + 1
    for name, compression in (("plain", None), ("gzip", "gzip")):
        options = {"chunks": (1, 1), "maxshape": (None, None), "compression": compression}
        path = write_hdf5(tmp_path / name, values, "dense", file_options={"libver": "latest"}, **options)
        content = path.read_bytes()
        assert content[content.index(b"BTHD") + 12] == 2
        for matrix, rows in ((open_matrix(path), None), (open_matrix(web.url(path)), [119, 3, 60, 61])):
            assert not isinstance(matrix._array, LibraryArray)
            assert_matrix_reads(matrix, values, rows)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(
    ("chunks", "maxshape"), [(VALUES.shape, VALUES.shape), ((7, 5), VALUES.shape), ((7, 5), (90, 90))]
)
def test_chunks_that_get_their_room_at_once(tmp_path, chunks, maxshape, compression):
    """In the newest format, one chunk needs no index, and neither do such chunks if they have no filter."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with h5py.File(tmp_path / "x", "w", libver="latest") as file:
        options = {"chunks": chunks, "maxshape": maxshape, "compression": compression, "dcpl": settings}
        file.create_dataset("X", data=VALUES, **options)
    matrix = open_matrix(tmp_path / "x")
    assert not isinstance(matrix._array, LibraryArray)
    assert_matrix_reads(matrix, VALUES)


@pytest.mark.parametrize("libver", [None, "latest"])
def test_a_matrix_whose_columns_were_cut_off(tmp_path, libver):
    values = counts((90, 60)) + 1
    with h5py.File(tmp_path / "x", "w", libver=libver) as file:
        file.create_dataset("X", data=values, chunks=(1, 2), maxshape=(None, 60)).resize((80, 11))
    matrix = open_matrix(tmp_path / "x")
    assert not isinstance(matrix._array, LibraryArray)
    assert_matrix_reads(matrix, values[:80, :11])
