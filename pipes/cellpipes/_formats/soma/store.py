"""How TileDB reaches an experiment. Its contexts and arrays can be neither pickled nor used after a fork."""

from __future__ import annotations

import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from cellpipes._imports import LazyModule, require
from cellpipes._io.location import Location

# With 1 GiB for each column, which is TileDB's default and is also set in the Census's context, reads spend
# most of their time on fresh pages.
_BUFFERS = {"soma.init_buffer_bytes": str(16 << 20)}
# Opening an array takes many requests. An open one holds its index in memory, and no file.
_OPEN_ARRAYS = 64
# A write's file in __commits starts with the first and the last time that it covers.
_COMMIT = re.compile(r"__(\d+)_(\d+)_")
# TileDB has clients of its own. These are its settings for fsspec's `storage_options`.
_S3 = {
    "anon": "vfs.s3.no_sign_request",
    "requester_pays": "vfs.s3.requester_pays",
    "key": "vfs.s3.aws_access_key_id",
    "secret": "vfs.s3.aws_secret_access_key",
    "token": "vfs.s3.aws_session_token",
}
_S3_SYNONYMS = {
    "username": "key",
    "password": "secret",
    "aws_access_key_id": "key",
    "aws_secret_access_key": "secret",
    "aws_session_token": "token",
}

_tiledbsoma = LazyModule("tiledbsoma")


@dataclass(frozen=True)
class Store:
    """How to reach an experiment, and the time as of which it is read: later writes are not seen."""

    timestamp_ms: int
    config: Mapping[str, str] = field(compare=False, repr=False)
    # For listing an array's folder, which tiledbsoma does not offer. None if they are not known.
    storage_options: Mapping[str, Any] | None = field(compare=False, repr=False)
    # Arrays are shared between the copies of one store, and not with a later `open`.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def at(cls, location: Location) -> Store:
        require("tiledbsoma", "soma", f"Reading the TileDB-SOMA store {location}")
        options = location.storage_options
        config = tiledb_config(location.name, options) if location.is_remote else {}
        return cls(time.time_ns() // 1_000_000, config, options)

    @classmethod
    def of(cls, opened: Any) -> Store:
        """Take the configuration and the timestamp of a user's object, which may then close."""
        config = {name: str(value) for name, value in opened.context.tiledb_config.items()}
        scheme = opened.uri.partition("://")[0] if "://" in opened.uri else "file"
        return cls(opened.tiledb_timestamp_ms, config, {"file": {}, "s3": _s3_options(config)}.get(scheme))

    def open(self, uri: str) -> Any:
        """Open any SOMA object, for use in this process."""
        context = _process(os.getpid()).context(tuple(sorted(self.config.items())))
        try:
            return _tiledbsoma.open(uri, context=context, tiledb_timestamp=self.timestamp_ms)
        except _tiledbsoma.DoesNotExistError as error:
            raise FileNotFoundError(f"TileDB finds no SOMA object at {uri}: {error}") from error
        except _tiledbsoma.SOMAError as error:
            raise OSError(f"TileDB cannot open {uri}: {error}") from error

    def array(self, opened: Any) -> SomaArray:
        return SomaArray(self, opened.uri, repr(opened.non_empty_domain()), self.writes(opened.uri))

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


@dataclass(frozen=True)
class SomaArray:
    """A SOMA table or matrix. It is picklable, and is opened once in each process that reads it."""

    store: Store
    uri: str
    # What it held when it was first opened.
    extent: str
    writes: str | None

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            yield _process(os.getpid()).array(self)
        except _tiledbsoma.SOMAError as error:
            if self.store.writes(self.uri) != self.writes:
                raise _changed(self.uri) from error
            raise OSError(f"TileDB cannot read {self.uri}: {error}") from error


class _Process:
    """What one process has opened."""

    def __init__(self, pid: int) -> None:
        self.context, self.array = lru_cache(8)(_new_context), lru_cache(_OPEN_ARRAYS)(_open_array)


# By process id. A forked child has none of the threads of its parent's contexts, so to use or to free one
# would hang it. It leaves them here, and makes its own.
_process = cache(_Process)


def _new_context(config: tuple[tuple[str, str], ...]) -> Any:
    # Given no configuration, tiledbsoma would share one context with the parent.
    return _tiledbsoma.SOMATileDBContext(tiledb_config={**dict(config), **_BUFFERS})


def _open_array(array: SomaArray) -> Any:
    # TileDB shows an array that was replaced as it was at our timestamp: missing, or empty.
    try:
        opened = array.store.open(array.uri)
    except FileNotFoundError as error:
        raise _changed(array.uri) from error
    now = array.store.array(opened)
    if (now.extent, now.writes) != (array.extent, array.writes):
        raise _changed(array.uri)
    return opened


def _changed(uri: str) -> OSError:
    return OSError(f"{uri} has changed since it was opened. Open it again to read it.")


def tiledb_config(url: str, storage_options: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings that lead TileDB to where fsspec found `url`."""
    import fsspec.config

    scheme = urlsplit(url).scheme
    if scheme not in ("s3", "gs", "gcs"):
        raise ValueError(
            f"{url} is a TileDB-SOMA experiment, and only s3:// and gs:// URLs of those are opened. Download "
            "it, or open it with tiledbsoma and give cellpipes the Experiment."
        )
    options = {**fsspec.config.conf.get("s3" if scheme == "s3" else "gcs", {}), **storage_options}
    options |= options.pop("client_kwargs", None) or {}
    options = {name: value for name, value in options.items() if value is not None}
    config = _take_s3(options) if scheme == "s3" else _take_gcs(options)
    if options:
        # Ignoring one, such as a profile, could lead TileDB to another server or bill another account.
        raise ValueError(
            f"TileDB, which reads {url}, has no setting for the storage options {sorted(options)}. Leave "
            "them out, or open the experiment with a tiledbsoma context and give cellpipes the Experiment."
        )
    return config


def _take_s3(options: dict[str, Any]) -> dict[str, str]:
    config = {}
    for name in list(options):
        if setting := _S3.get(_S3_SYNONYMS.get(name, name)):
            value = options.pop(name)
            config[setting] = str(value).lower() if isinstance(value, bool) else str(value)
    if region := options.pop("region_name", None):
        config["vfs.s3.region"] = region
    default = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint := options.pop("endpoint_url", default):
        parts = urlsplit(endpoint)
        config["vfs.s3.scheme"], config["vfs.s3.endpoint_override"] = parts.scheme, parts.netloc + parts.path
        config["vfs.s3.use_virtual_addressing"] = "false"
    return config


def _take_gcs(options: dict[str, Any]) -> dict[str, str]:
    settings = {"project": "vfs.gcs.project_id", "endpoint_url": "vfs.gcs.endpoint"}
    config = {setting: str(options.pop(name)) for name, setting in settings.items() if name in options}
    if isinstance(token := options.get("token"), str) and os.path.isfile(token):
        config["vfs.gcs.service_account_key"] = Path(options.pop("token")).read_text()
    return config


def _s3_options(config: Mapping[str, str]) -> dict[str, Any]:
    """Return the options that lead fsspec to where TileDB reads."""
    flags = {"true": True, "false": False}
    options: dict[str, Any] = {
        name: flags.get(value, value) for name, setting in _S3.items() if (value := config.get(setting))
    }
    if endpoint := config.get("vfs.s3.endpoint_override"):
        scheme = config.get("vfs.s3.scheme", "https")
        options["endpoint_url"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if region := config.get("vfs.s3.region"):
        options["client_kwargs"] = {"region_name": region}
    return options
