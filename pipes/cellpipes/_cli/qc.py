"""`cellpipes inspect --qc`: the usual figures on each matrix's cells."""

import re
import warnings
from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

import cellpipes
from cellpipes._cli import output
from cellpipes._cli.contents import Report
from cellpipes._types import Array

# Human MT-ND1, mouse mt-Nd1 and fly mt:ND1, also after a genome's name as in hg19_MT-ND1; and peaks on chrM.
_MITOCHONDRIAL = re.compile(r"(?:^|_)(?:mt[-:]|chrMT?[-:_]\d)", re.IGNORECASE)
_QUANTILES = {"min": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "max": 1}
# The usual number of highly variable genes.
_VARIABLE = 2000
# A genome in bins of 500 bases has 6 million. SnapATAC2's fragments have a column for each base.
_MOST_FEATURES = 20_000_000


class MatrixQC(NamedTuple):
    name: str
    are_counts: bool
    # What `Cells.qc` gives for the cells that have the matrix, less `total_counts_mt`.
    cells: pd.DataFrame
    n_mitochondrial: int
    # For the plots: what `Batches.statistics` gives, and the column `highly_variable`.
    features: pd.DataFrame | None


def measure(path: str, report: Report, main_matrices: Collection[str], *, for_plots: bool) -> list[MatrixQC]:
    """Read the main matrices and all others that hold counts. One that cannot be read gets a note."""
    results = []
    for name, matrix in report.matrices.items():
        are_counts = matrix.values in ("counts", "binary")
        # In obsm, a table of whole numbers holds proteins, but an array more often holds pixel positions.
        is_embedding = "obsm" in name.split("/")[:2] and matrix.layout == "dense"
        if name not in main_matrices and (is_embedding or not are_counts):
            continue
        if matrix.shape[1] > _MOST_FEATURES:
            report.notes.append(f"There is no QC of {name}: its columns are too many to be features.")
            continue
        try:
            results.append(_measure(path, name, are_counts, for_plots, report.missing_chunks))
        except (ValueError, OSError, MemoryError) as error:
            report.notes.append(f"There is no QC of {name}: {error}")
    return results


def _measure(
    path: str, name: str, are_counts: bool, for_plots: bool, missing_chunks: Literal["error", "fill"]
) -> MatrixQC:
    cells = cellpipes.open(path, matrices=[name], missing_chunks=missing_chunks)
    # A share of scaled or logged values would mean nothing.
    mitochondrial = _find_mitochondrial(cells.var[name]) if are_counts else np.empty(0, np.int64)
    table = cells.qc(name, **({"mt": mitochondrial} if len(mitochondrial) else {}))
    table = table[cells.present[name]].drop(columns="total_counts_mt", errors="ignore")
    features = _feature_table(cells, name, are_counts) if for_plots else None
    return MatrixQC(name, are_counts, table, len(mitochondrial), features)


def _find_mitochondrial(var: pd.DataFrame) -> Array:
    """Return their positions by name, or else by the first var column that has such names."""
    for names in (var.index, *(column for _, column in var.items() if column.dtype.kind not in "biuf")):
        if len(found := np.flatnonzero([bool(_MITOCHONDRIAL.search(str(name))) for name in names])):
            break
    return found


def _feature_table(cells: cellpipes.Cells, name: str, are_counts: bool) -> pd.DataFrame:
    # Their advice names Python calls, and a feature with no mean is simply not drawn.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        table = cells.batch().statistics(name)
        # Of a small panel a quarter is marked, since marking all of it would show nothing.
        n = min(_VARIABLE, int((table["var"] > 0).sum()) // 4)
        can_choose = are_counts and n > 0 and table["mean"].notna().all()
        chosen = cells.highly_variable(name, n) if can_choose else []
    return table.assign(highly_variable=table.index.isin(chosen))


def _quantiles(result: MatrixQC) -> dict[str, dict[str, float]]:
    """Return each figure's quantiles over the cells where it is finite. An empty cell has no share."""
    finite = {figure: values[np.isfinite(values)] for figure, values in result.cells.items()}
    return {
        figure: {title: float(values.quantile(share)) for title, share in _QUANTILES.items()}
        for figure, values in finite.items()
        if len(values)
    }


def as_json(result: MatrixQC) -> dict[str, object]:
    return {
        "cells": len(result.cells),
        "are_counts": result.are_counts,
        "mitochondrial_features": result.n_mitochondrial,
        **_quantiles(result),
    }


def as_text(result: MatrixQC) -> str:
    rows = [["per cell", *_QUANTILES]]
    for figure, quantiles in _quantiles(result).items():
        is_whole = figure == "n_genes_by_counts" or (figure == "total_counts" and result.are_counts)
        rows.append([figure, *(f"{value:,.{0 if is_whole else 1}f}" for value in quantiles.values())])
    count = result.n_mitochondrial
    found = f"{count or 'no'} mitochondrial feature{'s' * (count != 1)} found"
    remark = found if result.are_counts else "not counts, so these are sums of the values as they are"
    name = output.plain(result.name)
    return f"QC of {name}: {len(result.cells):,} cells, {remark}\n{output.table(rows, '<>>>>>')}"
