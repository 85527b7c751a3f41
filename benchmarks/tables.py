"""Rows as Markdown tables."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks.results import Row


def rounded(speed: float) -> str:
    return f"{float(f'{speed:.3g}'):,.0f}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


# For each field of a row, its heading and its format.
COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "label": ("", str),
    "setting": ("Setting", str),
    "speed": ("Cells/s", rounded),
    "speed_range": ("Range", lambda ends: " to ".join(map(rounded, ends))),
    "seconds": ("Time", "{:.1f} s".format),
    "microseconds": ("CPU time for a batch", "{:.0f} µs".format),
    "operations": ("torch operations for a batch", "{:.0f}".format),
    "requests": ("Requests", "{:,}".format),
    "first_batch": ("First batch", "{:.2f} s".format),
    "memory": ("Memory", lambda size: f"{size / 1e6:,.0f} MB"),
    "bytes_per_cell": ("Memory for each cell", "{:.0f} B".format),
    "entropy": ("Entropy", "{:.1%}".format),
    "wait_share": ("Time spent waiting", "{:.1%}".format),
    "training_share": ("Share of the model's top speed", "{:.0%}".format),
    "error": ("Error", lambda _: "**failed**"),
}


def of_rows(rows: Sequence[Row]) -> str:
    """Return a table with a column for each figure that any of the rows has."""
    fields = [field for field in COLUMNS if any(getattr(row, field) is not None for row in rows)]

    def text(row: Row, field: str) -> str:
        value = getattr(row, field)
        return "" if value is None else COLUMNS[field][1](value)

    return markdown([COLUMNS[field][0] for field in fields], ([text(row, f) for f in fields] for row in rows))


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
