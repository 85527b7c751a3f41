"""Send a GET: the URL as it is spelled, by the proxy, and through redirects.

fsspec's HTTP filesystem would respell URLs, which breaks their signatures, ignore `http_proxy`, and send the
user's headers to any server that a redirect names.
"""

import atexit
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from cellpipes._io import urls
from cellpipes._io.failures import BusyError, RefusedError, is_transient_status, requested_pause

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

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
async def get(resource: WebResource, wanted: str | None) -> AsyncIterator["ClientResponse"]:
    """Ask for the range `wanted`, and raise for a failure an error whose type says whether to try again."""
    try:
        async with await _ask_last_target(resource, wanted) or await _follow(resource, wanted) as reply:
            _check_status(resource, reply)
            yield reply
    except Exception:
        resource.redirects.pop(resource.url, None)
        raise


async def _ask_last_target(resource: WebResource, wanted: str | None) -> "ClientResponse | None":
    """Skip the redirects. Servers refuse an expired link in many ways, so only success counts."""
    if wanted and (target := resource.redirects.get(resource.url)):
        reply = await resource.client.send(target, resource.url, wanted)
        if reply.status == 206 or is_transient_status(reply.status):
            return reply
        await _discard(reply)
    return None


async def _follow(resource: WebResource, wanted: str | None) -> "ClientResponse":
    url = resource.url
    for _ in range(_MOST_REDIRECTS + 1):
        reply = await resource.client.send(url, resource.url, wanted)
        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
            resource.redirects.pop(resource.url, None)
            if url != resource.url and reply.status == 206:
                resource.redirects[resource.url] = url
                if len(resource.redirects) > _MOST_REMEMBERED:
                    del resource.redirects[next(iter(resource.redirects))]
            return reply
        await _discard(reply)
        url = urljoin(url, reply.headers["Location"])
        if not urls.is_http(url):
            raise RefusedError(f"{resource.name} redirects to something other than a web address.")
    raise RefusedError(f"{resource.name} redirects more than {_MOST_REDIRECTS} times.")


async def _discard(reply: "ClientResponse") -> None:
    """Read a short answer to its end, which keeps the connection open for the next request."""
    async with reply:
        if reply.content_length is not None and reply.content_length < 1 << 16:
            with suppress(Exception):
                await reply.read()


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
        seconds = requested_pause(reply.status, reply.headers)
        if seconds is None:
            raise ConnectionError(status)
        busy = BusyError(f"{status} It asks for a pause of {seconds:,.0f} s." if seconds else status)
        busy.seconds = seconds
        raise busy
    if reply.status == 407:
        raise PermissionError(f"The proxy for {resource.name} wants a user and a password in its URL.")
    if reply.status in (400, 401, 403) and urls.split_query(resource.url)[1]:
        status += " If the link is signed, it may have expired: get a new one."
    elif reply.status in (401, 403):
        status += " If it needs credentials, give them in storage_options=."
    raise PermissionError(status) if reply.status in (401, 403) else RefusedError(status)
