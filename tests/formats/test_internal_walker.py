"""The walker gives what h5py does, in each version of the HDF5 format and for files that others wrote."""

import h5py
import hdf5plugin
import numpy as np
import pytest

from cellpipes._formats.containers.hdf5.file import HDF5Container
from cellpipes._formats.containers.hdf5.walked import WalkedArray, WalkedGroup, WalkedNode
from cellpipes._formats.contract import OpenOptions
from cellpipes._io.local import LocalFile


def compare(node, reference, container):
    """Return the number of arrays, at and below `node`, that were read without h5py."""
    if not isinstance(node, WalkedNode):
        return 0
    assert sorted(node.attrs) == sorted(reference.attrs)
    for name, value in reference.attrs.items():
        if not isinstance(value, h5py.Reference | h5py.Empty):
            assert type(node.attrs[name]) is type(value)
            np.testing.assert_array_equal(node.attrs[name], value, strict=True)
    if isinstance(node, WalkedGroup):
        assert list(node) == list(reference)
        return sum(compare(node[name], reference[name], container) for name in node)
    assert isinstance(node, WalkedArray)
    assert (node.shape, node.dtype, node.chunks) == (reference.shape, reference.dtype, reference.chunks)
    if node.dtype.kind in "iuf":
        array = container.open_array(node, node.name)
        np.testing.assert_array_equal(array.read_slice(0, len(reference)), reference[:], strict=True)
    for rows in (slice(len(reference) // 3, len(reference) // 2 + 1), slice(None)):
        if (values := node.read(rows)) is not None:
            np.testing.assert_array_equal(values, reference[rows], strict=True)
    return values is not None


def walk(path):
    container = HDF5Container.of(LocalFile(str(path)), OpenOptions(is_in_long_list=True))
    with container.root() as root, h5py.File(path, locking=False) as reference:
        # In an old h5py, only the root group keeps the order of creation, and the file does not.
        return compare(root, reference["/"], container)


@pytest.mark.parametrize(
    "options",
    [
        {"userblock_size": 1024},
        {"libver": ("v108", "v108"), "track_order": True},
        {"libver": "latest", "userblock_size": 512},
        {"libver": "latest", "fs_strategy": "page"},
    ],
    ids=str,
)
def test_each_version_of_the_format(tmp_path, options):
    filters = [{}, {"compression": "lzf", "fletcher32": True}, {"compression": "gzip", "shuffle": True}]
    filters += [hdf5plugin.Zstd(), {"chunks": (40,)}, {"chunks": (3,), "maxshape": (None,)}]
    numbers = np.arange(40)
    vectors = [numbers, numbers / 2, numbers > 3, numbers.astype("S")]
    with h5py.File(tmp_path / "x", "w", **options) as file:
        for number, each in enumerate(filters):
            for values in vectors:
                file.create_dataset(f"é{9 - number}/{values.dtype}", data=values, **each)
        file["text"] = [f"célula {i}" for i in numbers]
        file.create_dataset("matrix", data=numbers.reshape(5, 8), chunks=(2, 3), maxshape=(None, 20))
        file.attrs.update({"a": "é", "b": ["x", "y"], "c": True, "d": np.bytes_("ab"), "e": [1, 2]})
        file.attrs["none"] = h5py.Empty("f")
        # So many links fill several rows of a heap, and need a tree of two levels.
        for number in range(300):
            file[f"many/column {number * 7 % 300}"] = [number]
        for number in range(0, 300, 3):
            del file[f"many/column {number}"]
        file["many/new"], file["many/soft"] = [7], h5py.SoftLink("/text")
    assert walk(tmp_path / "x") == len(filters) * len(vectors) + 1 + 201


@pytest.mark.slow
def test_every_node_of_the_public_files(shared_data):
    assert sum(map(walk, filter(h5py.is_hdf5, shared_data.glob("*.*")))) > 100
