"""Range requests on fsspec's HTTP session, with each answer checked.

fsspec's own calls would give wrong values. `cat_file` returns whatever the server sends: a shorter range, the
whole file if it ignores ranges, or bytes of a file that has been replaced. `info` and `exists` take an outage
for a missing file, which in a zarr store means a chunk of zeros.
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple

from cellpipes._errors import FileChangedError, changed

if TYPE_CHECKING:
    from aiohttp import ClientResponse
    from fsspec.implementations.http import HTTPFileSystem

# The largest object that is downloaded whole from a server that ignores ranges.
WHOLE_LIMIT = 256 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class RefusedError(OSError):
    """An answer that asking again would not change."""


class _ReplacedError(FileChangedError, RefusedError):
    """The answer is from another version of the file."""


class Version(NamedTuple):
    """What tells one version of a remote object from another."""

    size: int
    tag: str
    serves_ranges: bool = True
    # When it was written. A tag may follow the content, and so miss that a zarr array was written again.
    modified: str = ""


@asynccontextmanager
async def _get(filesystem: "HTTPFileSystem", url: str, wanted: str | None) -> AsyncIterator["ClientResponse"]:
    """Send a request, and raise for a failure an error whose type says whether to try again."""
    options = dict(filesystem.kwargs)
    headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
    if wanted:
        headers["Range"] = f"bytes={wanted}"
    session = await filesystem.set_session()
    # A ".gz" file is often labelled as an encoding, but positions count its stored bytes.
    async with session.get(
        filesystem.encode_url(url), headers=headers, auto_decompress=False, **options
    ) as reply:
        status = f"{url} answered {reply.status} {reply.reason}"
        if reply.status in (404, 410):
            raise FileNotFoundError(status)
        if reply.status in (401, 403):
            raise PermissionError(status)
        if reply.status >= 500 or reply.status in (408, 429):
            raise ConnectionError(status)
        if reply.status not in (200, 206, 416):
            raise RefusedError(status)
        yield reply


def _tag(reply: "ClientResponse") -> str:
    return str(reply.headers.get("ETag") or reply.headers.get("Last-Modified") or "")


def _part(reply: "ClientResponse") -> tuple[int, int, int]:
    """Return the start and stop of a partial answer, and the object's size."""
    found = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    if not found:
        raise ConnectionError("a partial answer did not say which part it holds")
    return int(found[1]), int(found[2]) + 1, int(found[3])


async def _whole(reply: "ClientResponse", url: str) -> bytes:
    body = bytearray()
    async for piece in reply.content.iter_any():
        body += piece
        if max(len(body), reply.content_length or 0) > WHOLE_LIMIT:
            raise RefusedError(
                f"The server of {url} ignores range requests, and the file is over {WHOLE_LIMIT >> 20} MiB. "
                "Download it and open the copy."
            )
    return bytes(body)


async def is_page(filesystem: "HTTPFileSystem", url: str) -> bool:
    """Return whether the URL leads to HTML, as a folder's listing does."""
    try:
        async with _get(filesystem, url, None) as reply:
            return bool(reply.content_type == "text/html")
    except (PermissionError, RefusedError):
        return False


async def describe(filesystem: "HTTPFileSystem", url: str) -> Version | None:
    """Return the file's version, or None for a folder's listing."""
    # Not HEAD, which a signed URL does not allow.
    async with _get(filesystem, url, "0-0") as reply:
        if reply.content_type == "text/html" and reply.url.path.endswith("/"):
            return None
        modified = reply.headers.get("Last-Modified", "")
        if reply.status == 416:
            return Version(0, _tag(reply))
        if reply.status == 206:
            await reply.read()
            return Version(_part(reply)[2], _tag(reply), modified=modified)
        size = len(await _whole(reply, url)) if reply.content_length is None else reply.content_length
        return Version(size, _tag(reply), serves_ranges=False, modified=modified)


async def fetch(
    filesystem: "HTTPFileSystem", url: str, start: int, stop: int | None, version: Version | None
) -> bytes:
    """Return just the bytes `start:stop`, which must be of `version` if that is given."""
    if stop is not None:
        wanted = f"{start}-{stop - 1}"
    else:
        wanted = str(start) if start < 0 else f"{start}-" if start else ""
    async with _get(filesystem, url, wanted) as reply:
        if version and (reply.status == 416 or (_tag(reply) and _tag(reply) != version.tag)):
            raise _ReplacedError(*changed(url, "it was replaced").args)
        if reply.status == 416:
            raise RefusedError(f"{url} is truncated: it has no bytes {wanted}.")
        if reply.status == 200:
            return (await _whole(reply, url))[start:stop] if wanted else bytes(await reply.read())
        first, last, size = _part(reply)
        if version and size != version.size:
            raise _ReplacedError(*changed(url, "it was replaced").args)
        body = bytes(await reply.read())
        if (first, last) != slice(start, stop).indices(size)[:2] or len(body) != last - first:
            raise ConnectionError(f"asked for bytes {wanted} and got {len(body):,} from {first:,}")
        return body
