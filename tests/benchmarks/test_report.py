"""The pages say what the saved results say."""

import shutil
from dataclasses import replace

import pytest

from benchmarks import report, results, tables
from benchmarks.results import OURS, Row, Table
from benchmarks.targets import scorecard

SCIPY = "scipy, in memory"


def table(*rows, machine="a CPU; versions"):
    return Table("A title", "A method.", machine, "2020-01-01", list(rows))


def speeds(by_label):
    return table(*(Row(label, speed=speed) for label, speed in by_label.items()))


def lines(text):
    return [line.strip("| ").replace("\N{MULTIPLICATION SIGN}", "x") for line in text.splitlines()[2:]]


@pytest.fixture
def root(tmp_path):
    for page in report.PAGES:
        (tmp_path / page).parent.mkdir(exist_ok=True)
        shutil.copy(report.ROOT / page, tmp_path / page)
    return tmp_path


@pytest.mark.parametrize("page", report.PAGES)
def test_the_pages_match_the_saved_results(page):
    text = (report.ROOT / page).read_text(encoding="utf-8")
    assert text == report.filled(page, report.saved()), "Run `python -m benchmarks.report`."


def test_results_come_back_from_their_file(tmp_path):
    found = {"a": table(Row("→", "threads=2", 5.0, (4.0, 6.0), memory=0), Row("b", error="broken"))}
    results.save(found, tmp_path / "results.json")
    assert results.load(tmp_path / "results.json") == found


def test_a_table_has_only_the_columns_that_were_measured():
    text = tables.of_rows([Row("a", speed=12345, memory=7e6), Row("b", speed=5), Row("c", error="broken")])
    assert text.startswith("|  | Cells/s | Memory | Error |\n")
    assert lines(text) == ["a | 12,300 | 7 MB", "b | 5", "c |  |  | **failed**"]


@pytest.mark.parametrize(
    ("scvi", "verdict"),
    [(200, "2.50x | ≥ 2.80x | **missed**"), (50, "5.00x | ≥ 2.80x | met"), (None, "≥ 2.80x | not measured")],
)
def test_a_target_is_judged_against_the_faster_peer_and_needs_both(scvi, verdict):
    card = scorecard({"in-memory": speeds({OURS: 500, SCIPY: 100, "scvi-tools": scvi})})
    [line] = [line for line in lines(card) if "scvi-tools or scipy" in line]
    assert line.endswith(verdict)


@pytest.mark.parametrize(("size", "verdict"), [(40, "met"), (41, "**missed**")])
def test_an_upper_bound_is_missed_from_above(size, verdict):
    card = scorecard({"atlas": table(Row("Shuffled", bytes_per_cell=size))})
    assert f"| {size} B | ≤ 40 B | {verdict} |" in card


def test_the_headline_names_the_fastest_peer_that_does_the_same_work():
    found = {
        "prepared-narrow": speeds({f"{OURS}, narrow cache": 900, "cellstream": 100, SCIPY: 200}),
        "ten-million": speeds({OURS: 800, f"{OURS}, 20,000 cells": 900, "cellstream, 20,000 cells": 100}),
        "prepared": speeds({OURS: 500, "cellstream": 100, SCIPY: 200}),
        "h5ad-dense": speeds({OURS: 50, f"{OURS}, 2 workers": 90, "scDataset": 70, "scvi-tools": 10}),
    }
    assert [line.partition(" | ")[2] for line in lines(report.headline(found)[1])] == [
        "900 | 100 (cellstream, after converting); 200 (scipy, in memory)",
        "not measured",
        "800 | 100 (cellstream, 20,000 cells, after converting)",
        "500 | 100 (cellstream, after converting)",
        "not measured",
        "50 | 70 (scDataset)",
    ]


def test_the_summary_spans_the_cases_lost_as_well_as_those_won():
    won = table(Row(OURS, speed=300, memory=8), Row(SCIPY, speed=100, memory=2))
    lost = replace(speeds({OURS: 50, SCIPY: 100, "annbatch": 25}), title="Lost")
    _, summary, _, losses = report.comparison({"won": won, "lost": lost})
    assert lines(summary) == [
        "annbatch | 1 | 2.00x | not measured | not measured",
        "scipy, in memory | 2 | 0.50x to 3.00x | 4.00x | not measured",
    ]
    assert losses == f"- Lost: {SCIPY}"


def test_a_gpu_run_follows_the_others_and_names_its_card(root, monkeypatch):
    monkeypatch.setattr(report, "GPU_RESULTS", root / "gpu.json")
    run = table(Row("cached", speed=7e6, training_share=0.9), machine="a made-up card; torch")
    results.save({"prepared": run}, report.GPU_RESULTS)
    report.write(report.saved(), root)
    before, after = (
        (root / "docs/benchmarks.md").read_text(encoding="utf-8").split("| cached | 7,000,000 | 90% |")
    )
    assert "## RNA h5ad → prepared" in before
    assert "on a made-up card; torch." in before
    assert "## What bounds the speed" in after
    assert (root / "docs/performance.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["prose", "<!-- results: end -->\n<!-- results: begin -->\nprose"])
def test_wrong_markers_leave_every_page_alone(root, text):
    stale = "<!-- headline: begin -->\nstale\n<!-- headline: end -->"
    (root / "README.md").write_text(stale)
    (root / "docs/benchmarks.md").write_text(text)
    with pytest.raises(ValueError, match="results: end"):
        report.write(report.saved(), root)
    assert (root / "README.md").read_text() == stale
