import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import zarr

from cellpipes._storage import FileChangedError, Location, open_container, release_files
from tests.storage.files import HDF5, ZARR, compressed, counts, open_matrix, write_hdf5, write_zarr, zipped

VALUES = counts()
PARTS = compressed(VALUES)
ROWS = np.arange(61)


def with_entry(array, position, value):
    array = array.astype(type(value))
    array[position] = value
    return array


@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"indptr": PARTS["indptr"][:-1]}, "indptr of length 62"),
        ({"indptr": with_entry(PARTS["indptr"], 0, -1)}, "starts at -1"),
        ({"indptr": with_entry(PARTS["indptr"], 9, -(2**31))}, "decreasing at position 8"),
        ({"indptr": with_entry(PARTS["indptr"], 9, 0).astype("u8")}, "decreasing at position 8"),
        ({"indptr": with_entry(PARTS["indptr"], -1, 10**12)}, "ends at 1000000000000"),
        ({"indptr": with_entry(PARTS["indptr"], 1, 0.5)}, "not whole"),
        ({"data": PARTS["data"][:-1]}, "one length"),
        ({"data": PARTS["data"].astype("c8")}, "real numbers"),
        ({"indices": PARTS["indices"].astype(bool)}, "must hold integers"),
    ],
)
def test_inconsistent_arrays(tmp_path, write, replaced, message):
    with pytest.raises((ValueError, TypeError), match=f"{tmp_path}/x:X.*{message}"):
        open_matrix(write(tmp_path / "x", VALUES, replaced=replaced))


