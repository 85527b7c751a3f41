"""Write a run's figures into the README and the manual: `python -m benchmarks.report`.

A page asks for a block with the lines `<!-- NAME: begin -->` and `<!-- NAME: end -->`. What lies between
them is replaced, and the rest of the page is kept.
"""

import argparse
import json
from pathlib import Path

from benchmarks import chart, study_tables, tables
from benchmarks.cases import CASES
from benchmarks.studies.scvi_tools import table as scvi_table
from benchmarks.targets import Results

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "data" / "results.json"
PAGES = [
    ROOT / "README.md",
    *(ROOT / "docs" / f"{name}.md" for name in ("performance", "benchmarks", "scvi")),
]
# Few enough for the chart to fit on a screen, and each peer takes part in at least one.
CHARTED = ("prepared", "cached-sparse", "rna-h5ad", "rna-gzip")
_STUDY_SECTIONS = {
    "Building a cache, and a tiny batch": [study_tables.costs_table],
    "QC, statistics and variable genes": [study_tables.statistics_table],
    "Inputs of foundation models": [study_tables.tokens_table],
    "Sets and controls": [study_tables.controls_table, study_tables.cell_load_table],
    "Parquet in the layout of Tahoe-100M": [study_tables.parquet_table],
    "An atlas's memory": [study_tables.atlas_table],
    "Opening 1,000 h5ad files": [study_tables.opening_table],
    "A shuffled epoch over many CSC files": [study_tables.streaming_table],
    "A remote h5ad, at 30 ms a request": [study_tables.remote_table],
}


def _headline(results: Results, page: Path) -> list[str]:
    hardware = results["machine"].partition(";")[0]
    cells = f"shuffled batches of 256 simulated cells with {results['scale']['genes']:,} genes"
    return [f"Cells per second in {cells}, with `workers=0`, on {hardware}:", tables.headline_table(results)]


def _comparison(results: Results, page: Path) -> list[str]:
    """Return the summary by peer, and draw the chart beside the page."""
    picture = page.with_suffix(".png")
    races = {name: entries for name, entries in results["races"].items() if name in CHARTED}
    chart.draw(results | {"races": races}, picture)
    return [f"![Cells per second for each loader]({picture.name})", tables.peers_table(results)]


def _all_results(results: Results, page: Path) -> list[str]:
    sections = [f"Measured on {results['machine']}.", "## Loaders, case by case"]
    for case in CASES:
        if case.name in results["races"]:
            sections += [f"### {case.title}", tables.race_table(results["races"][case.name])]
    sections += ["## Where a peer wins", tables.peer_wins(results)]
    for title, makers in _STUDY_SECTIONS.items():
        if found := [table for make in makers if (table := make(results))]:
            sections += [f"## {title}", *found]
    if results["conversion"]:
        sections += ["## Converting to the peers' stores", tables.conversion_table(results)]
    return [*sections, "## Targets and studies", tables.targets_table(results)]


def _scvi(results: Results, page: Path) -> list[str]:
    return scvi_table.sections(results)


BLOCKS = {"headline": _headline, "comparison": _comparison, "results": _all_results, "scvi": _scvi}


def write(results: Results, *pages: Path) -> None:
    """Fill in the blocks of each page. If any page's markers are wrong, no page's text is changed."""
    texts = {page: _filled(results, page) for page in pages}
    for page, text in texts.items():
        page.write_text(text, encoding="utf-8")


def _filled(results: Results, page: Path) -> str:
    text = page.read_text(encoding="utf-8")
    markers = {name: f"<!-- {name}: begin -->" for name in BLOCKS}
    wanted = {name: begin for name, begin in markers.items() if begin in text}
    if not wanted:
        raise ValueError(f"{page} needs one of the lines {', '.join(markers.values())}")
    for name, begin in wanted.items():
        end = f"<!-- {name}: end -->"
        before, _, rest = text.partition(begin)
        if end not in rest:
            raise ValueError(f"{page} needs the line {end} below {begin}")
        sections = BLOCKS[name](results, page)
        if results["scale"]["name"] != "full":
            sections.insert(0, "**This was a trial on small data. Its figures say nothing about speed.**")
        text = "\n\n".join([before + begin, *sections, rest[rest.index(end) :]])
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS)
    parser.add_argument("--page", type=Path, help="fill in this page alone")
    options = parser.parse_args()
    if not options.results.exists():
        parser.error(f"{options.results} does not exist; run `python -m benchmarks` first")
    write(json.loads(options.results.read_text()), *([options.page] if options.page else PAGES))


if __name__ == "__main__":
    main()
