"""Files that third parties wrote, against what anndata and scipy read from them."""

from contextlib import ExitStack

import anndata as ad
import h5py
import numpy as np
import scipy.io
import scipy.sparse as sp
import zarr

import cellpipes
from tests.formats.files import (
    assert_reads,
    read_dense,
)


def root_of(path, stack):
    if path.suffix != ".zip":
        return stack.enter_context(h5py.File(path))
    store = stack.enter_context(zarr.storage.ZipStore(path, mode="r"))
    return zarr.open_group(store, mode="r", use_consolidated=False)


def test_every_matrix(shared_data):
    checked = 0
    for path in [*shared_data.glob("*.h5[am][du]"), *shared_data.glob("*.zip")]:
        with ExitStack() as stack:
            root = root_of(path, stack)
            groups = {name: root["mod"][name] for name in root["mod"]} if "mod" in root else {"X": root}
            for name, group in groups.items():
                if "X" not in group or (stored := ad.io.read_elem(group["X"])) is None:
                    continue
                expected = sp.csr_array(stored)
                rows = np.random.default_rng(0).integers(0, expected.shape[0], 40)
                # A dict takes one modality, with its cells in their stored order.
                got = read_dense(cellpipes.open({name: path}), rows)
                np.testing.assert_array_equal(got, expected[rows].toarray())
                checked += 1
    assert checked > 10


def test_mtx(shared_data):
    path = shared_data / "tenx_v3_mtx/matrix.mtx.gz"
    assert_reads(cellpipes.open(path), scipy.io.mmread(path).toarray().T)
