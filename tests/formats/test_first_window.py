"""The first epoch over a remote file starts with small windows, so that its first batch comes soon."""

import threading

import numpy as np
import pytest

import cellpipes
from tests.formats.files import write_hdf5, write_zarr

# Enough for 24 blocks of 16 to be a 64th of an epoch.
N_CELLS, SIZE = 24_576, 128
VALUES = np.arange(1, N_CELLS + 1, dtype="f4")[:, None]
pytestmark = pytest.mark.usefixtures("loopback_only")


@pytest.fixture
def path(tmp_path):
    return write_hdf5(tmp_path / "x", VALUES, "dense", chunks=(16, 1), compression="gzip")


def pipe_of(cells, **options):
    return cells.shuffle(seed=0, **options).batch(SIZE).densify()


def rows_of(batches):
    batches = list(batches)
    for batch in batches:
        np.testing.assert_array_equal(batch["X"], VALUES[batch["index"].numpy()])
    return [batch["index"].tolist() for batch in batches]


def count_runs(batches):
    return 1 + np.count_nonzero(np.diff(np.sort(np.concatenate(batches))) > 1)


def test_only_the_first_epoch_of_a_remote_file_with_no_window_given_starts_small(path, web):
    remote, local = cellpipes.open(web.url(path)), cellpipes.open(path)
    with pipe_of(remote).loader() as ours, pipe_of(local).loader() as usual:
        first, first_local = rows_of(ours), rows_of(usual)
        assert rows_of(ours) == rows_of(usual)
        window = ours.state_dict()["settings"]["window"]
    assert sorted(np.concatenate(first)) == list(range(N_CELLS))
    assert count_runs(first[:3]) <= 25 < 100 < count_runs(first_local[:3])
    assert rows_of(pipe_of(remote, window=window)) == first_local


@pytest.mark.parametrize("steps", [1, 3, 20])
def test_a_state_keeps_its_order_wherever_the_file_is(path, web, steps):
    """A state of the local file is also what earlier releases wrote for the remote one."""
    remote, local = cellpipes.open(web.url(path)), cellpipes.open(path)
    for saving, resuming in ((remote, local), (local, remote), (remote, remote.cache())):
        with pipe_of(saving).loader() as loader:
            batches = iter(loader)
            seen = rows_of(next(batches) for _ in range(steps))
            state, rest = loader.state_dict(), rows_of(batches)
        assert ("first window" in state["settings"]) == (saving is remote)
        with pipe_of(resuming).loader() as loader:
            loader.load_state_dict(state)
            assert rows_of(loader) == rest
        for rank in range(2):
            with pipe_of(resuming).loader(rank=rank, world_size=2) as loader:
                loader.load_state_dict(state)
                seen += rows_of(loader)
        assert sorted(np.concatenate(seen)) == list(range(N_CELLS))


def test_the_first_batches_do_not_wait_for_the_second_window(tmp_path, web):
    cells = cellpipes.open(web.url(write_zarr(tmp_path / "x", VALUES, "dense", chunks=(16, 1))))
    with pipe_of(cells).loader() as loader:
        batches = iter(loader)
        expected = rows_of(next(batches) for _ in range(3))
    needed = {f"/x/X/c/{row // 16}/0" for row in np.concatenate(expected)}
    assert len(needed) <= 50
    are_delivered, were_in_time = threading.Event(), []

    def hold_back(request):
        if "/X/c/" in request.path and request.path not in needed:
            were_in_time.append(are_delivered.wait(20))
            are_delivered.set()

    web.intercept = hold_back
    with pipe_of(cells).loader(threads=4) as loader:
        batches = iter(loader)
        assert rows_of(next(batches) for _ in range(3)) == expected
        are_delivered.set()
        next(batches)
    assert set(were_in_time) == {True}
