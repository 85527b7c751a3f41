"""Pickle values for other processes, with the bytes of arrays and tensors left out of the stream.

`dumps` serves the messages between a worker and the training process. `SharedPickle` sends users' objects to
spawned processes, lambdas included. `Opaque` keeps a pipe's data out of the copies that other loaders make.
"""

import contextvars
import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any, Generic, TypeVar, cast

import cloudpickle
import numpy as np
import torch

from cellpipes._runtime.resources import SMALL_BYTES, Mapping, Segment
from cellpipes._runtime.shared_file import SharedFile
from cellpipes._types import Array

T = TypeVar("T")

# While `copy_sharing_data` runs: the values that its pickle refers to by their place in this list.
_shared_by_copy: contextvars.ContextVar[list["Opaque[Any]"]] = contextvars.ContextVar("shared_by_copy")
# The classes that `_find_class` has found, by their `id`.
_found: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()

# Any tensor can be viewed as the integers of its item size, which numpy and numba understand.
INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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


class _Pickler(pickle.Pickler):
    parent_class_ids: dict[type, int] | None

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type):
            return _reduce_array(value)
        if _is_importable(value):
            return NotImplemented
        address = id(value) if self.parent_class_ids is None else self.parent_class_ids.get(value)
        return NotImplemented if address is None else (_find_class, (address, value.__name__))


def pack(parts: list[Array], make_block: Callable[[int], Array]) -> tuple[Array, list[slice]]:
    """Copy runs of bytes to aligned places in one new block, and return it with those places."""
    spans, size = [], 0
    for part in parts:
        spans.append(slice(size, size + part.size))
        size += -(-part.size // 64) * 64
    block = make_block(size)
    for part, span in zip(parts, spans, strict=True):
        block[span] = part
    return block, spans


def _tensor(bits: Array, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(bits)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _reduce_array(value: Any) -> Any:
    """Reduce plain tensors and strided arrays to contiguous arrays, which protocol 5 hands out of band."""
    if type(value) is np.ndarray:
        if value.nbytes >= SMALL_BYTES and not value.flags.forc:
            return np.asarray, (np.ascontiguousarray(value),)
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


def _is_importable(kind: type) -> bool:
    found: Any = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is kind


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


class _ListingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Lists the classes that it meets, of which the other process may get copies, and the files to share."""

    classes: list[type]
    files: list[SharedFile]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            self.classes.append(value)
        elif isinstance(value, SharedFile):
            self.files.append(value)
        reduced = _reduce_array(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class SharedPickle:
    """A value in shared memory. A process that is being spawned gets it as a `ReceivedPickle`."""

    def __init__(self, value: object) -> None:
        large: list[Array] = []

        def keep_small(buffer: pickle.PickleBuffer) -> bool:
            raw = np.frombuffer(buffer.raw(), np.uint8)
            if raw.size >= SMALL_BYTES:
                large.append(raw)
            return raw.size < SMALL_BYTES

        file = io.BytesIO()
        pickler = _ListingPickler(file, protocol=5, buffer_callback=keep_small)
        pickler.classes, pickler.files = [], []
        pickler.dump(value)
        self._files = pickler.files
        pickler.dump([(kind, id(kind)) for kind in pickler.classes])
        block, self._spans = pack(
            [np.frombuffer(file.getbuffer(), np.uint8), *large], lambda size: Segment(size).array()
        )
        self.segment = cast(Segment, block.base)

    def __reduce__(self) -> tuple[Any, ...]:
        files = {file.token: reduction.DupFd(file.descriptor) for file in self._files}
        return ReceivedPickle, (
            reduction.DupFd(self.segment.descriptor),
            self.segment.size,
            self._spans,
            files,
        )


class ReceivedPickle:
    """A `SharedPickle` on arrival, which is unpickled when the process is ready to report errors."""

    def __init__(self, descriptor: Any, size: int, spans: list[slice], files: dict[str, Any]) -> None:
        # Unpickling finds these by their tokens.
        self._files = [SharedFile.received(token, sent.detach()) for token, sent in files.items()]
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


class Opaque(Generic[T]):
    """Hides a datapipe's data and functions from the graph walks and copies of third-party loaders.

    Copies share the value. It pickles lambdas too, and reaches spawned workers in shared memory.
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
        return _load, (self._for_spawning, self._changes)


def copy_sharing_data(pickle_and_unpickle: Callable[[T], T], graph: T) -> T:
    """Return a copy that holds the same `Opaque` values as `graph`."""
    token = _shared_by_copy.set([])
    try:
        return pickle_and_unpickle(graph)
    finally:
        _shared_by_copy.reset(token)


def _find_shared(place: int) -> Opaque[Any]:
    return _shared_by_copy.get()[place]


def _load(sent: bytes | ReceivedPickle, changes: bool) -> Opaque[Any]:
    return Opaque(pickle.loads(sent) if isinstance(sent, bytes) else sent.load()[0], changes)
