"""Zarr stores. The zarr package reads their metadata, and the chunks are read around it."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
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
from cellpipes._formats.contract import OpenOptions
from cellpipes._io.file import File
from cellpipes._io.local import release_files
from cellpipes._io.remote.client import ByteRange, in_thread
from cellpipes._matrix import codecs
from cellpipes._matrix.arrays import ChunkedArray, Header, LibraryArray, StoredArray
from cellpipes._matrix.checks import check_fits
from cellpipes._runtime.kept import Kept
from cellpipes._types import Bytes, Numbers


class ZarrContainer(Container):
    """`marker` is the file whose change means that the store was written again."""

    format = "zarr"

    def __init__(self, backend: ZarrBackend, marker: File, options: OpenOptions) -> None:
        self.name, self.options = backend.name, options
        self._backend, self._marker = backend, marker

    @contextmanager
    def _open_root(self) -> Iterator[Any]:
        self._marker.check()
        backend = self._backend
        is_folder = isinstance(backend, FolderBackend)
        store = LocalStore(backend.name, read_only=True) if is_folder else _BackendStore(backend)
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
        array = _direct_array(node, header, backend) or LibraryArray(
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


def zarr_header(array: "zarr.Array[Any]", name: str) -> Header:
    listed, _ = _settings(array)
    names = [codec["name"].removeprefix("numcodecs.") for codec in listed]
    plain = ("bytes", "transpose", "shuffle", "crc32c", "fletcher32")
    dtype = np.dtype(array.dtype)
    if array.metadata.zarr_format == 3:
        dtype = dtype.newbyteorder(">" if _is_big_endian(listed) else "<")
    try:
        chunks = tuple(array.chunks)
    except NotImplementedError:  # A grid of unequal chunks.
        chunks = array.shape
    chunks = tuple(chunk if size else 1 for chunk, size in zip(chunks, array.shape, strict=True))
    compression = "+".join(name for name in names if name not in plain) or None
    fill = 0 if array.fill_value is None else array.fill_value
    return Header(name, array.shape, dtype, chunks, compression, fill)


def _direct_array(array: "zarr.Array[Any]", header: Header, backend: ZarrBackend) -> StoredArray | None:
    """Return a reader that needs no zarr, or None if the array uses something that only zarr knows."""
    listed, shard = _settings(array)
    for codec in listed:
        compressor = codec.get("configuration", {}).get("cname")
        if compressor is not None and codecs.blosc_codec(compressor) not in codecs.DECODERS:
            raise ValueError(
                f"{header.name} is compressed by Blosc with {compressor}, which zarr cannot decode. "
                "Write it again with lz4 or zstd."
            )
    steps = _codecs(listed)
    grid: Any = array.metadata.to_dict().get("chunk_grid", {"name": "regular"})
    if steps is None or grid["name"] != "regular" or getattr(array.metadata, "storage_transformers", ()):
        return None
    if math.prod(header.grid) >= 2**62:
        raise ValueError(f"{header.name} claims the absurd shape {header.shape}, so it is probably corrupt.")
    sharding = None
    if shard:
        index_steps = _codecs(shard["index_codecs"])
        if index_steps not in ((), (codecs.Codec("crc32c"),)) or _is_big_endian(shard["index_codecs"]):
            return None
        inner = tuple(outer // chunk for outer, chunk in zip(array.shards or (), array.chunks, strict=True))
        check_fits(16 * math.prod(inner), "the index of a shard", header.name)
        sharding = _Sharding(inner, index_steps or (), shard.get("index_location", "end") == "end")
    chunks = _Chunks(
        header, backend, array.metadata.encode_chunk_key, sharding, sum(backend.sizes().values()) or None
    )
    reader = ChunkedArray(header, chunks, steps)
    reader.keeps = "shard indexes" if sharding else None
    return reader


def _settings(array: "zarr.Array[Any]") -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
    """Return the codecs of a chunk as zarr 3 lists them, and the settings of its shard if it has one."""
    metadata = array.metadata
    if metadata.zarr_format == 2:
        used = [*(metadata.filters or ()), *([metadata.compressor] if metadata.compressor else ())]
        order = [{"name": "transpose"}] if metadata.order == "F" and array.ndim > 1 else []
        steps = [{"name": codec.codec_id, "configuration": codec.get_config()} for codec in used]
        return [*order, {"name": "bytes"}, *steps], None
    listed: list[dict[str, Any]] = [codec.to_dict() for codec in metadata.codecs]
    if [codec["name"] for codec in listed] == ["sharding_indexed"]:
        return list(listed[0]["configuration"]["codecs"]), listed[0]["configuration"]
    return listed, None


def _codecs(listed: Sequence[dict[str, Any]]) -> tuple[codecs.Codec, ...] | None:
    """Return the steps that follow the plain bytes of the values, if they can all be decoded."""
    steps = []
    for codec in listed[1:]:
        name, options = codec["name"].removeprefix("numcodecs."), codec.get("configuration", {})
        if options.get("location", "end") not in ("end", None):
            return None
        steps.append(codecs.Codec(name, options.get("elementsize", 4) if name == "shuffle" else 1))
    return tuple(steps) if listed[0]["name"] == "bytes" and codecs.can_decode(tuple(steps)) else None


def _is_big_endian(listed: Sequence[dict[str, Any]]) -> bool:
    return any(codec.get("configuration", {}).get("endian") == "big" for codec in listed)


class _Sharding(NamedTuple):
    # Chunks in a shard, along each axis.
    grid: tuple[int, ...]
    index_steps: tuple[codecs.Codec, ...]
    index_at_end: bool


@dataclass(eq=False)
class _Chunks:
    """A `ChunkSource`. `key` gives the key of the file at a place in the grid of chunks or shards."""

    header: Header
    backend: ZarrBackend
    key: Callable[[tuple[int, ...]], str]
    sharding: _Sharding | None
    stored_bytes: int | None
    _indexes: Kept[str, Numbers] = field(default_factory=Kept)

    def fetch(self, numbers: Numbers) -> tuple[Sequence[Bytes | None], Numbers]:
        places = np.stack(np.unravel_index(numbers, self.header.grid), axis=1)
        try:
            if self.sharding:
                chunks = self._from_shards(places, self.sharding)
            else:
                chunks = self.backend.read([ByteRange(self.key(tuple(place))) for place in places.tolist()])
        finally:
            self.backend.check()
        return chunks, np.zeros(len(numbers), np.int64)

    def _from_shards(self, places: Numbers, sharding: _Sharding) -> list[Bytes | None]:
        shards, inside = np.divmod(places, sharding.grid)
        keys = [self.key(tuple(shard)) for shard in shards.tolist()]
        indexes = self._read_indexes(set(keys), sharding)
        requests = {}
        for i, slot in enumerate(np.ravel_multi_index(tuple(inside.T), sharding.grid).tolist()):
            index = indexes[keys[i]]
            start, length = (-1, -1) if index is None else index[slot].tolist()
            if (start, length) != (-1, -1):
                if start < 0 or not 0 < length <= 2 * self.header.chunk_bytes + (1 << 16):
                    raise ValueError(f"The index of shard {keys[i]} of {self.header.name} is corrupt.")
                requests[i] = ByteRange(keys[i], start, start + length)
        order = sorted(requests, key=requests.__getitem__)
        found = dict(zip(order, self.backend.read([requests[i] for i in order]), strict=True))
        if any(chunk is None for chunk in found.values()):
            raise FileNotFoundError(f"A shard of {self.header.name} was deleted while it was being read.")
        return [found.get(i) for i in range(len(keys))]

    def _read_indexes(self, keys: set[str], sharding: _Sharding) -> dict[str, Numbers | None]:
        indexes = {key: self._indexes.get(key) for key in keys}
        new = [key for key, index in indexes.items() if index is None]
        size = 16 * math.prod(sharding.grid)
        stored = size + 4 * len(sharding.index_steps)
        requests = [
            ByteRange(key, -stored) if sharding.index_at_end else ByteRange(key, 0, stored) for key in new
        ]
        for key, raw in zip(new, self.backend.read(requests), strict=True):
            # A shard that is missing is asked for again, since a server may have lacked it only for a moment.
            if raw is None:
                continue
            try:
                index = codecs.decode(raw, sharding.index_steps, size).copy().view("<i8").reshape(-1, 2)
            except ValueError as error:
                raise ValueError(
                    f"The index of shard {key} of {self.header.name} is corrupt: {error}"
                ) from error
            indexes[key] = index
            self._indexes.put(key, index, size)
        return indexes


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
