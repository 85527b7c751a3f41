"""Zarr stores. The zarr package reads their metadata, and the chunks are read around it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.core.sync import sync
from zarr.storage import LocalStore, StorePath, WrapperStore

from cellpipes._errors import reading
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.matrices import SparsePart
from cellpipes._formats.containers.missing_chunks import ZarrFiles, check_zarr_column
from cellpipes._formats.containers.nodes import is_group
from cellpipes._formats.containers.zarr.backends import FolderBackend, RemoteBackend, ZarrBackend
from cellpipes._formats.containers.zarr.chunks import direct_array, zarr_header
from cellpipes._formats.contract import OpenOptions
from cellpipes._io.file import File
from cellpipes._io.local import release_files
from cellpipes._io.remote.client import ByteRange, in_thread
from cellpipes._matrix.arrays import LibraryArray, StoredArray


class ZarrContainer(Container):
    """`marker` is the file whose change means that the store was written again."""

    format = "zarr"

    def __init__(self, backend: ZarrBackend, marker: File, options: OpenOptions) -> None:
        self.name, self.options = backend.name, options
        self._backend = backend
        self._marker = marker

    @contextmanager
    def _open_root(self) -> Iterator[Any]:
        self._marker.check()
        backend = self._backend
        store = (
            LocalStore(backend.name, read_only=True)
            if isinstance(backend, FolderBackend)
            else _BackendStore(backend)
        )
        # Consolidated metadata goes stale when an element is rewritten, but a web server may list nothing.
        consolidated = None if isinstance(backend, RemoteBackend) else False
        try:
            with reading(self.name):
                try:
                    root = zarr.open_group(store, mode="r", use_consolidated=consolidated)
                except (zarr.errors.ContainsArrayError, zarr.errors.GroupNotFoundError):
                    raise ValueError(
                        f"{self.name} is a single zarr array, not a group such as AnnData writes."
                    ) from None
                yield root
            self._marker.check()
        finally:
            release_files()

    def open_array(self, node: Any, name: str, part: SparsePart | None = None) -> StoredArray:
        backend = self._backend.snapshot(node.path)
        zarr_format = node.metadata.zarr_format
        if isinstance(backend, RemoteBackend) or node.store_path.store.read_only is False:
            with _snapshot_array(backend, zarr_format) as fresh:  # Its metadata may be a stale copy.
                if (fresh.shape, fresh.dtype) != (node.shape, node.dtype):
                    raise ValueError(
                        f"{name} has the shape {fresh.shape} and type {fresh.dtype}, but was listed with "
                        f"{node.shape} and {node.dtype}. Run `zarr.consolidate_metadata` on the store."
                    )
                node = fresh
        header = zarr_header(node, name)
        array = direct_array(node, header, backend) or LibraryArray(
            header, partial(_snapshot_array, backend, zarr_format)
        )
        backend.expect(ZarrFiles(node, name, part, self.options.fills_gaps))
        array.version = backend.version()
        return array

    def column(self, node: Any, name: str, *, holds_names: bool = False) -> AbstractContextManager[Any]:
        if self.options.fills_gaps:
            return nullcontext(node)
        return watching(node, partial(check_zarr_column, node, name, holds_names=holds_names))

    def stores_names(self, node: Any) -> bool:
        files = ZarrFiles(node, self.name)
        return any(is_stored(node, key) for key in files.keys([files.grid[0] - 1]))


@contextmanager
def _snapshot_array(backend: ZarrBackend, zarr_format: Literal[2, 3]) -> Iterator["zarr.Array[Any]"]:
    try:
        yield zarr.open_array(_BackendStore(backend), mode="r", zarr_format=zarr_format)
    finally:
        backend.check()


class _BackendStore(Store):
    """Shows a `ZarrBackend` to the zarr package, so that its reads too are retried, checked and fork-safe."""

    supports_writes = False
    supports_partial_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, backend: ZarrBackend) -> None:
        super().__init__(read_only=True)
        self.backend = backend

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BackendStore) and other.backend is self.backend

    def __str__(self) -> str:
        return self.backend.name

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if byte_range is None:
            request = ByteRange(key)
        elif isinstance(byte_range, RangeByteRequest):
            request = ByteRange(key, byte_range.start, byte_range.end)
        elif isinstance(byte_range, OffsetByteRequest):
            request = ByteRange(key, byte_range.offset)
        else:
            request = ByteRange(key, -byte_range.suffix)
        (found,) = await in_thread(partial(self.backend.read, [request]))
        return None if found is None else prototype.buffer.from_bytes(found.tobytes())

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await in_thread(partial(self.backend.exists, key))

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def set_partial_values(self, key_start_values: Iterable[object]) -> None:
        self._check_writable()  # zarr requires this method up to 3.1.2.

    async def delete(self, key: str) -> None:
        self._check_writable()

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await in_thread(partial(self.backend.list_dir, prefix.strip("/"))):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        async for name in self.list_dir(prefix):
            key = f"{prefix.strip('/')}/{name}".lstrip("/")
            below = [inner async for inner in self.list_prefix(key)]
            for found in below or [key]:
                yield found

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


def is_stored(array: "zarr.Array[Any]", key: str) -> bool:
    return sync((array.store_path / key).exists())


@contextmanager
def watching(node: Any, check: Callable[[str], None]) -> Iterator[Any]:
    """Yield the same array or group, and then `check` the key of each file that its reads did not find."""
    store = _WatchedStore(node.store)
    store.missing, path = set(), StorePath(store, node.path)
    try:
        if is_group(node):
            yield zarr.Group(zarr.AsyncGroup(node.metadata, path))  # type: ignore[attr-defined]
        else:
            yield zarr.Array(zarr.AsyncArray(node.metadata, path))
    finally:  # If the reader has raised, a lost chunk is the likely cause.
        for key in sorted(store.missing):
            check(key.removeprefix(f"{node.path}/"))


class _WatchedStore(WrapperStore[Store]):
    missing: set[str]

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        found = await super().get(key, prototype, byte_range)
        if found is None:
            self.missing.add(key)
        return found
