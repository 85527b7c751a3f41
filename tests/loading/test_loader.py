"""Epochs, lengths, figures and options."""

import gc
import time
import tracemalloc

import numpy as np
import pytest
import torch

import cellpipes
from tests.loading.data import counts, epochs, flat, numbers, order, right_epoch, rows_of


@pytest.fixture
def pipe(small):
    return cellpipes.open(small).shuffle(0).batch(10)


def test_it_is_a_dataloader2_on_the_multiprocessing_service(pipe):
    stock = pytest.importorskip("torchdata.dataloader2")
    with pipe.loader(workers=2) as loader:
        assert isinstance(loader, stock.DataLoader2)
        assert isinstance(loader.reading_service, cellpipes.ReadingService)
        assert isinstance(loader.reading_service, stock.MultiProcessingReadingService)
        assert loader.batch_sampler is None
        assert "workers=2" in repr(loader)
        assert "the training process runs the rest" in repr(loader)


def test_each_loader_and_each_pipe_counts_its_own_epochs(pipe, workers):
    first, second = epochs(pipe, workers=workers)
    assert first != second
    assert epochs(pipe) == [first, second]
    assert [order(pipe), order(pipe)] == [first, second]
    assert epochs(pipe) == [first, second]
    assert order(pipe.densify()) == first


def test_iter_advances_the_epoch_however_far_the_last_one_got(pipe, workers):
    expected = epochs(pipe, 4)
    with pipe.loader(workers) as loader:
        iter(loader)
        assert rows_of(next(iter(loader))) == expected[1][0]
        assert loader.epoch == 2
        assert order(loader) == expected[2]
        assert order(list(loader)) == expected[3]


def test_set_epoch_chooses_the_epoch_and_counting_goes_on_from_it(pipe, workers):
    expected = epochs(pipe, 5)
    with pipe.loader(workers) as loader:
        loader.set_epoch(3)
        assert [order(loader), order(loader)] == expected[3:]
        loader.sampler.set_epoch(np.int64(1))
        assert order(loader) == expected[1]
        loader.set_epoch(1)
        assert order(loader) == expected[1]


def test_set_epoch_counts_between_iter_and_the_first_batch(pipe):
    expected = epochs(pipe, 4)
    with pipe.loader() as loader:
        batches = iter(loader)
        loader.sampler.set_epoch(2)
        assert [rows_of(next(batches)) for _ in range(len(loader))] == expected[2]
        assert order(loader) == expected[3]


def test_set_epoch_leaves_a_running_epoch_alone(pipe):
    expected = epochs(pipe, 4)
    with pipe.loader() as loader:
        batches = iter(loader)
        first = rows_of(next(batches))
        loader.set_epoch(3)
        assert [first, *order(batches)] == expected[0]
        assert order(loader) == expected[3]


def test_an_old_iterator_ends_and_the_new_one_goes_on(pipe, workers):
    with pipe.loader(workers) as loader:
        old = iter(loader)
        next(old)
        new = iter(loader)
        with pytest.raises(RuntimeError, match="invalidated"):
            next(old)
        assert order(new) == epochs(pipe)[1]


@pytest.mark.parametrize("taken", [0, 1])
def test_a_closed_loader_says_so(pipe, workers, taken):
    with pipe.loader(workers) as loader:
        batches = iter(loader)
        for _ in range(taken):
            next(batches)
    with pytest.raises(RuntimeError, match="was closed"):
        next(batches)
    with pytest.raises(RuntimeError, match="shut down"):
        iter(loader)
    loader.shutdown()


def test_len_is_this_ranks_steps_in_a_whole_epoch(pipe, small):
    with pipe.loader(rank=1, world_size=3) as loader:
        assert len(loader) == len(order(loader)) == 4
        next(iter(loader))
        assert len(loader) == 4
    assert len(pipe.loader()) == len(pipe) == 11
    with cellpipes.open(small).sample(seed=0).batch(7, by="donor").loader() as loader:
        for _ in range(5):
            assert len(loader) == len(order(loader))


