"""Every call that needs an accelerator in order to pin."""

import torch


def can_pin() -> bool:
    """Return whether there is an accelerator that uses pinned memory."""
    if not torch.accelerator.is_available():
        return False
    found = torch.accelerator.current_accelerator()
    return found is not None and found.type != "mps"


def current_index() -> int:
    return torch.accelerator.current_device_index()


def use_index(index: int) -> None:
    """Pin for this device on the calling thread. By default every rank would start a context on GPU 0."""
    torch.accelerator.set_device_index(index)


def is_pinned(tensor: torch.Tensor) -> bool:
    return tensor.is_pinned()


def pin(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory()


def pinned_empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Allocate from torch's caching host allocator, which alone knows when a copy has finished."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
