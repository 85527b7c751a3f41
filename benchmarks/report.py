"""Write a run's figures into the manual: `python -m benchmarks.report`."""

import argparse
import json
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.cases import CASES
from benchmarks.targets import Results

BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"
RESULTS = Path(__file__).parent / "data" / "results.json"
PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def write(results: Results, page: Path) -> None:
    """Replace what lies between the page's markers, and draw the chart beside the page."""
    before, begin, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"{page} needs the line {BEGIN} and, below it, {END}")
    picture = page.with_suffix(".png")
    chart.draw(results, picture)
    sections = [f"Measured on {results['machine']}."]
    if results["scale"]["name"] != "full":
        sections.append("**This was a trial on small data. Its figures say nothing about speed.**")
    sections += [f"![Cells per second for each loader]({picture.name})"]
    sections += ["## Targets", tables.targets_table(results)]
    sections += ["## Where a peer wins", tables.peer_wins(results), "## All figures"]
    for case in CASES:
        if case.name in results["races"]:
            sections += [f"### {case.title}", tables.race_table(results["races"][case.name])]
    if costs := tables.costs_table(results):
        sections += ["### Building a cache, and a tiny batch", costs]
    if results["conversion"]:
        sections += ["### Converting to the peers' stores", tables.conversion_table(results)]
    page.write_text("\n\n".join([before + BEGIN, *sections, END + after]), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=write.__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS)
    parser.add_argument("--page", type=Path, default=PAGE)
    options = parser.parse_args()
    if not options.results.exists():
        parser.error(f"{options.results} does not exist; run `python -m benchmarks` first")
    write(json.loads(options.results.read_text()), options.page)


if __name__ == "__main__":
    main()
