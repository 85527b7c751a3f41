import pytest

from benchmarks import report, tables
from benchmarks.cases import CASES, OURS, SCIPY, SCVI
from benchmarks.targets import TARGETS


def entry(speed):
    figures = {"first_batch_seconds": 0.1, "peak_bytes": 1e8, "entropy": 1.0}
    return {"setting": {}, "speed": speed, "speeds": [0.9 * speed, speed], **figures}


def results_of(races):
    scale = {"name": "full", "cells": 10}
    return {"machine": "a test", "scale": scale, "races": races, "studies": {}, "conversion": {}}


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
    studies = {
        "python-cost": ["seconds", "scipy_seconds"],
        "each-stage": [f"{name}, {form}" for name in stages for form in ("sparse", "dense")],
        "cache-building": ["bytes_per_value", "build_seconds", "epoch_seconds"],
        "first-batch": ["seconds"],
        "waiting": [f"{how}_{n}" for how in ("measured", "reported") for n in (0, 2)],
        "memory-epochs": [f"{when}_{n}" for when in ("early", "late") for n in (0, 2)],
        "memory-workers": ["data_fork", "data_spawn", "window"],
        "planning": [f"{way}_{unit}" for way in ("uniform", "blocks") for unit in ("seconds", "bytes")],
    }
    results = results_of(races) | {
        "studies": {name: dict.fromkeys(keys, 1) for name, keys in studies.items()}
    }
    assert [target.text for target in TARGETS if target.value(results) is None] == []


def test_the_report_replaces_only_its_own_section(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"above\n{report.BEGIN}\nstale\n{report.END}\nbelow\n")
    results = results_of({"rna-memory": {OURS: entry(12345), SCIPY: entry(20000)}})
    report.write(results, page)
    text = page.read_text()
    assert text.startswith("above\n")
    assert text.endswith("\nbelow\n")
    assert "stale" not in text
    assert "| 12,300 |" in text
    assert f"Faster: {SCIPY}." in text
    assert (tmp_path / "page.png").read_bytes().startswith(b"\x89PNG")
    report.write(results, page)
    assert page.read_text() == text


def test_a_page_without_markers_is_left_alone(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("prose")
    with pytest.raises(ValueError, match="results: begin"):
        report.write(results_of({}), page)
    assert page.read_text() == "prose"
