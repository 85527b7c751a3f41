import numpy as np
import pytest

import cellpipes
from cellpipes._compile import fused
from cellpipes._engine import engine


@pytest.mark.parametrize("few_batches_fit", [False, True])
@pytest.mark.parametrize("slice_bytes", [1, 700, 3000])
def test_a_large_batch_is_read_in_slices_and_split_over_threads(
    adata, tmp_path, monkeypatch, slice_bytes, few_batches_fit
):
    monkeypatch.setattr(fused, "_SLICE_BYTES", slice_bytes)
    if few_batches_fit:
        monkeypatch.setattr(engine, "_PREFETCH_BYTES", 1)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    with (
        cellpipes.open(tmp_path / "cells.h5ad")
        .shuffle(seed=0)
        .batch(257)
        .densify()
        .loader(threads=3) as loader
    ):
        batches = list(loader)
    assert [len(batch["X"]) for batch in batches] == [257, 257, 86]
    for batch in batches:
        np.testing.assert_array_equal(batch["X"], adata.X[batch["index"].numpy()].toarray())
