"""The text of URLs."""

import re
from urllib.parse import quote, unquote

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
# Besides letters, digits and "-._~", all that RFC 3986 allows in a URL.
_ALLOWED = "!#$%&'()*+,/:;=?@[]"


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def protocol_of(url: str) -> str:
    return url.partition("://")[0]


def split_query(url: str) -> tuple[str, str]:
    """Return the part before a web URL's query, and the query with its "?". Other names have none."""
    path, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    return path, mark + query


def split_host(url: str) -> tuple[str, str]:
    """Return the protocol with the host or bucket, and all that follows."""
    protocol, _, rest = url.partition("://")
    host = re.split(r"[/?#]" if is_http(url) else "/", rest, maxsplit=1)[0]
    return f"{protocol}://{host}", rest[len(host) :]


def plain_name(url: str, part: str) -> str:
    """Return the name that a part of the path of `url` spells."""
    return unquote(part) if is_http(url) else part


def escape_illegal(text: str) -> str:
    """Escape spaces and the like. All else stays as it is, since a signature covers the spelling."""
    return quote(_LONE_PERCENT.sub("%25", text), safe=_ALLOWED)
