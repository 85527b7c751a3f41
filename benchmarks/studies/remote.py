"""The requests and time that a remote h5ad takes, at two sizes, from a loopback server that answers late."""

import asyncio
import multiprocessing
import socket
import time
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
from benchmarks.scale import Scale

LATENCY_SECONDS = 0.03
# As shares of the scale's cells. At full size the files take 96 MB and 960 MB.
SIZES = {"small": 0.3, "large": 3}
# Values in a chunk, and cells that are appended at once, as in a file that was merged from small samples.
_CHUNK, _SAMPLE = 4096, 200


def remote_h5ad(data: Datasets, scale: Scale) -> dict[str, float]:
    paths = {size: data.folder / f"appended-{size}.h5ad" for size in SIZES}
    for size, path in paths.items():
        if not path.exists():
            _write(path, int(SIZES[size] * scale.cells), scale)
    figures = {}
    processes = multiprocessing.get_context("fork")
    requests = processes.Value("q")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = processes.Process(target=_serve, args=(listener, data.folder, requests))
        server.start()
        try:
            for size, path in paths.items():
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/{path.name}"
                found = in_fresh_process(partial(_load, url, paths["small"], requests))
                figures |= {f"{size}_{key}": value for key, value in found.items()}
                figures[f"{size}_bytes"] = path.stat().st_size
        finally:
            server.kill()
            server.join()
    return figures


def _write(path: Path, n_cells: int, scale: Scale) -> None:
    """Write simulated counts by appending, which scatters the blocks of the chunk index over the file."""
    rng, per_cell, draft = np.random.default_rng(0), scale.genes_per_cell, path.with_suffix(".partial")
    genes = [np.sort(rng.choice(scale.genes, per_cell, replace=False)) for _ in range(_SAMPLE)]
    sample = {
        "indices": np.int32(np.concatenate(genes)),
        "data": np.float32(rng.poisson(1, _SAMPLE * per_cell) + 1),
    }
    obs = pd.DataFrame({"label": pd.Categorical(np.arange(n_cells) * 10 // n_cells)})
    var = pd.DataFrame(index=[f"gene{i}" for i in range(scale.genes)])
    anndata.AnnData(obs=obs.rename(index=str), var=var).write_h5ad(draft)
    with h5py.File(draft, "r+") as file:
        matrix = file.create_group("X")
        matrix.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0"})
        matrix.attrs["shape"] = n_cells, scale.genes
        matrix["indptr"] = np.arange(n_cells + 1) * per_cell
        for name, values in sample.items():
            matrix.create_dataset(
                name, (n_cells * per_cell,), values.dtype, chunks=(_CHUNK,), maxshape=(None,)
            )
        for first in range(0, n_cells * per_cell, _SAMPLE * per_cell):
            for name, values in sample.items():
                matrix[name][first : first + len(values)] = values[: n_cells * per_cell - first]
    draft.rename(path)


def _serve(listener: socket.socket, folder: Path, requests: "Synchronized[int]") -> None:
    from aiohttp import web

    async def answer(request: web.Request) -> web.FileResponse:
        requests.value += 1
        await asyncio.sleep(LATENCY_SECONDS)
        return web.FileResponse(folder / request.match_info["name"])

    application = web.Application()
    application.router.add_get("/{name}", answer)
    web.run_app(application, sock=listener, print=None, access_log=None)


def _load(url: str, local: Path, requests: "Synchronized[int]") -> dict[str, float]:
    """Count from the start of `open` to its end, to the first shuffled batch, and to the end of the epoch."""
    # Neither imports nor the loading of kernels is timed.
    import aiohttp  # noqa: F401
    import fsspec.implementations.http  # noqa: F401

    next(iter(cellpipes.open(local, obs="label").shuffle(seed=0, block=32).batch(256)))
    figures, began, requests.value = {}, time.perf_counter(), 0

    def note(step: str) -> None:
        figures.update({f"{step}_seconds": time.perf_counter() - began, f"{step}_requests": requests.value})

    cells = cellpipes.open(url, obs="label")
    note("open")
    with cells.shuffle(seed=0).batch(256).loader() as loader:
        for step, _ in enumerate(loader):
            if step == 0:
                note("first")
        note("epoch")
    return figures
