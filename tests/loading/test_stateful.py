"""Epochs and resume under torch's DataLoader and torchdata's StatefulDataLoader."""

import copy
import itertools
import pickle
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe, get_worker_info

from tests.loading.data import assert_refused, epochs, flat, numbers, order, rows_of, slow

# The refusals read names in torch's call stack.
pytestmark = pytest.mark.newest

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
LASTING = {**FORKED, "persistent_workers": True}
SPAWNED = {**LASTING, "multiprocessing_context": "spawn"}
SERVED = {**LASTING, "multiprocessing_context": "forkserver"}
needs_prefetch = pytest.mark.skipif(
    "prefetch" not in IterDataPipe.functions, reason="this torchdata has no datapipes"
)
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


REMEDIES = r"(?s)(?=.*pipe\.as_dataset\(\))(?=.*pipe\.loader\()"


class Holder(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


class StatefulHolder(Holder):
    def state_dict(self):
        return self.batches.state_dict()

    def load_state_dict(self, state):
        self.batches.load_state_dict(state)


class EagerHolder(StatefulHolder):
    def __iter__(self):
        return map(copy.copy, self.batches)


@pytest.mark.parametrize("setup", [{}, slow(FORKED)], ids=["none", "forked"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.filter(bool),
        Holder,
        pytest.param(lambda pipe: Holder(pipe.prefetch(2)), marks=needs_prefetch),
        lambda pipe: Holder(pipe.loader()),
        lambda pipe: Holder(pipe.as_dataset()),
        lambda pipe: StatefulHolder(pipe.as_dataset()),
    ],
    ids=["bare", "chained", "held", "held thread", "held loader", "hidden state", "late start"],
)
# torchdata's destructor fails on an iterator whose constructor raised.
@pytest.mark.filterwarnings("ignore:.*_StatefulMultiProcessingDataLoaderIter.__del__")
def test_what_a_stateful_loader_could_not_resume_is_refused(stateful, wrap, setup):
    assert_refused(stateful(wrap(pipe_of()), **setup), REMEDIES)


@WORKER_SETUPS
def test_a_dataset_resumes_through_one_that_passes_its_state_on(stateful, setup):
    pipe = pipe_of(None)
    seen, states = record(stateful(EagerHolder(pipe.as_dataset()), **setup))
    assert seen == flat(epochs(pipe, 3))
    loader = stateful(EagerHolder(pipe_of(None).as_dataset()), **setup)
    loader.load_state_dict(pickle.loads(states[7]))
    assert order(loader) + order(loader) == seen[8:]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.filterwarnings("ignore:.*_StatefulMultiProcessingDataLoaderIter.__del__")
def test_a_worker_that_inherits_no_call_stack_tells_the_same_cases_apart(stateful, method):
    setup = {"num_workers": 1, "multiprocessing_context": method}
    assert_refused(stateful(StatefulHolder(pipe_of().as_dataset()), **setup), REMEDIES)
    assert order(stateful(EagerHolder(pipe_of().as_dataset()), **setup)) == order(pipe_of())


def test_a_state_of_another_dataset_is_refused(stateful):
    other, loader = stateful(Holder(range(9))), stateful(pipe_of().as_dataset())
    next(iter(other))
    loader.load_state_dict(other.state_dict())
    assert_refused(loader, "skip that epoch's first 1 batches")


def test_a_map_style_dataset_may_use_a_pipe_to_make_an_item(stateful):
    class Sums(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, number):
            return sum(flat(order(numbers(number + 3).batch(2))))

    assert list(stateful(Sums(), **FORKED)) == [3, 6]


def test_a_state_that_the_training_process_loaded_reaches_workers_or_is_refused():
    saved, dataset = pipe_of().as_dataset(), pipe_of().as_dataset()
    saved.set_epoch(2)
    dataset.load_state_dict(saved.state_dict())
    loader = DataLoader(dataset, batch_size=None, **FORKED)
    assert [order(loader), order(loader)] == epochs(pipe_of(), 4)[2:]
    next(iter(saved))
    dataset.load_state_dict(saved.state_dict())
    assert_refused(loader, "cannot share out")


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


@pytest.mark.parametrize(
    "setup",
    [{}, FORKED, LASTING, slow(SPAWNED), slow(SERVED)],
    ids=["none", "forked", "lasting", "spawned", "served"],
)
def test_a_pipe_in_torchs_loader_has_a_loaders_epochs(setup):
    pipe, same_seeds, seen = pipe_of(), torch.Generator(), []
    loader = DataLoader(pipe, batch_size=None, generator=same_seeds, **setup)
    for _ in range(3):
        same_seeds.manual_seed(0)
        seen.append(order(loader))
    assert seen == epochs(pipe, 3)


def test_an_epoch_that_persistent_workers_would_not_run_is_refused():
    pipe = pipe_of()
    loader, expected = DataLoader(pipe, batch_size=None, **LASTING), epochs(pipe, 5)
    for epoch in (3, 4):
        pipe.set_epoch(epoch)
        assert order(loader) == expected[epoch]
    pipe.set_epoch(0)
    assert_refused(loader, REMEDIES)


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


class Making(Holder):
    def __iter__(self):
        yield from self.batches()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Holder(pipe_of()), REMEDIES),
        (lambda: Holder(pipe_of().filter(bool)), REMEDIES),
        (lambda: Holder(pipe_of().loader(rank=0, world_size=1)), REMEDIES),
        (lambda: Making(pipe_of().loader), REMEDIES),
        (lambda: Making(pipe_of().as_dataset), "__init__"),
    ],
    ids=["pipe", "chained", "loader", "new loader", "new dataset"],
)
def test_what_each_worker_would_repeat_is_refused(make, message):
    assert_refused(DataLoader(make(), batch_size=None, **FORKED), message)


@WORKER_SETUPS
def test_a_dataset_inside_another_has_a_loaders_epochs(setup):
    pipe = pipe_of(None)
    loader = DataLoader(Holder(pipe.as_dataset()), batch_size=None, **setup)
    assert [order(loader), order(loader)] == epochs(pipe)


def test_a_worker_may_make_a_loader_of_its_own_share():
    dataset = Making(lambda: pipe_of().loader(rank=get_worker_info().id, world_size=2))
    assert sorted(flat(order(DataLoader(dataset, batch_size=None, **FORKED)))) == list(range(53))


def test_a_late_worker_keeps_the_epochs_of_a_dataset_that_is_cycled():
    pipe = pipe_of(size=30)
    dataset = pipe.as_dataset()
    cycled = Making(lambda: itertools.chain(dataset, dataset, dataset))
    loader = DataLoader(cycled, batch_size=None, worker_init_fn=start_late, **FORKED)
    assert order(loader) == flat(epochs(pipe, 3))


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
