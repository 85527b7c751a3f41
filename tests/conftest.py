# ruff: noqa: E402
import gc
import multiprocessing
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
from tests.formats.servers import loopback_only, s3_bucket  # noqa: F401

# From Python 3.14, workers are by default forked from a server. That imports a user's script once for
# them all, and here it imports what the tests' modules do.
multiprocessing.set_forkserver_preload(["cellpipes", "anndata", "pytest", "tests.preload"])

if not torch.cuda.device_count():  # Unlike `is_available`, this does not start CUDA before tests fork.
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and then runs kernels on CPU tensors.


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public files that others wrote."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test files are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def shared_samples():
    """The folder of public files that vendors' pipelines and portals wrote."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the public test files are not in ../shared/samples")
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


@pytest.fixture(scope="session")
def s3():
    """The one bucket of this process, since the environment can name only one endpoint.

    Do not import this fixture: pytest would start another for each place that has it.
    """
    with s3_bucket() as bucket:
        yield bucket


@pytest.fixture(autouse=True)
def _buckets_only_on_loopback(request):
    """Guard each test that has the bucket as a fixture, or that gets it by a parameter."""
    if "s3" in request.fixturenames or "s3" in request.node.name:
        request.getfixturevalue("loopback_only")


def pytest_make_parametrize_id(val, argname):
    """Keep bytes out of test names. gzip's hold the time, and parallel workers must collect equal names."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    """Leave a fixed fifth of each sweep's cases to the quick tests, and run the others with the slow ones."""
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep") and not any(map(item.get_closest_marker, ("cuda", "slow"))):
            sweeps[item.function].append(item)
    for cases in sweeps.values():
        for item in random.Random(0).sample(cases, len(cases) * 4 // 5):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would spend half a second on what the imports made.
    gc.set_threshold(200_000)  # As in `startup/sitecustomize.py`.
    gc.enable()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
