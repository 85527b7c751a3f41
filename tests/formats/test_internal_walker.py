"""The reader of classic HDF5 structures gives what h5py does, for files that others wrote."""

import h5py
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


@pytest.mark.slow
def test_every_node_of_the_public_files(shared_data):
    n_arrays = 0
    for path in sorted(filter(h5py.is_hdf5, shared_data.glob("*.*"))):
        container = HDF5Container(LocalFile(str(path)), OpenOptions(is_in_long_list=True))
        with container.root() as root, h5py.File(path, locking=False) as reference:
            n_arrays += compare(root, reference, container)
    assert n_arrays > 100
