"""Requests to object stores and web servers, through fsspec: concurrent, timed, and retried a few times."""

import asyncio
import importlib
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from cellpipes._io import http

T = TypeVar("T")

# Seconds to wait before each further attempt.
PAUSES = (0.05, 0.2, 0.8, 3.0)
# Seconds that one attempt may take. Requests are a few MB at most, except for whole zarr chunks.
TIMEOUT = 120.0
_IN_FLIGHT = 16
_SETTINGS = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_")

# By process: connections do not survive a fork. The parent's stay here, as closing them would disturb it.
_filesystems: dict[tuple[int, str, str], Any] = {}
_locks: dict[int, threading.Lock] = {}


def _forget_the_parents_loop() -> None:
    """Its thread does not survive a fork, so a child would wait for ever. Newer fsspec does this too."""
    module = sys.modules.get("fsspec.asyn")
    if module is not None and not hasattr(module, "reset_after_fork") and hasattr(module, "reset_lock"):
        module.reset_lock()


os.register_at_fork(after_in_child=_forget_the_parents_loop)


class ByteRange(NamedTuple):
    """Bytes `start:stop` of an object. `stop=None` is its end, and a negative start counts from there."""

    name: str
    start: int = 0
    stop: int | None = None


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _filesystem(url: str) -> Any:
    protocol = url.partition("://")[0]
    try:
        fsspec = importlib.import_module("fsspec")
        # So that credentials which are set after a failed attempt take effect.
        variables = [(name, os.environ[name]) for name in list(os.environ) if name.startswith(_SETTINGS)]
        key = os.getpid(), protocol, repr((fsspec.config.conf, variables))
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if key not in _filesystems:
                _filesystems[key] = fsspec.filesystem(
                    protocol, skip_instance_cache=True, use_listings_cache=False
                )
            return _filesystems[key]
    except ImportError as error:
        raise ImportError(
            f"Reading {url} needs fsspec and its driver for {protocol}://. Install the `remote` extra: "
            f"run `pip install '.[remote]'` in the cellpipes folder. ({error})"
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot read {url}: {error}") from error


async def _call(filesystem: Any, method: str, *arguments: Any, **options: Any) -> Any:
    if filesystem.async_impl:
        return await getattr(filesystem, f"_{method}")(*arguments, **options)
    return await asyncio.to_thread(getattr(filesystem, method), *arguments, **options)


async def _persist(url: str, attempt: Callable[[], Awaitable[T]], slots: asyncio.Semaphore) -> T | None:
    """Give what `attempt` gives, or None if there is no such object."""
    pauses = iter(PAUSES)
    while True:
        try:
            async with slots:
                return await asyncio.wait_for(attempt(), TIMEOUT)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None
        except Exception as error:
            if (
                isinstance(error, PermissionError | http.RefusedError)
                or "Credentials" in type(error).__name__
            ):
                error.add_note(f"While reading {url}.")
                raise
            pause = next(pauses, None)
            if pause is None:
                raise ConnectionError(
                    f"Could not read {url} in {len(PAUSES) + 1} attempts: {error!r}"
                ) from error
        await asyncio.sleep(pause)


def _run(attempts: Sequence[tuple[str, Callable[[], Awaitable[T]]]]) -> list[T | None]:
    async def run_all() -> list[T | None]:
        slots = asyncio.Semaphore(_IN_FLIGHT)
        tasks = [asyncio.ensure_future(_persist(url, attempt, slots)) for url, attempt in attempts]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    running = asyncio.run_coroutine_threadsafe(run_all(), importlib.import_module("fsspec.asyn").get_loop())
    try:
        return running.result()
    finally:
        running.cancel()


def describe(url: str) -> http.Version | None:
    """Give the size and version of an object, or None if there is none, as for a folder."""
    filesystem = _filesystem(url)

    async def attempt() -> http.Version | None:
        if is_http(url):
            return await http.describe(filesystem, url)
        info = await _call(filesystem, "info", url)
        if info["type"] == "directory":
            return None
        marks = (info.get(key) for key in ("ETag", "generation", "etag", "mtime", "created"))
        tag = str(next((mark for mark in marks if mark), ""))
        modified = str(info.get("LastModified") or info.get("last_modified") or info.get("mtime") or "")
        return http.Version(int(info["size"]), tag, modified=modified)

    return _run([(url, attempt)])[0]


def list_names(url: str) -> list[str]:
    """Give the names in a folder; none if it is a file, is missing, or is on a server that lists nothing."""
    filesystem = _filesystem(url)

    async def attempt() -> list[str]:
        if is_http(url) and not await http.is_page(filesystem, url + "/"):
            return []
        folder = filesystem._strip_protocol(url).rstrip("/") + "/"
        paths = await _call(filesystem, "ls", url + "/" if is_http(url) else url, detail=False)
        names = {path.removeprefix(folder).strip("/") for path in paths if path.startswith(folder)}
        if is_http(url):
            names = {unquote(name) for name in names if not name.startswith(("?", "#"))}
        return sorted(name for name in names if name not in ("", ".", "..") and "/" not in name)

    return _run([(url, attempt)])[0] or []


def fetch(requests: Sequence[ByteRange], version: http.Version | None = None) -> list[bytes | None]:
    """Fetch ranges from one store, with None for a missing object. A web server must still have `version`."""

    async def attempt(filesystem: Any, url: str, start: int, stop: int | None) -> bytes:
        if is_http(url):
            body = await http.fetch(filesystem, url, start, stop, version)
        elif start == 0 and stop is None:
            body = await _call(filesystem, "cat_file", url)
        else:
            body = await _call(filesystem, "cat_file", url, start=start, end=stop)
        if stop is not None and len(body) != stop - start:
            raise ConnectionError(f"asked for {stop - start:,} bytes and got {len(body):,}")
        return body

    if not requests:
        return []
    filesystem = _filesystem(requests[0].name)
    return _run([(request.name, partial(attempt, filesystem, *request)) for request in requests])
