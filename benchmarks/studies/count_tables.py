"""Opening a dense table of counts, against `pandas.read_csv` and a conversion to CSR."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, in_fresh_process, peak_memory
from benchmarks.results import OURS, Row
from benchmarks.study import Study, median_seconds
from benchmarks.work import Work

_FILE = "rna.h5ad"
_MOST_CELLS = 2000


def _with_pandas(path: Path) -> object:
    return sparse.csr_array(pd.read_csv(path, index_col=0).to_numpy().T)


_READERS: dict[str, Callable[[Path], object]] = {OURS: cellpipes.open, "pandas": _with_pandas}


def run(data: Datasets) -> list[Row]:
    data.prepare(Work(_FILE))
    n_cells = min(data.scale.cells, _MOST_CELLS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "counts.csv")
        in_fresh_process(partial(_write, data.path(_FILE), n_cells, path))
        actions = {label: partial(read, path) for label, read in _READERS.items()}
        seconds = in_fresh_process(partial(median_seconds, actions, min(3, data.scale.max_repeats)))
        return [
            Row(label, speed=n_cells / seconds[label], memory=_memory(actions[label])) for label in actions
        ]


def _write(source: Path, n_cells: int, path: Path) -> None:
    counts = anndata.read_h5ad(source, backed="r").X[:n_cells].T.tocsr().astype(np.int32)
    with path.open("w") as file:
        print("gene", *(f"cell{number}" for number in range(n_cells)), sep=",", file=file)
        for number, row in enumerate(counts):
            file.write(f"G{number},{','.join(map(str, row.toarray()[0].tolist()))}\n")


def _memory(action: Callable[[], object]) -> int:
    def read() -> None:
        action()

    return peak_memory(partial(Remote, lambda: read), "__call__")


STUDY = Study(
    "count-tables",
    "Opening a dense table of counts",
    f"The table is a CSV file of the RNA's genes by its first {_MOST_CELLS:,} cells. pandas reads it with "
    "`read_csv`, and scipy then makes it sparse. The speed is the median of 3 calls, made in turn in one "
    "process after a round to warm up. Memory counts from before opening the file.",
    run,
    lambda data: data.path(_FILE),
)
