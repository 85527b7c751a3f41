"""A mapping whose values are computed on first use."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar

T = TypeVar("T")


class LazyMapping(Mapping[str, T]):
    """Calls a key's function once, and keeps the value. A pickle holds only the functions."""

    def __init__(self, loaders: Mapping[str, Callable[[], T]]) -> None:
        self._loaders = loaders
        self._values: dict[str, T] = {}

    def __getitem__(self, key: str) -> T:
        if key not in self._values:
            self._values[key] = self._loaders[key]()
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_values": {}}

    def loader(self, key: str) -> Callable[[], T]:
        """Return a picklable function that looks `key` up."""
        return partial(self.__getitem__, key)

    def updated(self, values: Mapping[str, T]) -> "LazyMapping[T]":
        """Return a mapping that has `values` in place of these keys' own."""
        replaced = {key: partial(values.__getitem__, key) for key in values}
        return LazyMapping({key: self.loader(key) for key in self} | replaced)
