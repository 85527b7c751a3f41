"""Move a value of any type to a device."""

import functools
import inspect
from typing import Any

import torch

from cellpipes._runtime.seeding import require_result
from cellpipes._values import accelerator
from cellpipes._values.containers import convert_contents


def move_tensor(tensor: torch.Tensor, device: torch.device, non_blocking: bool | None) -> torch.Tensor:
    """Move a tensor. With None, the host waits unless the copy goes from pinned memory to a CUDA GPU."""
    if non_blocking is None:
        is_upload = device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided
        non_blocking = is_upload and accelerator.is_pinned(tensor)
    return tensor.to(device, non_blocking=non_blocking)


def move(value: Any, device: torch.device, non_blocking: bool | None) -> Any:
    """Move the tensors in `value`. A type that has its own `to` method is moved by that."""
    if isinstance(value, torch.Tensor):
        return move_tensor(value, device, non_blocking)
    method = getattr(type(value), "to", None)
    if not callable(method):
        return move_contents(value, device, non_blocking)
    options = (
        {"non_blocking": non_blocking} if non_blocking is not None and _takes_non_blocking(method) else {}
    )
    return require_result(value.to(device, **options), method, "method")


def move_contents(value: Any, device: torch.device, non_blocking: bool | None) -> Any:
    return convert_contents(value, lambda item: move(item, device, non_blocking))


@functools.lru_cache(maxsize=256)
def _takes_non_blocking(method: Any) -> bool:
    try:
        return "non_blocking" in inspect.signature(method).parameters
    except (TypeError, ValueError):
        return False
