"""Real ranks on loopback: one launch on two, and one on three."""

import json

import pytest

import cellpipes
from tests.loading.processes import needs_proc, run_ranks
from tests.parallel import jobs

pytestmark = [pytest.mark.slow, needs_proc]


# A backend that is named otherwise, as NCCL is, makes the ranks meet through their store.
@pytest.fixture(scope="module", params=[(2, "gloo"), (3, "cpu:gloo")], ids=["two", "three"])
def reports(request, python, files, alone, tmp_path_factory):
    (size, backend), folder = request.param, tmp_path_factory.mktemp("ranks")
    run_ranks(python, size, "tests.parallel.ranks", folder, backend, files)
    assert [path.suffix for path in sorted((folder / "stopped").iterdir())] == [".packed", ".lock"]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


def test_every_rank_gets_the_bits_of_one_process(reports, alone, files):
    iterated = jobs.iterated_pca(files)
    for report in reports:
        assert (report["results"], report["iterated"]) == (alone, iterated)


def test_each_rank_reads_about_its_share(reports):
    for rank, report in enumerate(reports):
        for_pass, for_cache = report["read"]
        assert for_pass == pytest.approx(1 / len(reports), abs=0.1)
        # The first rank also copies the packed rows, which take a quarter of the file's bytes.
        assert for_cache == pytest.approx(1 / len(reports) + 0.27 * (rank == 0), abs=0.12)


def test_ranks_that_make_different_calls_all_get_an_error(reports):
    for report in reports:
        for name, error in report["mismatches"].items():
            assert str(error).startswith("ValueError: The ranks disagree"), name
        assert "'statistics' on rank 0, 'qc' on rank" in report["mismatches"]["method"]
        assert "first batch has other values" in report["mismatches"]["closure"]
        assert "'qc' on rank 0, 'the end of the block' on rank" in report["mismatches"]["one call less"]


def test_an_error_on_one_rank_raises_on_all(reports):
    last = len(reports) - 1
    for rank, report in enumerate(reports):
        assert report["failures"].pop("in a merge").startswith("ValueError: This batch has 10 features")
        for name, error in report["failures"].items():
            assert str(error).startswith("KeyError: 'a bad cell'"), name
            assert (f"in rank {last}" in error) == (rank != last)


def test_the_others_stop_reading_when_one_has_failed(reports):
    assert all(report["read beside a failure"] < 800 for report in reports)


def test_a_stopped_build_goes_on_from_the_parts_of_all_ranks(reports):
    errors, packed = zip(*(report["stopped cache"] for report in reports), strict=True)
    assert all("a bad cell" in error for error in errors)
    assert 0 < sum(packed) < jobs.N_CELLS / 2


def test_a_group_needs_only_its_own_ranks(reports, files):
    expected = jobs.bits(cellpipes.open(files / "plain.h5ad").qc("X"))
    assert [report["qc"] for report in reports[-2:]] == [expected] * 2
    assert reports[-1]["outside"] == expected
    assert all("not in the group" in report["group"] for report in reports[:-2])


def test_a_rank_that_dies_is_noticed(reports):
    assert "death" not in reports[-1]
    assert all("has probably died" in report["death"] for report in reports[:-1])
