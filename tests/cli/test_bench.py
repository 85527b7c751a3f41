import time

import numpy as np
import psutil
import pytest

import cellpipes
from cellpipes._cli import bench
from tests.cli.files import cells, save


def test_it_measures_and_its_recommendation_runs(run, monkeypatch):
    monkeypatch.setattr(bench, "START_SECONDS", 60)
    save(cells(600, 20, kind=np.repeat(list("abcdef"), 100)), "in.h5ad", compression="gzip")
    before = set(psutil.Process().children(recursive=True))
    out = run("bench", "in.h5ad", "--label", "kind", "--seconds", 0.05, "--batch-size", 64)
    assert set(psutil.Process().children(recursive=True)) <= before
    rows = [line for line in out.splitlines() if "%" in line]
    assert len(rows) == 4
    assert sum("recommended" in row for row in rows) == 1
    variables = {}
    exec(out[out.index("import cellpipes") :], variables)
    assert variables["batch"]["X"].shape == (64, 20)
    assert "kind" in variables["batch"]


def test_mixing_tells_a_shuffle_from_the_stored_order():
    rows, classes = np.arange(4096), np.arange(4096) // 512
    shuffled = np.random.default_rng(1).permutation(rows)
    for labels in (classes, None):
        assert bench.mixing(np.split(shuffled, 16), labels, 4096) == pytest.approx(1, abs=0.02)
        assert bench.mixing(np.split(rows, 16), labels, 4096) < 0.4
    two_classes = [np.arange(384, 640)]
    assert bench.mixing(two_classes, classes, 4096) == pytest.approx(np.log(2) / np.log(8), abs=0.01)


def test_speed_counts_whole_windows():
    # A window of 10 batches takes 1 s to read, and no time to serve.
    arrivals = [(1.0 + batch // 10, 100 * (batch + 1)) for batch in range(29)]
    assert bench.steady_speed(arrivals, 1000) == 1000
    assert bench.steady_speed(arrivals[:10], 1000) is None


@pytest.mark.parametrize(
    ("measured", "best"),
    [
        ([(100, 1.0), (110, 1.0)], 0),
        ([(100, 1.0), (200, 0.99), (900, 0.5)], 1),
        ([(100, 0.5), (10, 0.8), (0, 1.0)], 1),
        ([(2, 1.0), (8, 1.0)], 0),
        ([(0, 1.0)], None),
    ],
)
def test_the_recommendation(measured, best):
    results = [
        bench.Result(
            bench.Setting(block, 1, 0, False),
            bench.Trial(0.1 if speed else None, speed, 0, [], speed < 10),
            mixing,
        )
        for block, (speed, mixing) in enumerate(measured)
    ]
    assert bench.recommend(results) is (None if best is None else results[best])


def test_a_setting_that_never_delivers_is_ended(monkeypatch):
    monkeypatch.setattr(bench, "START_SECONDS", 0.3)
    pipe = cellpipes.open(cells()).batch(2).map(lambda batch: time.sleep(600))
    trial = bench.run_trial(pipe, 0, 6, 0.01)
    assert (trial.first_batch, trial.cells_per_second) == (None, 0)
    assert trial.peak_bytes > 0


def test_an_error_while_loading_is_passed_on(monkeypatch):
    monkeypatch.setattr(bench, "START_SECONDS", 60)
    with pytest.raises(ZeroDivisionError):
        bench.run_trial(cellpipes.open(cells()).batch(2).map(lambda batch: 1 / 0), 0, 6, 0.01)


def test_a_useless_label_is_refused(refusal):
    save(cells(kind=["a"] * 6), "in.h5ad")
    assert "Did you mean 'kind'" in refusal("bench", "in.h5ad", "--label", "kinds")
    assert "same 'kind'" in refusal("bench", "in.h5ad", "--label", "kind")
