"""Files and folders on a web server, with each answer checked.

fsspec's own calls would give wrong values. `cat_file` returns whatever the server sends: a shorter range, the
whole file if it ignores ranges, or bytes of a file that has been replaced. `info` and `exists` take an outage
for a missing file, which in a zarr store means a chunk of zeros.
"""

import re
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from cellpipes._errors import changed
from cellpipes._io import urls
from cellpipes._io.failures import RefusedError
from cellpipes._io.web import WebResource, get

if TYPE_CHECKING:
    from aiohttp import ClientResponse

# The largest object that is downloaded whole, from a server that ignores ranges or shows no versions.
WHOLE_LIMIT = 256 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class Version(NamedTuple):
    """What tells one version of a remote object from another."""

    size: int
    # Empty if the server sends nothing that would differ for another file of this size.
    tag: str
    serves_ranges: bool = True
    # When it was written. A tag may follow the content, and so miss that a zarr array was written again.
    modified: str = ""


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


async def list_folder(resource: WebResource) -> dict[str, bool] | None:
    """Return the names that a folder's page links to within it, and whether each is a folder.

    The result is None if the answer is no listing.
    """
    from bs4 import BeautifulSoup

    path, query = urls.split_query(resource.url)
    async with get(resource._replace(url=f"{path.rstrip('/')}/{query}"), None) as reply:
        if reply.content_type != "text/html":
            return None
        text, here = await reply.read(), str(reply.url)
    folder = urlsplit(urljoin(here, "."))
    entries: dict[str, bool] = {}
    for link in BeautifulSoup(text, "html.parser").select("a[href]"):
        target = urlsplit(urljoin(here, str(link["href"])))
        parent, _, name = unquote(target.path).rstrip("/").rpartition("/")
        if name and (target.netloc, f"{parent}/") == (folder.netloc, unquote(folder.path)):
            entries[name] = entries.get(name, False) or target.path.endswith("/")
    # A redirect may lead to another folder, or to a page that asks for a login.
    where = unquote(urlsplit(here).path)
    is_elsewhere = where.rstrip("/") != unquote(urlsplit(path).path).rstrip("/")
    return None if is_elsewhere and not (entries and where.endswith(("/", "/index.html"))) else entries


async def describe(resource: WebResource) -> Version | None:
    """Return the file's version, or None for a folder's listing."""
    # Not HEAD, which a signed URL does not allow.
    async with get(resource, "0-0") as reply:
        if reply.content_type == "text/html" and reply.url.path.endswith("/"):
            return None
        modified = reply.headers.get("Last-Modified", "")
        if reply.status == 416:
            return Version(0, _tag(reply))
        if reply.status == 206:
            await reply.read()
            return Version(_part(reply)[2], _tag(reply), modified=modified)
        size = (
            len(await _whole(reply, resource.name)) if reply.content_length is None else reply.content_length
        )
        return Version(size, _tag(reply), serves_ranges=False, modified=modified)


async def fetch(resource: WebResource, start: int, stop: int | None, version: Version | None) -> bytes:
    """Return just the bytes `start:stop`, which must be of `version` if that is given.

    A version with no tag leaves it to the caller to check them.
    """
    if stop is not None:
        wanted = f"{start}-{stop - 1}"
    else:
        wanted = str(start) if start < 0 else f"{start}-" if start else ""
    async with get(resource, wanted) as reply:
        if version and (reply.status == 416 or (_tag(reply) and _tag(reply) != version.tag)):
            raise changed(resource.name, "it was replaced")
        if reply.status == 416:
            raise RefusedError(f"{resource.name} is truncated: it has no bytes {wanted}.")
        if reply.status == 200:
            body = await _whole(reply, resource.name) if wanted else bytes(await reply.read())
            if version and len(body) != version.size:
                if reply.content_length is None and reply.content_type != "text/html":
                    raise ConnectionError(f"the answer broke off after {len(body):,} bytes")
                raise changed(resource.name, "it was replaced, or its link has expired")
            _require_tag(resource, reply, version)
            return body[start:stop]
        first, last, size = _part(reply)
        if version and size != version.size:
            raise changed(resource.name, "it was replaced")
        body = bytes(await reply.read())
        if (first, last) != slice(start, stop).indices(size)[:2] or len(body) != last - first:
            raise ConnectionError(f"asked for bytes {wanted} and got {len(body):,} from {first:,}")
        _require_tag(resource, reply, version)
        return body


def _require_tag(resource: WebResource, reply: "ClientResponse", version: Version | None) -> None:
    if not _tag(reply) and (version is None or version.tag):
        raise RefusedError(
            f"The server of {resource.name} sends neither ETag nor Last-Modified, so it would go unnoticed "
            "if the data were replaced while it is read. Download it and open the copy."
        )
