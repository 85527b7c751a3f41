import shutil
from pathlib import Path

import pytest

from benchmarks import report, study_tables, tables
from benchmarks.cases import (
    ANNBATCH,
    CASES,
    CELLSTREAM,
    OURS,
    OURS_MEMORY,
    OURS_WORKERS,
    SCDATASET,
    SCIPY,
    SCVI,
)
from benchmarks.studies import scvi_tools
from benchmarks.targets import (
    CELL_LOAD_WAYS,
    OUR_SCREEN_WAYS,
    PAIRED_OUTPUTS,
    SCREEN_MATRICES,
    TARGETS,
    TOKEN_CHAINS,
    TOKEN_STAGES,
)


def entry(speed):
    figures = {"first_batch_seconds": 0.1, "peak_bytes": 1e8, "entropy": 1.0}
    return {"setting": {}, "speed": speed, "speeds": [0.9 * speed, speed], **figures}


def results_of(races):
    scale = {"name": "full", "cells": 10, "genes": 20}
    return {"machine": "a test", "scale": scale, "races": races, "studies": {}, "conversion": {}}


def block(name):
    return f"<!-- {name}: begin -->\nstale\n<!-- {name}: end -->"


def rows_of(table):
    return [line.strip("| ").replace("\N{MULTIPLICATION SIGN}", "x") for line in table.splitlines()[2:]]


def test_a_target_is_judged_against_the_faster_peer():
    results = results_of({"rna-memory": {OURS: entry(500), SCIPY: entry(100), SCVI: entry(200)}})
    faster, scipy = tables.targets_table(results).splitlines()[2:4]
    assert "| 2.50" in faster
    assert "**missed**" in faster
    assert "| 5.00" in scipy
    assert "| met |" in scipy


def test_a_failed_peer_gives_no_verdict():
    entries = {OURS: entry(500), SCIPY: {"error": "broken"}, SCVI: entry(200)}
    assert f"did not measure {len(TARGETS)} " in tables.targets_table(results_of({"rna-memory": entries}))
    assert "**failed**" in tables.race_table(entries)


def test_targets_name_contenders_that_exist():
    races = {case.name: {each.label: entry(1) for each in case.contenders} for case in CASES}
    stages = ("normalize", "log1p", "binarize", "select", "densify", "tokenize")
    stages += ("normalize with totals", "scale", "tfidf", "tfidf as Signac", "clr by cell", "clr by feature")
    stages += ("downsample", "batch_sets", "pair", "neighbors")
    calls = ("qc", "statistics", "highly_variable")
    studies = {
        "statistics-speed": [*calls, "scanpy_qc", "scipy_qc", "scipy_statistics"],
        "statistics-memory": [call + size for call in calls for size in ("", "_tenfold")],
        "python-cost": ["seconds", "scipy_seconds"],
        "each-stage": [f"{name}, {form}" for name in stages for form in ("sparse", "dense")],
        "token-chains": ["ranks", *(way + name for name in TOKEN_CHAINS for way in ("", "numpy_"))],
        "each-stage-tokens": ["tokenize", *(way + name for name in TOKEN_STAGES for way in ("", "numpy "))],
        "controls": [f"{output}, {way}" for output in PAIRED_OUTPUTS for way in ("alone", "paired")],
        "cell-load": [
            f"{key}: {way}" for key in SCREEN_MATRICES for way in (*OUR_SCREEN_WAYS, *CELL_LOAD_WAYS)
        ],
        "cache-building": ["bytes_per_value", "build_seconds", "epoch_seconds"],
        "parquet": ["small_speed", "small_pyarrow_speed", "small_entropy", "large_entropy"],
        "first-batch": ["seconds"],
        "many-files-opening": ["plain_cellpipes", "gzip_cellpipes"],
        "many-files-streaming": ["short_bytes", "long_bytes", "long_speed", "scipy_speed"],
        "remote-h5ad": [f"{size}_open_{n}" for size in ("small", "large") for n in ("requests", "seconds")],
        "scvi-speed": [f"{name}, {side}" for name in scvi_tools.MODELS for side in ("own", "cellpipes")],
        "scvi-quality": [f"{measure}; gain" for measure in scvi_tools.ELBOS],
        "waiting": [f"{how}_{n}" for how in ("measured", "reported") for n in (0, 2)],
        "memory-epochs": [f"{when}_{n}" for when in ("early", "late") for n in (0, 2)],
        "memory-workers": ["data_fork", "data_spawn", "window"],
        "atlas-memory": [f"{use}_bytes" for use in ("uniform", "blocks", "ranks", "pairing")],
    }
    results = results_of(races) | {
        "studies": {name: dict.fromkeys(keys, 1) for name, keys in studies.items()}
    }
    assert [target.text for target in TARGETS if target.value(results) is None] == []