def test_more_workers_than_batches(small):
    pipe = cellpipes.open(small).shuffle(0).batch(60)
    with pipe.loader(workers=5) as loader:
        assert [right_epoch(loader, small) for _ in range(2)] == epochs(pipe)


def test_an_empty_subset_gives_empty_epochs(source, workers):
    with pytest.warns(UserWarning, match="There are no cells"):
        pipe = cellpipes.open(source).subset([]).shuffle(0).batch(8).densify()
    with pipe.loader(workers) as loader:
        assert len(loader) == 0
        assert list(loader) == list(loader) == []
        loader.load_state_dict(loader.state_dict())
        assert loader.epoch == 2
        assert loader.stats().cells == 0


def test_stats_count_the_latest_epoch(pipe, workers):
    def dawdle(batch):
        time.sleep(0.002)
        return batch

    with pipe.map(dawdle).densify().loader(workers) as loader:
        assert loader.stats().cells_per_second == loader.stats().wait_share == 0
        for _ in range(2):
            for _ in loader:
                time.sleep(0.003)
        stats = loader.stats()
    assert (stats.cells, stats.batches) == (103, 11)
    assert set(stats.stage_seconds) == {"read", "map", "densify"}
    assert stats.stage_seconds["map"] >= 11 * 0.002
    assert stats.seconds - stats.wait_seconds >= 11 * 0.003
    assert 0 < stats.wait_share < 1
    assert stats.cells_per_second == 103 / stats.seconds
    assert "103 cells in 11 batches" in str(stats)


def test_building_a_loader_copies_no_data_and_draws_no_numbers(wide):
    pipe = cellpipes.open(wide).shuffle(0).batch(8).attach("blob", [bytes(5000) for _ in range(wide.n_obs)])
    before = torch.get_rng_state()
    tracemalloc.start()
    loader = pipe.loader(2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < wide.X.data.nbytes / 10
    assert torch.equal(torch.get_rng_state(), before)
    assert len(loader) == 188


def test_memory_is_flat_over_epochs(workers):
    pipe = cellpipes.open(counts(64, 2000)).shuffle(0).batch(32).densify()
    with pipe.loader(workers, threads=1) as loader:
        tracemalloc.start()
        held = []
        for _ in range(2):
            for _ in range(40):
                order(loader)
            gc.collect(1)
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert held[1] - held[0] < 4 * 32 * 2000 * 4


def test_explicit_ranks_need_a_seed_that_they_share():
    pipes = [numbers(20).shuffle().batch(4) for _ in range(2)]
    loaders = [pipe.loader(rank=rank, world_size=2) for rank, pipe in enumerate(pipes)]
    with pytest.raises(ValueError, match="cannot share a drawn seed"):
        iter(loaders[0])
    for loader in loaders:
        loader.seed(7)
    assert sorted(flat(order(loaders[0]) + order(loaders[1]))) == list(range(20))


@pytest.mark.parametrize(("cells", "min_size"), [(2, 1), (5, 2)])
def test_ranks_that_cannot_take_equal_steps_raise_at_the_start(cells, min_size):
    with pytest.raises(ValueError, match=f"{cells} cells cannot be cut.*drop_last"):
        iter(numbers(cells).batch(4, min_size=min_size).loader(rank=0, world_size=3))


@pytest.mark.parametrize(
    "options",
    [
        {"workers": -1},
        {"workers": 10**6},
        {"threads": 0},
        {"threads": 10**6},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"start_method": "thread"},
        {"rank": 0},
        {"world_size": 2},
        {"rank": 2, "world_size": 2},
    ],
    ids=str,
)
def test_a_bad_option_is_named(pipe, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pipe.loader(**options)


def test_slips_say_what_to_write(pipe, small):
    with pytest.raises(TypeError, match=r"Call \.batch"):
        cellpipes.Loader(cellpipes.open(small))
    with pytest.raises(ValueError, match="0 or more"):
        pipe.loader().set_epoch(-1)
