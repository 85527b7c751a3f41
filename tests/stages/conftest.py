import dataclasses
import functools
import os
import warnings

import anndata
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.overrides import TorchFunctionMode

import cellpipes
from cellpipes._compile import transfer
from cellpipes._feeds import derive
from cellpipes._rowpass import triton_pass
from cellpipes._values import accelerator, csr


class PretendAccelerator:
    """Stands in for the few calls that need a GPU, and records them."""

    def __init__(self):
        self.copied, self.allocated, self.indices = [], [], set()

    def is_pinned(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return any(address == known.untyped_storage().data_ptr() for known in self.copied + self.allocated)

    def pin(self, tensor):
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
        self.copied.append(
            torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        )
        return self.copied[-1].copy_(tensor)

    def pinned_empty(self, shape, dtype):
        tensor = torch.full(shape, 99, dtype=dtype, device="cpu")
        self.allocated.append(tensor)
        return tensor


@pytest.fixture
def pretend_accelerator(monkeypatch):
    pretend = PretendAccelerator()
    monkeypatch.setattr(accelerator, "can_pin", lambda: True)
    monkeypatch.setattr(accelerator, "current_index", lambda: 3)
    monkeypatch.setattr(accelerator, "use_index", pretend.indices.add)
    for name in ("is_pinned", "pin", "pinned_empty"):
        monkeypatch.setattr(accelerator, name, getattr(pretend, name))
    return pretend


@pytest.fixture
def no_accelerator(monkeypatch):
    monkeypatch.setattr(accelerator, "can_pin", lambda: False)


class TorchCalls(TorchFunctionMode):
    """Records the names of the torch functions that this thread calls."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(getattr(function, "__name__", ""))
        return function(*args, **(kwargs or {}))


@functools.cache
def prove_path(path, device):
    """Show from outside which code takes a logarithm, lest tests compare the host's kernels with themselves.

    The fixtures patch private names, and such a patch does nothing once the code no longer looks there.
    """
    counts = scipy.sparse.csr_matrix(np.float32([[0, 1, 3]]))
    pipe = cellpipes.open(anndata.AnnData(counts)).batch().to(device).log1p("X").densify()
    with pipe.loader(threads=1) as loader:
        list(loader)  # The first batch compares a new Triton kernel with torch.
        with TorchCalls() as calls:
            [batch] = loader
    np.testing.assert_allclose(batch["X"].cpu(), np.log1p(counts.toarray()), rtol=1e-6)
    assert ("[decode" in repr(pipe)) == (path not in ("host kernels", "device code on the CPU"))
    assert ("log1p" in calls.names) == (path in ("device code on the CPU", "torch operations"))


@pytest.fixture(
    params=["host kernels", "device code on the CPU", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def device(request, monkeypatch):
    """Where to send batches, so that both implementations of each operation have their values checked."""
    if request.param == "device code on the CPU":
        monkeypatch.setattr(csr, "runs_on_host", lambda values: False)
    name = "cuda" if request.param == "cuda" else "cpu"
    prove_path(request.param, name)
    return name


@pytest.fixture(
    params=["torch operations", "Triton's interpreter", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def packed_device(request, monkeypatch):
    """A device to which rows go packed. The CPU stands in for a GPU, with either way of decoding them."""
    if request.param != "cuda":
        monkeypatch.setattr(transfer, "takes_packed_rows", lambda device: True)
        monkeypatch.setattr(derive, "_as_device", lambda device: device and torch.device(device))
    if request.param == "Triton's interpreter":
        builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
        # A third of its time would go to checks of overflow, whose results it drops unless it is debugging.
        options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
        monkeypatch.setattr(builder, "options", options)
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("Triton runs on the GPU here")
        monkeypatch.setattr(triton_pass, "runs_triton", lambda device: True)
    name = "cuda" if request.param == "cuda" else "cpu"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Triton kernel")  # Falling back would hide a wrong kernel.
        warnings.simplefilter("ignore", RuntimeWarning)  # The interpreter computes masked lanes too.
        prove_path(request.param, name)
        triton_pass._choose_decoder.cache_clear()
        yield name
    triton_pass._choose_decoder.cache_clear()
