"""Send a GET on fsspec's HTTP session: the URL as it is spelled, by the proxy, and through redirects.

Left to itself, the session would respell URLs, which breaks their signatures, and ignore `http_proxy`.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from cellpipes._io import urls
from cellpipes._io.failures import BusyError, RefusedError, is_passing_status, requested_pause

if TYPE_CHECKING:
    from aiohttp import ClientResponse
    from fsspec.implementations.http import HTTPFileSystem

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


class Page(NamedTuple):
    """Something to get from a web server."""

    filesystem: "HTTPFileSystem"
    url: str
    # The user's URL less its secrets, for messages.
    name: str
    # Where URLs have led before. It is added to.
    redirects: dict[str, str]


def prepare(filesystem: "HTTPFileSystem") -> None:
    """Give a new filesystem its timeouts, and a twin for other origins, whose session has no credentials."""
    import aiohttp

    def connection_only(options: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in options.items() if name in _CONNECTION}

    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT, sock_read=_READ_TIMEOUT)
    filesystem.client_kwargs = {"timeout": timeout, **filesystem.client_kwargs}
    filesystem.for_other_origins = type(filesystem)(
        client_kwargs=connection_only(filesystem.client_kwargs),
        skip_instance_cache=True,
        **connection_only(filesystem.kwargs),
    )


@asynccontextmanager
async def get(page: Page, wanted: str | None) -> AsyncIterator["ClientResponse"]:
    """Ask for the range `wanted`, and raise for a failure an error whose type says whether to try again."""
    try:
        async with await _ask_last_target(page, wanted) or await _follow(page, wanted) as reply:
            _check_status(page, reply)
            yield reply
    except Exception:
        page.redirects.pop(page.url, None)
        raise


async def _ask_last_target(page: Page, wanted: str | None) -> "ClientResponse | None":
    """Skip the redirects. Servers refuse an expired link in many ways, so only success counts."""
    if wanted and (target := page.redirects.get(page.url)):
        reply = await _send(page, target, wanted)
        if reply.status == 206 or is_passing_status(reply.status):
            return reply
        await _discard(reply)
    return None


async def _follow(page: Page, wanted: str | None) -> "ClientResponse":
    url = page.url
    for _ in range(_MOST_REDIRECTS + 1):
        reply = await _send(page, url, wanted)
        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
            page.redirects.pop(page.url, None)
            if url != page.url and reply.status == 206:
                page.redirects[page.url] = url
                if len(page.redirects) > _MOST_REMEMBERED:
                    del page.redirects[next(iter(page.redirects))]
            return reply
        await _discard(reply)
        url = urljoin(url, reply.headers["Location"])
        if not urls.is_http(url):
            raise RefusedError(f"{page.name} redirects to something other than a web address.")
    raise RefusedError(f"{page.name} redirects more than {_MOST_REDIRECTS} times.")


async def _discard(reply: "ClientResponse") -> None:
    """Read a short answer to its end, which keeps the connection open for the next request."""
    async with reply:
        if reply.content_length is not None and reply.content_length < 1 << 16:
            with suppress(Exception):
                await reply.read()


async def _send(page: Page, url: str, wanted: str | None) -> "ClientResponse":
    from yarl import URL

    filesystem = page.filesystem if _is_same_origin(page.url, url) else page.filesystem.for_other_origins
    options: dict[str, Any] = dict(filesystem.kwargs)
    headers = {**(options.get("headers") or {}), "Accept-Encoding": "identity"}
    if wanted:
        headers["Range"] = f"bytes={wanted}"
    if url != page.url:
        options.pop("params", None)
    if "proxy" not in options and "proxy" not in filesystem.client_kwargs:
        options["proxy"] = _proxy_for(url)
    host, rest = urls.split_host(url)
    origin, named = URL(host), URL(urls.split_host(page.url)[0])
    if filesystem is page.filesystem and "@" not in host:  # A redirect's absolute URL lacks the password.
        origin = origin.with_user(named.user).with_password(named.password)
    exact = URL(str(origin).rstrip("/") + urls.escape_illegal(rest.partition("#")[0]), encoded=True)
    session = await filesystem.set_session()
    # A ".gz" file is often labelled as an encoding, but positions count its stored bytes.
    options |= {"headers": headers, "auto_decompress": False, "allow_redirects": False}
    reply: ClientResponse = await session.get(exact, **options)
    return reply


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


def _check_status(page: Page, reply: "ClientResponse") -> None:
    if reply.status in (200, 206, 416):
        return
    status = f"{page.name} answered {reply.status} {reply.reason}."
    if reply.status in (404, 410):
        raise FileNotFoundError(status)
    if is_passing_status(reply.status):
        seconds = requested_pause(reply.status, reply.headers)
        if seconds is None:
            raise ConnectionError(status)
        busy = BusyError(f"{status} It asks for a pause of {seconds:,.0f} s." if seconds else status)
        busy.seconds = seconds
        raise busy
    if reply.status == 407:
        raise PermissionError(f"The proxy for {page.name} wants a user and a password in its URL.")
    if reply.status in (400, 401, 403) and urls.split_query(page.url)[1]:
        status += " If the link is signed, it may have expired: get a new one."
    elif reply.status in (401, 403):
        status += " If it needs credentials, give them in storage_options=."
    raise PermissionError(status) if reply.status in (401, 403) else RefusedError(status)
