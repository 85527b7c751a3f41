"""Convert between arrays and tensors, and allocate the host memory in which results are built."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch

from cellpipes._imports import pd
from cellpipes._runtime.resources import Resources
from cellpipes._types import Allocate, Array
from cellpipes._values import accelerator
from cellpipes._values.ranges import cast_into, require_room

NUMPY_FLOATS: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype("f4"),
    torch.float64: np.dtype("f8"),
}
TORCH_TYPES: dict[np.dtype[Any], torch.dtype] = {
    dtype: getattr(torch, dtype.name)
    for dtype in map(np.dtype, [bool, *np.typecodes["AllInteger"], np.float16, np.float32, np.float64])
}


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


def output_allocator(resources: Resources) -> Allocate:
    """Return the allocator for arrays that become part of a batch."""
    return functools.partial(_pinned_array, resources.device_index) if resources.pins else resources.allocate


def _pinned_array(device_index: int | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    with accelerator.using(device_index):
        block = accelerator.pinned_empty((max(n_bytes, 1),), torch.uint8)
    return block.numpy()[:n_bytes].view(dtype).reshape(shape)


def output_tensor(values: Array, resources: Resources) -> torch.Tensor:
    """Wrap a contiguous result. If results are to be pinned, one that was not built so is copied."""
    values = widened(values)
    if not resources.pins:
        return torch.from_numpy(values)
    if (owner := _tensor_behind(values)) is None:
        copy = _pinned_array(resources.device_index, values.shape, values.dtype)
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


def cast_dense(values: torch.Tensor, name: str, dtype: torch.dtype, resources: Resources) -> torch.Tensor:
    """Return a dense tensor in this type, where it lies. One that needs no cast is not pinned here."""
    if values.dtype == dtype or values.device.type != "cpu" or values.requires_grad:
        require_room(values, dtype, name)
        return values.to(dtype)
    bits = output_allocator(resources)(tuple(values.shape), np.dtype(f"i{dtype.itemsize}"))
    cast_into(bits, values, dtype, name)
    return output_tensor(bits, resources).view(dtype)


def split(values: torch.Tensor, lengths: Sequence[int]) -> Sequence[torch.Tensor]:
    """Cut a tensor into the views of several batches.

    Unlike plain views these count their changes apart, so changing one batch upsets no other's graph.
    """
    return values.unsafe_split_with_sizes(lengths)


def holds_tensors(values: object) -> bool:
    """Return whether this is a tensor or a list of them, which pandas would take for labels."""
    first = values[0] if isinstance(values, list | tuple) and values else values
    return isinstance(first, torch.Tensor)


def as_array(values: object) -> Array:
    """Convert a tensor on any device, or any other sequence."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, list | tuple) and holds_tensors(values):
        return np.array([as_array(value) for value in values])
    return np.asarray(values)


def is_mask(values: object) -> TypeGuard[pd.Series]:
    """Return whether this is a Series of bools. After a join or a reindex, pandas holds them as objects."""
    return isinstance(values, pd.Series) and (
        pd.api.types.is_bool_dtype(values)
        or (values.dtype == object and pd.api.types.infer_dtype(values) == "boolean")
    )


def mask_array(mask: pd.Series, of_what: str) -> Array:
    if missing := mask.isna().sum():
        raise ValueError(f"The mask has no value for {missing} of the {of_what}. Fill these in.")
    return np.asarray(mask.to_numpy(bool))
