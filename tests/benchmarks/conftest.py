import sys
import warnings

import pytest

from benchmarks.datasets import Datasets
from benchmarks.scale import Scale
from benchmarks.studies import screens

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="session")
def tiny():
    sizes = {"genes": 200, "genes_per_cell": 20, "peaks": 300, "peaks_per_cell": 30, "narrow_genes": 50}
    return Scale("tiny", 1000, **sizes, objects=8, sample_seconds=0.01, max_repeats=2)


@pytest.fixture(scope="session")
def datasets(tmp_path_factory, tiny):
    """The datasets are written in this process, since it has threads and should not fork."""
    data = Datasets(tmp_path_factory.mktemp("benchmarks"), tiny)
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        patch.setattr("benchmarks.datasets.in_fresh_process", lambda write: write())
        for name in ("rna.gzip.h5ad", "narrow.h5ad", "tenfold.gzip.h5ad"):
            data.path(name)
        screens.generate(data)
    return data
