"""The time to open a long list of CSC files in the layout of scBaseCount."""

import os
import time
from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.results import Row
from benchmarks.scale import Scale
from benchmarks.study import Study, median_seconds
from cellpipes import simulate

# Each list is of hard links to this many files, which differ in size, so that it takes little disk.
_DISTINCT = 10
_COMPRESSIONS = {"plain": None, "gzip": "gzip"}


def run(data: Datasets) -> list[Row]:
    rows = []
    for form, folder in generate(data).items():
        paths = sorted(folder.iterdir())
        # h5py's time is in proportion to the files, so it gets a twentieth of them.
        actions = {
            f"cellpipes, {form} files": partial(cellpipes.open, paths),
            f"h5py, {form} files": partial(_open_with_h5py, paths[: len(paths) // 20]),
        }
        seconds = median_seconds(actions, min(data.scale.max_repeats, 3), time.process_time)
        rows += [Row(label, seconds=s * (20 if "h5py" in label else 1)) for label, s in seconds.items()]
    return rows


def _open_with_h5py(paths: list[Path]) -> None:
    """Do the least that stacking needs: count the cells, and compare the genes."""
    first = None
    for path in paths:
        with h5py.File(path) as file:
            _, names = file["X"].attrs["shape"], file["var"][file["var"].attrs["_index"]]
            names = (names["values"] if isinstance(names, h5py.Group) else names)[:]
        first = names if first is None else first
        assert np.array_equal(names, first)


def generate(data: Datasets) -> dict[str, Path]:
    return {
        form: data.once(f"files-{form}", partial(_write, data.scale, compression))
        for form, compression in _COMPRESSIONS.items()
    }


def _write(scale: Scale, compression: str | None, folder: Path) -> None:
    folder.mkdir()
    paths = [folder / f"SRX{number:04}.h5ad" for number in range(scale.files)]
    sizes = np.linspace(0.5, 1.5, _DISTINCT) * scale.cells / 100
    rna = simulate.multiome(
        int(sizes[-1]), n_genes=scale.genes, genes_per_cell=scale.genes_per_cell, n_peaks=2, peaks_per_cell=1
    )["rna"]
    ids = [f"ENSG{number:011d}" for number in range(rna.n_vars)]
    var = pd.DataFrame({"gene_symbols": rna.var_names.to_numpy()}, index=ids)
    for path, size in zip(paths[:_DISTINCT], sizes.astype(int), strict=True):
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
    for number in range(_DISTINCT, len(paths)):
        os.link(paths[number % _DISTINCT], paths[number])


STUDY = Study(
    "many-files",
    "Opening 1,000 h5ad files",
    "The figure is the median CPU time of 3 repeats, for files in the layout of scBaseCount. h5py reads only "
    "the shapes and gene names, and its time is scaled up from 50 files.",
    run,
    generate,
)
