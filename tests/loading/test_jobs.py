"""Several batches in a job, and the next epoch's first reads before this one ends."""

import os
import subprocess
import sys

import numpy as np
import pytest

import cellpipes
from cellpipes._compile.fused import ReadStage
from tests.loading.data import counts, order, right_epoch


@pytest.fixture
def jobs(monkeypatch):
    """The epoch and the step of each batch, for each job that a thread has read."""
    seen, run = [], ReadStage.run

    def recorded(stage, job, resources):
        seen.append([(item.info.key[1], item.info.key[4]) for item in job])
        return run(stage, job, resources)

    monkeypatch.setattr(ReadStage, "run", recorded)
    return seen


def test_small_batches_share_jobs_and_stay_their_own(source, wide, jobs):
    with cellpipes.open(source).shuffle(0, block=1, window=700).batch(5).loader(threads=1) as loader:
        batches = list(loader)
        assert (loader.stats().batches, loader.stats().cells) == (300, 1500)
    assert max(map(len, jobs)) == 16
    for batch in batches[::2]:
        (batch["X"].data if isinstance(batch["X"], cellpipes.CSR) else batch["X"]).zero_()
    for batch in batches[1::2]:
        found = batch["X"].to_dense()
        np.testing.assert_array_equal(found, wide.X[batch["index"].numpy()].toarray())
        assert batch["index"].untyped_storage().nbytes() == 5 * 8


def test_a_state_from_within_a_job_resumes_with_the_next_batch(source, workers):
    pipe = cellpipes.open(source).shuffle(0).batch(5)
    with pipe.loader(workers) as first, pipe.loader(workers) as second:
        batches = iter(first)
        for _ in range(7):
            next(batches)
        second.load_state_dict(first.state_dict())
        assert order(second) == order(pipe)[7:]


def test_a_bad_batch_raises_in_its_turn_with_its_own_step(workers):
    data = counts(600)
    cells = cellpipes.open(data)
    data.X.indices[data.X.indptr[2 * 45]] = 999
    seen = []
    with cells.batch(2).densify().loader(workers) as loader, pytest.raises(ValueError, match="999") as caught:
        seen.extend(batch["index"].tolist() for batch in loader)
    assert seen == np.arange(90).reshape(45, 2).tolist()
    assert "at step 45 of epoch 0" in caught.value.__notes__[0]


@pytest.mark.parametrize("name", ["plain", "cache"])
def test_the_next_epoch_is_begun_early_and_read_only_once(files, wide, jobs, name):
    cells = cellpipes.open(wide).cache() if name == "cache" else cellpipes.open(files[name])
    pipe = cells.shuffle(0).batch(100)
    with pipe.loader(threads=1) as loader:
        batches = iter(loader)
        first = order(next(batches) for _ in range(15))
        loader.datapipe.graph.last_node.engine._threads.submit(
            int
        ).result()  # Wait for what has been started.
        assert any(epoch == 1 for job in jobs for epoch, _ in job)
        second = right_epoch(loader, wide)
        read = [step for job in jobs for step in job]
        assert len(read) == len(set(read))
    assert [first, second] == [order(pipe), order(pipe)]


@pytest.mark.parametrize("name", ["plain", "gzip"])
def test_early_reads_are_dropped_when_another_epoch_or_seed_comes(files, wide, name, workers):
    def expected(seed, epoch):
        with cellpipes.open(files[name]).shuffle(seed).batch(100).loader() as fresh:
            fresh.set_epoch(epoch)
            return order(fresh)

    with cellpipes.open(files[name]).shuffle().batch(100).loader(workers) as loader:
        loader.seed(1)
        assert [right_epoch(loader, wide) for _ in range(2)] == [expected(1, 0), expected(1, 1)]
        loader.set_epoch(7)
        assert right_epoch(loader, wide) == expected(1, 7)
        loader.seed(2)
        assert right_epoch(loader, wide) == expected(2, 8)


def test_data_in_memory_may_change_between_epochs():
    data = counts(40)
    with cellpipes.open(data).batch(20).loader() as loader:
        for _ in range(3):
            right_epoch(loader, data)
            data.X.data *= 2


def test_a_map_never_runs_before_its_epoch(files, tmp_path):
    setting = tmp_path / "setting"
    with cellpipes.open(files["plain"]).batch(500).map(lambda _: setting.read_text()).loader(2) as loader:
        for text in "abc":
            setting.write_text(text)
            assert list(loader) == [text] * 3


@pytest.mark.slow
def test_compiling_is_announced_once_and_only_when_it_happens(tmp_path):
    script = "import cellpipes, scipy.sparse; cellpipes.CSR(scipy.sparse.eye(3))"
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    runs = [
        subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
        )
        for _ in range(2)
    ]
    assert [run.stderr.count("compiling kernels") for run in runs] == [1, 0]
