"""Third-party datapipes under our loader, before and after ours."""

import os

import pytest
import torch
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torchdata.datapipes.iter import IterableWrapper

import cellpipes
from cellpipes import Loader
from tests.loading.data import epochs, flat, numbers, order, right_epoch, rows_of
from tests.loading.processes import needs_proc, nothing_left


@pytest.fixture
def pipe(small):
    return cellpipes.open(small).shuffle(0).batch(10).densify()


def run(pipe, count=1, seed=0, **options):
    with Loader(pipe, **options) as loader:
        loader.seed(seed)
        found = [list(loader) for _ in range(count)]
    return found if count > 1 else found[0]


def with_pid(value):
    return value, os.getpid()


def is_early_or_a_third(number):
    return number < 4 or number % 3 == 0


def test_header_takes_the_head_of_each_epoch(pipe, workers):
    expected = [batches[:3] for batches in epochs(pipe)]
    assert [order(batches) for batches in run(pipe.header(3), 2, workers=workers)] == expected
    assert len(Loader(pipe.header(3), workers=workers)) == 3
    assert order(pipe.header(3)) == expected[0]


@pytest.mark.filterwarnings("ignore:The length of this Header")
def test_cycle_gives_a_new_order_in_each_pass(pipe, small, workers):
    both = flat(run(pipe.cycle(2), 2, workers=workers))
    passes = [right_epoch(both[start : start + 11], small) for start in range(0, 44, 11)]
    assert len({str(batches) for batches in passes}) == 4
    assert passes[::2] == epochs(pipe)
    assert order(run(pipe.cycle().header(22))) == flat(passes[:2])
    assert len(Loader(pipe.cycle(2))) == 22


def test_a_prefetch_that_would_fill_memory_is_refused(pipe):
    with pytest.raises(ValueError, match="at most 100,000"):
        pipe.cycle().prefetch(10**9)


def test_zip_pairs_two_sources_on_each_rank(pipe, workers):
    other = numbers(6).shuffle(1).batch(2)
    options = {"rank": 1, "world_size": 2}
    pairs = run(pipe.zip(other.cycle()), workers=workers, **options)
    assert [rows_of(batch) for batch, _ in pairs] == epochs(pipe, 1, **options)[0]
    assert [rows_of(batch) for _, batch in pairs[:2]] == epochs(other, 1, **options)[0]


def test_two_branches_of_one_pipe_are_independent(pipe, small, workers):
    left, right = zip(*run(pipe.zip(pipe.log1p("X")), workers=workers), strict=True)
    assert right_epoch(left, small) == order(right)
    assert all(torch.allclose(a["X"].log1p(), b["X"]) for a, b in zip(left, right, strict=True))


def test_what_follows_a_third_party_stage_runs_in_the_training_process(workers):
    pipe = cellpipes.Batches(numbers(8).batch(2).map(with_pid).header(3)).map(with_pid)
    found = run(pipe, workers=workers)
    assert [rows.tolist() for (rows, _), _ in found] == [[0, 1], [2, 3], [4, 5]]
    assert {(early != os.getpid(), late) for (_, early), late in found} == {(workers > 0, os.getpid())}


def test_a_source_with_no_sharding_filter_runs_once_in_the_training_process(workers):
    pipe = cellpipes.Batches(IterableWrapper(range(9))).map(with_pid)
    assert run(pipe, workers=workers) == [(number, os.getpid()) for number in range(9)]


def test_a_dispatched_source_runs_once(workers):
    pipe = IterableWrapper(range(9)).sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
    assert run(pipe, workers=workers) == list(range(9))


