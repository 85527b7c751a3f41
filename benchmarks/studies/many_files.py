"""Long lists of CSC files in the layout of scBaseCount: opening them, and an epoch over them."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, in_fresh_process, memory_in_use
from benchmarks.scale import FULL, Scale
from benchmarks.studies.timing import median_seconds
from cellpipes import simulate

# Each list is of hard links to this many files, which differ in size, so that it takes little disk.
_DISTINCT = 10
# The libraries' time is in proportion to the files, so they get only this many.
_FOR_LIBRARIES = 50
_BATCH_SIZE = 256
COMPRESSIONS = {"plain": None, "gzip": "gzip"}


def opening(data: Datasets, scale: Scale) -> dict[str, float]:
    """The CPU seconds for 1,000 files."""
    figures = {}
    for form, compression in COMPRESSIONS.items():
        with _files(data, scale, compression, 1000 if scale == FULL else 50) as paths:
            some = paths[: _FOR_LIBRARIES if scale == FULL else 5]
            ways = {
                "cellpipes": (cellpipes.open, paths),
                "cellpipes_obs": (partial(cellpipes.open, obs="cell_type"), paths),
                "h5py": (_open_with_h5py, some),
                "anndata": (_open_with_anndata, some),
            }
            actions = {name: partial(*way) for name, way in ways.items()}
            for name, seconds in median_seconds(
                actions, min(scale.max_repeats, 3), time.process_time
            ).items():
                figures[f"{form}_{name}"] = seconds * 1000 / len(ways[name][1])
    return figures


def streaming(data: Datasets, scale: Scale) -> dict[str, float]:
    """Cells a second and the most bytes in use, for a shuffled epoch over a short and a long list."""
    # Even the short one fills both windows, of 128 files each.
    lengths = {"short": 400, "long": 1200} if scale == FULL else {"short": 40, "long": 120}
    figures = {}
    with _files(data, scale, "gzip", lengths["long"]) as paths:
        in_fresh_process(partial(_speed, _epoch, paths[:40]))  # It may have to compile.
        figures["scipy_speed"] = in_fresh_process(partial(_speed, _scipy_epoch, paths[:_FOR_LIBRARIES]))
        for name, length in lengths.items():
            figures[f"{name}_files"] = length
            figures[f"{name}_speed"] = in_fresh_process(partial(_speed, _epoch, paths[:length]))
            figures[f"{name}_bytes"] = _peak_bytes(partial(_epoch, paths[:length]))
    return figures


def _open_with_h5py(paths: list[Path]) -> None:
    """Do the least that stacking needs: count the cells, and compare the genes."""
    first = None
    for path in paths:
        with h5py.File(path) as file:
            _, names = file["X"].attrs["shape"], file["var"][file["var"].attrs["_index"]]
            names = (names["values"] if isinstance(names, h5py.Group) else names)[:]
        first = names if first is None else first
        assert np.array_equal(names, first)


def _open_with_anndata(paths: list[Path]) -> None:
    for path in paths:
        anndata.read_h5ad(path, backed="r").file.close()


def _epoch(paths: list[Path]) -> int:
    with cellpipes.open(paths).shuffle(seed=0).batch(_BATCH_SIZE).loader() as loader:
        return sum(len(batch["index"]) for batch in loader)


def _scipy_epoch(paths: list[Path]) -> int:
    """Convert and shuffle one file at a time, which mixes none with another."""
    random, n_cells = np.random.default_rng(0), 0
    for path in paths:
        with h5py.File(path) as file:
            matrix = anndata.io.read_elem(file["X"]).tocsr()
        order = random.permutation(matrix.shape[0])
        for start in range(0, len(order), _BATCH_SIZE):
            n_cells += matrix[order[start : start + _BATCH_SIZE]].shape[0]
    return n_cells


def _speed(epoch: Callable[[list[Path]], int], paths: list[Path]) -> float:
    began = time.perf_counter()
    return epoch(paths) / (time.perf_counter() - began)


def _peak_bytes(run: Callable[[], object]) -> int:
    before, seen = memory_in_use(), []
    with Remote(lambda: run) as remote:
        remote.call("__call__", meanwhile=lambda: seen.append(memory_in_use()))
        return max([*seen, memory_in_use()]) - before


@contextmanager
def _files(data: Datasets, scale: Scale, compression: str | None, count: int) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory(dir=data.folder) as folder:
        paths = [Path(folder, f"SRX{number}.h5ad") for number in range(count)]
        in_fresh_process(partial(_write, paths[:_DISTINCT], scale, compression))
        for number in range(_DISTINCT, count):
            os.link(paths[number % _DISTINCT], paths[number])
        yield paths


def _write(paths: list[Path], scale: Scale, compression: str | None) -> None:
    sizes = np.linspace(0.5, 1.5, len(paths)) * scale.cells / 100
    rna = simulate.multiome(
        int(sizes[-1]), n_genes=scale.genes, genes_per_cell=scale.genes_per_cell, n_peaks=2, peaks_per_cell=1
    )["rna"]
    ids = [f"ENSG{number:011d}" for number in range(rna.n_vars)]
    var = pd.DataFrame({"gene_symbols": rna.var_names.to_numpy()}, index=ids)
    for path, size in zip(paths, sizes.astype(int), strict=True):
        matrix = rna.X[:size]
        counts = {"gene_count": np.diff(matrix.indptr), "umi_count": np.ravel(matrix.sum(axis=1))}
        kinds = ("Unique", "UniqueAndMult-EM", "UniqueAndMult-Uniform")
        obs = pd.DataFrame(
            {f"{name}_{kind}": values for kind in kinds for name, values in counts.items()},
            index=rna.obs_names[:size],
        )
        obs["cell_type"] = obs["cell_ontology_term_id"] = [f"type {i % 10}" for i in range(size)]
        obs["SRX_accession"], obs["tissue"] = path.stem, "blood"
        anndata.AnnData(matrix.tocsc(), obs, var).write_h5ad(path, compression=compression)
