"""Requests to object stores and web servers, on fsspec's event loop: concurrent, timed and retried.

fsspec retries nothing over HTTP, and its drivers for object stores each retry other errors.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import unquote

from cellpipes._io import http
from cellpipes._io.filesystems import filesystem_for

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

# Seconds to wait before each further attempt: little for a dropped connection, more for a busy server.
PAUSES = (0.05, 0.2, 0.8, 3.0)
# Seconds that one attempt may take. Requests are a few MB at most, except for whole zarr chunks.
TIMEOUT = 120.0
# Requests of one call that are open at once: enough to hide their round trips.
_IN_FLIGHT = 16
_NO_SUCH_OBJECT = (FileNotFoundError, IsADirectoryError, NotADirectoryError)


class ByteRange(NamedTuple):
    """Bytes `start:stop` of an object. `stop=None` is its end, and a negative start counts from there."""

    name: str
    start: int = 0
    stop: int | None = None


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


async def _call(filesystem: "AbstractFileSystem", method: str, url: str, **options: object) -> Any:
    if filesystem.async_impl:
        return await getattr(filesystem, f"_{method}")(url, **options)
    return await asyncio.to_thread(getattr(filesystem, method), url, **options)


def _may_pass(error: BaseException) -> bool:
    """Return whether another attempt could succeed. Each driver has its own class for bad credentials."""
    is_final = isinstance(error, (*_NO_SUCH_OBJECT, PermissionError, http.RefusedError))
    return isinstance(error, Exception) and not is_final and "Credentials" not in type(error).__name__


def _run(requests: Sequence[tuple[str, Callable[[], Awaitable[T]]]]) -> list[T | None]:
    """Return the result of each pair of a URL and its request, or None where there is no such object."""
    import tenacity
    from fsspec.asyn import get_loop

    slots = asyncio.Semaphore(_IN_FLIGHT)

    @tenacity.retry(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES)),
        stop=tenacity.stop_after_attempt(len(PAUSES) + 1),
        reraise=True,
    )
    async def send(request: Callable[[], Awaitable[T]]) -> T:
        async with slots, asyncio.timeout(TIMEOUT):
            return await request()

    async def send_or_explain(url: str, request: Callable[[], Awaitable[T]]) -> T | None:
        try:
            return await send(request)
        except _NO_SUCH_OBJECT:
            return None
        except Exception as error:
            if _may_pass(error):
                raise ConnectionError(
                    f"Could not read {url} in {len(PAUSES) + 1} attempts: {error!r}"
                ) from error
            error.add_note(f"While reading {url}.")
            raise

    async def send_all() -> list[T | None]:
        tasks = [asyncio.ensure_future(send_or_explain(*each)) for each in requests]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    # Unlike `fsspec.asyn.sync`, this cancels the requests on Ctrl-C.
    running = asyncio.run_coroutine_threadsafe(send_all(), get_loop())
    try:
        return running.result()
    finally:
        running.cancel()


def describe(url: str) -> http.Version | None:
    """Return the size and version of an object, or None if there is none, as for a folder."""
    filesystem = filesystem_for(url)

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
    """Return the names in a folder; none if it is a file, is missing, or its server lists nothing."""
    filesystem = filesystem_for(url)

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

    async def attempt(filesystem: "AbstractFileSystem", url: str, start: int, stop: int | None) -> bytes:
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
    filesystem = filesystem_for(requests[0].name)
    return _run([(request.name, partial(attempt, filesystem, *request)) for request in requests])
