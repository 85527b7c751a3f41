"""Find the chunks of a zarr array in its store."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import zarr

from cellpipes._formats.containers.zarr.backends import ZarrBackend
from cellpipes._io.remote.client import ByteRange
from cellpipes._matrix import codecs
from cellpipes._matrix.arrays import ChunkedArray, Header, StoredArray
from cellpipes._matrix.checks import check_fits
from cellpipes._types import Bytes, Numbers

# Shard indexes are cached up to this size, which is that of a million chunks.
_KEPT_INDEX_BYTES = 16 << 20


class _Sharding(NamedTuple):
    # Chunks in a shard, along each axis.
    grid: tuple[int, ...]
    index_steps: tuple[codecs.Codec, ...]
    index_at_end: bool


def _settings(array: "zarr.Array[Any]") -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
    """Return the codecs of a chunk as zarr 3 lists them, and the settings of its shard if it has one."""
    metadata = array.metadata
    if metadata.zarr_format == 2:
        used = [*(metadata.filters or ()), *([metadata.compressor] if metadata.compressor else ())]
        order = [{"name": "transpose"}] if metadata.order == "F" and array.ndim > 1 else []
        return [
            *order,
            {"name": "bytes"},
            *({"name": c.codec_id, "configuration": c.get_config()} for c in used),
        ], None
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
    return Header(
        name, array.shape, dtype, chunks, compression, 0 if array.fill_value is None else array.fill_value
    )


class _Chunks:
    def __init__(
        self,
        header: Header,
        backend: ZarrBackend,
        key: Callable[[tuple[int, ...]], str],
        sharding: _Sharding | None,
    ) -> None:
        self.stored_bytes = sum(backend.sizes().values()) or None
        self._header = header
        self._backend = backend
        self._key = key
        self._sharding = sharding
        self._indexes: dict[str, Numbers] = {}

    def fetch(self, numbers: Numbers) -> tuple[Sequence[Bytes | None], Numbers]:
        places = np.stack(np.unravel_index(numbers, self._header.grid), axis=1)
        try:
            if self._sharding:
                chunks = self._from_shards(places, self._sharding)
            else:
                chunks = self._backend.read([ByteRange(self._key(tuple(place))) for place in places.tolist()])
        finally:
            self._backend.check()
        return chunks, np.zeros(len(numbers), np.int64)

    def _from_shards(self, places: Numbers, sharding: _Sharding) -> list[Bytes | None]:
        shards, inside = np.divmod(places, sharding.grid)
        keys = [self._key(tuple(shard)) for shard in shards.tolist()]
        indexes = self._read_indexes(set(keys), sharding)
        requests = {}
        for i, slot in enumerate(np.ravel_multi_index(tuple(inside.T), sharding.grid).tolist()):
            index = indexes[keys[i]]
            start, length = (-1, -1) if index is None else index[slot].tolist()
            if (start, length) != (-1, -1):
                if start < 0 or not 0 < length <= 2 * self._header.chunk_bytes + (1 << 16):
                    raise ValueError(f"The index of shard {keys[i]} of {self._header.name} is corrupt.")
                requests[i] = ByteRange(keys[i], start, start + length)
        order = sorted(requests, key=requests.__getitem__)
        found = dict(zip(order, self._backend.read([requests[i] for i in order]), strict=True))
        if any(chunk is None for chunk in found.values()):
            raise FileNotFoundError(f"A shard of {self._header.name} was deleted while it was being read.")
        return [found.get(i) for i in range(len(keys))]

    def _read_indexes(self, keys: set[str], sharding: _Sharding) -> dict[str, Numbers | None]:
        kept = self._indexes
        indexes: dict[str, Numbers | None] = {key: kept[key] for key in keys if key in kept}
        new = [key for key in keys if key not in indexes]
        size = 16 * math.prod(sharding.grid)
        stored = size + 4 * len(sharding.index_steps)
        requests = [
            ByteRange(key, -stored) if sharding.index_at_end else ByteRange(key, 0, stored) for key in new
        ]
        for key, raw in zip(new, self._backend.read(requests), strict=True):
            try:
                index = None if raw is None else codecs.decode(raw, sharding.index_steps, size).copy()
            except ValueError as error:
                raise ValueError(
                    f"The index of shard {key} of {self._header.name} is corrupt: {error}"
                ) from error
            indexes[key] = None if index is None else index.view("<i8").reshape(-1, 2)
        # A shard that is missing is asked for again, since a server may have lacked it only for a moment.
        if found := {key: slots for key in new if (slots := indexes[key]) is not None}:
            # A new dict, so that other threads never see one change.
            self._indexes = (kept if len(kept) * size < _KEPT_INDEX_BYTES else {}) | found
        return indexes


def direct_array(array: "zarr.Array[Any]", header: Header, backend: ZarrBackend) -> StoredArray | None:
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
    return ChunkedArray(header, _Chunks(header, backend, array.metadata.encode_chunk_key, sharding), steps)
