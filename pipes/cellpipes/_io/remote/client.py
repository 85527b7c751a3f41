"""Requests to object stores and web servers, on fsspec's event loop: concurrent, timed and retried."""

import asyncio
import errno
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

import numpy as np

from cellpipes._errors import FileChangedError, changed
from cellpipes._io import urls
from cellpipes._io.file import File, FileStream
from cellpipes._io.remote import buckets, drivers, retries, web
from cellpipes._io.remote.drivers import Driver, is_hub
from cellpipes._io.remote.retries import RefusedError, with_retries
from cellpipes._io.remote.versions import Headers, RewriteWatch, Version
from cellpipes._io.remote.web import WebResource
from cellpipes._io.urls import StorageOptions
from cellpipes._runtime.kept import Kept
from cellpipes._runtime.threads import raise_if_closed, run_detached
from cellpipes._types import Bytes, Numbers

T = TypeVar("T")

# Requests of one call that are open at once: enough to hide their round trips.
IN_FLIGHT = 16
# The longest that Ctrl-C, or the closing of a loader, can go unnoticed.
_POLL_SECONDS = 0.1
# What fsspec's drivers call the thing that differs once an object is written again, the surest first.
_VERSION_KEYS = ("ETag", "generation", "etag", "mtime", "created", "LastModified", "last_modified", "modify")
# A gap this small is cheaper to download than to skip with another request.
_GAP = 64 << 10
# Larger ranges go as several requests at once.
_REQUEST = 4 << 20


class ByteRange(NamedTuple):
    """Bytes `start:stop` of an object. `stop=None` is its end, and a negative start counts from there."""

    name: str
    start: int = 0
    stop: int | None = None


def _is_web(url: str) -> bool:
    """Return whether a URL is read by our own HTTP requests, whose answers each show the file's version."""
    return urls.is_http(url) or is_hub(url)


