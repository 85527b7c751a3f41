import json
import sys

import pytest

from tests.integrations.two_ranks import ONE_DEVICE_STEPS
from tests.loading.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.newest]


@pytest.fixture(scope="module")
def ranks(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "WORLD_SIZE": "2",
    }
    python.output("-m", "tests.integrations.two_ranks", folder, env=environment)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_each_cell_comes_once_an_epoch_in_a_new_order(ranks):
    first, second = (rank["unbroken"] for rank in ranks)
    epochs = [a + b for a, b in zip(first["epochs"], second["epochs"], strict=True)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(45))] * 3
    assert len(set(map(tuple, epochs))) == 3
    assert len(first["steps"]) == len(second["steps"]) == 15
    assert sorted(first["evaluated"] + second["evaluated"]) == sorted([*range(11)] * 3)


@pytest.mark.parametrize(("checkpoint", "taken"), [("step=7", 7), ("step=10", 10), ("epoch=0", 5)])
def test_each_rank_resumes_its_unbroken_run(ranks, checkpoint, taken):
    for rank in ranks:
        assert rank[checkpoint]["steps"] == rank["unbroken"]["steps"][taken:]


def test_a_trainer_on_one_device_inside_a_process_group_gets_all_cells(ranks):
    assert [sorted(epoch) for epoch in ranks[0]["alone"]["epochs"]] == [list(range(45))] * 3


def test_one_device_finishes_an_epoch_that_two_began(ranks):
    begun = [row for rank in ranks for step in rank["unbroken"]["steps"][5:7] for row in step]
    assert sorted(begun + ranks[0]["shrunk"]["epochs"][0]) == list(range(45))
    assert sorted(ranks[0]["shrunk"]["evaluated"]) == sorted([*range(11)] * 2)


@pytest.mark.parametrize("step", ONE_DEVICE_STEPS)
def test_two_devices_finish_an_epoch_that_one_began(ranks, step):
    epoch = step // 9
    first, second = (rank[f"grown {step}"] for rank in ranks)
    epochs = [a + b for a, b in zip(first["epochs"], second["epochs"], strict=True)]
    epochs[0] += [row for rows in ranks[0]["alone"]["steps"][9 * epoch : step] for row in rows]
    assert [sorted(rows) for rows in epochs] == [list(range(45))] * (3 - epoch)
    assert sorted(first["evaluated"] + second["evaluated"]) == sorted([*range(11)] * (3 - epoch))


def test_tensor_parallel_ranks_get_the_same_batches(ranks):
    first, second = (rank["tensor parallel"] for rank in ranks)
    assert first == second
    assert [sorted(epoch) for epoch in first["epochs"]] == [list(range(45))] * 3


def test_without_a_distributed_sampler_each_rank_gets_all_cells(ranks):
    for rank in ranks:
        assert [sorted(epoch) for epoch in rank["unsharded"]["epochs"]] == [list(range(45))] * 3
        assert rank["unsharded"]["evaluated"] == [*range(11)] * 3
