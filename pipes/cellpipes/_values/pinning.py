"""Pin a value of any type, or move it to a device."""

import functools
import inspect
from collections import UserList, deque
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import torch

from cellpipes._runtime.seeding import require_result
from cellpipes._values import accelerator
from cellpipes._values.containers import Attached, convert_contents

Handler: TypeAlias = Callable[[Any, Callable[[Any], Any]], Any]
H = TypeVar("H", bound=Handler)


def pin_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Pin a dense or sparse tensor if it is on the CPU and can be pinned."""
    if tensor.device.type != "cpu" or not accelerator.can_pin():
        return tensor
    if tensor.layout == torch.strided:
        if accelerator.is_pinned(tensor):
            return tensor
        # Pinning keeps the strides, and cannot copy into those of an expanded tensor.
        return accelerator.pin(tensor.contiguous() if 0 in tensor.stride() else tensor)
    parts = sparse_parts(tensor)
    pinned = [pin_tensor(part) for part in parts]
    if all(new is old for new, old in zip(pinned, parts, strict=True)):
        return tensor
    options: dict[str, Any] = {"size": tensor.shape, "device": "cpu", "check_invariants": False}
    if tensor.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(pinned[0], pinned[1], is_coalesced=tensor.is_coalesced(), **options)
    return torch.sparse_compressed_tensor(pinned[0], pinned[1], pinned[2], layout=tensor.layout, **options)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the dense tensors behind a sparse one, and none for a layout that hides them."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


BUILT_IN: dict[type, Handler] = {
    torch.Tensor: lambda tensor, pin: pin_tensor(tensor),
    # The handler of `object` covers dataclasses, and passes everything else.
    **dict.fromkeys((Attached, dict, Mapping, list, tuple, deque, UserList, object), convert_contents),
}
REGISTERED: dict[type, Handler] = {}


def register(kind: type) -> Callable[[H], H]:
    if not isinstance(kind, type):
        raise TypeError(f"Write @PinMemory.register(MyType); {kind!r} is not a type.")

    def add(handler: H) -> H:
        REGISTERED[kind] = handler
        return handler

    return add


def pin(value: Any, handlers: Mapping[type, Handler] | None = None) -> Any:
    """Pin `value` by the first rule that its most specific class has."""
    tables = [table for table in (handlers, REGISTERED) if table]

    def recurse(item: Any) -> Any:
        for kind in _classes(type(item), tables):
            for table in tables:
                if kind in table:
                    result = table[kind](item, recurse)
                    return result if item is None else require_result(result, table[kind], "pin handler")
            if kind in BUILT_IN:
                return BUILT_IN[kind](item, recurse)
            if callable(vars(kind).get("pin_memory")):
                if not accelerator.can_pin():
                    return item
                return require_result(item.pin_memory(), kind.pin_memory, "method")  # type: ignore[attr-defined]
        return item

    return recurse(value)


def _classes(kind: type, tables: list[Mapping[type, Handler]]) -> list[type]:
    """List the class and its bases, with abstract bases that have handlers just before `object`."""
    bases = kind.__mro__
    abstract = [
        other for table in tables for other in table if other not in bases and issubclass(kind, other)
    ]
    return [*bases[:-1], *abstract, object]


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
