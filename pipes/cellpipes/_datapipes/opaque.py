"""Hide a datapipe's data from the graph walks and copies of third-party loaders."""

import pickle
import sys
import uuid
import weakref
from multiprocessing import context
from typing import Any, Generic, TypeVar

import cloudpickle

from cellpipes._runtime.shared_pickle import ReceivedPickle, SharedPickle

T = TypeVar("T")
_by_token: "weakref.WeakValueDictionary[str, Opaque[Any]]" = weakref.WeakValueDictionary()


class Opaque(Generic[T]):
    """Holds a datapipe's data or functions, out of reach of the graph walks and copies of other loaders."""

    def __init__(self, value: T, *, changes: bool = True) -> None:
        self.value = value
        self._changes = changes
        self._shared: SharedPickle | None = None
        self._token = uuid.uuid4().hex
        _by_token[self._token] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Opaque[T]":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # DataLoader2 copies graphs by pickling and at once unpickling them; only the caller tells us so.
        caller = sys._getframe(1)
        if caller.f_code.co_name == "clone" and caller.f_globals["__name__"].startswith("torchdata."):
            return _find, (self._token,)
        if context.get_spawning_popen() is None:
            return _load, (cloudpickle.dumps(self.value), self._changes)
        if self._shared is None or self._changes:
            self._shared = SharedPickle(self.value)
        return _load_shared, (self._shared, self._changes)


def _find(token: str) -> Opaque[Any]:
    return _by_token[token]


def _load(payload: bytes, changes: bool) -> Opaque[Any]:
    return Opaque(pickle.loads(payload), changes=changes)


def _load_shared(arrived: ReceivedPickle, changes: bool) -> Opaque[Any]:
    return Opaque(arrived.load()[0], changes=changes)
