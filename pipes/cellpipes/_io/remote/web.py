"""Files and folders on a web server, with each answer checked.

fsspec's HTTP filesystem would respell URLs, which breaks their signatures, ignore `http_proxy`, and send the
user's headers to any server that a redirect names. It would also give wrong values. `cat_file` returns
whatever the server sends: a shorter range, the whole file, or bytes of a file that has been replaced. `info`
and `exists` take an outage for a missing file, which in a zarr store means a chunk of zeros.
"""

import asyncio
import atexit
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit
from weakref import WeakValueDictionary

from cellpipes._errors import changed
from cellpipes._io import urls
from cellpipes._io.remote.retries import RefusedError, TransientError, is_transient_status
from cellpipes._io.remote.versions import Headers, Version, tag_in
from cellpipes._runtime import kept

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

# The largest object that is downloaded whole, from a server that ignores ranges or shows no versions.
WHOLE_LIMIT = kept.LARGEST
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
# Of one zarr array's files. A signed URL takes about 1 KB.
_MOST_REMEMBERED = 4096
# Seconds. Without them, a server that has gone silent would use up the whole time for an attempt.
_CONNECT_TIMEOUT, _READ_TIMEOUT = 15, 60
# The options that say only how to connect. Any other may hold a credential, for the origin that the user
# named and not for one that it redirects to.
_CONNECTION = {
    *("connector", "connector_owner", "proxy", "proxy_auth", "proxy_headers", "ssl", "ssl_context"),
    *("timeout", "trust_env", "verify_ssl"),
}
# Options of fsspec's HTTP filesystem, such as a `UPath` may carry, that have no bearing on a request.
_UNUSED = {
    *("asynchronous", "block_size", "cache_options", "cache_type", "encoded", "listings_expiry_time", "loop"),
    *("max_paths", "same_scheme", "simple_links", "size_policy", "skip_instance_cache", "use_listings_cache"),
}

# By process and expired link.
_renewals: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()


class WebClient:
    """Owns the connections to web servers. It takes the options of fsspec's HTTP filesystem."""

    def __init__(self, options: dict[str, Any]) -> None:
        import aiohttp

        options = {name: value for name, value in options.items() if name not in _UNUSED}
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT, sock_read=_READ_TIMEOUT)
        self._get_client = options.pop("get_client", None)
        self._session_options = {"timeout": timeout, **(options.pop("client_kwargs", None) or {})}
        self._request_options = options
        # One for the origins that the user named, and one with no credentials for those they redirect to.
        self._sessions: dict[bool, ClientSession] = {}

    async def send(self, url: str, named_url: str, wanted: str | None) -> "ClientResponse":
        """Send one request to `url`, which is the user's `named_url` or a target of its redirects."""
        from yarl import URL

        is_trusted = _is_same_origin(named_url, url)
        options = _allowed(self._request_options, is_trusted)
        headers = {**(options.get("headers") or {}), "Accept-Encoding": "identity"}
        if wanted:
            headers["Range"] = f"bytes={wanted}"
        if url != named_url:
            options.pop("params", None)
        if "proxy" not in options and "proxy" not in self._session_options:
            options["proxy"] = _proxy_for(url)
        host, rest = urls.split_host(url)
        origin = URL(host)
        if is_trusted and url != named_url and "@" not in host:  # An absolute redirect lacks the password.
            named = URL(urls.split_host(named_url)[0])
            origin = origin.with_user(named.user).with_password(named.password)
        exact = URL(str(origin).rstrip("/") + urls.escape_illegal(rest.partition("#")[0]), encoded=True)
        # A ".gz" file is often labelled as an encoding, but positions count its stored bytes.
        options |= {"headers": headers, "auto_decompress": False, "allow_redirects": False}
        return await (await self._session(is_trusted)).get(exact, **options)

    async def _session(self, is_trusted: bool) -> "ClientSession":
        from aiohttp import ClientSession

        if is_trusted not in self._sessions:
            options = _allowed(self._session_options, is_trusted)
            is_users = is_trusted and self._get_client
            session = await self._get_client(**options) if is_users else ClientSession(**options)
            self._sessions[is_trusted] = session
            atexit.register(_close, session, os.getpid())
        return self._sessions[is_trusted]


