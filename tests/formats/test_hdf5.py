import os
import pickle
import subprocess
import sys
import zlib

import anndata as ad
import h5py
import numpy as np
import pytest

import cellpipes
from tests.formats.files import (
    HDF5,
    add_tables,
    assert_reads,
    close_files,
    compressed,
    counts,
    open_object,
    open_under,
    raises_changed,
    read_dense,
    write_hdf5,
)

VALUES = counts()


@pytest.mark.parametrize("chunks", [(4, 1500), (4, 600), (3, 2000)])
def test_wide_dense_chunks(tmp_path, chunks):
    values = counts((10, 1500))
    path = write_hdf5(tmp_path / "x", values, "dense", chunks=chunks, maxshape=(None, None))
    assert_reads(cellpipes.open(path), values, [7, 1, 2, 3, 4, 5, 5, 9])


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 6)}, {"chunks": (4, 2), "compression": "gzip"}])
@pytest.mark.parametrize("written", [0, 5])
def test_unwritten_chunks_hold_the_fill_value(tmp_path, options, written):
    with h5py.File(tmp_path / "x", "w") as file:
        dataset = add_tables(file, (20, 6)).create_dataset("X", (20, 6), "f4", fillvalue=2.5, **options)
        dataset[:written, :3] = 7
        values = dataset[:]
    assert_reads(cellpipes.open(tmp_path / "x", missing_chunks="fill"), values)


def test_filter_masks(tmp_path):
    values = np.arange(32, dtype="i4").reshape(4, 8)
    with h5py.File(tmp_path / "x", "w") as file:
        add_tables(file, values.shape)
        dataset = file.create_dataset("X", data=values, chunks=(1, 8), shuffle=True, compression="gzip")
        dataset.id.write_direct_chunk((1, 0), zlib.compress(values[1].tobytes()), filter_mask=1)
        dataset.id.write_direct_chunk((2, 0), values[2].view("u1").reshape(8, 4).T.tobytes(), filter_mask=2)
        dataset.id.write_direct_chunk((3, 0), values[3].tobytes(), filter_mask=3)
    with h5py.File(tmp_path / "x") as file:
        np.testing.assert_array_equal(file["X"], values)
    assert_reads(cellpipes.open(tmp_path / "x"), values)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_offsets_past_two_to_the_31(tmp_path, options):
    indptr = np.array([0, 2, 2**31 - 2, 2**31 + 3, 2**32 + 1, 2**32 + 4])
    with h5py.File(tmp_path / "x", "w") as file:
        group = add_tables(file, (5, 9)).create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": (5, 9)})
        group["indptr"] = indptr
        for name in ("indices", "data"):
            dataset = group.create_dataset(name, (indptr[-1],), "i4", chunks=(1 << 16,), **options)
            dataset[2**31 - 2 : 2**31 + 3], dataset[-3:] = [1, 2, 3, 4, 5], [6, 7, 8]
    got = read_dense(cellpipes.open(tmp_path / "x", missing_chunks="fill"), [4, 0, 2])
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
        assert_reads(cellpipes.open(path), VALUES)


