import os
import pickle
import subprocess
import sys
import zlib

import anndata as ad
import h5py
import numpy as np
import pytest
import scipy.sparse as sp

from cellpipes._kernels import read_ranges
from cellpipes._storage import FileChangedError, Location, as_matrix, open_container, release_files
from cellpipes._storage.arrays import LibraryArray
from tests.storage.files import HDF5, assert_reads, compressed, counts, open_matrix, read_dense, write_hdf5

VALUES = counts()


@pytest.mark.parametrize("user_block", [0, 512, 4096])
@pytest.mark.parametrize("layout", HDF5)
def test_known_filters_are_read_without_h5py(tmp_path, layout, user_block):
    options = {"userblock_size": user_block, "libver": "latest" if user_block == 4096 else None}
    matrix = open_matrix(write_hdf5(tmp_path / "x", VALUES, file_options=options, **HDF5[layout]))
    assert isinstance(matrix._data, LibraryArray) == (layout == "bzip2")
    assert (matrix.layout.chunk_rows == 0) == (layout in ("contiguous", "chunked"))
    assert_reads(matrix, VALUES)


def test_rows_come_compact_and_owned(tmp_path):
    reference = sp.csr_array(VALUES)[[9, 2, 2, 0, 40]]
    got = open_matrix(write_hdf5(tmp_path / "x", VALUES)).read(np.array([9, 2, 2, 0, 40]))
    assert got.owned
    np.testing.assert_array_equal([*got.starts, got.ends[-1]], reference.indptr)
    np.testing.assert_array_equal(got.data, reference.data)


@pytest.mark.parametrize("chunks", [(4, 1500), (4, 600), (3, 2000)])
def test_wide_dense_chunks(tmp_path, chunks):
    values = counts((10, 1500))
    path = write_hdf5(tmp_path / "x", values, "dense", chunks=chunks, maxshape=(None, None))
    assert open_matrix(path).layout.chunk_rows == 0
    assert_reads(open_matrix(path), values, [7, 1, 2, 3, 4, 5, 5, 9])


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 6)}, {"chunks": (4, 2), "compression": "gzip"}])
@pytest.mark.parametrize("written", [0, 5])
def test_unwritten_chunks_hold_the_fill_value(tmp_path, options, written):
    with h5py.File(tmp_path / "x", "w") as file:
        dataset = file.create_dataset("X", (20, 6), "f4", fillvalue=2.5, **options)
        dataset[:written, :3] = 7
        values = dataset[:]
    assert_reads(open_matrix(tmp_path / "x"), values)


def test_filter_masks(tmp_path):
    values = np.arange(32, dtype="i4").reshape(4, 8)
    with h5py.File(tmp_path / "x", "w") as file:
        dataset = file.create_dataset("X", data=values, chunks=(1, 8), shuffle=True, compression="gzip")
        dataset.id.write_direct_chunk((1, 0), zlib.compress(values[1].tobytes()), filter_mask=1)
        dataset.id.write_direct_chunk((2, 0), values[2].view("u1").reshape(8, 4).T.tobytes(), filter_mask=2)
        dataset.id.write_direct_chunk((3, 0), values[3].tobytes(), filter_mask=3)
    with h5py.File(tmp_path / "x") as file:
        np.testing.assert_array_equal(file["X"], values)
    assert_reads(open_matrix(tmp_path / "x"), values)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_offsets_past_two_to_the_31(tmp_path, options):
    indptr = np.array([0, 2, 2**31 - 2, 2**31 + 3, 2**32 + 1, 2**32 + 4])
    with h5py.File(tmp_path / "x", "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": (5, 9)})
        group["indptr"] = indptr
        for name in ("indices", "data"):
            dataset = group.create_dataset(name, (indptr[-1],), "i4", chunks=(1 << 16,), **options)
            dataset[2**31 - 2 : 2**31 + 3], dataset[-3:] = [1, 2, 3, 4, 5], [6, 7, 8]
    got = read_dense(open_matrix(tmp_path / "x"), [4, 0, 2])
    assert got.tolist() == [[0, 0, 0, 0, 0, 0, 6, 7, 8], [0] * 9, [0, 1, 2, 3, 4, 5, 0, 0, 0]]


def test_old_and_r_style_attributes(tmp_path):
    path = write_hdf5(tmp_path / "x", VALUES)
    for attrs in (
        {"h5sparse_format": np.bytes_("csr"), "h5sparse_shape": VALUES.shape},
        {"encoding-type": np.array([b"csr_matrix"]), "shape": np.array(VALUES.shape, float)},
    ):
        with h5py.File(path, "r+") as file:
            file["X"].attrs.clear()
            file["X"].attrs.update(attrs)
        assert_reads(open_matrix(path), VALUES)


