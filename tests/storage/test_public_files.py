"""Files that others wrote, against what anndata and scipy read from them."""

import anndata as ad
import numpy as np
import scipy.io
import scipy.sparse as sp

from cellpipes._storage import Location, open_container, read_mtx
from tests.storage.files import assert_reads, read_dense


def test_every_matrix(shared_data):
    checked = 0
    for path in [*shared_data.glob("*.h5[am][du]"), *shared_data.glob("*.zip")]:
        container = open_container(Location(path))
        with container.root() as root:
            for element in [f"mod/{name}/X" for name in root["mod"]] if "mod" in root else {"X"} & set(root):
                if (stored := ad.io.read_elem(root[element])) is None:
                    continue
                expected = sp.csr_array(stored)
                rows = np.random.default_rng(0).integers(0, expected.shape[0], 40)
                got = read_dense(container.matrix(element, root=root), rows)
                np.testing.assert_array_equal(got, expected[rows].toarray())
                checked += 1
    assert checked > 10


def test_mtx(shared_data):
    path = shared_data / "tenx_v3_mtx/matrix.mtx.gz"
    assert_reads(read_mtx(Location(path), transpose=True), scipy.io.mmread(path).toarray().T)
