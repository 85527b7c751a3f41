import json
import os
import shlex
import subprocess

import h5py
import numpy as np
import pytest

import cellpipes
from cellpipes._cli import inspect as columns
from tests.cli.files import PUBLIC_FILES, cells, paired, save, save_mtx


def paste(out):
    """Run the printed code, and give its variables."""
    variables = {}
    exec(out[out.index("import cellpipes") :], variables)
    return variables


@pytest.mark.parametrize("name", PUBLIC_FILES)
def test_public_files_are_described_and_their_pipelines_run(run, shared_data, name):
    report = json.loads(run("inspect", shared_data / name, "--json"))
    out = run("inspect", shared_data / name)
    assert report["pipeline"] in out
    pasted = paste(out)
    assert len(pasted["batch"]["index"]) == min(256, report["cells"])
    opened = cellpipes.open(shared_data / name, matrices=list(report["matrices"]))
    assert len(opened) == report["cells"]
    batch = opened.fetch([0])
    for key, matrix in report["matrices"].items():
        assert matrix["shape"] == [opened.present[key].sum(), batch[key].shape[1]]


def test_the_report_of_a_mosaic(run):
    rna, atac = cells("abcd", cell_type=list("BTBT"), depth=[0.5, 1, 2, 3]), cells("cde", "pq")
    rna.layers["raw counts"], rna.X = rna.X.tocsc(), rna.X.toarray() - 0.5
    atac.X = (atac.X > 0).astype(np.int8)
    path = save(paired(rna=rna, atac=atac), 'é "1" \\.h5mu', compression="gzip")
    report = json.loads(run("inspect", path, "--json"))
    assert (report["format"], report["cells"], report["modalities"]) == ("h5mu", 5, {"rna": 4, "atac": 3})
    assert report["overlaps"] == [{"modalities": ["rna", "atac"], "cells": 2}]
    assert {key: (m["layout"], m["compression"], m["values"]) for key, m in report["matrices"].items()} == {
        "rna/X": ("dense", "gzip", "signed"),
        "rna/layers/raw counts": ("csc", "gzip", "counts"),
        "atac/X": ("csr", "gzip", "binary"),
    }
    assert report["obs"]["rna:cell_type"] == {"kind": "labels", "classes": 2, "examples": ["B", "T"]}
    assert report["obs"]["rna:depth"]["kind"] == "float64"
    batch = paste(report["pipeline"])["batch"]
    assert batch["rna"].sum() == rna.layers["raw counts"].sum()
    assert any("cell_type" in key for key in batch)


@pytest.mark.parametrize("form", ["csc", "mtx"])
def test_past_the_limit_it_gives_a_command_and_then_a_pipeline(run, monkeypatch, form):
    data = cells(20, 10)
    data.X = data.X.tocsc()
    path = save(data, "my cells.h5ad") if form == "csc" else save_mtx(data, "my cells")
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "100")
    report = json.loads(run("inspect", path, "--json"))
    assert {(m["layout"], m["needs_repack"]) for m in report["matrices"].values()} == {(form, True)}
    assert report["repack"] in run("inspect", path)
    run(*shlex.split(report["repack"])[1:])
    batch = paste(report["pipeline"])["batch"]
    assert sum(values.sum() for values in batch.values() if values.ndim == 2) == data.X.sum()


def test_a_huge_matrix_is_not_read(run):
    with h5py.File(save(cells(2000, 2000), "huge.h5ad"), "r+") as file:
        file["X"].attrs["encoding-type"] = "csc_matrix"
        for part, dtype in (("data", np.float32), ("indices", np.int32)):
            del file["X"][part]
            file["X"].create_dataset(part, (10**11,), dtype, chunks=(10**5,), fillvalue=3)
    matrix = json.loads(run("inspect", "huge.h5ad", "--json", "--missing-chunks", "fill"))["matrices"]["X"]
    assert (matrix["stored_values"], matrix["values"], matrix["needs_repack"]) == (10**11, "counts", True)


def test_long_columns_are_described_from_their_start(run, monkeypatch):
    save(cells(40, kind=["a"] * 39 + ["b"], name=[f"x{i}" for i in range(40)], n=range(40)), "in.h5ad")
    whole = json.loads(run("inspect", "in.h5ad", "--json"))["obs"]
    monkeypatch.setattr(columns, "HEAD", 10)
    assert json.loads(run("inspect", "in.h5ad", "--json"))["obs"] == whole
    assert [column["kind"] for column in whole.values()] == ["labels", "text", "int64"]


def test_what_cannot_be_loaded_is_said(run):
    data = cells()
    data.X = None
    data.obsm["cube"] = np.zeros((6, 2, 2))
    out = run("inspect", save(data, "in.h5ad"))
    assert "has no X" in out
    assert "obsm/cube cannot be loaded" in out
    assert "import cellpipes" not in out
    out = run("inspect", save(paired(rna=cells("ab"), atac=cells("cd", "pq")), "in.h5mu"))
    assert "no barcode in common" in out


ODD = "\n\nforged\n\x1b[2J\x9b\u202e"


def assert_plain(text):
    lines = text.split("\n")
    assert all(line.isprintable() for line in lines)
    assert not any(line.strip().startswith("forged") for line in lines)


@pytest.mark.parametrize("name", ['a&key=123456",obs=1)#', "a?sig=123456'\\ $(y) `z`", f"-{ODD}"])
def test_a_files_name_is_printed_as_text(run, monkeypatch, name):
    data = cells()
    data.X = data.X.tocsc()
    os.rename(save(data, "in.h5ad"), name := f"{name}.h5ad")
    out = run("inspect", "--", name)
    assert_plain(out)
    np.testing.assert_array_equal(paste(out)["cells"].fetch(range(6))["X"].to_dense(), data.X.toarray())
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "10")
    command = json.loads(run("inspect", "--json", "--", name))["repack"]
    assert command.isprintable()
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"], text=True).split("\0")
    assert os.path.samefile(words[2], name)
    assert_plain(run(*words[1:-1]))


def test_names_within_a_file_are_printed_as_text(attempt, run, monkeypatch):
    data = cells(**{f"kind{ODD}": ["\x1b[2J", "\nforged"] * 3, f"depth{ODD}": range(6)})
    data.layers[ODD], data.obsm[ODD] = data.X.copy(), np.zeros((6, 2, 2))
    path = save(paired(**{f"rna{ODD}": data}), "in.h5mu")
    out = run("inspect", path)
    assert list(paste(out)["cells"].categories) == [f"kind{ODD}"]
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)  # Progress bars name the matrices.
    for words in (
        ["inspect", path, "--qc"],
        ["repack", path, "out.h5mu"],
        ["cache", path, f"cache{ODD}"],
        ["inspect", f"absent{ODD}"],
        ["inspect", path, ODD],
    ):
        outcome = attempt(*words)
        assert "forged" in outcome.out + outcome.err
        assert_plain(outcome.out + outcome.err.replace("\r", ""))
