"""Runs pipes full of things that plain pickle refuses, with the start method METHOD."""

import sys
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.datapipes.iter import IterableWrapper

import cellpipes
from tests.loading.data import assert_right, numbers, order, right_epoch, wide_counts
from tests.loading.processes import nothing_left


class InMain(NamedTuple):
    value: float


def private_bytes(array):
    """Count this process's own copies of pages in the map that holds `array`."""
    for region in psutil.Process().memory_maps(grouped=False):
        start, stop = (int(end, 16) for end in region.addr.split("-"))
        if start <= array.ctypes.data + array.nbytes // 2 < stop:
            return min(region.anonymous, region.private_dirty)
    raise LookupError("no map holds the array")


def make_pipe(data, path):
    class Local(dict):
        pass

    controls = cellpipes.open(path)
    return Local, (
        cellpipes.open(data)
        .shuffle(0)
        .batch(128)
        .map(lambda batch: Local(batch, scale=InMain(SCALE), noise=torch.rand(()).item()))
        .map(lambda batch: Local(batch, controls=controls.fetch(batch["index"][:3] // 2)))
    )


def check_ours(method, data, path):
    kind, pipe = make_pipe(data, path)
    compressed = cellpipes.open(path).shuffle(0, block=4, window=320).batch(128).densify()
    for_both = pipe.zip(compressed)
    with (
        cellpipes.Loader(for_both) as alone,
        cellpipes.Loader(for_both, workers=1, start_method=method) as with_workers,
    ):
        for _ in range(2):
            (found, dense), (expected, expected_dense) = (
                zip(*list(x), strict=True) for x in (with_workers, alone)
            )
            assert right_epoch(found, data) == order(expected)
            assert right_epoch(dense, data) == order(expected_dense)
            assert [batch["noise"] for batch in found] == [batch["noise"] for batch in expected]
            for batch in found:
                assert (type(batch), type(batch["scale"]), batch["scale"].value) == (kind, InMain, SCALE)
                assert_right(batch["controls"], data)


def check_data_is_shared_and_errors_arrive(method):
    class LocalError(Exception):
        pass

    def total(rows):
        if rows[0] == 3:
            raise LocalError("on purpose")
        return table.sum(), private_bytes(table)

    table = np.ones(4 << 20)
    with numbers(4).batch(1).map(total).loader(workers=1, start_method=method) as loader:
        batches = iter(loader)
        for _ in range(3):
            summed, private = next(batches)
            assert summed == len(table)
            assert private < table.nbytes / 4
        with pytest.raises(LocalError, match="on purpose"):
            next(batches)


def check_stream(method):
    pipe = cellpipes.Batches(IterableWrapper(range(9)).shuffle().sharding_filter()).map(lambda n: n * SCALE)
    with pipe.loader(workers=1, start_method=method) as loader:
        assert sorted(loader) == [n * SCALE for n in range(9)]


def check_other_hosts(method, data):
    pipe = cellpipes.open(data).shuffle().batch(128).map(lambda batch: cellpipes.Batch(batch, scale=SCALE))
    with DataLoader2(pipe.pin(), reading_service=MultiProcessingReadingService(2, method)) as loader:
        assert right_epoch(loader, data) != right_epoch(loader, data)
    loader = DataLoader(
        pipe, batch_size=None, num_workers=2, multiprocessing_context=method, persistent_workers=True
    )
    assert right_epoch(loader, data) != right_epoch(loader, data)


if __name__ == "__main__":
    SCALE = 2.5  # A global that workers which import this script do not get.
    METHOD, PATH = sys.argv[1:]
    if METHOD == "forkserver":
        torch.multiprocessing.set_forkserver_preload(["cellpipes"])
    DATA = wide_counts()
    check_stream(METHOD)  # It also starts multiprocessing's own services, which stay.
    with nothing_left():
        check_ours(METHOD, DATA, PATH)
    check_data_is_shared_and_errors_arrive(METHOD)
    check_other_hosts(METHOD, DATA)
    print("done")
