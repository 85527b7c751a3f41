"""Real ranks under torchrun on gloo: one launch on two ranks, then one on three."""

import json

import pytest

from tests.loading.data import flat
from tests.loading.processes import needs_proc, run_ranks

pytestmark = [pytest.mark.slow, needs_proc, pytest.mark.timeout(900)]


def launch(python, world_size, backend, folder, files, **options):
    folder.mkdir()
    arguments = folder, backend, files["plain"], files["gzip"]
    run_ranks(python, world_size, "tests.loading.scripts.ranks", *arguments, **options)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world_size)]


@pytest.fixture(scope="module")
def launches(python, files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    # A backend that is named otherwise, as NCCL is, makes the ranks talk through their store.
    return {
        2: launch(python, 2, "gloo", folder / "two", files, fresh=True),
        3: launch(python, 3, "cpu:gloo", folder / "three", files),
    }


@pytest.fixture(params=[2, 3])
def reports(request, launches):
    return launches[request.param]


def assert_shared_out(by_rank, n_cells):
    assert sorted(flat(flat(by_rank))) == list(range(n_cells))
    assert len({len(batches) for batches in by_rank}) == 1
    assert all(flat(by_rank))


def test_ddp_trains_on_each_cell_once_with_equal_steps_and_a_drawn_seed(reports):
    runs = [report["train"] for report in reports]
    n_cells, steps = {2: (5, 2), 3: (1001, 11)}[len(reports)]
    first, second = ([own["epochs"][epoch] for own in runs] for epoch in range(2))
    assert_shared_out(first, n_cells)
    assert_shared_out(second, n_cells)
    assert first != second
    for own in runs:
        assert own["len"] == len(own["epochs"][0]) == steps
        assert own["weights"] == runs[0]["weights"] != own["first weights"]
        assert own["state"] == runs[0]["state"]


def test_ranks_are_read_when_iteration_starts(reports):
    assert_shared_out([report["built early"] for report in reports], 40)


def test_an_impossible_cut_raises_on_every_rank(reports):
    for report in reports:
        assert f"same number of steps on {len(reports)} rank" in report["impossible"]


@pytest.mark.parametrize("what", ["barcodes", "cells", "size", "seed", "transforms", "epoch"])
def test_ranks_that_disagree_all_raise_and_show_both_sides(reports, what):
    for report in reports:
        (line,) = (line for line in report["disagreements"][what].splitlines() if f" {what}: " in line)
        assert "on rank 0" in line
        assert f"on rank {len(reports) - 1}" in line


def test_one_rank_alone_can_see_all_cells(reports):
    for batches in reports[0]["alone"]:
        assert_shared_out([batches], 10)


def test_each_rank_reads_about_its_share_of_the_bytes(reports):
    for share in flat(report["shares"] for report in reports):
        assert 0.7 < share * len(reports) < 1.3


def test_an_epoch_begun_on_two_ranks_ends_on_three(launches):
    before, after = ([report["resume"] for report in launches[size]] for size in (2, 3))
    assert [len(batches) for batches in before + after] == [7, 7, 17, 17, 17]
    assert sorted(flat(flat(before + after))) == list(range(1001))


def test_inference_mode_and_a_default_device_do_not_disturb_the_agreement(reports):
    assert_shared_out([report["evaluation"] for report in reports], 11)


def test_a_foreign_shuffle_shares_its_seed(reports):
    assert_shared_out([[report["third_party"]] for report in reports], 60)


def test_torchs_dataloader_shards_among_ranks_and_workers(reports):
    assert_shared_out([report["torch"] for report in reports], 60)


def test_no_worker_is_left(reports):
    assert not flat(report["children"] for report in reports)
