"""Many scattered rows of a plain file, which the system copies from a map of it."""

import os

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse

import cellpipes

# More than one system call takes.
ROWS = np.random.default_rng(0).permutation(3000)[:2500]


@pytest.fixture
def counts():
    return np.random.default_rng(0).poisson(0.5, (3000, 40)).astype(np.float32)


@pytest.mark.parametrize("layout", [scipy.sparse.csr_matrix, np.asarray])
def test_a_file_that_shrinks_between_reads_raises_and_does_not_kill(tmp_path, counts, layout):
    anndata.AnnData(layout(counts)).write_h5ad(tmp_path / "cells.h5ad")
    cells = cellpipes.open(tmp_path / "cells.h5ad")
    found = cells.fetch(ROWS)["X"]
    np.testing.assert_array_equal(found if layout is np.asarray else found.to_dense(), counts[ROWS])
    os.truncate(tmp_path / "cells.h5ad", 50_000)
    with pytest.raises(OSError, match="truncated"):
        cells.fetch(ROWS)


def test_rows_that_were_never_written_hold_the_fill_value(tmp_path, counts):
    anndata.AnnData(counts).write_h5ad(tmp_path / "cells.h5ad")
    with h5py.File(tmp_path / "cells.h5ad", "r+") as file:
        attributes = dict(file.pop("X").attrs)
        matrix = file.create_dataset("X", counts.shape, np.float32, chunks=(100, 40), fillvalue=7)
        matrix.attrs.update(attributes)
        matrix[:2900] = counts[:2900]
        expected = matrix[:]
    cells = cellpipes.open(tmp_path / "cells.h5ad", missing_chunks="fill")
    np.testing.assert_array_equal(cells.fetch(ROWS)["X"], expected[ROWS])
