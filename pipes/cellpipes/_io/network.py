"""Requests to object stores and web servers, on fsspec's event loop: concurrent, timed and retried."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any, NamedTuple, TypeVar

from cellpipes._io import failures, http, hub, urls
from cellpipes._io.filesystems import Driver, discard_driver, driver_for
from cellpipes._io.options import StorageOptions
from cellpipes._io.retries import with_retries
from cellpipes._io.web import WebResource
from cellpipes._runtime.threads import raise_if_closed, run_detached

T = TypeVar("T")

# Requests of one call that are open at once: enough to hide their round trips.
IN_FLIGHT = 16
# The longest that Ctrl-C, or the closing of a loader, can go unnoticed.
_POLL_SECONDS = 0.1
# What fsspec's drivers call the thing that differs once an object is written again, the surest first.
_VERSION_KEYS = ("ETag", "generation", "etag", "mtime", "created", "LastModified", "last_modified", "modify")


class ByteRange(NamedTuple):
    """Bytes `start:stop` of an object. `stop=None` is its end, and a negative start counts from there."""

    name: str
    start: int = 0
    stop: int | None = None


def is_web(url: str) -> bool:
    """Return whether a URL is read by our own HTTP requests, whose answers each show the file's version."""
    return urls.is_http(url) or hub.is_hub(url)


async def in_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, whose threads would keep Python from exiting while a server is down."""
    result: T = await asyncio.wrap_future(run_detached(function))
    return result


async def _call(driver: Driver, method: str, url: str, **options: object) -> Any:
    if driver.async_impl:
        return await getattr(driver, f"_{method}")(url, **options)
    return await in_thread(partial(getattr(driver, method), url, **options))


class Client:
    """Makes the requests for one opened file or zarr array. It can be pickled, and shared by threads."""

    def __init__(self, options: StorageOptions) -> None:
        self._options = options
        # Kept here, and not for the process, so that opening a URL again finds where it leads now.
        self._redirects: dict[str, str] = {}
        self._has_worked = False

    def describe(self, url: str) -> http.Version | None:
        """Return the size and version of an object, or None if there is none, as for a folder."""

        async def request(driver: Driver) -> http.Version | None:
            if is_web(url):
                return await http.describe(await self._resource(driver, url))
            info = await _call(driver, "info", url)
            if info["type"] == "directory":
                return None
            marks = (info.get(key) for key in _VERSION_KEYS)
            tag = str(next((mark for mark in marks if mark), ""))
            modified = str(info.get("LastModified") or info.get("last_modified") or info.get("mtime") or "")
            return http.Version(int(info["size"]), tag, modified=modified)

        return self._run([(url, request)])[0]

    def list_folder(self, url: str) -> dict[str, bool]:
        """Do as `entries`, with none for a folder that is not listed.

        A web server may refuse any name that it lacks, or all listings, and still serve its files.
        """
        try:
            return self.entries(url) or {}
        except (PermissionError, failures.RefusedError):
            if urls.is_http(url):
                return {}
            raise

    def entries(self, url: str) -> dict[str, bool] | None:
        """Return the names in a folder, and whether each is a folder; None if there is no such listing."""

        async def request(driver: Driver) -> dict[str, bool] | None:
            if urls.is_http(url):
                return await http.list_folder(await self._resource(driver, url))
            if hub.is_hub(url):
                return await in_thread(partial(hub.list_hub_folder, driver, url))
            folder = driver._strip_protocol(url).rstrip("/") + "/"
            entries = {
                entry["name"].removeprefix(folder).strip("/"): entry["type"] == "directory"
                for entry in await _call(driver, "ls", url, detail=True)
                if entry["name"].startswith(folder)
            }
            return {
                name: entries[name] for name in entries if name not in ("", ".", "..") and "/" not in name
            }

        return self._run([(url, request)])[0]

    def fetch(self, ranges: Sequence[ByteRange], version: http.Version | None = None) -> list[bytes | None]:
        """Fetch ranges from one store, with None for a missing object. A web server must have `version`."""

        async def request(url: str, start: int, stop: int | None, driver: Driver) -> bytes:
            if is_web(url):
                body = await http.fetch(await self._resource(driver, url), start, stop, version)
            elif start == 0 and stop is None:
                body = await _call(driver, "cat_file", url)
            else:
                body = await _call(driver, "cat_file", url, start=start, end=stop)
            if stop is not None and len(body) != stop - start:  # A broken connection has raised by now.
                raise failures.RefusedError(f"{urls.shown(url)} is truncated: it ends before byte {stop:,}.")
            return body

        self._has_worked = True  # Only what has been found is fetched.
        return self._run([(each.name, partial(request, *each)) for each in ranges]) if ranges else []

    async def _resource(self, driver: Driver, url: str) -> WebResource:
        if hub.is_hub(url):
            return WebResource(
                *await in_thread(partial(hub.resolve_hub_url, driver, url)), url, self._redirects
            )
        return WebResource(driver, url, urls.shown(url), self._redirects)

    def _run(self, requests: Sequence[tuple[str, Callable[[Driver], Awaitable[T]]]]) -> list[T | None]:
        """Return the result of each pair of a URL and its request, or None where there is no such object."""
        driver = driver_for(requests[0][0], self._options)
        slots = asyncio.Semaphore(IN_FLIGHT)

        async def send(url: str, request: Callable[[Driver], Awaitable[T]]) -> T | None:
            try:
                async with slots:
                    return await with_retries(url, partial(request, driver), has_worked=self._has_worked)
            except failures.NO_SUCH_OBJECT:
                return None
            except Exception as error:
                if failures.lacks_credentials(error):
                    discard_driver(driver)
                explained = failures.explain(error, url, self._options)
            raise explained  # Out here, it does not keep an error that holds a secret as its context.

        results = _gather([partial(send, *each) for each in requests])
        self._has_worked = True
        return results


def _gather(calls: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
    """Run calls at once on fsspec's loop. Unlike its `sync`, this cancels them when the caller is stopped."""
    from fsspec.asyn import get_loop

    async def run_all() -> list[T]:
        tasks = [asyncio.ensure_future(call()) for call in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    running = asyncio.run_coroutine_threadsafe(run_all(), get_loop())
    try:
        while wait([running], _POLL_SECONDS).not_done:
            raise_if_closed()
        return running.result()
    finally:
        running.cancel()
