"""Epochs and resume under torch's DataLoader and torchdata's StatefulDataLoader."""

import copy
import pickle
import time
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.loading.data import epochs, flat, numbers, order, rows_of, slow

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
LASTING = {**FORKED, "persistent_workers": True}
SPAWNED = {**LASTING, "multiprocessing_context": "spawn"}
WORKER_SETUPS = pytest.mark.parametrize(
    "setup", [{}, FORKED, slow(LASTING)], ids=["none", "forked", "lasting"]
)


@pytest.fixture
def stateful():
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    return lambda dataset, **options: kind(dataset, batch_size=None, **options)


def pipe_of(seed=0, size=8):
    return numbers(53).shuffle(seed, block=2, window=16).batch(size)


def record(loader, before_epoch=lambda epoch: None):
    """Return three epochs' batches, and the state after each batch."""
    seen, states = [], []
    for epoch in range(3):
        before_epoch(epoch)
        for batch in loader:
            seen.append(rows_of(batch))
            states.append(pickle.dumps(loader.state_dict()))
    return seen, states


@WORKER_SETUPS
def test_a_dataset_resumes_in_any_epoch_with_its_drawn_seed(stateful, setup):
    pipe = pipe_of(None)
    seen, states = record(stateful(pipe.as_dataset(), **setup))
    assert seen == flat(epochs(pipe, 3))
    for taken in (10, 14) if setup else range(1, 15):
        loader = stateful(pipe_of(None).as_dataset(), **setup)
        loader.load_state_dict(pickle.loads(states[taken - 1]))
        rest = order(loader) + order(loader)
        assert rest == seen[taken : (taken + 13) // 7 * 7]


@WORKER_SETUPS
def test_a_state_from_between_epochs_starts_the_next(stateful, setup):
    first, second = (stateful(pipe_of().as_dataset(), **setup) for _ in range(2))
    order(first), order(first)
    second.load_state_dict(first.state_dict())
    assert order(second) == epochs(pipe_of(), 3)[2]


@WORKER_SETUPS
def test_a_bare_pipe_resumes_if_it_is_told_its_epoch(stateful, setup):
    pipe, again = pipe_of(), pipe_of()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*StatefulDataLoader")
        seen, states = record(stateful(pipe, **setup), pipe.set_epoch)
        loader = stateful(again, **setup)
        loader.load_state_dict(pickle.loads(states[9]))
        again.set_epoch(1)
        assert order(loader) == seen[10:14]
    assert seen == flat(epochs(pipe, 3))


def test_a_bare_pipe_that_could_not_resume_warns(stateful):
    drawn = pipe_of(None)
    drawn.set_epoch(0)
    for pipe in (pipe_of(), drawn):
        with pytest.warns(UserWarning, match=r"pipe\.as_dataset\(\)"):
            order(stateful(pipe))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*StatefulDataLoader")
        assert order(stateful(numbers(3).batch(2))) == [[0, 1], [2]]


def test_a_state_of_other_options_or_ranks_is_refused():
    dataset = pipe_of().as_dataset()
    next(iter(dataset))
    with pytest.raises(ValueError, match="size: 8 in the state, 9 in this pipe"):
        pipe_of(size=9).as_dataset().load_state_dict(dataset.state_dict())
    with pytest.raises(ValueError, match="ranks: 1 in the state, 2 in this pipe"):
        pipe_of().as_dataset(rank=0, world_size=2).load_state_dict(dataset.state_dict())


@pytest.mark.parametrize("setup", [{}, FORKED, slow(LASTING)], ids=["none", "forked", "lasting"])
def test_a_pipe_counts_on_from_its_set_epoch(setup):
    pipe, expected = pipe_of(), epochs(pipe_of(), 6)
    pipe.set_epoch(4)
    loader = DataLoader(pipe, batch_size=None, **setup)
    assert [order(loader), order(loader)] == expected[4:]
    pipe.set_epoch(2)
    assert [order(pipe), order(pipe)] == expected[2:4]


@pytest.mark.parametrize("setup", [{}, LASTING, slow(SPAWNED)], ids=["none", "lasting", "spawned"])
def test_a_dataset_has_a_loaders_batches_and_its_set_epoch_reaches_the_workers(setup):
    expected = epochs(pipe_of(), 6, rank=1, world_size=2)
    dataset = copy.deepcopy(pipe_of().as_dataset(rank=1, world_size=2))
    loader = DataLoader(dataset, batch_size=None, **setup)
    assert len(loader) == 4
    next(iter(loader))
    assert order(loader) == expected[1]
    dataset.set_epoch(5)
    assert order(loader) == expected[5]


def test_a_dataset_refuses_what_it_cannot_keep_right():
    with pytest.raises(ValueError, match="cannot share a drawn seed"):
        iter(pipe_of(None).as_dataset(rank=0, world_size=2))
    with pytest.raises(TypeError, match="no position to save"):
        numbers(4).batch_from([[0]]).as_dataset()


class Holder(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in self.batches:
                yield batch, " ".join(str(each.message) for each in caught)


def test_a_pipe_that_every_worker_would_repeat_warns():
    _, warned = zip(*DataLoader(Holder(pipe_of()), batch_size=None, **FORKED), strict=True)
    assert "each of the 2 workers gets every cell" in warned[0]
    batches, warned = zip(*DataLoader(Holder(pipe_of().as_dataset()), batch_size=None, **FORKED), strict=True)
    assert order(batches) == epochs(pipe_of())[0]
    assert "every cell" not in warned[0]


def start_late(worker):
    time.sleep(0.3 * worker)


@pytest.mark.parametrize("chosen", [None, 5])
@pytest.mark.parametrize("setup", [FORKED, LASTING], ids=["forked", "lasting"])
def test_a_worker_that_starts_after_its_epoch_was_left_stays_in_step(setup, chosen):
    dataset = pipe_of().as_dataset()
    same_seeds = torch.Generator()
    loader = DataLoader(dataset, batch_size=None, worker_init_fn=start_late, generator=same_seeds, **setup)
    same_seeds.manual_seed(0)
    next(iter(loader))
    if chosen is not None:
        dataset.set_epoch(chosen)
    same_seeds.manual_seed(0)
    assert order(loader) == epochs(pipe_of(), 6)[chosen or 1]
