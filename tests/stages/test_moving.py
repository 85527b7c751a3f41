import contextlib
import functools
import types

import anndata
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from cellpipes._stages import device as devices
from cellpipes._values import streams

VALUES = scipy.sparse.random(2048, 3000, 0.05, "csr", "f4", random_state=0)


def cells():
    return cellpipes.open(anndata.AnnData(VALUES))


def test_densify_after_to_runs_on_the_device():
    [batch] = cells().batch(2048).to("meta").normalize("X").log1p("X").densify(dtype=torch.bfloat16)
    assert isinstance(batch, cellpipes.Batch)
    assert (batch["X"].device.type, batch["X"].dtype, batch["X"].shape) == (
        "meta",
        torch.bfloat16,
        VALUES.shape,
    )


def test_copies_are_queued_a_batch_early_and_each_side_waits_for_the_other(monkeypatch):
    """The order of the calls to CUDA, which are recorded instead of made."""
    calls = []

    class Stream:
        device = torch.device("cuda", 0)

        def __init__(self, device=None):
            self.events = iter(range(9))

        def wait_stream(self, other):
            calls.append("side waits for training")

        def record_event(self):
            return next(self.events)

        def wait_event(self, event):
            calls.append(f"training waits for {event}")

    @contextlib.contextmanager
    def on(stream):
        yield
        calls[-1] += " on the side"

    for name, value in {
        "is_available": lambda: True,
        "Stream": Stream,
        "current_stream": Stream,
        "current_device": lambda: 0,
        "stream": on,
        "device": contextlib.nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(streams, "_side_stream", functools.cache(Stream))
    monkeypatch.setattr(streams, "_backlog", lambda device: streams._Backlog())
    monkeypatch.setattr(
        devices, "move", lambda batch, device, non_blocking: calls.append(f"copy {batch}") or batch
    )
    for batch in cellpipes.Batches(IterableWrapper([0, 1])).to("cuda"):
        calls.append(f"train on {batch}")
    assert calls == [
        *("side waits for training", "copy 0 on the side", "training waits for 0"),
        *("side waits for training", "copy 1 on the side", "train on 0"),
        *("training waits for 1", "train on 1"),
    ]


def test_the_host_waits_only_for_copies_beyond_its_budget(monkeypatch):
    monkeypatch.setattr(streams, "_MOST_BYTES_AHEAD", 100)
    backlog, waited = streams._Backlog(), []
    for number, size in enumerate([30, 30, 30, 30, 500, 500, 1]):
        backlog.add(types.SimpleNamespace(synchronize=functools.partial(waited.append, number)), size)
        assert waited == [[], [], [], [0], [0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3, 4]][number]


def test_to_cuda_with_no_gpu_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a CUDA GPU"):
        list(cells().batch().to("cuda"))


@pytest.mark.cuda
def test_a_batch_of_cpu_gpu_sparse_and_pinned_tensors():
    batch = {
        "cpu": torch.ones(2),
        "gpu": torch.ones(2, device="cuda"),
        "pinned": torch.ones(2).pin_memory(),
        "sparse": torch.eye(2).to_sparse(),
    }
    [result] = cellpipes.PinMemory(IterableWrapper([batch], deepcopy=False))
    assert result["cpu"].is_pinned()
    assert result["sparse"].values().is_pinned()
    assert result["gpu"] is batch["gpu"]
    assert result["pinned"] is batch["pinned"]


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_densify_gives_pinned_tensors(workers):
    for batch in cells().shuffle(seed=0).batch(256).densify().pin().loader(workers):
        assert all(tensor.is_pinned() for tensor in batch.values())
        np.testing.assert_array_equal(batch["X"], VALUES[batch["index"].numpy()].toarray())


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("on_device", [True, False])
def test_batches_stay_right_while_the_gpu_lags_behind(workers, on_device):
    pipe = cells().shuffle(seed=0).batch(64)
    pipe = pipe.pin().to("cuda").densify() if on_device else pipe.densify().pin().to("cuda")
    seen = torch.zeros(VALUES.shape, device="cuda")
    for batch in pipe.loader(workers):
        torch.cuda._sleep(20_000_000)  # The batch is dropped long before the next line runs on the GPU.
        seen[batch["index"]] = batch["X"]
    np.testing.assert_array_equal(seen.cpu(), VALUES.toarray())
