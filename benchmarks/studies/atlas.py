"""The memory that each cell of an atlas costs, with the metadata of a real one and next to no counts."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import in_fresh_process, proc_sizes
from benchmarks.results import Row
from benchmarks.study import Study, seconds_of

# The number of labels in each categorical column.
_CATEGORICAL = {"sample": 1344, "drug": 380, "cell_line": 50, "plate": 14, "phase": 3}
_COLUMNS = [*_CATEGORICAL, "tissue", "n_genes", "total_counts", "pct_counts_mt", "is_primary"]
_GENES = 100
_WRITTEN_AT_ONCE = 1 << 20
# Enough cells to load every kernel that the atlas needs.
_FEW_CELLS = 40_000


def run(data: Datasets) -> list[Row]:
    small, large = _generate(data)
    uses = {
        "Shuffled": partial(_start_training, file="rna.h5ad", obs=_COLUMNS),
        "Paired with a modality in another order": partial(_start_training, file="both.h5mu", obs=[]),
    }

    def measure(label: str) -> Row:
        uses[label](small)  # Loads the libraries and kernels, whose memory does not grow with the cells.
        before = proc_sizes("self/status")["VmRSS"]
        seconds = seconds_of(partial(uses[label], large))
        peak = proc_sizes("self/status")["VmHWM"] - before
        return Row(label, seconds=seconds, bytes_per_cell=peak / data.scale.atlas_cells)

    in_fresh_process(lambda: [use(small) for use in uses.values()])  # Compiling has a peak of its own.
    return [in_fresh_process(partial(measure, label)) for label in uses]


def _start_training(folder: Path, file: str, obs: list[str]) -> None:
    """Open, take the first batch and a checkpoint, and read the obs of ten cells from all over the file."""
    cells = cellpipes.open(folder / file, obs=obs)
    with cells.shuffle(seed=0).batch(256).loader() as loader:
        next(iter(loader))
        loader.state_dict()
        shape = cells.subset([len(cells) * tenth // 10 for tenth in range(10)]).obs.shape
    if shape[0] != 10 or shape[1] < len(_COLUMNS):
        raise ValueError(f"The subset's obs has the shape {shape}.")


def _generate(data: Datasets) -> list[Path]:
    return [data.once(f"atlas-{n}", partial(_write, n)) for n in (_FEW_CELLS, data.scale.atlas_cells)]


def _write(n_cells: int, folder: Path) -> None:
    """Write rna.h5ad, atac.h5ad, and both.h5mu, which links to them.

    The ATAC cells are in another order, and a tenth of each modality's cells is not in the other.
    """
    folder.mkdir()
    random, own = np.random.default_rng(0), n_cells // 10
    _write_h5ad(folder / "rna.h5ad", np.arange(n_cells), _columns(n_cells, random))
    _write_h5ad(folder / "atac.h5ad", own + random.permutation(n_cells), {})
    with h5py.File(folder / "both.h5mu", "w") as file:
        _write_obs(file, np.arange(n_cells + own), {})
        for key in ("rna", "atac"):
            file[f"mod/{key}"] = h5py.ExternalLink(f"{key}.h5ad", "/")


def _barcodes(cells: NDArray) -> NDArray:
    """Return a distinct barcode of 29 characters for each number, as in "AAACCTGAGAAACCAT-1-sample0007"."""
    scrambled = cells.astype(np.uint32) * np.uint32(2654435761)  # An odd factor maps no two to one.
    bases = np.frombuffer(b"ACGT", "S1")[scrambled[:, None] >> np.arange(0, 32, 2, np.uint32) & 3]
    suffixes = np.array([f"-1-sample{sample:04}" for sample in range(10_000)], "S")
    return np.strings.add(bases.view("S16").ravel(), suffixes[cells // 10_000 % 10_000])


def _columns(n_cells: int, random: np.random.Generator) -> dict[str, object]:
    """Return the columns that anndata writes at once: all but `tissue`."""
    columns: dict[str, object] = {
        name: pd.Categorical.from_codes(random.integers(n, size=n_cells), [f"{name}_{i}" for i in range(n)])
        for name, n in _CATEGORICAL.items()
    }
    return columns | {
        "n_genes": random.integers(200, 9_000, n_cells),
        "total_counts": random.integers(500, 100_000, n_cells),
        "pct_counts_mt": 20 * random.random(n_cells),
        "is_primary": random.random(n_cells) < 0.7,
    }


def _write_h5ad(path: Path, cells: NDArray, columns: dict[str, object]) -> None:
    n = len(cells)
    matrix = csr_matrix((np.ones(n, np.float32), cells % _GENES, np.arange(n + 1)), (n, _GENES))
    with h5py.File(path, "w") as file:
        anndata.io.write_elem(file, "X", matrix)
        anndata.io.write_elem(file, "var", pd.DataFrame(index=[f"gene{i}" for i in range(_GENES)]))
        _write_obs(file, cells, columns)


def _write_obs(file: h5py.File, cells: NDArray, columns: dict[str, object]) -> None:
    obs = file.create_group("obs")
    obs.attrs.update({"_index": "_index", "encoding-type": "dataframe", "encoding-version": "0.2.0"})
    obs.attrs["column-order"] = _COLUMNS if columns else []
    _write_strings(obs, "_index", cells, _barcodes)
    for name, values in columns.items():
        anndata.io.write_elem(obs, name, values)
    if columns:  # Plain strings, as writers other than `write_h5ad` leave them.
        tissues = np.array([f"tissue_{i}" for i in range(40)], "S")
        _write_strings(obs, "tissue", cells, lambda part: tissues[part % len(tissues)])


def _write_strings(obs: h5py.Group, name: str, cells: NDArray, spell: Callable[[NDArray], NDArray]) -> None:
    stored = obs.create_dataset(name, (len(cells),), h5py.string_dtype())
    stored.attrs.update({"encoding-type": "string-array", "encoding-version": "0.2.0"})
    for start in range(0, len(cells), _WRITTEN_AT_ONCE):
        part = slice(start, start + _WRITTEN_AT_ONCE)
        stored[part] = spell(cells[part]).astype(object)


STUDY = Study(
    "atlas",
    "The memory of an atlas of 10 million cells",
    "The h5ad has barcodes of 29 characters, one count a cell, and ten obs columns: five categorical, one of "
    "strings, three of numbers and one of bools. A fresh process opens it with all ten in `obs=`, takes the "
    "first batch and a checkpoint, and reads `.obs` of ten cells. The figure is the peak of resident memory, "
    "above what the process held after the same steps on 40,000 cells. Pairing takes these steps without "
    "`obs=`, on an h5mu in which a tenth of each modality's cells is not in the other.",
    run,
    _generate,
)
