import json
import os
import shlex
import subprocess

import h5py
import numpy as np
import pytest

import cellpipes
import cellpipes.simulate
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


def ensembl(*numbers):
    return [f"ENSG{number:011}" for number in numbers]


def test_several_files_with_symbols_and_with_ids(run):
    one = cells("abc", "xyz", cell_type=list("BTB"), depth=[1, 2, 3])
    one.var_names = ["CD3", "TBCE", "TBCE"]
    one.var["gene_ids"] = ensembl(1, 2, 3)
    two = cells("cd", ensembl(3, 2, 4), cell_type=list("BT"))
    paths = save(one, "one.h5ad"), save(two, "two.h5ad")
    report = json.loads(run("inspect", "*.h5ad", "--json"))
    assert [file["features"]["X"] for file in report["files"]] == [
        {"kind": "symbols", "examples": ["CD3", "TBCE"], "repeats": ["TBCE"], "id_column": "gene_ids"},
        {"kind": "Ensembl ids", "examples": ensembl(3, 2), "repeats": [], "id_column": None},
    ]
    counts = {"files": 2, "names_in_any": 5, "names_in_all": 0, "ids_in_all": 2, "merged_peaks_in_all": None}
    assert report["shared"] == {"features": {"X": counts}, "barcodes": 1, "obs": ["cell_type"]}
    out = run("inspect", *paths)
    assert "1, such as TBCE" in out
    stacked = paste(out)["cells"]
    assert (len(stacked), list(stacked.var["X"].index)) == (5, ensembl(2, 3))


def test_several_runs_with_their_own_peaks(run):
    study = cellpipes.simulate.arc("runs", 30, n_samples=2, n_rna_only=1, n_genes=20, n_peaks=40)
    report = json.loads(run("inspect", "runs/*/outs", "--json", "--qc"))
    assert [file["features"]["atac"]["kind"] for file in report["files"][:2]] == ["peaks", "peaks"]
    assert [list(file["qc"]) for file in report["files"]] == [["rna/X", "atac/X"]] * 2 + [["rna/X"]]
    beds = [map(str.split, path.read_text().splitlines()) for path in study.glob("*/outs/atac_peaks.bed")]
    one, two = ({(chrom, int(start) // 5000) for chrom, start, _ in bed} for bed in beds)
    rna, atac = report["shared"]["features"].values()
    assert (rna["files"], rna["names_in_all"], atac["files"], atac["names_in_all"]) == (3, 20, 2, 0)
    assert atac["merged_peaks_in_all"] == len(one & two)
    assert paste(report["pipeline"])["batch"]["atac"].shape == (30, len(one & two))


def test_several_files_that_do_not_stack(run, refusal):
    paths = save(cells("ab", "wx"), "one.h5ad"), save(cells("ab", ["7157", "920"]), "two.h5ad")
    out = run("inspect", *paths)
    assert "Barcodes in more than one file: 2" in out
    assert "numbers" in out
    assert "do not stack as they are" in out
    assert "--plot draws one file" in refusal("inspect", *paths, "--plot", "qc.png")
