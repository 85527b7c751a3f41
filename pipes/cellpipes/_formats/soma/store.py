"""TileDB's contexts and open arrays, which can be neither pickled nor used after a fork."""

from __future__ import annotations

import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from cellpipes._io.location import Location

if TYPE_CHECKING:
    import tiledbsoma

# With 1 GiB for each column, which is TileDB's default and is also set in the Census's context, reads spend
# most of their time on fresh pages.
_BUFFERS = {"soma.init_buffer_bytes": str(16 << 20)}
# Opening an array takes many requests. An open one holds its index in memory, and no file.
_OPEN_ARRAYS = 64
# A write's file in __commits starts with the first and the last time that it covers.
_COMMIT = re.compile(r"__(\d+)_(\d+)_")


class _Process(NamedTuple):
    context: Callable[[tuple[tuple[str, str], ...]], tiledbsoma.SOMATileDBContext]
    array: Callable[[StoredArray], Any]


# A forked child has none of the threads of its parent's contexts, so to use or to free one would hang it.
# It leaves them here, and makes its own.
_processes: dict[int, _Process] = {}


def _this_process() -> _Process:
    if (pid := os.getpid()) not in _processes:
        _processes.setdefault(pid, _Process(lru_cache(8)(_new_context), lru_cache(_OPEN_ARRAYS)(_open_array)))
    return _processes[pid]


def _new_context(config: tuple[tuple[str, str], ...]) -> tiledbsoma.SOMATileDBContext:
    import tiledbsoma

    # Given no configuration, tiledbsoma would share one context with the parent.
    return tiledbsoma.SOMATileDBContext(tiledb_config={**dict(config), **_BUFFERS})


def _open_array(array: StoredArray) -> Any:
    # TileDB shows an array that was replaced as it was at our timestamp: missing, or empty.
    try:
        opened = array.store.open(array.uri)
    except FileNotFoundError as error:
        raise _changed(array.uri) from error
    if array.store.state_of(opened) != array.state:
        raise _changed(array.uri)
    return opened


def _changed(uri: str) -> OSError:
    return OSError(f"{uri} has changed since it was opened. Open it again to read it.")


@dataclass(frozen=True)
class Store:
    """How to reach an experiment, and the time as of which it is read: later writes are not seen."""

    timestamp_ms: int
    config: Mapping[str, str] = field(compare=False, repr=False)
    # For listing an array's folder, which tiledbsoma does not offer. None if they are not known.
    storage_options: Mapping[str, Any] | None = field(compare=False, repr=False)
    # Arrays are shared between the copies of one store, and not with a later `open`.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def open(self, uri: str) -> Any:
        """Open any SOMA object, for use in this process."""
        import tiledbsoma

        context = _this_process().context(tuple(sorted(self.config.items())))
        try:
            return tiledbsoma.open(uri, context=context, tiledb_timestamp=self.timestamp_ms)
        except tiledbsoma.DoesNotExistError as error:
            raise FileNotFoundError(f"TileDB finds no SOMA object at {uri}: {error}") from error
        except tiledbsoma.SOMAError as error:
            raise OSError(f"TileDB cannot open {uri}: {error}") from error

    def array(self, opened: Any) -> StoredArray:
        return StoredArray(self, opened.uri, self.state_of(opened))

    def state_of(self, opened: Any) -> State:
        return State(repr(opened.non_empty_domain()), self.writes(opened.uri))

    def writes(self, uri: str) -> str | None:
        """Return a digest of the writes that we see, or None if they cannot be listed.

        Each has a random name that copies keep, and a write never changes an earlier one.
        """
        if self.storage_options is None:
            return None
        try:
            commits = (Location(uri, self.storage_options) / "__commits").children()
        except (OSError, ImportError):
            return None
        seen = [
            f"{commit.basename} {min(int(times[2]), self.timestamp_ms)}"
            for commit in commits
            if (times := _COMMIT.match(commit.basename)) and int(times[1]) <= self.timestamp_ms
        ]
        return hashlib.sha256("\n".join(seen).encode()).hexdigest() if seen else None


class State(NamedTuple):
    extent: str
    writes: str | None


@dataclass(frozen=True)
class StoredArray:
    """A SOMA table or matrix. It is picklable, and is opened once in each process that reads it."""

    store: Store
    uri: str
    state: State

    @contextmanager
    def opened(self) -> Iterator[Any]:
        import tiledbsoma

        try:
            yield _this_process().array(self)
        except tiledbsoma.SOMAError as error:
            if self.store.writes(self.uri) != self.state.writes:
                raise _changed(self.uri) from error
            raise OSError(f"TileDB cannot read {self.uri}: {error}") from error
