import pytest
import torch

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


@pytest.fixture(
    params=["host kernels", "device code on the CPU", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def device(request, monkeypatch):
    """Where to send batches, so that both implementations of each operation have their values checked."""
    if request.param == "device code on the CPU":
        monkeypatch.setattr(csr, "runs_on_host", lambda values: False)
    return "cuda" if request.param == "cuda" else "cpu"