def _allowed(options: dict[str, Any], is_trusted: bool) -> dict[str, Any]:
    return {name: value for name, value in options.items() if is_trusted or name in _CONNECTION}


def _close(session: "ClientSession", owner: int) -> None:
    """Spare the user aiohttp's complaint at exit. A forked child leaves its parent's connections alone."""
    from fsspec.asyn import get_loop, sync

    if os.getpid() == owner:
        with suppress(TimeoutError):
            sync(get_loop(), session.close, timeout=1)


class WebResource(NamedTuple):
    """Something to get from a web server."""

    client: WebClient
    url: str
    # The user's URL less its secrets, for messages.
    name: str
    # Where URLs have led before. It is added to.
    redirects: dict[str, str]


@asynccontextmanager
async def _get(resource: WebResource, wanted: str | None) -> AsyncIterator["ClientResponse"]:
    """Ask for the range `wanted`, and raise for a failure an error whose type says whether to try again."""
    try:
        async with await _ask(resource, wanted) as reply:
            _check_status(resource, reply)
            yield reply
    except Exception:
        resource.redirects.pop(resource.url, None)
        raise


async def _ask(resource: WebResource, wanted: str | None) -> "ClientResponse":
    """Skip the redirects if they have been followed before."""
    if not wanted or not (target := resource.redirects.get(resource.url)):
        return await _follow(resource, wanted)
    if reply := await _ask_target(resource, target, wanted):
        return reply
    # One request gets a new link for all that found this one expired, since a service may ration them.
    async with _renewals.setdefault((os.getpid(), target), asyncio.Lock()):
        if (renewed := resource.redirects.get(resource.url, target)) == target:
            return await _follow(resource, wanted)
    return await _ask_target(resource, renewed, wanted) or await _follow(resource, wanted)


async def _ask_target(resource: WebResource, target: str, wanted: str) -> "ClientResponse | None":
    """Servers refuse an expired link in many ways, so only success counts."""
    reply = await resource.client.send(target, resource.url, wanted)
    if reply.status == 206 or is_transient_status(reply.status):
        return reply
    reply.release()
    return None


async def _follow(resource: WebResource, wanted: str | None) -> "ClientResponse":
    url, is_hub = resource.url, "/resolve/" in resource.url
    for _ in range(_MOST_REDIRECTS + 1):
        # The Hugging Face Hub signs its link for just the range that it is sent, or else for all.
        hides_range = bool(wanted) and is_hub and _is_same_origin(resource.url, url)
        reply = await resource.client.send(url, resource.url, None if hides_range else wanted)
        if hides_range and reply.status == 200:  # It serves this file itself.
            reply.release()
            reply = await resource.client.send(url, resource.url, wanted)
        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
            resource.redirects.pop(resource.url, None)
            if (url != resource.url or is_hub) and reply.status == 206:
                resource.redirects[resource.url] = url
                if len(resource.redirects) > _MOST_REMEMBERED:
                    del resource.redirects[next(iter(resource.redirects))]
            return reply
        reply.release()
        url = urljoin(url, reply.headers["Location"])
        if not urls.is_http(url):
            raise RefusedError(f"{resource.name} redirects to something other than a web address.")
    raise RefusedError(f"{resource.name} redirects more than {_MOST_REDIRECTS} times.")


def _is_same_origin(first: str, second: str) -> bool:
    """Return whether the protocol, host and port are the same, or only go from HTTP's to those of HTTPS."""
    from yarl import URL

    if first == second:
        return True
    here, there = (URL(urls.split_host(url)[0]) for url in (first, second))
    old, new = (here.scheme, here.port), (there.scheme, there.port)
    return here.host == there.host and (old == new or (old, new) == (("http", 80), ("https", 443)))


def _proxy_for(url: str) -> str | None:
    """Return the environment's proxy. aiohttp's `trust_env` would start a thread's task for each request."""
    from urllib.request import getproxies, proxy_bypass

    parts, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    proxy = proxy if urls.is_url(proxy) else f"http://{proxy}"
    return proxy if urls.is_http(proxy) else None  # aiohttp speaks no SOCKS.


