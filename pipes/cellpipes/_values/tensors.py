"""Arrays to tensors, and the host memory in which results are built."""

import math
from typing import Any

import numpy as np
import torch

from cellpipes._kernels.arithmetic import has_all_bits
from cellpipes._runtime.resources import Resources
from cellpipes._types import Allocate, Array
from cellpipes._values import accelerator
from cellpipes._values.ranges import Checks, can_always_cast

NUMPY_FLOATS: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype("f4"),
    torch.float64: np.dtype("f8"),
}
TORCH_TYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(name): getattr(torch, name)
    for name in [
        "bool",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "float16",
        "float32",
        "float64",
    ]
}
_EXPONENT_BITS = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F800000}


def batch_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type that batches hold: torch has next to no operations on wide unsigned types."""
    is_awkward = stored.kind == "u" and stored.itemsize > 1
    return np.dtype(f"i{min(2 * stored.itemsize, 8)}") if is_awkward else stored


def widened(values: Array) -> Array:
    """Return the values in their `batch_dtype`, or as float64 if even that cannot hold them."""
    if values.dtype.kind != "u" or values.dtype.itemsize == 1:
        return values
    fits = values.dtype.itemsize < 8 or values.max(initial=0) <= np.iinfo(np.int64).max
    return values.astype(batch_dtype(values.dtype) if fits else np.float64)


def as_tensor(values: Array) -> torch.Tensor:
    return torch.from_numpy(widened(values))


def tensor_if_array(value: Any) -> Any:
    """Wrap a user's array, copying it if torch could not share it. Any other value passes."""
    if isinstance(value, np.ndarray):
        return as_tensor(np.require(value, requirements=["C", "W", "E"]))
    return value


def pinned_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Do as `np.empty`, in pinned memory."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    return (
        accelerator.pinned_empty((max(n_bytes, 1),), torch.uint8).numpy()[:n_bytes].view(dtype).reshape(shape)
    )


def output_allocator(resources: Resources) -> Allocate:
    """Return the allocator for arrays that become part of a batch."""
    return pinned_array if resources.pins else resources.allocate


def output_tensor(values: Array, resources: Resources) -> torch.Tensor:
    """Wrap a contiguous result. If results are to be pinned, one that was not built so is copied."""
    values = widened(values)
    if not resources.pins:
        return torch.from_numpy(values)
    if (owner := _tensor_behind(values)) is None:
        copy = pinned_array(values.shape, values.dtype)
        copy[...] = values
        return output_tensor(copy, resources)
    # It must rest on the storage that torch allocated, or the allocator would lose track of its copies.
    offset = (values.ctypes.data - owner.data_ptr()) // values.itemsize if values.size else 0
    empty = torch.empty(0, dtype=TORCH_TYPES[values.dtype], device="cpu")
    return empty.set_(owner.untyped_storage(), offset, values.shape)  # type: ignore[call-overload,no-any-return]


def _tensor_behind(values: Array) -> torch.Tensor | None:
    base = values.base
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, torch.Tensor) else None


def require_room(values: torch.Tensor, dtype: torch.dtype, name: str) -> None:
    """Refuse a cast that would wrap around or overflow. On a device this waits, unless no value could."""
    if can_always_cast(values.dtype, dtype) or not values.numel():
        return
    if not dtype.is_floating_point:
        # torch cannot compare the wide unsigned types.
        values = values if values.dtype.is_signed or values.dtype.itemsize == 1 else values.double()
        values = torch.stack(values.detach().aminmax())
    checks = Checks(name)
    checks.cast(values, dtype)
    checks.finish()


def cast_into(bits: Array, values: torch.Tensor, dtype: torch.dtype, name: str) -> None:
    """Cast a tensor on the host into an array of integers of the new type's size, if its values fit."""
    if not bits.size:
        return
    torch.from_numpy(bits).view(dtype).copy_(values)
    if can_always_cast(values.dtype, dtype):
        return
    # Looking for infinity in the narrow result is several times faster than the whole check.
    if dtype not in _EXPONENT_BITS or has_all_bits(bits.reshape(-1), _EXPONENT_BITS[dtype]):
        require_room(values, dtype, name)


def cast_dense(values: torch.Tensor, name: str, dtype: torch.dtype, resources: Resources) -> torch.Tensor:
    """Return a dense tensor in this type, where it lies. One that needs no cast is not pinned here."""
    if values.dtype == dtype or values.device.type != "cpu" or values.requires_grad:
        require_room(values, dtype, name)
        return values.to(dtype)
    bits = output_allocator(resources)(tuple(values.shape), np.dtype(f"i{dtype.itemsize}"))
    cast_into(bits, values, dtype, name)
    return output_tensor(bits, resources).view(dtype)
