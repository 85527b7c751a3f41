"""The requests and time that a remote h5ad takes, at two sizes, from a loopback server that answers late."""

import asyncio
import multiprocessing
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import in_fresh_process
from benchmarks.results import Row
from benchmarks.scale import Scale
from benchmarks.study import Study, drain

_LATENCY_SECONDS = 0.03
# Each file's cells, as a multiple of the scale's.
_SIZES = {"small": 0.3, "large": 3}
# Values in a chunk, and cells that are appended at once, as in a file that was merged from small samples.
_CHUNK, _SAMPLE = 4096, 200


def run(data: Datasets) -> list[Row]:
    paths, rows = _generate(data), []
    with serving(data.folder) as (address, requests):
        for path in paths:
            size = f"{path.stat().st_size / 1e6:,.0f} MB"
            rows += in_fresh_process(partial(_load, f"{address}/{path.name}", size, paths[0], requests))
    return rows


@contextmanager
def serving(folder: Path) -> Iterator[tuple[str, "Synchronized[int]"]]:
    """Serve a folder late, as a web server and as any Google bucket. Yield its address and its count."""
    from tests.formats.servers import refusing_other_hosts

    processes = multiprocessing.get_context("fork")
    requests = processes.Value("q")
    with refusing_other_hosts(), socket.create_server(("127.0.0.1", 0)) as listener:
        server = processes.Process(target=_serve, args=(listener, folder, requests))
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", requests
        finally:
            server.kill()
            server.join()


def _serve(listener: socket.socket, folder: Path, requests: "Synchronized[int]") -> None:
    from aiohttp import web

    async def answer(request: web.Request) -> web.StreamResponse:
        requests.value += 1
        await asyncio.sleep(_LATENCY_SECONDS)
        if not request.path.startswith("/storage/"):
            return web.FileResponse(folder / request.path.rpartition("/")[2])
        if not request.path.rstrip("/").endswith("/o"):
            return web.Response(status=404)
        files = [] if request.query.get("prefix") else folder.iterdir()
        items = [{"name": each.name, "size": each.stat().st_size, "generation": "1"} for each in files]
        return web.json_response({"items": items})

    application = web.Application()
    application.router.add_get("/{path:.*}", answer)
    web.run_app(application, sock=listener, print=None, access_log=None)


def _load(url: str, size: str, local: Path, requests: "Synchronized[int]") -> list[Row]:
    # Neither imports nor the loading of kernels is timed.
    import aiohttp  # noqa: F401
    import fsspec.implementations.http  # noqa: F401

    next(iter(cellpipes.open(local, obs="label").shuffle(seed=0, block=32).batch(256)))
    began, requests.value = time.perf_counter(), 0

    def so_far(step: str) -> Row:
        return Row(f"{size}, {step}", seconds=time.perf_counter() - began, requests=requests.value)

    cells = cellpipes.open(url, obs="label")
    opened = so_far("to open")
    with cells.shuffle(seed=0).batch(256).loader() as loader:
        batches = iter(loader)
        next(batches)
        first = so_far("to the first batch")
        drain(batches)
        return [opened, first, so_far("to the epoch's end")]


def _generate(data: Datasets) -> list[Path]:
    return [
        data.once(f"appended-{name}.h5ad", partial(_write, int(times * data.scale.cells), data.scale))
        for name, times in _SIZES.items()
    ]


def _write(n_cells: int, scale: Scale, path: Path) -> None:
    """Write simulated counts by appending, which scatters the blocks of the chunk index over the file."""
    rng, per_cell = np.random.default_rng(0), scale.genes_per_cell
    genes = [np.sort(rng.choice(scale.genes, per_cell, replace=False)) for _ in range(_SAMPLE)]
    sample = {
        "indices": np.int32(np.concatenate(genes)),
        "data": np.float32(rng.poisson(1, _SAMPLE * per_cell) + 1),
    }
    obs = pd.DataFrame({"label": pd.Categorical(np.arange(n_cells) * 10 // n_cells)})
    var = pd.DataFrame(index=[f"gene{i}" for i in range(scale.genes)])
    anndata.AnnData(obs=obs.rename(index=str), var=var).write_h5ad(path)
    n_values = n_cells * per_cell
    with h5py.File(path, "r+") as file:
        matrix = file.create_group("X")
        matrix.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0"})
        matrix.attrs["shape"] = n_cells, scale.genes
        matrix["indptr"] = np.arange(n_cells + 1) * per_cell
        for name, values in sample.items():
            matrix.create_dataset(name, (n_values,), values.dtype, chunks=(_CHUNK,), maxshape=(None,))
        for first in range(0, n_values, _SAMPLE * per_cell):
            for name, values in sample.items():
                matrix[name][first : first + len(values)] = values[: n_values - first]


STUDY = Study(
    "remote",
    "A remote h5ad, at 30 ms a request",
    "Each figure is one timing from the start of `open`, with the default shuffle. A loopback server answers "
    "each request after 30 ms. The files were written by appending, in chunks of 4,096 values, which "
    "scatters their index.",
    run,
    _generate,
)
