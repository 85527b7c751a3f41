"""Pickling that leaves the bytes of arrays and tensors out of the stream, and keeps classes' identity.

Send users' objects to spawned processes: lambdas included, and with one copy of their arrays.

Hide a datapipe's data and functions from the graph walks and copies of third-party loaders.
"""

import contextvars
import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np
import torch

from cellpipes._runtime.resources import SMALL_BYTES, Mapping, Segment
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


class _ClassListingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also lists the classes that it meets, since the other process may get copies of them."""

    classes: list[type]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            self.classes.append(value)
        reduced = reduce_array(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class SharedPickle:
    """A value in shared memory. A process that is being spawned gets it as a `ReceivedPickle`."""

    def __init__(self, value: object) -> None:
        large: list[Array] = []

        def keep_small(buffer: pickle.PickleBuffer) -> bool:
            raw = bytes_of(buffer)
            if raw.size >= SMALL_BYTES:
                large.append(raw)
            return raw.size < SMALL_BYTES

        file = io.BytesIO()
        pickler = _ClassListingPickler(file, protocol=5, buffer_callback=keep_small)
        pickler.classes = []
        pickler.dump(value)
        pickler.dump([(kind, id(kind)) for kind in pickler.classes])
        parts = [bytes_of(pickle.PickleBuffer(file.getbuffer())), *large]
        self._spans, size = lay_out(parts)
        self.segment = Segment(size)
        pack(parts, self._spans, self.segment.array())

    def __reduce__(self) -> tuple[Any, ...]:
        return ReceivedPickle, (reduction.DupFd(self.segment.descriptor), self.segment.size, self._spans)


class ReceivedPickle:
    """A `SharedPickle` on arrival, which is unpickled when the process is ready to report errors."""

    def __init__(self, descriptor: Any, size: int, spans: list[slice]) -> None:
        number = descriptor.detach()
        # As after a fork, a process's changes are its own.
        self._memory = Mapping(number, size, copy_on_write=True).array()
        self._spans = spans
        os.close(number)

    def load(self) -> tuple[Any, dict[type, int]]:
        """Return the value, and the sender's `id` of each class in it."""
        payload, *buffers = (self._memory[span] for span in self._spans)
        unpickler = pickle.Unpickler(io.BytesIO(payload.tobytes()), buffers=buffers)
        return unpickler.load(), dict(unpickler.load())


T = TypeVar("T")

# While `copy_sharing_data` runs: the values that its pickle refers to by their place in this list.
_shared_by_copy: contextvars.ContextVar[list["Opaque[Any]"]] = contextvars.ContextVar("shared_by_copy")


class Opaque(Generic[T]):
    """Holds a value that copies share. It pickles lambdas too, and reaches spawned workers in shared memory.

    Without `changes`, all spawned workers of all epochs map the same copy.
    """

    def __init__(self, value: T, changes: bool = True) -> None:
        self.value = value
        self._changes = changes
        self._for_spawning: SharedPickle | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Opaque[T]":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if (shared := _shared_by_copy.get(None)) is not None:
            shared.append(self)
            return _find_shared, (len(shared) - 1,)
        if context.get_spawning_popen() is None:
            return _load, (cloudpickle.dumps(self.value), self._changes)
        if self._for_spawning is None or self._changes:
            self._for_spawning = SharedPickle(self.value)
        return _load_spawned, (self._for_spawning, self._changes)


def copy_sharing_data(pickle_and_unpickle: Callable[[T], T], graph: T) -> T:
    """Return a copy that holds the same `Opaque` values as `graph`."""
    token = _shared_by_copy.set([])
    try:
        return pickle_and_unpickle(graph)
    finally:
        _shared_by_copy.reset(token)


def _find_shared(place: int) -> Opaque[Any]:
    return _shared_by_copy.get()[place]


def _load(payload: bytes, changes: bool) -> Opaque[Any]:
    return Opaque(pickle.loads(payload), changes)


def _load_spawned(received: ReceivedPickle, changes: bool) -> Opaque[Any]:
    return Opaque(received.load()[0], changes)
