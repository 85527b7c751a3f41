"""Hide a datapipe's data and functions from the graph walks and copies of third-party loaders."""

import contextvars
import pickle
from collections.abc import Callable
from multiprocessing import context
from typing import Any, Generic, TypeVar

import cloudpickle

from cellpipes._runtime.shared_pickle import ReceivedPickle, SharedPickle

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