@pytest.mark.parametrize("count", [0, 2, 50])
@pytest.mark.filterwarnings("ignore:This epoch has no steps")
def test_a_sharded_source_has_one_order_for_any_workers_and_a_new_one_each_epoch(count):
    pipe = IterableWrapper(range(count)).shuffle().sharding_filter()
    first, second = run(pipe, 2)
    assert sorted(first) == sorted(second) == list(range(count))
    assert run(pipe, 2, workers=3) == [first, second]
    assert count < 50 or second != first != run(pipe, seed=1)
    on_ranks = [run(pipe, workers=2 * rank, rank=rank, world_size=2) for rank in range(2)]
    assert on_ranks == [first[::2], first[1::2]]


def test_a_sharded_source_runs_in_the_workers_with_our_stages():
    pipe = cellpipes.Batches(IterableWrapper(range(9)).sharding_filter().map(with_pid)).map(with_pid)
    found = run(pipe, workers=2)
    assert all(early == late != os.getpid() for (_, early), late in found)
    assert len({pid for _, pid in found}) == 2


def test_workers_with_very_unequal_counts_lose_nothing():
    pipe = IterableWrapper(range(90)).sharding_filter().filter(is_early_or_a_third)
    assert sorted(run(pipe, workers=3)) == list(filter(is_early_or_a_third, range(90)))


@pytest.mark.parametrize("workers", [0, 2, 3])
def test_len_counts_what_each_worker_batches(workers):
    with Loader(IterableWrapper(range(10)).sharding_filter().batch(4), workers=workers) as loader:
        length = len(loader)
        batches = list(loader)
    assert length == len(batches)
    assert sorted(flat(batches)) == list(range(10))


class PermutingSharder(IterDataPipe):
    """Gives each number once only if every copy gets the same seed."""

    def apply_sharding(self, count, number):
        self.share = slice(number, None, count)

    def set_seed(self, seed):
        self.seed = seed

    def __iter__(self):
        yield from torch.randperm(100, generator=torch.Generator().manual_seed(self.seed))[
            self.share
        ].tolist()

    def __len__(self):
        raise NotImplementedError


def test_a_custom_sharder_gets_one_seed_in_all_workers(workers):
    first, second = run(PermutingSharder(), 2, workers=workers)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(100))


def test_torchs_seed_governs_third_party_shuffles_and_explicit_ranks_need_one():
    pipe = IterableWrapper(range(50)).shuffle().sharding_filter()
    orders = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        orders.append(list(Loader(pipe)))
    assert orders[0] == orders[1] != orders[2]
    with pytest.raises(ValueError, match="cannot share a drawn seed"):
        iter(Loader(pipe, rank=0, world_size=2))


def test_the_users_graph_is_not_changed(workers):
    pipe = IterableWrapper(range(10)).sharding_filter()
    assert run(pipe, workers=workers, rank=1, world_size=2) == [1, 3, 5, 7, 9]
    assert list(pipe) == list(range(10))


def test_forked_branches_meet_again(workers):
    left, right = IterableWrapper(range(9)).sharding_filter().fork(2)
    assert run(left.zip(right), 2, workers=workers) == [[(number, number) for number in range(9)]] * 2


def test_forked_branches_that_part_ways_share_their_source(workers):
    left, right = IterableWrapper(range(40)).sharding_filter().fork(2, buffer_size=4)
    pipe = cellpipes.Batches(left).pin().zip(right)
    assert run(pipe, workers=workers, rank=1, world_size=2) == [(n, n) for n in range(1, 40, 2)]


@pytest.mark.parametrize("ours", [True, False])
def test_sharding_twice_is_refused(pipe, ours):
    once = pipe.header(5) if ours else IterableWrapper(range(9)).sharding_filter()
    with pytest.raises(ValueError, match="sharded twice"):
        Loader(once.sharding_filter(), workers=2)


class FailsToReset(IterDataPipe):
    def reset(self):
        raise OSError("cannot rewind")

    def __iter__(self):
        yield 1


@needs_proc
def test_a_source_that_fails_to_start_raises_each_time(workers):
    with nothing_left(), Loader(FailsToReset().sharding_filter(), workers=workers) as loader:
        for _ in range(2):
            with pytest.raises(OSError, match="cannot rewind"):
                list(loader)