def test_cell_ranger_group(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        for name, array in (compressed(VALUES.T, "csc") | {"shape": VALUES.T.shape}).items():
            file[f"matrix/{name}"] = array
        file["matrix/barcodes"] = np.arange(61).astype("S")
        file["matrix/features/id"] = file["matrix/features/name"] = np.arange(37).astype("S")
    assert_reads(cellpipes.open(tmp_path / "x"), VALUES)


def test_links_and_layouts_that_only_hdf5_knows(tmp_path):
    other = write_hdf5(tmp_path / "other", VALUES, "dense")
    with h5py.File(tmp_path / "x", "w") as file:
        layers = add_tables(file, VALUES.shape).create_group("layers")
        layers["link"] = h5py.ExternalLink("other", "X")
        layers["sparse"] = h5py.ExternalLink(write_hdf5(tmp_path / "sparse", VALUES).name, "X")
        layout = h5py.VirtualLayout(VALUES.shape, "f4")
        layout[:] = h5py.VirtualSource(other, "X", VALUES.shape)
        layers.create_virtual_dataset("virtual", layout)
        layers.create_dataset("outside", data=VALUES, external=str(tmp_path / "raw"))
        layers.create_dataset("scaled", data=VALUES.astype("i4"), scaleoffset=0)
    for element in ("link", "sparse", "virtual", "outside", "scaled"):
        assert_reads(cellpipes.open(tmp_path / "x", matrices={"X": f"layers/{element}"}), VALUES)


@pytest.mark.parametrize(
    ("link", "target"),
    [("layers/a", "X"), ("obs/a", "obs/b"), ("obs/c", "obs/d"), ("obs/c/codes", "obs/d/codes")],
)
def test_a_remote_link_to_another_file_is_refused(tmp_path, web, link, target):
    """h5py would read the element of that name in the remote file itself."""
    obs = {"a": [1, 2], "b": [3, 4], "c": ["x", "x"], "d": ["y", "y"]}
    for name in ("x.h5ad", "other.h5ad"):
        ad.AnnData(np.ones((2, 2)), obs, layers={"a": np.ones((2, 2))}).write_h5ad(tmp_path / name)
    with h5py.File(tmp_path / "x.h5ad", "r+") as file:
        del file[link]
        file[link] = h5py.ExternalLink("other.h5ad", target)
    with pytest.raises(ValueError, match="is a link to another file"):
        cellpipes.open(web.url(tmp_path / "x.h5ad"), matrices="layers/a", obs=["a", "c"])


def test_virtual_dataset_whose_source_is_gone_is_refused(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        layout = h5py.VirtualLayout(VALUES.shape, "f4")
        layout[:] = h5py.VirtualSource("gone.h5", "X", VALUES.shape)
        add_tables(file, VALUES.shape).create_virtual_dataset("X", layout)
    with pytest.raises(FileNotFoundError, match=r"gone\.h5"):
        cellpipes.open(tmp_path / "x")
    write_hdf5(tmp_path / "gone.h5", VALUES, "dense")
    cells = cellpipes.open(tmp_path / "x")
    (tmp_path / "gone.h5").unlink()
    with raises_changed(r"gone\.h5"):
        cells.fetch(np.array([5]))


def test_file_that_this_process_is_writing(tmp_path):
    ad.AnnData(VALUES).write_h5ad(tmp_path / "x.h5ad")
    backed = ad.read_h5ad(tmp_path / "x.h5ad", backed="r+")
    backed.X[3] = 5
    values = backed.X[:]
    opened = cellpipes.open(tmp_path / "x.h5ad"), open_object(backed.X)
    for cells in opened:
        assert_reads(cells, values)
    backed.file.close()
    close_files(opened[0])
    assert open_under(tmp_path) == []
    for cells in opened:
        assert_reads(cells, values)


def test_writer_that_goes_on_writing(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "x", VALUES, "dense"), "r+") as file:
        cells = open_object(file["X"])
        file["X"][5, 5] = -1
    os.utime(tmp_path / "x", (0, 0))  # The clock of a file system is coarse.
    with raises_changed():
        cells.fetch(np.array([5]))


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
                    cellpipes.open(path)
            else:
                assert_reads(cellpipes.open(path), VALUES)
        finally:
            writer.communicate(b"\n")


@pytest.mark.parametrize("layout", ["chunked", "bzip2"])
def test_no_lock_is_kept(tmp_path, layout):
    path = write_hdf5(tmp_path / "x", VALUES, **HDF5[layout])
    cells = cellpipes.open(path)
    assert_reads(cells, VALUES)
    with h5py.File(path, "r+") as file:
        file["more"] = 1


def test_handle_with_no_file_behind_it(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "x", VALUES, "dense")) as file:
        write_hdf5(tmp_path / "new", VALUES + 1, "dense").replace(tmp_path / "x")
        dataset = file["X"]
        assert_reads(open_object(dataset), VALUES)
    with pytest.raises(ValueError, match="closed"):
        open_object(dataset, VALUES.shape)


def test_pickle_holds_no_values(tmp_path):
    path = write_hdf5(tmp_path / "x", counts((200, 2000)), chunks=True)
    assert len(pickle.dumps(cellpipes.open(path))) < path.stat().st_size / 50


STREAM = """
import resource, sys
import cellpipes, numpy as np, psutil
cells = cellpipes.open(sys.argv[1])
cells.fetch(np.arange(2))
cap = psutil.Process().memory_info().data + (96 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
total = 0
for rows in np.random.default_rng(0).permutation(len(cells)).reshape(-1, 64):
    total += int(cells.fetch(rows)["X"].data.numpy().sum(dtype=np.int64))
print(cap, total)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_file_larger_than_the_memory_cap(tmp_path):
    rows, width = 16384, 8192
    with h5py.File(tmp_path / "x", "w") as file:
        group = add_tables(file, (rows, width)).create_group("X")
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


def test_heaps_of_strings_that_were_edited_many_times(tmp_path):
    """Overwriting leaves heaps with gaps in their numbers, and with any amount of free space."""
    random, path = np.random.default_rng(0), tmp_path / "x.h5ad"
    ad.AnnData(VALUES).write_h5ad(path)
    for _ in range(4):
        with h5py.File(path, "r+") as file:
            names = file.get("obs/_index/values", file["obs/_index"])  # pandas 3 has nullable text.
            for row in random.integers(len(names), size=500):
                names[row] = f"{row} " + "x" * random.choice([0, 5, 40, 5000], p=[0.4, 0.3, 0.28, 0.02])
            expected = names.asstr()[:].tolist()
        assert cellpipes.open(path).obs.index.tolist() == expected
        assert cellpipes.open([path] * 33).obs.index.tolist() == expected * 33