def test_elements_that_are_not_matrices(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        file["text"], file["cube"], file["layers/counts"] = [["a"]], np.ones((2, 2, 2)), VALUES
        file.create_dataset("none", data=h5py.Empty("f4")).attrs["encoding-type"] = "null"
        file.create_group("frame").attrs["encoding-type"] = "dataframe"
        file.create_group("hollow").attrs.update({"encoding-type": "csr_matrix", "shape": (1, 1)})
    for element, message in {
        "text": "real numbers",
        "cube": "two dimensions",
        "none": "saved as None",
        "frame": "is a dataframe",
        "hollow": "no `indptr`",
        "layers/count": r"there is: \['counts'\]",
    }.items():
        with pytest.raises((ValueError, TypeError, KeyError), match=message):
            open_matrix(tmp_path / "x", element)


@pytest.mark.parametrize("rows", [2**30, 2**40])
def test_absurd_sizes(tmp_path, rows):
    with h5py.File(tmp_path / "hdf5", "w") as file:
        for root, create in ((file, "create_dataset"), (zarr.open_group(tmp_path / "zarr"), "create_array")):
            group = root.create_group("X")
            group.attrs.update({"encoding-type": "csr_matrix", "shape": [rows, 5]})
            for name, size in {"indptr": rows + 1, "indices": 1, "data": 1}.items():
                getattr(group, create)(name, shape=(size,), dtype="i8", chunks=(min(size, 1 << 16),))
            getattr(root, create)("wide", shape=(5, 2**45), dtype="f4", chunks=(1, 1000))
    for name in ("hdf5", "zarr"):
        for element in ("X", "wide"):
            with pytest.raises(ValueError, match="absurd"):
                open_matrix(tmp_path / name, element)


def test_other_things_than_containers(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a.h5ad").write_text("cell,gene\n" * 500)
    for path in ("empty", "folder", "folder/a.h5ad", zipped(tmp_path / "folder")):
        assert open_container(Location(tmp_path / path)) is None
    with pytest.raises(FileNotFoundError, match="missing"):
        open_container(Location(tmp_path / "missing"))


def test_truncated_before_opening(tmp_path):
    for path in (write_hdf5(tmp_path / "x", VALUES), zipped(write_zarr(tmp_path / "z", VALUES))):
        os.truncate(path, path.stat().st_size - 100)
        with pytest.raises((OSError, ValueError), match=f"{path}.*truncated"):
            open_container(Location(path))


@pytest.mark.parametrize("layout", ["gzip", "fletcher32", "shuffle-gzip-fletcher32", "lzf", "blosc", "zstd"])
def test_corrupt_hdf5_chunk(tmp_path, layout):
    values = np.ones((8, 500), "f4")
    path = write_hdf5(tmp_path / "x", values, "dense", **HDF5[layout], chunks=(2, 500))
    with h5py.File(path) as file:
        start = file["X"].id.get_chunk_info(2).byte_offset
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xfe" * 12)
    with pytest.raises(ValueError, match=f"Chunk 2 of {path}:X is corrupt"):
        open_matrix(path).read(np.arange(8))


@pytest.mark.parametrize(
    "layout", ["v2-blosc", "v2-none", "v3-zstd", "v3-gzip", "v3-checksums", "v3-sharded-blosc"]
)
@pytest.mark.parametrize("kept", [0, -3])
def test_cut_zarr_chunk(tmp_path, layout, kept):
    path = write_zarr(tmp_path / "x", VALUES, "dense", **ZARR[layout])
    chunk = path / ("X/0.0" if "v2" in layout else "X/c/0/0")
    chunk.write_bytes(chunk.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{path}:X is corrupt"):
        open_matrix(path).read(ROWS)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(bytes(8))


CHANGES = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "replaced": lambda path: os.replace(shutil.copy2(path, path.with_name("copy")), path),
    "written to": overwrite,
    "deleted": os.unlink,
}


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("storage", ["chunked", "gzip", "bzip2", "v2-blosc", "v2-lzma", "zip"])
def test_changed_after_opening(tmp_path, storage, change, released):
    if storage in HDF5:
        path = victim = write_hdf5(tmp_path / "x", VALUES, **HDF5[storage])
    elif storage in ZARR:
        path = write_zarr(tmp_path / "x", VALUES[:15], **ZARR[storage])
        victim = path / "X/data/1"
    else:
        path = victim = zipped(write_zarr(tmp_path / "x", VALUES[:15]))
    os.utime(victim, (0, 0))  # The clock of a file system is coarse.
    container = open_container(Location(path))
    matrix = container.matrix("X")
    matrix.read(ROWS[:15])
    if released:
        release_files()
    CHANGES[change](victim)
    with pytest.raises(FileChangedError, match=f"{victim} has changed.*{change}"):
        matrix.read(ROWS[:15])
    if victim == path:
        with pytest.raises(FileChangedError), container.root():
            pass


def test_zarr_written_again(tmp_path):
    matrix = open_matrix(write_zarr(tmp_path / "x", VALUES, "dense"))
    zarr.open_array(tmp_path / "x/X")[21:28] = 1
    with pytest.raises(FileChangedError, match="was added"):
        matrix.read(ROWS[21:22])
    write_zarr(tmp_path / "x", VALUES, "dense")
    with pytest.raises(FileChangedError):
        matrix.read(ROWS[21:22])


DAMAGE = """
import pathlib, sys
import numpy as np
from tests.storage.files import *
folder, rng = pathlib.Path(sys.argv[1]), np.random.default_rng(0)
values = counts((200, 90))
options = {"chunks": (150,)}
stores = [write_hdf5(folder / name, values, **HDF5[name] | options) for name in HDF5 if name != "bzip2"]
stores += [write_zarr(folder / name, values, **ZARR[name], chunks=(3000,)) for name in ZARR]
stores.append(zipped(stores[-1]))
refused = 0
for store in stores:
    files = [store] if store.is_file() else sorted(file for file in store.rglob("*") if file.is_file())
    for _ in range(40):
        file = files[rng.integers(len(files))]
        original = file.read_bytes()
        damaged = np.frombuffer(original, "u1").copy()
        reach = rng.choice([min(32, len(damaged)), len(damaged)])
        damaged[rng.integers(0, reach, 3)] = rng.integers(0, 256, 3)
        file.write_bytes(damaged)
        try:
            matrix = open_matrix(store)
            matrix.read(rng.permutation(matrix.shape[0]))
        except Exception as error:
            assert not isinstance(error, MemoryError)
            refused += 1
        file.write_bytes(original)
print(refused)
"""


@pytest.mark.slow
def test_random_damage_neither_crashes_nor_hangs(tmp_path, request):
    command = [sys.executable, "-c", DAMAGE, tmp_path]
    assert int(subprocess.check_output(command, cwd=request.config.rootpath, timeout=200)) > 200