def _check_status(resource: WebResource, reply: "ClientResponse") -> None:
    if reply.status in (200, 206, 416):
        return
    status = f"{resource.name} answered {reply.status} {reply.reason}."
    if reply.status in (404, 410):
        raise FileNotFoundError(status)
    if is_transient_status(reply.status):
        error = TransientError(status)
        error.status, error.headers = reply.status, reply.headers
        raise error
    if reply.status == 407:
        raise PermissionError(f"The proxy for {resource.name} wants a user and a password in its URL.")
    if reply.status in (400, 401, 403) and urls.split_query(resource.url)[1]:
        status += " If the link is signed, it may have expired: get a new one."
    elif reply.status in (401, 403):
        status += " If it needs credentials, give them in storage_options=."
    raise PermissionError(status) if reply.status in (401, 403) else RefusedError(status)


def _part(headers: Headers) -> tuple[int, int, int]:
    """Return the start and stop of a partial answer, and the object's size."""
    found = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    if not found:
        raise ConnectionError("a partial answer did not say which part it holds")
    return int(found[1]), int(found[2]) + 1, int(found[3])


def is_range(body: bytes, headers: Headers, start: int, stop: int | None) -> bool:
    """Return whether an answer holds just the bytes `start:stop`."""
    first, last, size = _part(headers) if "content-range" in headers else (0, len(body), len(body))
    return (first, last) == slice(start, stop).indices(size)[:2] and len(body) == last - first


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
    async with _get(resource._replace(url=f"{path.rstrip('/')}/{query}"), None) as reply:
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
    async with _get(resource, "0-0") as reply:
        if reply.content_type == "text/html" and reply.url.path.endswith("/"):
            return None
        tag, modified = tag_in(reply.headers), reply.headers.get("Last-Modified", "")
        if reply.status == 416:
            return Version(0, tag)
        if reply.status == 206:
            await reply.read()
            return Version(_part(reply.headers)[2], tag, modified=modified)
        if (size := reply.content_length) is None:
            size = len(await _whole(reply, resource.name))
        return Version(size, tag, serves_ranges=False, modified=modified)


def spell_range(start: int, stop: int | None) -> str:
    """Return a range as the header has it, or nothing for a whole object."""
    if stop is not None:
        return f"{start}-{stop - 1}"
    return str(start) if start < 0 else f"{start}-" if start else ""


async def fetch(
    resource: WebResource, start: int, stop: int | None, version: Version | None
) -> tuple[bytes, Headers]:
    """Return just the bytes `start:stop`, which must be of `version` if that is given, and their headers.

    A version with no tag leaves it to the caller to check them.
    """
    wanted = spell_range(start, stop)
    async with _get(resource, wanted) as reply:
        tag = tag_in(reply.headers)
        if version and (reply.status == 416 or (tag and tag != version.tag)):
            raise changed(resource.name, "it was replaced")
        if reply.status == 416:
            raise RefusedError(f"{resource.name} is truncated: it has no bytes {wanted}.")
        if reply.status == 200:
            body = await _whole(reply, resource.name) if wanted else bytes(await reply.read())
            if version and len(body) != version.size:
                if reply.content_length is None and reply.content_type != "text/html":
                    raise ConnectionError(f"the answer broke off after {len(body):,} bytes")
                raise changed(resource.name, "it was replaced, or its link has expired")
            body = body[start:stop]
        else:
            first, _, size = _part(reply.headers)
            if version and size != version.size:
                raise changed(resource.name, "it was replaced")
            body = bytes(await reply.read())
            if not is_range(body, reply.headers, start, stop):
                raise ConnectionError(f"asked for bytes {wanted} and got {len(body):,} from {first:,}")
        if not tag and (version is None or version.tag):
            raise RefusedError(
                f"The server of {resource.name} sends neither ETag nor Last-Modified, so it would go "
                "unnoticed if the data were replaced while it is read. Download it and open the copy."
            )
        return body, reply.headers
