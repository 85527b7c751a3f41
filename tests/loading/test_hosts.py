"""Our pipes under a stock DataLoader2 and torch's DataLoader: each cell once, and a new order each epoch."""

import tracemalloc

import pytest
from torch.utils.data import DataLoader
from torchdata.dataloader2 import DataLoader2, InProcessReadingService, MultiProcessingReadingService

import cellpipes
from tests.loading.data import assert_right, counts, epochs, order, right_epoch, slow
from tests.loading.processes import needs_proc, nothing_left

pytestmark = pytest.mark.newest

SERVICES = {
    "none": lambda: None,
    "in process": InProcessReadingService,
    "stock workers": lambda: MultiProcessingReadingService(2),
    "ours": cellpipes.ReadingService,
    "our workers": lambda: cellpipes.ReadingService(2),
}


@pytest.fixture(params=SERVICES)
def service(request):
    return SERVICES[request.param]()


def assert_new_orders(loader, data, count=3):
    assert len({str(right_epoch(list(iter(loader)), data)) for _ in range(count)}) == count


def test_dataloader2_gives_each_cell_once_in_new_orders(small, service):
    pipe = cellpipes.open(small).shuffle().batch(10).map(lambda batch: batch)
    with DataLoader2(pipe, reading_service=service) as loader:
        loader.seed(3)
        assert_new_orders(loader, small)


@pytest.mark.slow
def test_dataloader2_reads_a_compressed_file(files, wide, service):
    pipe = cellpipes.open(files["gzip"]).shuffle(0, block=16, window=512).batch(128).densify()
    with DataLoader2(pipe, reading_service=service) as loader:
        assert [right_epoch(loader, wide) for _ in range(2)] == epochs(pipe)


def test_dataloader2_pins_and_attaches_in_the_training_process(small, service):
    objects = [object() for _ in range(small.n_obs)]
    pipe = cellpipes.open(small).shuffle(0).batch(10).densify().attach("object", objects).pin()
    with DataLoader2(pipe, reading_service=service) as loader:
        assert_new_orders(loader, small, 2)
        for batch in loader:
            assert batch["object"] == [objects[row] for row in batch["index"]]


@pytest.mark.slow
def test_dataloader2_starts_a_whole_epoch_after_a_break(small, service):
    pipe = cellpipes.open(small).shuffle(0).batch(2)
    with DataLoader2(pipe, reading_service=service) as loader:
        assert_right(next(iter(loader)), small)
        assert right_epoch(loader, small) == epochs(pipe)[1]


def test_a_loaders_iterator_is_limited_and_resumed_like_dataloader2s(small):
    pipe = cellpipes.open(small).shuffle(0).batch(10)
    with pipe.loader() as loader:
        batches = iter(loader)
        batches.limit(4)
        first = order(batches)
        batches.limit(None)
        batches.resume()
        assert len(first) == 4
        assert first + order(batches) == order(pipe)


def test_dataloader2_with_more_workers_than_batches(small):
    pipe = cellpipes.open(small).shuffle(0).batch(60)
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(3)) as loader:
        assert_new_orders(loader, small, 2)


@pytest.mark.slow
def test_dataloader2_does_not_copy_the_data(wide, small, service):
    other, pipe = (cellpipes.open(each).batch(1).header(2) for each in (small, wide))
    with DataLoader2(other, reading_service=service) as loader:
        order(loader)  # The first one imports modules and fills Python's own caches.
    order(pipe)
    tracemalloc.start()
    try:
        with DataLoader2(pipe, reading_service=service) as loader:
            assert order(loader)[0] == [0]
        assert tracemalloc.get_traced_memory()[1] < wide.X.data.nbytes / 3
    finally:
        tracemalloc.stop()


@needs_proc
def test_our_service_shards_among_ranks_and_cleans_up_under_dataloader2(small):
    pipe = cellpipes.open(small).shuffle(0).batch(10)
    with nothing_left():
        loader = DataLoader2(pipe, reading_service=cellpipes.ReadingService(2, rank=1, world_size=2))
        assert [order(loader), order(loader)] == epochs(pipe, rank=1, world_size=2)
        next(iter(loader))
        del loader


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), slow(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("seed", [slow(0), None])
def test_torchs_dataloader_gives_each_cell_once_in_new_orders(small, workers, persistent, seed):
    pipe = cellpipes.open(small).shuffle(seed).batch(10).map(lambda batch: batch).pin()
    loader = DataLoader(pipe, batch_size=None, num_workers=workers, persistent_workers=persistent)
    assert len(loader) == 11
    assert type(next(iter(loader))) is cellpipes.Batch
    assert_new_orders(loader, small)
    right_epoch(pipe, small)


@pytest.mark.slow
def test_torchs_dataloader_reads_a_compressed_file_and_its_batches_can_be_kept(files, wide, workers):
    pipe = cellpipes.open(files["gzip"]).shuffle(0).batch(64).densify()
    assert_new_orders(DataLoader(pipe, batch_size=None, num_workers=workers), wide, 2)


@pytest.mark.slow
def test_a_pipe_that_was_iterated_directly_still_changes_its_order_under_a_host(workers):
    data = counts(50)
    pipe = cellpipes.open(data).shuffle(0).batch(5)
    order(pipe)
    assert_new_orders(DataLoader(pipe, batch_size=None, num_workers=workers), data)
    assert_new_orders(pipe, data)
