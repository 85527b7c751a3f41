"""Arrays to tensors, and new dense tensors on the host."""

from typing import Any

import numpy as np
import torch

from cellpipes._runtime.pickling import INTEGER_OF_SIZE
from cellpipes._runtime.resources import Resources
from cellpipes._storage.matrix import Array, RowSpans
from cellpipes._values import accelerator
from cellpipes._values.given import as_array
from cellpipes._values.rows import canonical, fill_dense

NUMPY_FLOATS: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype("f4"),
    torch.float64: np.dtype("f8"),
}


def as_tensor(values: Array) -> torch.Tensor:
    """Wrap an array, widening the unsigned types on which torch has next to no operations."""
    if values.dtype.kind == "u" and values.dtype.itemsize > 1:
        fits = values.dtype.itemsize < 8 or values.max(initial=0) <= np.iinfo(np.int64).max
        values = values.astype(np.int32 if values.dtype.itemsize == 2 else np.int64 if fits else np.float64)
    return torch.from_numpy(values)


def tensor_if_array(value: Any) -> Any:
    """Wrap a user's array, copying it if torch could not share it. Any other value passes."""
    if isinstance(value, np.ndarray):
        return as_tensor(np.require(value, requirements=["C", "W", "E"]))
    return value


def _require_room(values: Array, dtype: torch.dtype, name: str) -> None:
    """Refuse a cast to integers that would wrap around."""
    if not values.size:
        return
    limits = torch.iinfo(dtype)
    for extreme in (values.min().item(), values.max().item()):
        if not limits.min - 1 < extreme < limits.max + 1:
            raise OverflowError(f"{name} holds {extreme}, which {dtype} cannot. Densify to a wider dtype.")


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def host_empty(
    shape: tuple[int, ...], dtype: torch.dtype, pinned: bool, resources: Resources
) -> torch.Tensor:
    if pinned:
        return accelerator.pinned_empty(shape, dtype)
    if dtype in NUMPY_FLOATS:
        return torch.from_numpy(resources.allocate(shape, NUMPY_FLOATS[dtype]))
    return torch.from_numpy(resources.allocate(shape, np.dtype(f"i{dtype.itemsize}"))).view(dtype)


def dense_from_spans(
    spans: RowSpans, width: int, name: str, dtype: torch.dtype, pinned: bool, resources: Resources
) -> torch.Tensor:
    """Scatter sparse rows straight into their final tensor."""
    out = host_empty((len(spans.starts), width), dtype, pinned, resources)
    if dtype in NUMPY_FLOATS:
        fill_dense(spans, out.numpy(), name, resources)
        return out
    # numba has no half floats: torch casts the few stored values, and the kernel places their bits.
    indptr, indices, data = canonical(spans, width, name, resources)
    if _is_integer(dtype):
        _require_room(data, dtype, name)
    bits = INTEGER_OF_SIZE[dtype.itemsize]
    cast = as_tensor(data).to(dtype).view(bits).numpy() if len(data) else np.empty(0, f"i{dtype.itemsize}")
    fill_dense(
        RowSpans(indptr[:-1], indptr[1:], indices, cast, True), out.view(bits).numpy(), name, resources
    )
    return out


def cast_dense(
    values: torch.Tensor, name: str, dtype: torch.dtype, pinned: bool, resources: Resources
) -> torch.Tensor:
    """Give a dense tensor this type, where it lies. One that needs no cast is left for the pinning stage."""
    if values.dtype == dtype or values.device.type != "cpu" or values.requires_grad:
        return values.to(dtype)
    if _is_integer(dtype):
        _require_room(as_array(values), dtype, name)
    return host_empty(tuple(values.shape), dtype, pinned, resources).copy_(values)
