"""Passes on two ranks and on two Dask workers, against one of them alone. Each has one core."""

import contextvars
import os
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, in_fresh_process, keep_freed_memory
from benchmarks.results import Row
from benchmarks.study import Study, median_seconds
from benchmarks.work import Work

_FILE = "tenfold.h5ad"
_MOST_REPEATS = 3

Call = Callable[[cellpipes.Cells], object]


def _statistics(cells: cellpipes.Cells) -> object:
    return cells.batch().statistics("X")


def _highly_variable(cells: cellpipes.Cells) -> object:
    return cells.highly_variable("X", len(cells.var["X"]) // 18)


_CALLS: dict[str, Call] = {"`statistics`": _statistics, "`highly_variable`": _highly_variable}


def run(data: Datasets) -> list[Row]:
    data.prepare(Work(_FILE))
    path, repeats = data.path(_FILE), min(data.scale.max_repeats, _MOST_REPEATS)
    cores = (sorted(os.sched_getaffinity(0)) * 2)[:2]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        as_rank = partial(_as_rank, path, repeats, cores, probe.getsockname()[1])
    with Remote(lambda: partial(as_rank, 1)) as second:
        second.start("__call__")
        seconds = in_fresh_process(partial(as_rank, 0))
    with tempfile.TemporaryDirectory() as folder:
        seconds |= in_fresh_process(partial(_on_dask, path, repeats, cores, folder))
    return [Row(label, speed=10 * data.scale.cells / each) for label, each in seconds.items()]


def _keep_to(core: int) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})


def _half(cells: cellpipes.Cells, which: int) -> cellpipes.Cells:
    return cells.subset(slice(which * len(cells) // 2, (which + 1) * len(cells) // 2))


def _outside(call: Call, cells: cellpipes.Cells) -> None:
    """Make the call in a new context, which is outside any `parallel` block."""
    contextvars.Context().run(call, cells)


def _as_rank(path: Path, repeats: int, cores: list[int], port: int, rank: int) -> dict[str, float]:
    _keep_to(cores[rank])
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    cells, actions = cellpipes.open(path), {}
    half = _half(cells, rank)
    for label, call in _CALLS.items():
        # Meanwhile the second rank waits at the start of the next call.
        actions[f"{label}, one rank alone"] = partial(_outside, call, cells) if rank == 0 else lambda: None
        actions[f"{label}, 2 ranks"] = partial(call, cells)
    actions["`statistics`, each rank on its own half"] = lambda: (_outside(_statistics, half), dist.barrier())
    with cellpipes.parallel():
        return median_seconds(actions, repeats)


def _on_dask(path: Path, repeats: int, cores: list[int], folder: str) -> dict[str, float]:
    import distributed

    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        local_directory=folder,
    )
    with cluster, distributed.Client(cluster) as client, cellpipes.parallel(client):
        cells, actions, workers = cellpipes.open(path), {}, list(client.nthreads())
        for worker, core in zip(workers, cores, strict=True):
            client.run(_keep_to, core, workers=[worker])

        def alone(call: Call, *shares: cellpipes.Cells) -> None:
            pairs = zip(shares, workers, strict=False)
            client.gather([client.submit(call, own, workers=[worker], pure=False) for own, worker in pairs])

        for label, call in _CALLS.items():
            actions[f"{label}, one Dask worker alone"] = partial(alone, call, cells)
            actions[f"{label}, 2 Dask workers"] = partial(call, cells)
        halves = _half(cells, 0), _half(cells, 1)
        actions["`statistics`, each Dask worker on its own half"] = partial(alone, _statistics, *halves)
        return median_seconds(actions, repeats)


STUDY = Study(
    "parallel",
    "Passes on two ranks or workers",
    "The speed is the median of 3 calls, made in turn after a round to warm up, on a plain h5ad of 200,000 "
    "cells in the page cache. Each rank or worker is bound to one core. All run on one machine and talk over "
    "loopback, and Dask's client and scheduler share the workers' cores. A rank or worker that is alone "
    "makes the whole call outside the `parallel` block, which is entered once. Two halves that are not "
    "merged show what the machine allows.",
    run,
    lambda data: data.path(_FILE),
)
