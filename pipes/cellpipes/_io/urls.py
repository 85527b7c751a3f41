"""The text of URLs."""

import hashlib
import re
from urllib.parse import quote, unquote

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
# Besides letters, digits and "-._~", all that RFC 3986 allows in a URL.
_ALLOWED = "!#$%&'()*+,/:;=?@[]"

HIDDEN = "***"
# Shorter text is no key, and turns up in messages by chance.
SHORTEST_SECRET = 6
_PASSWORD = re.compile(r"(://[^/?@\s:]*:)[^/?\s]*@")
# The parameters that grant access, as S3, CloudFront, Google, Azure, Zenodo, Figshare and Dropbox name them.
_SECRET_PARAMETER = re.compile(
    r"([?&][\w.-]*(?:sig|signature|token|key|secret|password|credential|auth|jwt|hmac|private_link)_*=)"
    rf"(?!\*\*\*)([^&#\s'\"]{{{SHORTEST_SECRET},}})",
    re.IGNORECASE,
)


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


def hide_signatures(text: str) -> str:
    """Return text less the passwords and signatures of its URLs.

    A signature leaves a short digest, so that URLs which differ in nothing else keep different names.
    """

    def stand_in(found: re.Match[str]) -> str:
        return found[1] + HIDDEN + hashlib.sha256(found[2].encode(errors="replace")).hexdigest()[:12]

    return _SECRET_PARAMETER.sub(stand_in, _PASSWORD.sub(rf"\1{HIDDEN}@", text))


def shown(url: str) -> str:
    """Return what to call a path or URL in messages and stored files."""
    return hide_signatures(url) if is_http(url) else url


def escape_illegal(text: str) -> str:
    """Escape spaces and the like. All else stays as it is, since a signature covers the spelling."""
    return quote(_LONE_PERCENT.sub("%25", text), safe=_ALLOWED)
