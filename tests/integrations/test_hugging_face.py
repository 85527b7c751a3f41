"""Real accelerate and Trainer, on two ranks and on one."""

import json

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.loading.data import assert_refused, epochs, flat, numbers, order
from tests.loading.processes import run_ranks

accelerate = pytest.importorskip("accelerate")
pytestmark = [pytest.mark.slow, pytest.mark.newest, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def ranks(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    run_ranks(python, 2, "tests.integrations.hugging_face_ranks", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", ["pipe", "pipe, workers", "dataset", "loader", "trainer, loader"])
def test_each_cell_comes_once_an_epoch_in_equal_steps_and_a_new_order(ranks, name):
    first, second = (rank[name]["epochs"] for rank in ranks)
    for epoch in range(2):
        assert len(first[epoch]) == len(second[epoch])
        assert sorted(flat(first[epoch] + second[epoch])) == list(range(641))
    assert first[0] != first[1]


def test_a_trainer_resumes_a_loader_within_its_second_epoch(ranks):
    for rank in ranks:
        first, second, resumed = rank["trainer, loader"]["epochs"]
        assert resumed == (first + second)[14:] != []


@pytest.mark.parametrize(
    "name",
    ["dispatch", "dispatch, workers", "dispatch, dataset", "shard", "shard, dataset", "trainer", "sampler"],
)
def test_what_would_lose_cells_is_refused_on_every_rank(ranks, name):
    assert all("pipe.loader()" in rank[name]["error"] for rank in ranks)


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_first_batches_continues_a_loaders_epoch(workers):
    pipe = numbers(50).shuffle(0).batch(8)
    expected = epochs(pipe, 3)
    with pipe.loader(workers) as loader:
        loader.set_epoch(1)
        rest = accelerate.skip_first_batches(loader, 3)
        assert len(rest) == 4
        batches = list(rest)
        assert order(batches) == expected[1][3:]
        assert type(batches[0]) is type(next(iter(pipe)))
        assert order(loader) == expected[2]


@pytest.mark.parametrize("mistake", ["no epoch", "drawn seed", "looked at", "loaded"])
def test_skipping_with_no_known_order_is_refused(mistake):
    with numbers(50).shuffle(None if mistake == "drawn seed" else 0).batch(8).loader() as loader:
        if mistake != "no epoch":
            loader.set_epoch(1)
        if mistake in ("looked at", "loaded"):
            next(iter(loader))
        if mistake == "loaded":
            loader.load_state_dict(loader.state_dict())
            loader.set_epoch(1)
        with pytest.raises(ValueError, match="set_epoch"):
            list(accelerate.skip_first_batches(loader, 3))


class Holder(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


@pytest.mark.parametrize(
    ("wrap", "start_method"),
    [
        (lambda pipe: pipe, None),
        (lambda pipe: pipe.prefetch(2), "fork"),
        (lambda pipe: pipe.as_dataset(), None),
        (Holder, None),
        (lambda pipe: Holder(pipe.loader()), None),
        *(
            (lambda pipe: Holder(pipe.as_dataset()), method)
            for method in (None, "fork", "spawn", "forkserver")
        ),
    ],
)
@pytest.mark.parametrize("dispatch", [True, False])
# torch's destructor fails on an iterator whose constructor raised.
@pytest.mark.filterwarnings("ignore:.*_MultiProcessingDataLoaderIter.__del__")
def test_a_prepared_dataloader_is_refused_on_one_process(wrap, start_method, dispatch):
    pipe = numbers(50).shuffle(0).batch(8).map(torch.as_tensor)
    workers = {"num_workers": 1, "multiprocessing_context": start_method} if start_method else {}
    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    loader = accelerator.prepare(DataLoader(wrap(pipe), batch_size=None, **workers))
    assert_refused(loader, r"accelerate has prepared.*pipe\.loader\(\).*pipe\.as_dataset\(\)")
    assert sorted(flat(order(pipe))) == list(range(50))
