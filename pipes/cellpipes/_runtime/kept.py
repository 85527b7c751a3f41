"""The one policy for what stays in memory without the user asking for it.

Readers may keep what would be slow to get again, such as a shard's index. All of it shares one budget in each
process, and what was used longest ago makes room. A reader must therefore be able to get any of it again.
"""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

# It has room for the 128 row groups that a shuffle of parquet files has open, at about 7 MB each.
BUDGET = 1 << 30
# A download, or a list of converted files, is kept only up to this size, so that several fit together.
LARGEST = BUDGET // 4
# Counted for each entry beyond its own size, so that the budget also bounds their number.
_ENTRY_BYTES = 4096

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Kept(Generic[K, V]):
    """One reader's values within the budget. They go when it does, and a pickled copy starts empty."""

    def __init__(self) -> None:
        self._values: dict[K, V] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, ()

    def keys(self) -> list[K]:
        with _lock:
            return list(self._values)

    def get(self, key: K) -> V | None:
        with _lock:
            if key in self._values:
                _ledger.sizes.move_to_end((weakref.ref(self), key))
            return self._values.get(key)

    def pop(self, key: K) -> V | None:
        """Take a value out, so that no other thread can use it."""
        with _lock:
            return _ledger.remove(weakref.ref(self), key)

    def put(self, key: K, value: V, n_bytes: int) -> None:
        with _lock:
            _ledger.remove(weakref.ref(self), key)
            self._values[key] = value
            _ledger.add(weakref.ref(self), key, n_bytes + _ENTRY_BYTES)


class _Ledger:
    """The sizes of all kept values, the least recently used first. Those of dead readers age out."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[tuple[weakref.ref[Kept[Any, Any]], Hashable], int] = OrderedDict()
        self._total = 0

    def add(self, owner: weakref.ref[Kept[Any, Any]], key: Hashable, n_bytes: int) -> None:
        self.sizes[owner, key] = n_bytes
        self._total += n_bytes
        while self._total > BUDGET:
            self.remove(*next(iter(self.sizes)))

    def remove(self, owner: weakref.ref[Kept[Any, V]], key: Hashable) -> V | None:
        self._total -= self.sizes.pop((owner, key), 0)
        kept = owner()
        return None if kept is None else kept._values.pop(key, None)


_ledger = _Ledger()
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
