"""URLs and their storage options, and how to show both without their secrets."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote, unquote

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
# Besides letters, digits and "-._~", all that RFC 3986 allows in a URL.
_ALLOWED = "!#$%&'()*+,/:;=?@[]"

HIDDEN = "***"
# Shorter text is no key, and turns up in messages by chance.
_SHORTEST_SECRET = 6
# What follows a user's name, up to the host. It may hold an unescaped "/" or "?", unless it could be a port.
_PASSWORD = r"(?:[^/?]*|(?!\d*[/?#])[^@]*)(?=@)"
_USER = re.compile(rf"(?P<start>[^/]*:/+)(?:(?P<user>[^/?:\[]*):{_PASSWORD}|(?P<token>[^/?#]+)(?=@))")
_PARAMETER = re.compile(r"(?<=[?&;#])(?P<name>[\w.%-]*=)?(?P<value>[^&;#]+)")
_PASSWORD_NAME = re.compile(r"(.*(password|passwd|pwd)|pass|pw)=", re.IGNORECASE)
# The parameters that grant access, as S3, CloudFront, Google, Azure, Akamai, nginx, Zenodo, Figshare and
# Dropbox name them.
_SECRET_NAME = re.compile(
    r"(.*(sig|signature|token|key|secret|credential|auth|jwt|hmac|private_link)|code|hdnts|md5|sign)_*=",
    re.IGNORECASE,
)
# A key under any other name, even within a file's. No word has 20 letters and digits in a row.
_RANDOM = re.compile(r"(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{20}")
# Shorter keys are told by their spelling from names such as pbmc10k, GSE12345 and Plate1DonorA.
_WORDS = re.compile(r"[a-z]*+\d*+(?>(?:[A-Z][a-z]{2,}|[A-Z]+(?![a-z]{2}))\d*){0,5}[a-z]?")
# Other names, such as patient01timepoint2, have long runs of one kind, and most of their letters can be said.
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z]{2})|\d+")
_SAYABLE = re.compile(r"(?=.*[aeiouy])(?!.*([^aeiouy]{4}|[^aeiouy][jqxz]|[jqx][^aeiouy]))[a-z]{3,10}|pbmc")
_ACCESSION = re.compile(r"^[A-Z]{3}\d{5,}")
# In a query, and in a path, where links that share a file have keys of 15 characters or more.
_SHORTEST_VALUE_KEY, _SHORTEST_PATH_KEY = 8, 15
# A part of a path that is neither a file's name, with an extension, nor a git commit.
_FOLDER = re.compile(r"(?<=[^/]/)(?![0-9a-f]{40}\b)[\w=~%+-]++(?!\.\w)")
# In a message: a URL, perhaps with a slash lost to `pathlib`, or a query on its own.
_IN_TEXT = re.compile(r"""[A-Za-z][A-Za-z0-9+.-]+:/[^\s'"]+|\?[^\s'"]+""")
# The text of any other storage option is taken for a secret.
_PUBLIC = {"endpoint", "endpoint_url", "profile", "project", "region_name", "requester_pays"}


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


def shown(url: str) -> str:
    """Return what to call a path or URL in labels, messages and stored files."""
    return _hide(url) if is_url(url) else url


def hide_signatures(text: str) -> str:
    """Return a message less the passwords and signatures of its URLs."""
    return _IN_TEXT.sub(lambda found: _hide(found[0]), text)


def _hide(url: str) -> str:
    """Return a URL less its secrets.

    A signature leaves a short digest, so that URLs which differ in nothing else keep different names. A
    password leaves none, since it could be guessed from one.
    """
    if found := _USER.match(url):
        user, rest = found["user"], url[found.end() :]
        if user is not None:
            url = f"{found['start']}{_digest(user) if _RANDOM.search(user) else user}:{HIDDEN}{rest}"
        elif is_http(url):  # Elsewhere, as in abfs://container@account, it is a name.
            url = f"{found['start']}{_digest(found['token'])}{rest}"
    path, query = re.split(r"(?=[?#]|\Z)", url, maxsplit=1)
    if path.startswith(("http:/", "https:/")):  # No path in a bucket grants access.
        path = _FOLDER.sub(_hide_folder, path)
    return path + _PARAMETER.sub(_hide_parameter, query)


