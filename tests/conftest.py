# ruff: noqa: E402
import gc
import os
import random
from collections import defaultdict
from pathlib import Path

# Idle OpenMP and OpenBLAS threads sleep, and do not spin on cores that other tests need. Both libraries read
# these as they load.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # The shortest: 2**4 cycles.
gc.disable()  # Until the test modules are imported, which is then a third faster.

import pytest
import torch

import cellpipes._mudata  # noqa: F401  # Lets tests import mudata beside the newest anndata.
from tests.forkserver import ForkServer

if not torch.cuda.device_count():  # Unlike `is_available`, this does not start CUDA before tests fork.
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and then runs kernels on CPU tensors.


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public files that others wrote."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test files are not in ../shared/data")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _faster_python_startup():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def python():
    """Runs `-c CODE` or `-m MODULE` in a process of its own, without the wait for imports."""
    server = ForkServer()
    yield server
    server.close()


def pytest_addoption(parser):
    parser.addoption("--sample-sweeps", action="store_true", help="run a fixed fifth of each sweep's cases")


@pytest.hookimpl(trylast=True)  # So that the sample is of what `-m` and `-k` have left.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sample-sweeps"):
        return
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("cuda"):
            sweeps[item.function].append(item)
    left_out = set()
    for cases in sweeps.values():
        left_out.update(random.Random(0).sample(cases, len(cases) * 4 // 5))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # Each full collection would spend half a second on what the imports made.
    gc.enable()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
