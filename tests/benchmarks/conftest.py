import sys
import warnings

import pytest

from benchmarks.datasets import Datasets
from benchmarks.generate import generate
from benchmarks.scale import Scale

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="session")
def tiny():
    sizes = {"genes": 200, "genes_per_cell": 20, "peaks": 300, "peaks_per_cell": 30, "narrow_genes": 50}
    return Scale("tiny", 1000, **sizes, collection_files=3, objects=8, sample_seconds=0.01, max_repeats=2)


@pytest.fixture(scope="session")
def datasets(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("benchmarks")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        generate(folder, tiny)
    return Datasets(folder)
