import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import h5py
import pytest

from cellpipes._repack import layouts
from cellpipes._write.destination import scratch_folder
from tests.cli.files import cells, paired, read, save


def test_nothing_is_overwritten_unasked(run, refusal):
    Path("out.h5ad").write_text("precious")
    assert "--overwrite" in refusal("repack", save(cells(), "in.h5ad"), "out.h5ad")
    assert Path("out.h5ad").read_text() == "precious"
    run("repack", "in.h5ad", "out.h5ad", "--overwrite")
    assert read("out.h5ad").shape == (6, 4)
    assert os.stat("out.h5ad").st_mode == os.stat("in.h5ad").st_mode
    assert sorted(os.listdir()) == ["in.h5ad", "out.h5ad"]


@pytest.mark.parametrize("name", ["in.h5ad", "./in.h5ad", "soft.h5ad", "hard.h5ad"])
def test_a_source_is_never_replaced(refusal, name):
    before = Path(save(cells(), "in.h5ad")).read_bytes()
    os.symlink("in.h5ad", "soft.h5ad")
    os.link("in.h5ad", "hard.h5ad")
    assert "is a source" in refusal("repack", "in.h5ad", name, "--overwrite")
    assert "is a source" in refusal("repack", f"rna={name}", "in.h5ad", "--overwrite")
    assert Path(name).read_bytes() == before


@pytest.mark.filterwarnings("ignore")
def test_nothing_is_written_into_a_zarr_source(refusal):
    cells().write_zarr("in.zarr")
    assert "inside the source" in refusal("repack", "in.zarr", "in.zarr/X/data/0", "--overwrite")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in.h5ad out.zarr", ".h5ad or .h5mu"),
        ("in.h5ad .", "is a folder"),
        ("in.h5ad nowhere/out.h5ad", "no folder"),
        ("in.h5ad out.h5mu", "rna=PATH"),
        ("in.h5mu out.h5ad", "--matrix rna"),
        ("rna=in.h5ad in.h5ad out.h5mu", "NAME=PATH"),
        ("rna=in.h5ad rna=in.h5ad atac=in.h5ad out.h5mu", "2 for rna, 1 for atac"),
    ],
)
def test_slips_are_explained(refusal, words, message):
    save(cells(), "in.h5ad")
    save(paired(rna=cells(), atac=cells(genes="pq")), "in.h5mu")
    assert message in refusal("repack", *words.split())
    assert sorted(os.listdir()) == ["in.h5ad", "in.h5mu"]


def test_a_corrupt_source_leaves_the_old_file(refusal):
    with h5py.File(save(cells(), "in.h5ad"), "r+") as file:
        file["X/indices"][-1] = 99
    Path("out.h5ad").write_text("precious")
    assert "out of range" in refusal("repack", "in.h5ad", "out.h5ad", "--overwrite")
    assert Path("out.h5ad").read_text() == "precious"
    assert sorted(os.listdir()) == ["in.h5ad", "out.h5ad"]


def _after_each_matrix(monkeypatch, action):
    write = layouts.write_csr
    monkeypatch.setattr(layouts, "write_csr", lambda *arguments: (write(*arguments), action()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing(attempt, monkeypatch, number):
    before = signal.signal(number, signal.default_int_handler)  # A background job may ignore it.
    _after_each_matrix(monkeypatch, lambda: signal.raise_signal(number))
    try:
        assert attempt("repack", save(cells(), "in.h5ad"), "out.h5ad").status == 128 + number
    finally:
        signal.signal(number, before)
    assert os.listdir() == ["in.h5ad"]


def test_a_hangup_is_ignored_under_nohup(run, monkeypatch):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _after_each_matrix(monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))
    try:
        run("repack", save(cells(), "in.h5ad"), "out.h5ad")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert read("out.h5ad").shape == (6, 4)


PAUSING = """
import sys
from cellpipes._cli import main
from cellpipes._repack import layouts
layouts.write_csr = lambda *_: (print(flush=True), input())
main(sys.argv[1:])
"""


def hidden():
    return sorted(str(path) for folder in Path().glob(".*") for path in [folder, *folder.rglob("*")])


@pytest.mark.slow
def test_a_rerun_clears_what_a_killed_repack_left_but_not_what_a_running_one_has(run):
    source = cells()
    source.X = source.X.tocsc()
    command = [sys.executable, "-c", PAUSING, "repack", save(source, "in.h5ad"), "first.h5ad"]
    on_disk = os.environ | {"CELLPIPES_CONVERT_LIMIT": "0"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=on_disk) as first:
        try:
            first.stdout.readline()
            in_use = hidden()
            assert len(in_use) == 5  # With the draft, the lock, and the conversion's folder and file.
            run("repack", "in.h5ad", "second.h5ad")
        finally:
            first.kill()
    assert hidden() == in_use
    run("repack", "in.h5ad", "first.h5ad")
    assert sorted(os.listdir()) == ["first.h5ad", "in.h5ad", "second.h5ad"]


def abandon(name):
    """Leave a folder as a killed process would."""
    with scratch_folder(Path()) as folder:
        (folder / "draft").write_text("unfinished")
        shutil.copytree(folder, "copy")
    return Path("copy").rename(name)


def test_a_rerun_removes_nothing_that_cellpipes_did_not_write(run):
    abandon("kept")
    (abandon(".cellpipes-shared") / "notes").write_text("precious")
    os.symlink("kept", ".cellpipes-link")
    os.mkdir(".cellpipes-mine")
    for name in (".cellpipes-file", ".cellpipes-mine/draft", ".cellpipes-mine/lock"):
        Path(name).write_text("precious")
    before = hidden()
    run("repack", save(cells(), "in.h5ad"), "out.h5ad")
    assert set(before) - set(hidden()) == {".cellpipes-shared/draft", ".cellpipes-shared/lock"}
    assert sorted(os.listdir("kept")) == ["draft", "lock"]


@pytest.mark.filterwarnings("always:.* holds an unfinished file")  # The command prints it.
def test_what_another_machine_left_is_named_and_kept(attempt, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "node7")
        folder = abandon(".cellpipes-far")
    outcome = attempt("repack", save(cells(), "in.h5ad"), "out.h5ad")
    assert outcome.status == 0
    assert ".cellpipes-far holds an unfinished file from node7" in outcome.err
    assert (folder / "draft").exists()


def test_a_file_that_appears_meanwhile_is_kept(refusal, monkeypatch):
    _after_each_matrix(monkeypatch, lambda: Path("out.h5ad").write_text("precious"))
    assert "exists" in refusal("repack", save(cells(), "in.h5ad"), "out.h5ad")
    assert Path("out.h5ad").read_text() == "precious"


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.5, 0.9999])
def test_running_out_of_room_is_an_error_and_no_crash(python, run, share):
    run("repack", save(cells(1000, 100, kind=list("ab") * 500), "in.h5ad"), "whole.h5ad")
    limit = int(share * os.path.getsize("whole.h5ad"))
    script = f"""
import resource, runpy
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
runpy.run_module("cellpipes", run_name="__main__")
"""
    done = python.run("-c", script, "repack", "in.h5ad", "out.h5ad")
    assert done.returncode == 1, done.stderr
    assert "File too large" in done.stderr
    assert "Traceback" not in done.stderr
    assert sorted(os.listdir()) == ["in.h5ad", "whole.h5ad"]
