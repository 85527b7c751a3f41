"""Hide a datapipe's data from the graph walks and copies of third-party loaders."""

import pickle
import sys
import uuid
import weakref
from multiprocessing import context
from typing import Any, Generic, TypeVar

import cloudpickle

from cellpipes._runtime.shared_pickle import Frozen, Thawing

T = TypeVar("T")
_sealed: "weakref.WeakValueDictionary[str, Sealed[Any]]" = weakref.WeakValueDictionary()


class Sealed(Generic[T]):
    """Holds a datapipe's data or functions, out of reach of the graph walks and copies of other loaders."""

    def __init__(self, value: T, *, changes: bool = True) -> None:
        self.value = value
        self._changes = changes
        self._frozen: Frozen | None = None
        self._token = uuid.uuid4().hex
        _sealed[self._token] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sealed[T]":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # DataLoader2 copies graphs by pickling and at once unpickling them; only the caller tells us so.
        caller = sys._getframe(1)
        if caller.f_code.co_name == "clone" and caller.f_globals["__name__"].startswith("torchdata."):
            return _find, (self._token,)
        if context.get_spawning_popen() is None:
            return _load, (cloudpickle.dumps(self.value), self._changes)
        if self._frozen is None or self._changes:
            self._frozen = Frozen(self.value)
        return _thaw, (self._frozen, self._changes)


def _find(token: str) -> Sealed[Any]:
    return _sealed[token]


def _load(payload: bytes, changes: bool) -> Sealed[Any]:
    return Sealed(pickle.loads(payload), changes=changes)


def _thaw(arrived: Thawing, changes: bool) -> Sealed[Any]:
    return Sealed(arrived.thaw()[0], changes=changes)