def _version_in(info: dict[str, Any]) -> Version | None:
    """Return the version in a driver's description of an object, or None for a folder."""
    if info["type"] == "directory":
        return None
    tag = next(filter(None, map(info.get, _VERSION_KEYS)), "")
    modified = info.get("LastModified") or info.get("last_modified") or info.get("mtime") or ""
    if isinstance(modified, datetime):  # A listing may have the milliseconds, which a header has not.
        modified = modified.replace(microsecond=0)
    return Version(int(info["size"]), str(tag), modified=str(modified))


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

    def __init__(self, options: StorageOptions, metadata: File | None = None) -> None:
        """The date of a zarr array's or store's `metadata` shows if those of its chunks can be trusted."""
        self._options, self._metadata = options, metadata if isinstance(metadata, RemoteFile) else None
        # Kept here, and not for the process, so that opening a URL again finds where it leads now.
        self._redirects: dict[str, str] = {}
        self._has_worked = False
        self.watch = RewriteWatch()

    def describe(self, url: str) -> Version | None:
        """Return the size and version of an object, or None if there is none, as for a folder."""

        async def request(driver: Driver) -> Version | None:
            if _is_web(url):
                return await web.describe(await self._resource(driver, url))
            return _version_in(await _call(driver, "info", url))

        return self._run([(url, request)])[0]

    def list_folder(self, url: str) -> dict[str, bool]:
        """Do as `entries`, with none for a folder that is not listed.

        A web server may refuse any name that it lacks, or all listings, and still serve its files.
        """
        try:
            return self.entries(url) or {}
        except (PermissionError, RefusedError):
            if urls.is_http(url):
                return {}
            raise

    def entries(self, url: str) -> dict[str, bool] | None:
        """Return the names in a folder, and whether each is a folder; None if there is no such listing."""
        return known_of(url, self._options).once("entries", partial(self._list, url))

    def _list(self, url: str) -> dict[str, bool] | None:
        listed: dict[str, Version] = {}

        async def request(driver: Driver) -> dict[str, bool] | None:
            if urls.is_http(url):
                return await web.list_folder(await self._resource(driver, url))
            if is_hub(url):
                return await in_thread(partial(drivers.list_hub_folder, driver, url))
            folder = driver._strip_protocol(url).rstrip("/") + "/"
            names = {}
            for entry in await _call(driver, "ls", url, detail=True):
                name = entry["name"].removeprefix(folder).strip("/")
                if entry["name"].startswith(folder) and name not in ("", ".", "..") and "/" not in name:
                    names[name] = entry["type"] == "directory"
                    if buckets.is_bucket(url) and (version := _version_in(entry)):
                        listed[name] = version
            return names

        entries = self._run([(url, request)])[0]
        for name, version in listed.items():
            known_of(f"{url}/{name}", self._options).answers.setdefault("version", version)
        return entries

    def fetch(self, ranges: Sequence[ByteRange], version: Version | None = None) -> list[bytes | None]:
        """Fetch ranges from one store, with None for a missing object.

        Answers must be of `version`, or else of objects that have not changed since this client was made.
        """

        async def request(url: str, start: int, stop: int | None, driver: Driver) -> bytes:
            asked_at = time.time()
            body, headers = await self._get(driver, ByteRange(url, start, stop), version)
            if version is None:
                self.watch.check_tag(url, headers)
                if self.watch.seems_new(headers, asked_at) and await self._has_true_dates(driver):
                    raise changed(urls.shown(url), "it was replaced")
            if stop is not None and len(body) != stop - start:  # A broken connection has raised by now.
                raise RefusedError(f"{urls.shown(url)} is truncated: it ends before byte {stop:,}.")
            return body

        self._has_worked = True  # Only what has been found is fetched.
        return self._run([(each.name, partial(request, *each)) for each in ranges]) if ranges else []

    async def _get(self, driver: Driver, wanted: ByteRange, version: Version | None) -> tuple[bytes, Headers]:
        url, start, stop = wanted
        if _is_web(url):
            return await web.fetch(await self._resource(driver, url), start, stop, version)
        if buckets.is_bucket(url):
            return await buckets.fetch(driver, url, start, stop, version)
        part = {} if start == 0 and stop is None else {"start": start, "end": stop}
        return await _call(driver, "cat_file", url, **part), {}

    async def _has_true_dates(self, driver: Driver) -> bool:
        """Return False if the metadata seems new too, although it is as it was at first.

        A gateway may date files by the request, and a disk's clock, or a worker's, may run ahead.
        """
        if (file := self._metadata) is None:
            return True
        _, headers = await self._get(driver, ByteRange(file._url), file._version)
        if self.watch.seems_new(headers, time.time(), or_future=True):
            self.watch.trusts_dates = False
        return self.watch.trusts_dates

    async def _resource(self, driver: Driver, url: str) -> WebResource:
        if is_hub(url):
            client, address = await in_thread(partial(drivers.resolve_hub_url, driver, url))
            return WebResource(client, address, url, self._redirects)
        return WebResource(driver, url, urls.shown(url), self._redirects)

    def _run(self, requests: Sequence[tuple[str, Callable[[Driver], Awaitable[T]]]]) -> list[T | None]:
        """Return the result of each pair of a URL and its request, or None where there is no such object."""
        driver = drivers.driver_for(requests[0][0], self._options)
        slots = asyncio.Semaphore(IN_FLIGHT)

        async def send(url: str, request: Callable[[Driver], Awaitable[T]]) -> T | None:
            try:
                async with slots:
                    return await with_retries(url, partial(request, driver), has_worked=self._has_worked)
            except retries.NO_SUCH_OBJECT:
                return None
            except Exception as error:
                if retries.lacks_credentials(error):
                    drivers.discard_driver(driver)
                explained = retries.explain(error, url, self._options)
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


def fetch_merged(
    client: Client, requests: Sequence[ByteRange], version: Version | None = None
) -> list[Bytes | None]:
    """Fetch ranges, with one request for those that lie close together in an object."""
    merged: list[ByteRange] = []
    merged_into = [0] * len(requests)
    for i in sorted(range(len(requests)), key=lambda i: requests[i][:2]):
        name, start, stop = requests[i]
        last = merged[-1] if merged and merged[-1].name == name else None
        if last and last.stop and stop and start <= last.stop + _GAP and stop - last.start <= _REQUEST:
            merged[-1] = ByteRange(name, last.start, max(stop, last.stop))
        else:
            merged.append(requests[i])
        merged_into[i] = len(merged) - 1
    bodies = client.fetch(merged, version)
    pieces: list[Bytes | None] = []
    for (_, start, stop), number in zip(requests, merged_into, strict=True):
        body, first = bodies[number], merged[number].start
        part = slice(None) if stop is None else slice(start - first, stop - first)
        pieces.append(None if body is None else np.frombuffer(body, np.uint8)[part])
    return pieces


