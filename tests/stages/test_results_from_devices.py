"""`to_anndata` of batches that are made on a device."""

import numpy as np

import cellpipes
from tests.api.test_write import counts


def test_a_cache_on_a_device_with_an_assigned_matrix(packed_device):
    source, rows = counts(12), [9, 2, 4, 11, 0]
    z = np.arange(10, dtype=np.float32).reshape(5, 2) - 3.5
    cells = cellpipes.open(source).subset(rows).cache(device=packed_device).assign(z=z)
    pipe = cells.shuffle().batch(2).select("X", ["e", "a", "c"]).log1p("X")
    found = pipe.map(lambda batch: {**batch, "z": -batch["z"]}).to_anndata()
    assert np.allclose(found.X.toarray(), np.log1p(source[rows, ["e", "a", "c"]].X.toarray()))
    assert np.array_equal(found.obsm["z"], -z)
