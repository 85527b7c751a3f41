"""`cellpipes inspect --qc` and `--plot`: the usual figures on each matrix's cells, and a row of plots."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogFormatter

import cellpipes
from cellpipes._cli import output
from cellpipes._types import Array

# Human MT-ND1, mouse mt-Nd1 and fly mt:ND1, also after a genome's name as in hg19_MT-ND1; and peaks on chrM.
_MITOCHONDRIAL = re.compile(r"(?:^|_)(?:mt[-:]|chrMT?[-:_]\d)", re.IGNORECASE)
_QUANTILES = {"min": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "max": 1}
# The usual number of highly variable genes.
_VARIABLE = 2000

_BLUE, _GREY, _RED = "#4878a8", "#b0b0b0", "#c8402c"
_BINS = 50
# Values that span more than this factor get a logarithmic axis.
_WIDEST_LINEAR = 50
# That span is measured from here up, since logarithmic bins of smaller whole numbers look like a comb.
_LEAST = 10


class MatrixQC(NamedTuple):
    name: str
    are_counts: bool
    # What `Cells.qc` gives for the cells that have the matrix, less `total_counts_mt`.
    cells: pd.DataFrame
    n_mitochondrial: int
    # For the plots: what `Batches.statistics` gives, and the column `highly_variable`.
    features: pd.DataFrame | None


def measure(cells: cellpipes.Cells, name: str, *, are_counts: bool, for_plots: bool) -> MatrixQC:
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
    rows = []
    for figure, quantiles in _quantiles(result).items():
        is_whole = figure == "n_genes_by_counts" or (figure == "total_counts" and result.are_counts)
        rows.append([figure, *(f"{value:,.{0 if is_whole else 1}f}" for value in quantiles.values())])
    count = result.n_mitochondrial
    found = f"{count or 'no'} mitochondrial feature{'s' * (count != 1)} found"
    remark = found if result.are_counts else "not counts, so these are sums of the values as they are"
    table = output.table(["per cell", *_QUANTILES], rows, "<>>>>>")
    return f"QC of {output.plain(result.name)}: {len(result.cells):,} cells, {remark}\n{table}"


def draw(results: Sequence[MatrixQC], path: Path) -> None:
    # A matrix's name may hold dollar signs. A bare Figure needs no display.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(13, 3.1 * len(results)), layout="constrained")
        for result, row in zip(results, figure.subplots(len(results), 4, squeeze=False), strict=True):
            _draw_matrix(result, row)
        figure.savefig(path, dpi=110)


def _draw_matrix(result: MatrixQC, row: Sequence[Axes]) -> None:
    cells = result.cells
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_title(f"{result.name}: {len(cells):,} cells", loc="left", weight="bold")
    _histogram(row[0], cells["total_counts"], "total counts" if result.are_counts else "sum of the values")
    _histogram(row[1], cells["n_genes_by_counts"], "non-zero features")
    if result.n_mitochondrial:
        _histogram(row[2], cells["pct_counts_mt"], "mitochondrial counts (%)", may_log=False)
    else:
        _say(row[2], "No mitochondrial features found" if result.are_counts else "These are not counts")
    if result.features is not None:
        _mean_against_variance(row[3], result.features)


def _histogram(axes: Axes, column: pd.Series, label: str, *, may_log: bool = True) -> None:
    values = column.to_numpy(np.float64)
    values = values[np.isfinite(values)]
    positive = values[values > 0]
    span = positive.max() / max(positive.min(), _LEAST) if len(positive) and values.min() >= 0 else 0
    if may_log and span > _WIDEST_LINEAR:
        axes.hist(positive, np.geomspace(positive.min(), positive.max(), _BINS + 1).tolist(), color=_BLUE)
        axes.set_xscale("log")
        _label_plainly(axes.xaxis)
        if n_empty := len(values) - len(positive):
            label += f" ({n_empty:,} cells with 0 not shown)"
    else:
        axes.hist(values, _linear_bins(values), color=_BLUE)
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if values.max(initial=0) > 1e4 else "{x:g}")
    axes.set(xlabel=label, ylabel="cells")


def _linear_bins(values: Array) -> list[float]:
    """Return edges that give each bin as many whole numbers, since otherwise counts look like a comb."""
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    if (values % 1).any() and not np.isclose(low, high):
        return list(np.linspace(low, high, _BINS + 1))
    step = np.ceil((high - low + 1) / _BINS)
    return list(np.arange(low - 0.5, high + step, step))


def _mean_against_variance(axes: Axes, features: pd.DataFrame) -> None:
    features = features[features["var"] > 0]
    if features.empty:
        _say(axes, "No feature varies")
        return
    if (features["mean"] > 0).all():
        axes.set(xscale="log", yscale="log")
        _label_plainly(axes.xaxis)
        _label_plainly(axes.yaxis)
    is_chosen = features["highly_variable"]
    for which, colour, name in ((~is_chosen, _GREY, "other"), (is_chosen, _RED, "highly variable")):
        part, label = features[which], f"{which.sum():,} {name}"
        # As pixels, so that a pdf of 200,000 peaks stays small.
        axes.plot(part["mean"], part["var"], ".", ms=3, color=colour, label=label, rasterized=True)
    if is_chosen.any():
        axes.legend(loc="upper left", frameon=False, markerscale=3, reverse=True)
    axes.set(xlabel="mean of each feature", ylabel="variance")


def _label_plainly(axis: Axis) -> None:
    """Label a logarithmic axis without matplotlib's formulas, which are switched off."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(LogFormatter())


def _say(axes: Axes, text: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, text, ha="center", va="center", color="grey", transform=axes.transAxes)
