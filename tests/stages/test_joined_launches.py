"""A device makes several batches at once, and each is the batch that the host makes alone."""

import gc
import weakref

import anndata
import numpy as np
import pytest
import scipy.sparse
import torch

import cellpipes
from cellpipes._compile import transfer
from cellpipes._rowpass.triton_pass import DevicePass
from cellpipes._values import accelerator

RANDOM = np.random.default_rng(0)
# The cells have very different numbers of genes, and some have none.
COUNTS = RANDOM.integers(1, 6, (38, 40)) * (
    RANDOM.random((38, 40)) < RANDOM.choice([0, 0.1, 0.3, 0.9], (38, 1))
)
GENES = [31, 2, 17, 5, 8, 9, 22, 39]


def cells(counts=COUNTS):
    data = anndata.AnnData(scipy.sparse.csr_matrix(counts.astype(np.float32)))
    return cellpipes.open(data).assign(total=counts.sum(axis=1) + 1.0)


@pytest.fixture
def launches(packed_device, monkeypatch):
    """Fills with the number of rows of each matrix that is made on the device."""
    counts, run = [], DevicePass.run
    monkeypatch.setattr(DevicePass, "run", lambda *given: counts.append(given[1].n_rows) or run(*given))
    return counts


def masked(pipe, **options):
    return pipe.tokenize("X", 24, cls=50, eos=51, pad=52, **options).mask_tokens("X", 0.4, token=53)


PIPES = {
    "sparse": lambda pipe: pipe.normalize("X", totals="total", out="Y"),
    "selected": lambda pipe: pipe.select("X", GENES).bin("X", 4, out="bins"),
    "dense bins": lambda pipe: pipe.select("X", GENES).densify().bin("X", 4).tokenize("X", 5, values=True),
    "drawn tokens": lambda pipe: masked(pipe, order="feature"),
    "trimmed": lambda pipe: masked(pipe, trim=True),
    "trimmed to a multiple": lambda pipe: masked(pipe, trim=5),
    "masked values": lambda pipe: (
        pipe.bin("X", 5)
        .tokenize("X", 30, values=True, trim=True)
        .mask_tokens("X", 0.5, token=-1, values=True)
    ),
}


@pytest.mark.parametrize("build", PIPES.values(), ids=PIPES)
def test_batches_that_are_made_at_once_equal_the_hosts(packed_device, launches, build):
    expected = list(build(cells().shuffle(0).batch(3)))
    found = list(build(cells().cache(device=packed_device).shuffle(0).batch(3)).loader(threads=1))
    assert max(launches) == 9
    for ours, theirs in zip(found, expected, strict=True):
        assert list(ours) == list(theirs)
        for key, value in ours.to("cpu").items():
            if isinstance(value, cellpipes.CSR):
                assert torch.equal(value.indptr, theirs[key].indptr)
                assert torch.equal(value.indices, theirs[key].indices)
                torch.testing.assert_close(value.data, theirs[key].data)
            else:
                assert value.is_contiguous()
                torch.testing.assert_close(value, theirs[key])


def test_a_launch_takes_bounded_memory_which_is_freed_with_its_batches(packed_device, launches, monkeypatch):
    monkeypatch.setattr(transfer, "_LAUNCH_BYTES", 20_000)
    counts = np.tile(COUNTS, (2, 20))
    with cells(counts).batch(1).to(packed_device).densify().loader(threads=1) as loader:
        batches = iter(loader)
        storage = next(batches)["X"].untyped_storage()
        assert storage.nbytes() <= 10_000
        storage = weakref.ref(storage)
        for _ in range(3):
            next(batches)
        gc.collect()
        assert storage() is None
    assert max(launches) <= 3


def test_a_batch_may_be_changed_and_trained_on_whatever_became_of_those_before(packed_device, launches):
    weights = torch.ones(40, device=packed_device, requires_grad=True)
    with cells().batch(2).to(packed_device).densify().loader(threads=1) as loader:
        batches = iter(loader)
        with torch.inference_mode():
            next(batches)
        second, third = next(batches), next(batches)
        loss = (third["X"] * weights).sum()
        second["X"].fill_(7)
        [gradient] = torch.autograd.grad(loss, weights)
    assert launches == [8]
    np.testing.assert_array_equal(gradient.cpu(), COUNTS[4:6].sum(axis=0))


def test_an_error_waits_for_its_own_batch(packed_device):
    counts = COUNTS.copy()
    counts[5, 3] = -4
    batches = iter(cells(counts).batch(2).to(packed_device).log1p("X").densify().loader(threads=1))
    assert [next(batches)["index"].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="-4"):
        next(batches)


def test_batches_are_made_again_for_another_stream(packed_device, launches, monkeypatch):
    uploads, receive = [], transfer.Upload.receive
    monkeypatch.setattr(
        transfer.Upload, "receive", lambda *given: uploads.append(given[0]) or receive(*given)
    )
    with cells().batch(2).to(packed_device).densify().loader(threads=1) as loader:
        batches = iter(loader)
        found = [next(batches)]
        uploads[0].is_shared = True
        found += [next(batches) for _ in range(4)]
    assert launches == [8, 2, 2, 2, 8]
    np.testing.assert_array_equal(torch.cat([batch["X"] for batch in found]).cpu(), COUNTS[:10])


def test_a_thread_is_prepared_once_for_its_gpu(monkeypatch):
    calls = []
    monkeypatch.setattr(accelerator, "_prepared", type(accelerator._prepared)())
    monkeypatch.setattr(torch.accelerator, "set_device_index", calls.append)
    monkeypatch.setattr(torch.version, "cuda", None)
    for index in (1, 1, 2, 2):
        accelerator.use_index(index)
    assert calls == [1, 2]
