import warnings

import mudata
import numpy as np
import pytest

import cellpipes._statistics.passes
from tests.formats.servers import web  # noqa: F401
from tests.statistics.samples import counts


@pytest.fixture(autouse=True)
def _many_batches(monkeypatch):
    """Make a pass over the small samples take several batches, as one over a real file does."""
    monkeypatch.setattr(cellpipes._statistics.passes, "_BATCH_BYTES", 100_000)


@pytest.fixture
def data():
    return counts()


@pytest.fixture
def parts():
    """Two files with the same barcodes, of which each has genes that the other lacks."""
    return [counts(150, seed=1)[:, :350].copy(), counts(120, seed=2)[:, np.r_[399:59:-1, 0:3]].copy()]


@pytest.fixture
def paired(data):
    """Every cell has protein, and the first 40 have no RNA."""
    protein = counts(240, 12, seed=3)
    protein.var_names = [f"p{i}" for i in range(12)]
    del protein.obs["donor"], protein.obs["day"]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return mudata.MuData({"protein": protein, "rna": data[40:].copy()})
