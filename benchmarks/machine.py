"""The hardware and versions that a run's figures belong to."""

import os
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch

_PACKAGES = ["cellpipes", "torch", "torchdata", "numpy", "scipy", "anndata", "h5py", "zarr"]
_PEERS = ["annbatch", "zarrs", "cell-load", "cellstream", "scDataset", "scvi-tools"]


def describe() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES + _PEERS:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    cores = f"{len(os.sched_getaffinity(0))} cores of {next(names, platform.machine())}"
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory"
    vectors = torch.backends.cpu.get_cpu_capability()  # numpy's speed depends on it several times over.
    return f"{cores} with {vectors}, {memory}, {platform.system()}; {', '.join(versions)}"
