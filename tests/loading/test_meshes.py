"""Four real ranks, of which 0 and 1 hold one copy of a model, and 2 and 3 the other."""

import json

import pytest

from tests.loading.data import epochs, flat, numbers
from tests.loading.processes import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.newest, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def seen(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    run_ranks(python, 4, "tests.loading.scripts.meshes", folder)
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]
    return {name: [report[name] for report in reports] for name in reports[0]}


@pytest.mark.parametrize("name", ["group", "mesh", "submesh", "last dimension"])
def test_ranks_of_one_model_get_the_same_batches_and_random_numbers(seen, name):
    first, its_twin, second, other_twin = (
        seen[name][rank] for rank in ((0, 2, 1, 3) if name == "last dimension" else range(4))
    )
    assert (first, second) == (its_twin, other_twin)
    assert len(first) == len(second)
    assert sorted(flat(rows for rows, _ in first + second)) == list(range(50))


@pytest.mark.parametrize("name", ["service", "dataset", "one group alone"])
def test_a_group_shards_as_its_rank_and_size_do(seen, name):
    pipe = numbers(50).shuffle(0).batch(4)
    for rank in (1, 3) if name == "one group alone" else range(4):
        assert seen[name][rank] == epochs(pipe, 1, rank=rank // 2, world_size=2)[0]


def test_a_samplers_batches_get_the_same_random_numbers_too(seen):
    assert seen["sampler"][0] == seen["sampler"][1] != seen["sampler"][2] == seen["sampler"][3]


@pytest.mark.parametrize("name", ["world", "both dimensions"])
def test_all_ranks_share_a_drawn_seed_where_no_gloo_group_can_be_made(seen, name):
    assert sorted(flat(flat(seen[name]))) == list(range(50))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("drawn", "Pass the same seed="),
        ("disagreeing", "size: 4 on rank 0, 5 on rank 1"),
        ("no dimension", "['dp', 'tp']"),
        ("wrong dimension", "mesh_dims is 'data'"),
        ("mesh as group", "as mesh="),
        ("two ways", "only one of"),
    ],
)
def test_every_rank_refuses(seen, name, words):
    assert all(words in error for error in seen[name])


def test_a_rank_outside_the_group_is_refused(seen):
    assert seen["outside"][0] is None
    assert all("not in the group" in error for error in seen["outside"][1:])
