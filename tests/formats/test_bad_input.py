import os
import shutil

import h5py
import numpy as np
import pytest
import zarr

import cellpipes
from tests.formats.files import (
    HDF5,
    ZARR,
    add_tables,
    close_files,
    compressed,
    counts,
    open_under,
    raises_changed,
    write_hdf5,
    write_zarr,
    zipped,
)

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
        cellpipes.open(write(tmp_path / "x", VALUES, replaced=replaced))


def test_elements_that_are_not_matrices(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        layers = add_tables(file, VALUES.shape).create_group("layers")
        layers["text"], layers["cube"], layers["counts"] = [["a"]], np.ones((2, 2, 2)), VALUES
        layers.create_dataset("none", data=h5py.Empty("f4")).attrs["encoding-type"] = "null"
        layers.create_group("frame").attrs["encoding-type"] = "dataframe"
        layers.create_group("hollow").attrs.update({"encoding-type": "csr_matrix", "shape": (1, 1)})
    for layer, message in {
        "text": "real numbers",
        "cube": "two dimensions",
        "none": "has no layers/none",
        "frame": "is a dataframe",
        "hollow": "no `indptr`",
        "count": "has no layers/count.*'layers/counts'",
    }.items():
        with pytest.raises((ValueError, TypeError, KeyError), match=message):
            cellpipes.open(tmp_path / "x", matrices={"X": f"layers/{layer}"})


@pytest.mark.parametrize("rows", [2**30, 2**40])
def test_absurd_sizes(tmp_path, rows):
    with h5py.File(tmp_path / "hdf5", "w") as file:
        for root, create in ((file, "create_dataset"), (zarr.open_group(tmp_path / "zarr"), "create_array")):
            group = add_tables(root, (5, 5)).create_group("X")
            group.attrs.update({"encoding-type": "csr_matrix", "shape": [rows, 5]})
            for name, size in {"indptr": rows + 1, "indices": 1, "data": 1}.items():
                getattr(group, create)(name, shape=(size,), dtype="i8", chunks=(min(size, 1 << 16),))
            getattr(root.create_group("obsm"), create)("wide", shape=(5, 2**45), dtype="f4", chunks=(1, 1000))
    for name in ("hdf5", "zarr"):
        for element in ("X", "obsm/wide"):
            with pytest.raises(ValueError, match="absurd"):
                cellpipes.open(tmp_path / name, matrices={"X": element})


def test_other_things_than_containers(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a.h5ad").write_text("cell,gene\n" * 500)
    for path in ("empty", "folder", "folder/a.h5ad", zipped(tmp_path / "folder")):
        with pytest.raises(ValueError, match="not in a known format"):
            cellpipes.open(tmp_path / path)
    with pytest.raises(FileNotFoundError, match="missing"):
        cellpipes.open(tmp_path / "missing")


def test_truncated_before_opening(tmp_path):
    for path in (write_hdf5(tmp_path / "x", VALUES), zipped(write_zarr(tmp_path / "z", VALUES))):
        os.truncate(path, path.stat().st_size - 100)
        with pytest.raises((OSError, ValueError), match=f"{path}.*truncated"):
            cellpipes.open(path)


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
        cellpipes.open(path).fetch(np.arange(8))


@pytest.mark.parametrize(
    "layout", ["v2-blosc", "v2-none", "v3-zstd", "v3-gzip", "v3-checksums", "v3-sharded-blosc"]
)
@pytest.mark.parametrize("kept", [0, -3])
def test_cut_zarr_chunk(tmp_path, layout, kept):
    path = write_zarr(tmp_path / "x", VALUES, "dense", **ZARR[layout])
    chunk = path / ("X/0.0" if "v2" in layout else "X/c/0/0")
    chunk.write_bytes(chunk.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{path}:X is corrupt"):
        cellpipes.open(path).fetch(ROWS)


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
    cells = cellpipes.open(path)
    cells.fetch(ROWS[:15])
    if released:
        close_files(cells)
        assert open_under(tmp_path) == []
    CHANGES[change](victim)
    with raises_changed(f"{victim} has changed.*{change}"):
        cells.fetch(ROWS[:15])
    if victim == path:
        with raises_changed():
            _ = cells.obs


def test_zarr_written_again(tmp_path):
    cells = cellpipes.open(write_zarr(tmp_path / "x", VALUES, "dense", config={}), missing_chunks="fill")
    zarr.open_array(tmp_path / "x/X")[21:28] = 1
    with raises_changed("was added"):
        cells.fetch(ROWS[21:22])
    write_zarr(tmp_path / "x", VALUES, "dense")
    with raises_changed():
        cells.fetch(ROWS[21:22])


DAMAGE = """
import pathlib, sys
import numpy as np
import cellpipes
from tests.formats.files import *
folder, rng = pathlib.Path(sys.argv[1]), np.random.default_rng(0)
values = counts((200, 90))
options = {"chunks": (150,)}
stores = [write_hdf5(folder / name, values, **HDF5[name] | options) for name in HDF5 if name != "bzip2"]
stores += [write_zarr(folder / name, values, **ZARR[name], chunks=(3000,)) for name in ZARR]
stores.append(zipped(stores[-1]))
refused = 0
for store in stores:
    files = [store] if store.is_file() else sorted(file for file in store.rglob("*") if file.is_file())
    files = [file for file in files if not {"obs", "var"} & set(file.relative_to(folder).parts)]
    for _ in range(40):
        file = files[rng.integers(len(files))]
        original = file.read_bytes()
        damaged = np.frombuffer(original, "u1").copy()
        reach = rng.choice([min(32, len(damaged)), len(damaged)])
        damaged[rng.integers(0, reach, 3)] = rng.integers(0, 256, 3)
        file.write_bytes(damaged)
        try:
            cells = cellpipes.open(store)
            cells.fetch(rng.permutation(len(cells)))
        except Exception as error:
            assert not isinstance(error, MemoryError)
            refused += 1
        file.write_bytes(original)
print(refused)
"""


@pytest.mark.slow
def test_random_damage_neither_crashes_nor_hangs(python, tmp_path):
    assert int(python.output("-c", DAMAGE, tmp_path)) > 200
