"""Pickling that leaves the bytes of arrays and tensors out of the stream, and keeps classes' identity."""

import io
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cellpipes._runtime.buffers import SMALL_BYTES
from cellpipes._types import Array

# Any tensor can be viewed as the integers of its item size, which numpy and numba understand.
INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bytes_of(buffer: pickle.PickleBuffer) -> Array:
    return np.frombuffer(buffer.raw(), np.uint8)


def lay_out(parts: list[Array]) -> tuple[list[slice], int]:
    """Return each run of bytes an aligned place in one block, and the block's size."""
    spans, size = [], 0
    for part in parts:
        spans.append(slice(size, size + part.size))
        size += -(-part.size // 64) * 64
    return spans, size


def pack(parts: list[Array], spans: list[slice], block: Array) -> None:
    for part, span in zip(parts, spans, strict=True):
        block[span] = part


def _as_is(value: Any) -> Any:
    return value


def _tensor(bits: Array, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(bits)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def reduce_array(value: Any) -> Any:
    """Reduce plain tensors and strided arrays to contiguous arrays, which protocol 5 hands out of band."""
    if type(value) is np.ndarray:
        if value.nbytes >= SMALL_BYTES and not value.flags.forc:
            return _as_is, (np.ascontiguousarray(value),)
    elif (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout == torch.strided
        and value.dtype.itemsize in INTEGER_OF_SIZE
        and value.numel() > 0
        and not (value.requires_grad or value.is_quantized or value.is_nested or vars(value))
    ):
        plain = value.resolve_conj().resolve_neg()
        return _tensor, (plain.view(INTEGER_OF_SIZE[value.dtype.itemsize]).numpy(), value.dtype)
    return NotImplemented


class _Pickler(pickle.Pickler):
    parent_class_ids: dict[type, int] | None

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type):
            return reduce_array(value)
        if _is_importable(value):
            return NotImplemented
        address = id(value) if self.parent_class_ids is None else self.parent_class_ids.get(value)
        return NotImplemented if address is None else (_find_class, (address, value.__name__))


def dumps(
    value: object,
    parent_class_ids: dict[type, int] | None,
    in_band: Callable[[pickle.PickleBuffer], bool] | None = None,
) -> bytes:
    """Pickle for the parent process, which gets its own classes back even if they have no importable name.

    `parent_class_ids` gives the parent's `id` of each class. None is for a fork, which keeps the ids.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5, buffer_callback=in_band)
    pickler.parent_class_ids = parent_class_ids
    pickler.dump(value)
    return file.getvalue()


def _is_importable(kind: type) -> bool:
    found: Any = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is kind


_found: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


def _find_class(address: int, name: str) -> type:
    kind = _found.get(address)
    unseen: list[type] = [object]
    while kind is None and unseen:
        candidate = unseen.pop()
        if id(candidate) == address:
            kind = _found[address] = candidate
        unseen.extend(type.__subclasses__(candidate))
    if kind is None or kind.__name__ != name:
        raise pickle.UnpicklingError(
            f"The class {name} was made inside a worker. Define it before the loader starts."
        )
    return kind