class RemoteFile(File):
    """One version of a file in an object store or on a web server."""

    def __init__(self, url: str, client: Client, version: Version | None) -> None:
        self.name, self._url, self._client = urls.shown(url), url, client
        if version is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.name)
        self.size = version.size
        # A weak tag does not promise the same bytes.
        is_sure = version.modified or (version.tag and not version.tag.startswith("W/"))
        self.version = f"{version.size} {version.tag} {version.modified}" if is_sure else None
        self._version = version
        self._download: Kept[str, Bytes] = Kept()
        self.keeps = None if version.tag and version.serves_ranges else "downloaded files"
        self._digest: bytes | None = None
        # With no tag, only the content tells one version from another, so the file is always read whole.
        if version.size and not version.tag:
            if version.size > web.WHOLE_LIMIT:
                raise RefusedError(
                    f"The server of {self.name} sends neither ETag nor Last-Modified, so it would go "
                    "unnoticed if the file were replaced while it is read, and the file is over "
                    f"{web.WHOLE_LIMIT >> 20} MiB. Download it and open the copy."
                )
            self._whole()

    def check(self) -> None:
        now = self._client.describe(self._url)
        if now is None or (now.size, now.tag.strip('"')) != (self.size, self._version.tag.strip('"')):
            raise changed(self.name, "it was deleted" if now is None else "it was replaced")

    def open(self) -> BinaryIO:
        return cast(BinaryIO, FileStream(self))

    def read_into(self, ranges: Numbers, out: Bytes) -> None:
        requests, targets = [], []
        for source, target, length in ranges.tolist():
            for done in range(0, length, _REQUEST):
                requests.append(ByteRange(self._url, source + done, source + min(length, done + _REQUEST)))
                targets.append(target + done)
        for piece, target in zip(self._fetch(requests), targets, strict=True):
            if piece is None:
                raise changed(self.name, "it was deleted")
            out[target : target + len(piece)] = piece

    def _fetch(self, requests: list[ByteRange]) -> list[Bytes | None]:
        if not requests:
            return []
        if self._digest or not self._version.serves_ranges:
            whole = self._whole()
            return [whole[start:stop] for _, start, stop in requests]
        try:
            pieces = fetch_merged(self._client, requests, self._version)
        except (ConnectionError, PermissionError, FileChangedError):
            raise
        except OSError:
            if not _is_web(self._url):
                self.check()  # A store refuses a range beyond the end of a file that has shrunk.
            raise
        if not _is_web(self._url) and not buckets.is_bucket(self._url):  # Their answers prove the version.
            self.check()
        return pieces

    def _whole(self) -> Bytes:
        """Return the whole file. A download after the first must have the same digest."""
        if (whole := self._download.get(self._url)) is None:
            (whole,) = fetch_merged(self._client, [ByteRange(self._url, 0, self.size)], self._version)
            if whole is None:
                raise changed(self.name, "it was deleted")
            digest = hashlib.sha256(whole.data).digest()
            if self._digest not in (None, digest):
                raise changed(self.name, "it was replaced")
            self._digest = digest
            self._download.put(self._url, whole, self.size)
        return whole


class Known:
    """What has been found out about one URL. Threads that race for an answer may each ask for it."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._url, self._client = url, Client(options)
        self.answers: dict[str, Any] = {}

    def once(self, question: str, ask: Callable[[], T]) -> T:
        if question not in self.answers:
            self.answers.setdefault(question, ask())
        return cast(T, self.answers[question])

    def version(self) -> Version | None:
        return self.once("version", partial(self._client.describe, self._url))

    def file(self) -> RemoteFile:
        return self.once("file", lambda: RemoteFile(self._url, self._client, self.version()))

    def is_no_folder(self) -> bool:
        """Return True for an opened file, unless it may be a folder's marker or the page that lists one."""
        return "file" in self.answers and self.file().open().read(1) not in (b"", b"<")


_known: ContextVar[dict[tuple[str, str], Known] | None] = ContextVar("known", default=None)


@contextmanager
def asking_once() -> Iterator[None]:
    """Within the block, each URL is described and listed once, however many formats ask about it."""
    known = _known.get()
    token = _known.set({} if known is None else known)
    try:
        yield
    finally:
        _known.reset(token)


def known_of(url: str, options: StorageOptions) -> Known:
    known, new = _known.get(), Known(url, options)
    return new if known is None else known.setdefault((url, repr(dict(options))), new)
