"""Run an object in a process of its own, and tell what processes use and run on. Linux only."""

import ctypes
import multiprocessing
import os
import platform
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import psutil
import torch

_PATIENCE_SECONDS = 1800
# M_TRIM_THRESHOLD (never trim), M_TOP_PAD and M_MMAP_THRESHOLD.
_MALLOC_OPTIONS = {-1: -1, -2: 268_435_456, -3: 1_000_000_000}
_PACKAGES = ["cellpipes", "torch", "torchdata", "numpy", "scipy", "anndata", "h5py", "zarr"]
_PEERS = [
    "annbatch",
    "zarrs",
    "cell-load",
    "cellstream",
    "scDataset",
    "scvi-tools",
    "scanpy",
    "pyarrow",
    "snapatac2",
]
_ROOT = psutil.Process()  # forks inherit it


class RemoteError(Exception):
    """The other process raised, died or hung."""


class Remote:
    """The result of ``make()``, living in another process, which is by default a fork of this one.

    A fork starts with the imports and any data in memory, and with nothing that another loader left behind.
    """

    def __init__(self, make: Callable[[], Any], start_method: str = "fork") -> None:
        context = multiprocessing.get_context(start_method)
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(make, theirs, self._connection))
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        family = self._family()
        with suppress(OSError):
            self._connection.send(None)
        self._process.join(5)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join()
        self._connection.close()

    def start(self, method: str, *args: Any) -> None:
        """Have it call a method, and do not wait for the answer."""
        self._connection.send((method, args))

    def call(self, method: str, *args: Any, meanwhile: Callable[[], None] | None = None) -> Any:
        self.start(method, *args)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._connection.poll(0.02 if meanwhile else 1):
            if not self._process.is_alive() or time.monotonic() > deadline:
                raise RemoteError(f"no answer to {method} (exit code {self._process.exitcode})")
            if meanwhile:
                meanwhile()
        try:
            succeeded, value = self._connection.recv()
        except EOFError:
            raise RemoteError(f"the process died in {method}") from None
        if not succeeded:
            raise RemoteError(value)
        return value

    def settle(self) -> None:
        """Wait until its workers stop prefetching, so that they take no time from whoever runs next."""
        family = self._family()
        deadline = time.monotonic() + 10
        idle_looks = 0
        while idle_looks < 3 and time.monotonic() < deadline:
            idle_looks = 0 if any(map(_is_busy, family)) else idle_looks + 1
            time.sleep(0.005)

    def _family(self) -> list[psutil.Process]:
        try:
            process = psutil.Process(self._process.pid)
            return [process, *process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []


def in_fresh_process(function: Callable[[], Any]) -> Any:
    with Remote(lambda: function) as remote:
        return remote.call("__call__")


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory in this process and its forks, as its MALLOC_* variables would.

    Page faults are slow on virtual machines, which slows a loader that allocates each batch by up to half.
    """
    for option, value in _MALLOC_OPTIONS.items():
        if not ctypes.CDLL(None).mallopt(option, value):
            raise OSError(f"This C library refuses the value {value} for mallopt's option {option}.")


def silence_advice() -> None:
    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)|This DataLoader will")


def peak_memory(start: Callable[[], Remote], method: str, *args: Any) -> int:
    """Return the most bytes that a new process and its children add while it runs this method."""
    before, seen = _memory_in_use(), []
    with start() as remote:
        remote.call(method, *args, meanwhile=lambda: seen.append(_memory_in_use()))
        remote.settle()
        return max([*seen, _memory_in_use()]) - before


def _memory_in_use() -> int:
    """Bytes of private and shared memory over all the benchmark's processes, each page counted once.

    The page cache is left out. Reading this stalls the processes, so nothing is timed meanwhile.
    """
    total = 0
    for process in (_ROOT, *_ROOT.children(recursive=True)):
        with suppress(FileNotFoundError, ProcessLookupError):
            sizes = proc_sizes(f"{process.pid}/smaps_rollup")
            total += sizes.get("Pss_Anon", 0) + sizes.get("Pss_Shmem", 0)
    return total


def proc_sizes(name: str) -> dict[str, int]:
    """The sizes, in bytes, that a file under /proc lists."""
    lines = (line.split() for line in Path("/proc", name).read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[-1] == "kB"}


def _is_busy(process: psutil.Process) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        threads = Path(f"/proc/{process.pid}/task").iterdir()
        return any((thread / "stat").read_text().rpartition(") ")[2][0] in "RD" for thread in threads)
    return False


def _serve(make: Callable[[], Any], connection: Connection, parents_end: Connection) -> None:
    parents_end.close()
    target = None
    while (request := connection.recv()) is not None:
        method, args = request
        try:
            target = make() if target is None else target
            connection.send((True, getattr(target, method)(*args)))
        except Exception:
            connection.send((False, traceback.format_exc()))
    if hasattr(target, "close"):
        target.close()


def describe_machine() -> str:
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
