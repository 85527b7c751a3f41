"""Write the saved results into the README and the manual: `python -m benchmarks.report`.

A page asks for a block with the lines `<!-- NAME: begin -->` and `<!-- NAME: end -->`. What lies between
them is replaced, and the rest of the page is kept.
"""

from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import GPU_RESULTS, OURS, RESULTS, Results, Row, Table, load
from benchmarks.tables import markdown, of_rows, rounded, times
from benchmarks.targets import scorecard

ROOT = Path(__file__).parent.parent
_CACHED = "cellpipes, narrow cache"
# The README's rows: the text, the study, and which of its rows.
_HEADLINES = [
    ("**Prepared** (normalised, logged, 2,000 genes, dense), with `.cache()`", "prepared-narrow", _CACHED),
    ("**Prepared multiome** (that, and 20,000 binarised peaks)", "prepared-multiome", _CACHED),
    ("**Prepared, at ten million cells** (one file, listed 500 times)", "ten-million", OURS),
    ("Prepared, straight from an h5ad", "prepared", OURS),
    ("Sparse, from a cache folder", "cached-sparse", "cellpipes, gzip h5ad cached in a folder"),
    ("Dense, all genes, straight from an h5ad", "h5ad-dense", OURS),
]
_CONVERTING = ("cellstream", "annbatch")
_PEERS = (*_CONVERTING, "scDataset", "scvi-tools", "cell-load", "scipy, in memory")
# Few enough for the chart to fit on a screen.
_CHARTED = ("prepared", "cached-sparse", "h5ad-dense", "gzip")


def headline(results: Results) -> list[str]:
    """Set cellpipes beside the fastest peer that reads files. A cache in memory also stands beside scipy."""
    rows = []
    for text, study, ours in _HEADLINES:
        if study not in results:
            rows.append([text, "not measured", ""])
            continue
        peers = sorted(_peers(results[study]), key=lambda row: -row.speed)
        in_memory = [row for row in peers if row.label.startswith("scipy")]
        shown = [next(row for row in peers if row not in in_memory), *in_memory[: ours == _CACHED]]
        rows.append([text, rounded(results[study].figure(ours)), "; ".join(map(_named, shown))])
    studies = [results[study] for _, study, _ in _HEADLINES if study in results]
    machines = dict.fromkeys(each.machine.partition(";")[0] for each in studies)
    return [
        "Cells per second in shuffled batches of 256, from 20,000 simulated cells with 36,601 genes, with "
        f"`workers=0`, on {' and on '.join(machines)}:",
        markdown(["Work", "cellpipes", "Fastest other loader measured"], rows),
    ]


def _named(peer: Row) -> str:
    return f"{rounded(peer.speed)} ({peer.label}{', after converting' * peer.label.startswith(_CONVERTING)})"


def comparison(results: Results) -> list[str]:
    """Give the range of cellpipes's figures over each peer's, and the cases in which a peer is faster."""
    races = [table for table in results.values() if table.figure(OURS)]
    rows = []
    for peer in _PEERS:
        if shared := [table for table in races if table.figure(peer)]:
            ranges = (_range(shared, peer, field) for field in ("speed", "memory", "first_batch"))
            rows.append([peer, str(len(shared)), *ranges])
    losses = [
        f"- {table.title}: {row.label}"
        for table in races
        for row in _peers(table)
        if row.speed > table.figure(OURS)
    ]
    return [
        "![Cells per second for each loader](performance.png)",
        markdown(["cellpipes against", "Cases", "Speed", "Memory", "Time to the first batch"], rows),
        *(["Another loader is faster in these cases:", "\n".join(losses)] if losses else []),
    ]


def sections(results: Results) -> list[str]:
    """Give every table with its method. The date and the machine are named wherever they change."""
    parts, run = [], None
    for table in results.values():
        parts.append(f"## {table.title}")
        if run != (table.date, table.machine):
            run = table.date, table.machine
            parts.append(f"From here on, the tables were recorded on {table.date}, on {table.machine}.")
        parts += [of_rows(table.rows), table.method]
    return parts


# For each page, the name of its block and what fills it.
PAGES: dict[str, tuple[str, Callable[[Results], list[str]]]] = {
    "README.md": ("headline", headline),
    "docs/performance.md": ("comparison", comparison),
    "docs/benchmarks.md": ("results", sections),
    "benchmarks/README.md": ("targets", lambda results: [scorecard(results)]),
}


def saved() -> Results:
    cpu, gpu = load(RESULTS), load(GPU_RESULTS)
    return cpu | {f"gpu/{name}": table for name, table in gpu.items()}


def filled(page: str, results: Results, root: Path = ROOT) -> str:
    """Return the page's text, with its block made from these results."""
    name, make = PAGES[page]
    begin, end = f"<!-- {name}: begin -->", f"<!-- {name}: end -->"
    before, _, rest = (root / page).read_text(encoding="utf-8").partition(begin)
    if end not in rest:
        raise ValueError(f"{page} needs the line {begin}, and below it the line {end}")
    return "\n\n".join([before + begin, *make(results), rest[rest.index(end) :]])


def write(results: Results, root: Path = ROOT) -> None:
    """Fill in every page and draw the chart. If any page cannot be filled in, none is changed."""
    texts = {page: filled(page, results, root) for page in PAGES}
    for page, text in texts.items():
        (root / page).write_text(text, encoding="utf-8")
    _draw([results[name] for name in _CHARTED], root / "docs" / "performance.png")


def _peers(table: Table) -> list[Row]:
    return [row for row in table.rows if row.speed and not row.label.startswith(OURS)]


def _range(tables: list[Table], peer: str, field: str) -> str:
    pairs = [(table.figure(OURS, field), table.figure(peer, field)) for table in tables]
    if not (ratios := [ours / theirs for ours, theirs in pairs if ours and theirs]):
        return "not measured"
    return " to ".join(dict.fromkeys(map(times, (min(ratios), max(ratios)))))


def _draw(tables: list[Table], path: Path) -> None:
    """Draw a panel for each table, on its own linear scale. Whiskers span the repeats."""
    panels = {table.title: [row for row in table.rows if row.speed] for table in tables}
    heights = [len(rows) for rows in panels.values()]
    figure = Figure(figsize=(8, 0.22 * sum(heights) + 0.42 * len(heights) + 0.5), layout="constrained")
    figure.suptitle("Cells per second, on simulated data (each panel has its own scale)", fontsize=11)
    axes = figure.subplots(len(heights), height_ratios=heights)
    for ax, (title, rows) in zip(axes, panels.items(), strict=True):
        longest = max(row.speed_range[1] for row in rows)
        for y, row in enumerate(rows):
            colour = "#1f6fb2" if row.label == OURS else "#8dbbe0" if OURS in row.label else "#9a9a9a"
            ax.barh(y, row.speed, 0.72, color=colour)
            ax.hlines(y, *row.speed_range, color="#222222", linewidth=0.8)
            ax.text(row.speed_range[1] + 0.01 * longest, y, rounded(row.speed), va="center", fontsize=8)
        ax.set_title(title, loc="left", fontsize=9.5, fontweight="bold")
        ax.set_yticks(range(len(rows)), [row.label for row in rows], fontsize=8.5)
        ax.set(xticks=[], xlim=(0, 1.12 * longest), ylim=(len(rows) - 0.5, -0.5))
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    figure.savefig(path, dpi=130, facecolor="white")


if __name__ == "__main__":
    write(saved())
