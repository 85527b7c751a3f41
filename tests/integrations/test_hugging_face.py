"""Real accelerate and Trainer, on two ranks and on one."""

import json
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from tests.loading.data import epochs, flat, numbers, order
from tests.loading.processes import run_ranks

accelerate = pytest.importorskip("accelerate")
pytestmark = [pytest.mark.slow, pytest.mark.newest, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def ranks(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    run_ranks(python, 2, "tests.integrations.hugging_face_ranks", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def outcomes(ranks, name):
    if name.startswith("stateful"):
        pytest.importorskip("torchdata.stateful_dataloader")
    return [rank[name] for rank in ranks]


@pytest.mark.parametrize(
    ("name", "n_cells"),
    [
        *((name, 640) for name in ("dispatch", "dispatch, workers", "dispatch, lasting workers")),
        *((name, 640) for name in ("shard", "shard, workers", "shard, lasting workers")),
        *((name, 640) for name in ("shard, spawned worker", "unprepared", "stateful", "trainer, dispatch")),
        *((name, 650) for name in ("dispatch, short end", "shard, short end", "shard, groups", "loader")),
        *((name, 650) for name in ("trainer, shard", "trainer, loader")),
    ],
)
def test_each_cell_comes_once_an_epoch_in_a_new_order(ranks, name, n_cells):
    first, second = outcomes(ranks, name)
    assert "error" not in first
    for epoch in range(2):
        assert len(first["epochs"][epoch]) == len(second["epochs"][epoch])
        assert sorted(flat(first["epochs"][epoch] + second["epochs"][epoch])) == list(range(n_cells))
    assert first["epochs"][0] != first["epochs"][1]
    assert name == "unprepared" or not first["warnings"]


@pytest.mark.parametrize("name", ["trainer, dispatch", "trainer, shard", "trainer, loader"])
def test_a_trainer_resumes_within_its_second_epoch(ranks, name):
    for own in outcomes(ranks, name):
        first, second, resumed = own["epochs"]
        assert resumed == (first + second)[14:] != []


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        *((f"dispatch, {kind}", "pipe.loader()") for kind in ("groups", "evened", "sampler", "filter")),
        ("stateful, workers", "pipe.loader()"),
        ("dataset", "pipe.loader()"),
        ("shard, drawn seed", "seed="),
    ],
)
def test_what_would_lose_cells_is_refused(ranks, name, remedy):
    assert remedy in outcomes(ranks, name)[0]["error"]


def test_padding_by_accelerate_gives_a_warning(ranks):
    first, second = outcomes(ranks, "padded")
    rows = flat(first["epochs"][0] + second["epochs"][0])
    assert (len(rows), len(set(rows))) == (642, 641)
    assert "repeated cells" in first["warnings"][0]


def test_a_loader_that_was_left_does_not_shard_its_pipe_later(ranks):
    assert sorted(flat(ranks[1]["direct"]["epochs"][0])) == list(range(640))


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_first_batches_continues_a_loaders_epoch(workers):
    pipe = numbers(50).shuffle(0).batch(8)
    expected = epochs(pipe, 3)
    with pipe.loader(workers) as loader, warnings.catch_warnings():
        warnings.filterwarnings("error", "Skipping")
        loader.set_epoch(1)
        rest = accelerate.skip_first_batches(loader, 3)
        assert len(rest) == 4
        batches = list(rest)
        assert order(batches) == expected[1][3:]
        assert type(batches[0]) is type(next(iter(pipe)))
        assert order(loader) == expected[2]


@pytest.mark.parametrize(("seed", "epoch"), [(0, None), (None, 1)])
def test_skipping_with_no_known_order_warns(seed, epoch):
    with numbers(50).shuffle(seed).batch(8).loader() as loader:
        if epoch is not None:
            loader.set_epoch(epoch)
        with pytest.warns(UserWarning, match="set_epoch"):
            list(accelerate.skip_first_batches(loader, 3))


def tensors(seed=0):
    return numbers(50).shuffle(seed).batch(8).map(torch.as_tensor)


def test_one_process_has_a_new_order_after_a_break_and_takes_the_loaders_epoch():
    expected = epochs(tensors(), 6)
    loader = accelerate.Accelerator(cpu=True).prepare(DataLoader(tensors(), batch_size=None))
    assert [next(iter(loader)).tolist() for _ in range(3)] == [epoch[0] for epoch in expected[:3]]
    loader.set_epoch(5)
    assert order(accelerate.skip_first_batches(loader, 2)) == expected[5][2:]


def test_a_drawn_seed_on_resuming_and_a_second_batching_warn():
    prepare = accelerate.Accelerator(cpu=True).prepare
    with pytest.warns(UserWarning, match="drew its own seed"):
        list(accelerate.skip_first_batches(prepare(DataLoader(tensors(None), batch_size=None)), 2))
    with pytest.warns(UserWarning, match="takes 2 of them"):
        next(iter(prepare(DataLoader(tensors(), batch_size=2))))
