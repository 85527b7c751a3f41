import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import cellpipes
from cellpipes._cli.sources import parse_sources
from tests.cli.files import cells, save

COMMANDS = [("demo",), ("inspect",), ("bench",), ("repack", "out.h5ad")]


def test_version_and_help(run, attempt):
    assert run("--version") == f"cellpipes {cellpipes.__version__}\n"
    assert attempt().status == 2
    for command, *_ in COMMANDS:
        assert command in run("--help")
        assert run(command, "--help").startswith(f"usage: cellpipes {command}")


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: words[0])
def test_a_bad_file_gets_one_message_that_names_it(refusal, command):
    whole = Path(save(cells(), "whole.h5ad")).read_bytes()
    Path("cut.h5ad").write_bytes(whole[: len(whole) // 2])
    Path("text.h5ad").write_text("cell,gene\n")
    Path("empty.h5ad").touch()
    for name in ("missing.h5ad", "cut.h5ad", "text.h5ad", "empty.h5ad"):
        assert name in refusal(command[0], name, *command[1:])


def test_errors_name_flags_and_not_keywords(refusal):
    data = cells()
    data.X, data.layers["counts"] = None, data.X
    assert "--matrix from: 'layers/counts'" in refusal("bench", save(data, "in.h5ad"))


def test_sources():
    Path("day=1.h5ad").touch()
    paths = ["day=1.h5ad", "runs/day=2.h5ad", "https://example.org/a.h5ad?key=1"]
    assert parse_sources(paths) == paths
    samples = [{"rna": "r1", "atac": "a1"}, {"rna": "r2", "atac": "x=2"}]
    assert parse_sources(["rna=r1", "atac=a1", "rna=r2", "atac=x=2"]) == samples
    assert parse_sources(["rna=r1", "rna=r2", "atac=a1", "atac=x=2"]) == samples


@pytest.mark.slow
@pytest.mark.parametrize("words", [("demo", "--steps", "1000000"), ("bench", "--seconds", "100")])
def test_ctrl_c_ends_everything_quietly(words):
    with subprocess.Popen(
        [sys.executable, "-m", "cellpipes", *words, save(cells(600, 20), "in.h5ad")],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            while not (children := psutil.Process(process.pid).children(recursive=True)):
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.2)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)
            os.killpg(process.pid, signal.SIGINT)
            err = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert err.endswith("Interrupted.\n")
    assert "Traceback" not in err
    alive = psutil.wait_procs(children, timeout=5)[1]
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
