"""The demo's scatter plot."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.typing import ColorType
from numpy.typing import NDArray
from scipy.spatial import KDTree

_GREY = "#c8c8c8"
# The palette has no more colours that can be told apart.
_MOST_CLASSES = 36
_LEGEND_ROWS = 25
# Past this many classes, colours alone are hard to tell apart, so they are numbered too.
_UNNUMBERED = 9
# Each round of the layout pulls a point to this many neighbours, and pushes it from this many random points.
_NEIGHBOURS = 10
_RANDOM_POINTS = 10
_ROUNDS = 300


def draw(points: NDArray[np.float32], labels: pd.Series | None, title: str, path: Path) -> None:
    # A label may hold dollar signs. A bare Figure needs no display.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(7, 6.5))
        axes = figure.add_subplot(xticks=[], yticks=[])
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xlabel("The latent space, laid out by nearest neighbours", loc="left", color="grey")
        axes.set_aspect("equal", "datalim")
        axes.spines[:].set_color(_GREY)
        dots: dict[str, Any] = {"s": np.clip(16_000 / len(points), 6, 40), "linewidths": 0}
        if labels is None:
            axes.scatter(*points.T, **dots)
        elif labels.dtype.kind in "fiu" and labels.nunique() > _MOST_CLASSES:
            colours = matplotlib.colormaps["viridis"].with_extremes(bad=_GREY)
            values = labels.to_numpy(float, na_value=np.nan)
            drawn = axes.scatter(
                points[:, 0], points[:, 1], c=values, cmap=colours, plotnonfinite=True, **dots
            )
            figure.colorbar(drawn, label=str(labels.name), shrink=0.6)
        else:
            _draw_classes(axes, points, labels, dots)
        figure.savefig(path, dpi=130, bbox_inches="tight")


def _palette() -> list[ColorType]:
    """Return strong colours first, and no grey, which stands for the rest."""
    paired, more = (matplotlib.colormaps[name](np.arange(20)) for name in ("tab20", "tab20b"))
    return [c for c in (*paired[::2], *paired[1::2], *more[::2], *more[1::2]) if np.ptp(c[:3]) > 0]


def _draw_classes(axes: Axes, points: NDArray[np.float32], labels: pd.Series, dots: dict[str, Any]) -> None:
    classes = pd.Categorical(labels).remove_unused_categories()
    sizes = np.bincount(classes.codes[classes.codes >= 0], minlength=len(classes.categories))
    largest = np.argsort(-sizes, kind="stable")[:_MOST_CLASSES]
    colour_of = dict(zip(largest, _palette(), strict=False))
    named = np.isin(classes.codes, largest)
    axes.scatter(*points[~named].T, color=_GREY, **dots)
    # In random order, so that no class hides another.
    order = np.random.default_rng(0).permutation(np.flatnonzero(named))
    axes.scatter(*points[order].T, color=[colour_of[code] for code in classes.codes[order]], **dots)

    texts = {code: str(classes.categories[code])[:40] for code in sorted(largest)}
    if len(largest) > _UNNUMBERED:
        marks = texts
        if max(map(len, texts.values())) > 2:  # Clusters are often named by number already.
            marks = {code: str(number) for number, code in enumerate(texts, 1)}
            texts = {code: f"{marks[code]}  {text}" for code, text in texts.items()}
        _mark(axes, points, {marks[code]: points[classes.codes == code] for code in largest})
    entries = [(text, colour_of[code]) for code, text in texts.items()]
    if not named.all():
        rest = len(sizes) - len(largest)
        entries.append((f"{rest} smaller classes, or none" if rest else "no label", _GREY))
    axes.legend(
        [Line2D([], [], color=colour, marker="o", linestyle="") for _, colour in entries],
        [text for text, _ in entries],
        title=str(labels.name),
        alignment="left",
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        ncols=1 + (len(entries) > _LEGEND_ROWS),
        frameon=False,
        fontsize=9,
    )


def _mark(axes: Axes, points: NDArray[np.float32], classes: dict[str, NDArray[np.float32]]) -> None:
    """Write each mark by the most central cell of its class that is clear of the marks before it."""
    room, taken = np.ptp(points, axis=0).max() / 28, np.empty((0, 2))
    outline = [withStroke(linewidth=2.5, foreground="white")]
    for mark, own in classes.items():
        central = own[np.argsort(np.abs(own - np.median(own, axis=0)).sum(axis=1))]
        clear = central[(np.abs(central[:, None] - taken).max(axis=2) > room).all(axis=1)]
        if len(clear):
            x, y = clear[0] + [0, room / 5]  # Above the cell, so that its colour shows.
            axes.text(x, y, mark, ha="center", va="bottom", size=8, weight="bold", path_effects=outline)
            taken = np.vstack([taken, clear[0]])


def lay_out(latent: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return x and y for each row, starting from the first two principal components.

    Neighbours attract each other, and random pairs repel. That is the idea of UMAP in a few lines, which
    spares the package a heavy dependency for one picture.
    """
    n = len(latent)
    rng = np.random.default_rng(0)
    centred = latent - latent.mean(axis=0)
    start = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    start = 3 * start / (start.std() or 1) + rng.normal(0, 0.01, start.shape)
    # As complex numbers, so that each force is one array operation.
    points = (start[:, 0] + 1j * start[:, 1]).astype(np.complex64)
    tails = KDTree(centred).query(centred, range(2, min(_NEIGHBOURS + 2, n + 1)))[1]
    for rate in np.linspace(0.25, 0, _ROUNDS, endpoint=False, dtype=np.float32):
        near = points[tails] - points[:, None]
        pull = near / (1 + np.abs(near) ** 2)
        far = points[:, None] - points[rng.integers(n, size=(n, _RANDOM_POINTS))]
        squared = np.abs(far) ** 2
        forces = pull.sum(axis=1) + 3 * (far / ((0.1 + squared) * (1 + squared))).sum(axis=1)
        np.subtract.at(forces, tails.ravel(), pull.ravel())
        points += rate * forces
    return np.column_stack([points.real, points.imag])
