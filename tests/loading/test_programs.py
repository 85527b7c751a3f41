"""Whole programs: how their workers start, and how they end."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from tests.loading.processes import PATIENCE, has_ended, needs_proc, run, script, started, wait_for

pytestmark = [pytest.mark.slow, needs_proc, pytest.mark.timeout(900)]


@pytest.mark.parametrize("method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.newest)])
def test_lambdas_local_classes_and_data_in_memory_reach_the_workers(files, method):
    output, errors = run(script("starting", method, files["gzip"]))
    assert output == "done\n"
    assert "Traceback" not in errors
    assert "deprecat" not in errors.lower()


@pytest.mark.newest
def test_loaders_that_outlive_the_modules_end_in_silence(files):
    assert run(script("outliving", files["gzip"])) == ("", "")


@pytest.mark.newest
def test_importing_and_iterating_print_nothing():
    code = "import cellpipes; list(cellpipes.itemwise(range(4)).batch(2).loader(workers=1))"
    assert run([sys.executable, "-c", code]) == ("", "")


def test_a_script_with_no_main_guard_is_told_so(tmp_path):
    path = tmp_path / "unguarded.py"
    path.write_text(
        "import cellpipes\nlist(cellpipes.itemwise([0]).batch(1).loader(1, start_method='spawn'))\n"
    )
    with started([sys.executable, path]) as process:
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 1
    assert 'needs an `if __name__ == "__main__":` guard' in errors.splitlines()[-1]


@pytest.mark.parametrize(
    ("ending", "method"),
    [
        ("break", "fork"),
        pytest.param("ctrl-c", "fork", marks=pytest.mark.newest),
        ("kill", "fork"),
        ("break", "spawn"),
        ("kill", "forkserver"),
    ],
)
def test_the_workers_end_with_the_program(files, ending, method):
    with started(script("ending", "exit" if ending == "break" else "wait", method, files["gzip"])) as process:
        workers = [int(pid) for pid in process.stdout.readline().split()]
        assert len(workers) == 2, process.stderr.read()
        if ending == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        elif ending == "kill":
            process.kill()
        # The pipes close only when every process that inherited them has ended.
        errors = process.communicate(timeout=PATIENCE)[1]
        wait_for(lambda: all(map(has_ended, workers)))
    assert process.returncode == {"break": 0, "ctrl-c": -signal.SIGINT, "kill": -signal.SIGKILL}[ending]
    if ending == "ctrl-c":
        assert errors.count("Traceback") == 1
        assert errors.endswith("KeyboardInterrupt\n")
    else:
        assert errors == ""


def test_a_killed_run_restarts_to_the_same_weights(python, files, tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    unbroken.mkdir(), broken.mkdir()
    training = "-m", "tests.loading.scripts.training", files["gzip"]
    python.output(*training, unbroken, 0)
    # The first checkpoint falls on an epoch's last batch, and the second within an epoch.
    for workers, step in [(0, 14), (2, 6)]:
        killed = python.run(*training, broken, workers, step)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    python.output(*training, broken, 1)
    (steps, expected), (steps_left, found) = (torch.load(path / "final.pt") for path in (unbroken, broken))
    assert (steps, steps_left) == (36, 20)
    assert torch.equal(found, expected)


def test_a_really_small_dev_shm_gives_one_warning_and_right_batches(files):
    confined = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("private mount namespaces are not permitted here")
    output, errors = run([*confined, *script("small_shm", files["gzip"])])
    assert output == "done\n"
    assert errors.count("CellpipesWarning: Shared memory (/dev/shm) is full") == 1
