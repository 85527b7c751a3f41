"""A drug screen in the parquet layout of Tahoe-100M."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cellpipes._imports import LazyModule, require
from cellpipes.simulate import _counts

_pa, _pq = LazyModule("pyarrow"), LazyModule("pyarrow.parquet")

_MARKER_TOKEN, _MARKER_VALUE, _FIRST_TOKEN = 1, -2.0, 3
_CONTROL = "DMSO_TF"
_LARGEST_FILE_ROWS = 28_225
# By dose in micromolar: the share of a cell's reads that come from its drug's genes. Plates take turns.
_RESPONSES = {0.05: 0.05, 0.5: 0.1, 5.0: 0.2}
_DRUG_GENE_SHARE = 0.02
# A read's gene is looked up among this many quantiles of a profile, which is far faster than a search.
_QUANTILES = 1 << 18
# Bounds scratch memory.
_CELLS_AT_ONCE = 500


def tahoe(
    folder: str | os.PathLike[str],
    n_cells: int = 5600,
    *,
    n_genes: int = 2000,
    n_plates: int = 14,
    n_cell_lines: int = 8,
    n_drugs: int = 6,
    genes_per_cell: float | None = None,
    file_rows: int | None = None,
    row_group_rows: int = 1000,
    seed: int = 0,
) -> Path:
    """Write a simulated drug screen in the parquet layout of Tahoe-100M. It needs the extra `parquet`.

    Each plate has a well for each drug, at one of three doses, and one for the control, ``DMSO_TF``. Every
    well pools all cell lines. Cells are sorted by plate, so most files hold one, and a poor shuffle shows.

    Parameters
    ----------
    folder
        Gets ``data/train-*.parquet``, and ``gene_metadata`` and ``sample_metadata`` under ``metadata``.
        It must be new or empty.
    n_cells, n_genes
        The shape of the matrix.
    n_plates, n_cell_lines, n_drugs
        The number of each, not counting the control.
    genes_per_cell
        About how many non-zeros a cell has: a tenth of the genes by default, and at most half.
    file_rows, row_group_rows
        The cells in a file, and in a row group. By default a plate fills two files, or more of 28,225 cells.
    seed
        The same arguments give the same cells, however they are cut into files and row groups.

    Returns
    -------
    Path
        `folder`, for `cellpipes.open`. Its obs has ``drug``, ``sample``, ``cell_line_id`` and ``plate``.

    Examples
    --------
    >>> import tempfile, cellpipes.simulate
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     cells = cellpipes.open(cellpipes.simulate.tahoe(folder, 200, n_genes=50, n_plates=2))
    ...     len(cells), cells.obs["plate"].nunique()
    (200, 2)
    """
    _counts.check_sizes(n_cells=n_cells, n_genes=n_genes, n_plates=n_plates, n_cell_lines=n_cell_lines)
    file_rows = min(-(-n_cells // (2 * n_plates)), _LARGEST_FILE_ROWS) if file_rows is None else file_rows
    _counts.check_sizes(n_drugs=n_drugs, file_rows=file_rows, row_group_rows=row_group_rows)
    non_zeros = _counts.checked_non_zeros("genes_per_cell", genes_per_cell, n_genes)
    require("pyarrow.parquet", "parquet", "Writing parquet")
    root = Path(folder)
    if root.is_dir() and any(root.iterdir()):
        raise FileExistsError(f"{root} is not empty. Give a new folder.")
    for part in ("data", "metadata"):
        (root / part).mkdir(parents=True)

    screen = _Screen(n_genes, n_plates, n_cell_lines, n_drugs, non_zeros, seed)
    _pq.write_table(_pa.table(screen.genes), root / "metadata" / "gene_metadata.parquet")
    samples = screen.samples[["sample", "plate", "drug", "drugname_drugconc"]].to_dict("list")
    _pq.write_table(_pa.table(samples), root / "metadata" / "sample_metadata.parquet")
    n_files, drawn = -(-n_cells // file_rows), 0
    waiting = _pa.table(screen.draw(range(0), n_cells))
    for number in range(n_files):
        while len(waiting) < file_rows and drawn < n_cells:
            cells = range(drawn, min(drawn + _CELLS_AT_ONCE, n_cells))
            waiting, drawn = _pa.concat_tables([waiting, _pa.table(screen.draw(cells, n_cells))]), cells.stop
        path = root / "data" / f"train-{number:05}-of-{n_files:05}.parquet"
        _pq.write_table(waiting[:file_rows], path, row_group_size=row_group_rows)
        waiting = waiting[file_rows:]
    return root


class _Screen:
    """The wells and the expression profiles, from which cells are drawn in turn."""

    def __init__(
        self, n_genes: int, n_plates: int, n_lines: int, n_drugs: int, non_zeros: float, seed: int
    ) -> None:
        rng = np.random.default_rng(seed)
        self._n_genes, self._n_plates, self._n_lines, self._rng = n_genes, n_plates, n_lines, rng
        self.genes = {
            "gene_symbol": [f"gene_{i}" for i in range(n_genes)],
            "ensembl_id": [f"SIMG{i:011}" for i in range(n_genes)],
            "token_id": np.arange(n_genes) + _FIRST_TOKEN,
        }
        self.samples = pd.DataFrame(
            [_well(plate, drug, n_drugs) for plate in range(n_plates) for drug in range(n_drugs + 1)]
        )
        popularity = rng.lognormal(0, _counts.POPULARITY_SPREAD, n_genes)
        lines = [_counts.with_markers(popularity, rng) for _ in range(n_lines)]
        self._reads = np.array([_counts.reads_that_hit(non_zeros, line) for line in lines])
        n_raised = max(round(n_genes * _DRUG_GENE_SHARE), 1)
        drugs = [(rng.permutation(n_genes) < n_raised).astype(np.float64) for _ in range(n_drugs + 1)]
        points = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        self._quantiles = np.concatenate(
            [(each.cumsum() / each.sum()).searchsorted(points).astype(np.int32) for each in (*lines, *drugs)]
        )

    def draw(self, cells: range, n_cells: int) -> dict[str, object]:
        """Return the columns of some consecutive cells."""
        rng, n_wells = self._rng, len(self.samples) // self._n_plates
        lines, drugs = rng.integers(self._n_lines, size=len(cells)), rng.integers(n_wells, size=len(cells))
        wells = self.samples.iloc[np.array(cells, np.int64) * self._n_plates // n_cells * n_wells + drugs]
        reads = self._reads[lines] * _counts.draw_depths(len(cells), rng)
        response = wells["response"].to_numpy()
        offsets, tokens, counts = self._count(
            np.column_stack([lines, self._n_lines + drugs]),
            rng.poisson(np.column_stack([reads * (1 - response), reads * response])),
        )
        labels = {name: wells[name].tolist() for name in ("drug", "sample")}
        labels["BARCODE_SUB_LIB_ID"] = [f"cell_{cell}-lib_{cell % 97}" for cell in cells]
        labels["cell_line_id"] = [f"line_{line}" for line in lines]
        labels |= {
            name: wells[name].tolist() for name in ("moa-fine", "canonical_smiles", "pubchem_cid", "plate")
        }
        return {
            "genes": _pa.ListArray.from_arrays(offsets, tokens),
            "expressions": _pa.ListArray.from_arrays(offsets, counts),
            **{name: _pa.array(values, _pa.string()) for name, values in labels.items()},
        }

    def _count(
        self, sources: NDArray[np.int64], reads: NDArray[np.int64]
    ) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.float32]]:
        """Draw each cell's reads from its two profiles, and count them by token, after a marker."""
        width = self._n_genes + _FIRST_TOKEN
        firsts = np.arange(len(sources) + 1) * width
        places = np.repeat(sources * _QUANTILES, reads.ravel())
        places += self._rng.integers(_QUANTILES, size=reads.sum())
        keys = np.repeat(firsts[:-1] + _FIRST_TOKEN, reads.sum(axis=1)) + self._quantiles[places]
        keys, counts = np.unique(np.concatenate([keys, firsts[:-1] + _MARKER_TOKEN]), return_counts=True)
        offsets, values = keys.searchsorted(firsts).astype(np.int32), counts.astype(np.float32)
        values[offsets[:-1]] = _MARKER_VALUE
        return offsets, keys - np.repeat(firsts[:-1], np.diff(offsets)), values


def _well(plate: int, drug: int, n_drugs: int) -> dict[str, object]:
    """Describe a sample. The drug after the last is the control."""
    is_control = drug == n_drugs
    name = _CONTROL if is_control else f"drug_{drug}"
    dose = 0.0 if is_control else list(_RESPONSES)[plate % len(_RESPONSES)]
    return {
        "sample": f"smp_{plate * (n_drugs + 1) + drug}",
        "plate": f"plate{plate + 1}",
        "drug": name,
        "drugname_drugconc": str([(name, dose, "uM")]),
        "moa-fine": "unclear" if is_control else f"mechanism_{drug % 3}",
        "canonical_smiles": "",
        "pubchem_cid": "",
        "response": _RESPONSES.get(dose, 0.0),
    }