def test_the_atlas_is_extrapolated_to_100_million_cells_on_8_ranks():
    figures = {"ranks_bytes": 30, "ranks_before": 5e8, "ranks_seconds": 7}
    table = study_tables.atlas_table({"scale": {"atlas_cells": 10**7}, "studies": {"atlas-memory": figures}})
    assert table.endswith("| 10,000,000 cells, on each of 2 ranks | 7.0 s | 30 B | 500 MB | 28 GB |")


def test_the_report_replaces_only_its_own_section(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"above\n{block('results')}\nbetween\n{block('comparison')}\nbelow\n")
    results = results_of({"rna-h5ad": {OURS: entry(12345), SCIPY: entry(20000)}})
    report.write(results, page)
    text = page.read_text()
    assert text.startswith("above\n")
    assert text.endswith("\nbelow\n")
    assert "\nbetween\n" in text
    assert "stale" not in text
    assert "| 12,300 |" in text
    assert f"Faster: {SCIPY}." in text
    assert (tmp_path / "page.png").read_bytes().startswith(b"\x89PNG")
    report.write(results, page)
    assert page.read_text() == text


@pytest.mark.parametrize(
    ("text", "message"),
    [("prose", "results: begin"), ("<!-- results: end -->\n<!-- results: begin -->\nprose", "results: end")],
)
def test_wrong_markers_leave_every_page_alone(tmp_path, text, message):
    good, page = tmp_path / "good.md", tmp_path / "page.md"
    good.write_text(block("headline"))
    page.write_text(text)
    with pytest.raises(ValueError, match=message):
        report.write(results_of({}), good, page)
    assert page.read_text() == text
    assert good.read_text() == block("headline")


def test_the_headline_names_the_fastest_peer_that_does_the_same_work():
    prepared = {OURS: entry(500), OURS_MEMORY: entry(900), CELLSTREAM: entry(100), SCIPY: entry(200)}
    dense = {OURS: entry(50), OURS_WORKERS: entry(90), SCDATASET: entry(70), SCVI: entry(10)}
    results = results_of({"prepared": prepared, "rna-h5ad": dense | {ANNBATCH: {"error": "broken"}}})
    assert rows_of(tables.headline_table(results)) == [
        "Prepared, from a cache in memory | 900 | 200 (scipy, in memory)",
        "Prepared, straight from an h5ad | 500 | 100 (cellstream, after converting)",
        "Dense, all genes, straight from an h5ad | 50 | 70 (scDataset)",
    ]


def test_the_summary_spans_the_cases_lost_as_well_as_those_won():
    lean = entry(100) | {"peak_bytes": 2.5e7, "first_batch_seconds": 0.2}
    races = {
        "rna-h5ad": {OURS: entry(300), SCIPY: lean, SCVI: {"error": "broken"}},
        "narrow": {OURS: entry(50), SCIPY: entry(100), ANNBATCH: entry(25)},
    }
    assert rows_of(tables.peers_table(results_of(races))) == [
        "annbatch | 1 | 2.00x | 1.00x | 1.00x",
        "scipy, in memory | 2 | 0.50x to 3.00x | 1.00x to 4.00x | 0.50x to 1.00x",
    ]


def test_a_run_reaches_the_readme_and_each_page(tmp_path):
    pages = [Path(shutil.copy(page, tmp_path)) for page in report.PAGES]
    results = results_of({"prepared": {OURS: entry(777), CELLSTREAM: entry(100)}})
    results["scale"]["name"] = "quick"
    results["studies"]["scvi-speed"] = {"SCVI, own": 200, "SCVI, cellpipes": 300}
    report.write(results, *pages)
    texts = [page.read_text(encoding="utf-8") for page in pages]
    figures = ("| 777 |", "| 7.77", "| 777 |", "| SCVI | 200 | 300 | 1.50")
    for text, figure in zip(texts, figures, strict=True):
        assert figure in text
        assert "This was a trial" in text


def test_the_statistics_table_turns_seconds_into_speeds():
    studies = {
        "statistics-speed": {"qc": 0.1, "scanpy_qc": 2},
        "statistics-memory": {"qc": 7e6, "qc_tenfold": 8e6},
    }
    assert rows_of(study_tables.statistics_table(results_of({}) | {"studies": studies})) == [
        "`qc` | 100 | 5 |  | 7 MB | 8 MB"
    ]