def _hide_folder(found: re.Match[str]) -> str:
    return _digest(found[0]) if _has_key(found[0], _SHORTEST_PATH_KEY) else found[0]


def _hide_parameter(found: re.Match[str]) -> str:
    name, value = found["name"] or "", found["value"]
    if _PASSWORD_NAME.fullmatch(name):
        return name + HIDDEN
    if _RANDOM.search(name):  # Base64 with no name, whose padding looks like the end of one.
        return _digest(found[0])
    is_named = _SECRET_NAME.fullmatch(name) and len(value) >= _SHORTEST_SECRET
    is_random = _RANDOM.search(value) or ("." not in value and _has_key(value, _SHORTEST_VALUE_KEY))
    return name + _digest(value) if is_named or is_random else found[0]


def _has_key(text: str, shortest: int) -> bool:
    """Return whether at least this many letters and digits in a row spell no name."""
    return not all(map(_is_name, re.findall(rf"[A-Za-z0-9]{{{shortest},}}", unquote(text))))


def _is_name(text: str) -> bool:
    if _WORDS.fullmatch(text):
        return True
    runs = _RUN.findall(_ACCESSION.sub("", text).removesuffix("k"))
    words = [run.lower() for run in runs if run.isalpha()]
    said = [word for word in words if _SAYABLE.fullmatch(word) and word.strip("abcdef")]  # Hex is no word.
    return bool(said) and 4 * len("".join(said)) >= 3 * len("".join(words)) and 2 * len(text) >= 5 * len(runs)


def _digest(secret: str) -> str:
    if secret.startswith(HIDDEN):
        return secret
    return HIDDEN + hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:12]


class StorageOptions(Mapping[str, Any]):
    """Keyword arguments for a filesystem, or a dict of them for each protocol. Its repr hides secrets."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(
                f'storage_options= takes a dict, such as {{"anon": True}}, not a {type(options).__name__}.'
            )
        self._options: dict[str, Any] = _copy(dict(options or {}))

    def __getitem__(self, name: str) -> Any:
        return _copy(self._options[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __repr__(self) -> str:
        return repr(masked(self))


def _copy(value: Any) -> Any:
    """Copy nested dicts, which the user or a driver may change. Sessions and credentials are shared."""
    return {key: _copy(inner) for key, inner in value.items()} if type(value) is dict else value


NO_OPTIONS = StorageOptions()
_in_force = ContextVar("storage_options", default=NO_OPTIONS)


@contextmanager
def using_storage_options(options: Mapping[str, Any] | None) -> Iterator[None]:
    """Give these options to each `Location` that is made within the block. None changes nothing."""
    token = _in_force.set(_in_force.get() if options is None else StorageOptions(options))
    try:
        yield
    finally:
        _in_force.reset(token)


def options_in_force() -> StorageOptions:
    return _in_force.get()


def for_protocol(options: StorageOptions, protocol: str) -> StorageOptions:
    """Return the part for one protocol of `{"s3": {...}, "gs": {...}}`, and other options as they are."""
    if not options or not all(isinstance(value, Mapping) for value in options.values()):
        return options
    from fsspec import available_protocols

    if not options.keys() <= set(available_protocols()):
        return options
    other_name = {"gs": "gcs", "gcs": "gs", "s3a": "s3", "https": "http", "az": "abfs", "abfs": "az"}
    return StorageOptions(options.get(protocol, options.get(other_name.get(protocol, protocol))))


def masked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with `HIDDEN` for all that could be a secret."""
    shown: dict[str, Any] = {}
    for name, value in options.items():
        is_public = isinstance(value, bool | None) or (name in _PUBLIC and "@" not in str(value))
        shown[name] = masked(value) if isinstance(value, Mapping) else value if is_public else HIDDEN
    return shown


def hide_secrets(text: str, options: Mapping[str, Any]) -> str:
    """Return a driver's message less the secrets that it quotes."""
    for secret in sorted(_secrets(options), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def _secrets(value: object) -> Iterator[str]:
    if isinstance(value, str):
        # By words, since a message may leave out "Bearer", or escape a line break.
        yield from (word for word in value.split() if len(word) >= _SHORTEST_SECRET)
    elif isinstance(value, Mapping):
        yield from _secrets([inner for name, inner in value.items() if name not in _PUBLIC])
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner)