def test_cell_ranger_group(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        for name, array in (compressed(VALUES.T, "csc") | {"shape": VALUES.T.shape}).items():
            file[f"matrix/{name}"] = array
    assert_reads(open_matrix(tmp_path / "x", "matrix", tenx=True), VALUES)


def test_links_and_layouts_that_only_hdf5_knows(tmp_path):
    other = write_hdf5(tmp_path / "other", VALUES, "dense")
    with h5py.File(tmp_path / "x", "w") as file:
        file["link"] = h5py.ExternalLink("other", "X")
        file["sparse"] = h5py.ExternalLink(write_hdf5(tmp_path / "sparse", VALUES).name, "X")
        layout = h5py.VirtualLayout(VALUES.shape, "f4")
        layout[:] = h5py.VirtualSource(other, "X", VALUES.shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("outside", data=VALUES, external=str(tmp_path / "raw"))
        file.create_dataset("scaled", data=VALUES.astype("i4"), scaleoffset=0)
    for element in ("link", "sparse", "virtual", "outside", "scaled"):
        assert_reads(open_matrix(tmp_path / "x", element), VALUES)


def test_virtual_dataset_whose_source_is_gone_is_refused(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        layout = h5py.VirtualLayout(VALUES.shape, "f4")
        layout[:] = h5py.VirtualSource("gone.h5", "X", VALUES.shape)
        file.create_virtual_dataset("X", layout)
    with pytest.raises(FileNotFoundError, match=r"gone\.h5"):
        open_matrix(tmp_path / "x")
    write_hdf5(tmp_path / "gone.h5", VALUES, "dense")
    matrix = open_matrix(tmp_path / "x")
    (tmp_path / "gone.h5").unlink()
    with pytest.raises(FileChangedError, match=r"gone\.h5"):
        matrix.read(np.array([5]))


def test_file_that_this_process_is_writing(tmp_path):
    ad.AnnData(VALUES).write_h5ad(tmp_path / "x.h5ad")
    backed = ad.read_h5ad(tmp_path / "x.h5ad", backed="r+")
    backed.X[3] = 5
    values = backed.X[:]
    matrices = open_matrix(tmp_path / "x.h5ad"), as_matrix(backed.X, "X")
    for matrix in matrices:
        assert_reads(matrix, values)
    backed.file.close()
    release_files()
    for matrix in matrices:
        assert_reads(matrix, values)


def test_writer_that_goes_on_writing(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "x", VALUES, "dense"), "r+") as file:
        matrix = as_matrix(file["X"], "X")
        file["X"][5, 5] = -1
    os.utime(tmp_path / "x", (0, 0))  # The clock of a file system is coarse.
    with pytest.raises(FileChangedError):
        matrix.read(np.array([5]))


@pytest.mark.parametrize("libver", [None, "latest"])
def test_file_that_another_process_has_open_for_writing(tmp_path, libver):
    path = write_hdf5(tmp_path / "x", VALUES, file_options={"libver": libver})
    script = (
        f"import h5py; file = h5py.File({str(path)!r}, 'r+', libver={libver!r}); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        try:
            writer.stdout.readline()
            if libver:
                with pytest.raises(OSError, match="being written by another program"):
                    open_matrix(path)
            else:
                assert_reads(open_matrix(path), VALUES)
        finally:
            writer.communicate(b"\n")


@pytest.mark.parametrize("layout", ["chunked", "bzip2"])
def test_no_lock_is_kept(tmp_path, layout):
    path = write_hdf5(tmp_path / "x", VALUES, **HDF5[layout])
    matrix = open_matrix(path)
    assert_reads(matrix, VALUES)
    with h5py.File(path, "r+") as file:
        file["more"] = 1


def test_handle_with_no_file_behind_it(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "x", VALUES, "dense")) as file:
        write_hdf5(tmp_path / "new", VALUES + 1, "dense").replace(tmp_path / "x")
        dataset = file["X"]
        assert_reads(as_matrix(dataset, "X"), VALUES)
    with pytest.raises(ValueError, match="closed"):
        as_matrix(dataset, "X")


def test_pickle_holds_no_values(tmp_path):
    path = write_hdf5(tmp_path / "x", counts((200, 2000)), chunks=True)
    assert len(pickle.dumps(open_matrix(path))) < path.stat().st_size / 50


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
    assert_reads(matrix, values, rows)


def test_interrupted_kernel_read_is_repeated(tmp_path, monkeypatch):
    matrix = open_matrix(write_hdf5(tmp_path / "x", VALUES))
    pread = os.pread
    monkeypatch.setattr(read_ranges, "read_rows", lambda *_: read_ranges.FAILED)
    monkeypatch.setattr(read_ranges, "read_ranges", lambda *_: read_ranges.FAILED)
    monkeypatch.setattr(os, "pread", lambda descriptor, size, start: pread(descriptor, min(size, 7), start))
    assert_reads(matrix, VALUES)
    release_files()


STREAM = """
import resource, sys
import numpy as np, psutil
from cellpipes._storage import Location, open_container
matrix = open_container(Location(sys.argv[1])).matrix("X")
matrix.read(np.arange(2))
cap = psutil.Process().memory_info().data + (96 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
total = 0
for rows in np.random.default_rng(0).permutation(matrix.shape[0]).reshape(-1, 64):
    total += int(matrix.read(rows).data.sum(dtype=np.int64))
print(cap, total)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_file_larger_than_the_memory_cap(tmp_path):
    rows, width = 16384, 8192
    with h5py.File(tmp_path / "x", "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": (rows, width)})
        group["indptr"] = np.arange(rows + 1) * width
        block = np.tile(np.arange(width, dtype="i4"), 1024)
        for name in ("indices", "data"):
            dataset = group.create_dataset(name, (rows * width,), "i4", chunks=(1 << 15,))
            for start in range(0, rows * width, len(block)):
                dataset[start : start + len(block)] = block
    size = (tmp_path / "x").stat().st_size
    command = [sys.executable, "-c", STREAM, tmp_path / "x"]
    cap, total = map(
        int, subprocess.check_output(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}).split()
    )
    (tmp_path / "x").unlink()
    assert cap < size
    assert total == rows * sum(range(width))
