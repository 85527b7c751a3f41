"""The chart of the headline cases."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.cases import HEADLINE, LIMIT, OURS
from benchmarks.tables import rounded
from benchmarks.targets import Results

_BLUE, _PALE_BLUE, _GREY = "#1f6fb2", "#8dbbe0", "#9a9a9a"


def draw(results: Results, path: Path) -> None:
    """One panel a case, each on its own linear scale. Whiskers span the repeats."""
    panels = {
        case.title: entries
        for case in HEADLINE
        if (entries := {k: e for k, e in results["races"].get(case.name, {}).items() if "speed" in e})
    }
    heights = [len(entries) for entries in panels.values()] or [1]
    figure = Figure(figsize=(8, 0.22 * sum(heights) + 0.42 * len(heights) + 0.5), layout="constrained")
    figure.suptitle("Cells per second, on simulated data (each panel has its own scale)", fontsize=11)
    axes = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for ax, (title, entries) in zip(axes, panels.items(), strict=False):
        longest = max(max(entry["speeds"]) for entry in entries.values())
        for y, (label, entry) in enumerate(entries.items()):
            colour = _BLUE if label == OURS else _PALE_BLUE if label.startswith(OURS) else _GREY
            ax.barh(
                y, entry["speed"], 0.72, facecolor="white" if label == LIMIT else colour, edgecolor=colour
            )
            ax.hlines(y, min(entry["speeds"]), max(entry["speeds"]), color="#222222", linewidth=0.8)
            ax.text(
                max(entry["speeds"]) + 0.01 * longest, y, rounded(entry["speed"]), va="center", fontsize=8
            )
        ax.set_title(title, loc="left", fontsize=9.5, fontweight="bold")
        ax.set_yticks(range(len(entries)), list(entries), fontsize=8.5)
        ax.set(xticks=[], xlim=(0, 1.12 * longest), ylim=(len(entries) - 0.5, -0.5))
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    figure.savefig(path, dpi=130, facecolor="white")
