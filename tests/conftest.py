import os
from pathlib import Path

import pytest
import torch

import cellpipes._mudata  # noqa: F401  # Lets tests import mudata beside the newest anndata.

if not torch.cuda.device_count():  # Unlike `is_available`, this does not start CUDA before tests fork.
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and then runs kernels on CPU tensors.


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public files that others wrote."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test files are not in ../shared/data")
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
