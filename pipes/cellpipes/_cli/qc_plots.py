"""The plots of `cellpipes inspect --plot`: a row for each matrix."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogFormatter

from cellpipes._cli.qc import MatrixQC
from cellpipes._types import Array

_BLUE, _GREY, _RED = "#4878a8", "#b0b0b0", "#c8402c"
_BINS = 50
# Values that span more than this factor get a logarithmic axis.
_WIDEST_LINEAR = 50
# That span is measured from here up, since logarithmic bins of smaller whole numbers look like a comb.
_LEAST = 10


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
    is_wide = (
        len(positive) and values.min() >= 0 and positive.max() > _WIDEST_LINEAR * max(positive.min(), _LEAST)
    )
    if may_log and is_wide:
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
    for part, colour, name in (
        (features[~is_chosen], _GREY, "other"),
        (features[is_chosen], _RED, "highly variable"),
    ):
        # As pixels, so that a pdf of 200,000 peaks stays small.
        axes.plot(
            part["mean"], part["var"], ".", ms=3, color=colour, label=f"{len(part):,} {name}", rasterized=True
        )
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
