"""The options of fsspec's filesystems. They may hold secrets, so only fsspec is shown their values."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cellpipes._io.urls import HIDDEN, SHORTEST_SECRET

# Text under any other name is taken for a secret.
_PUBLIC = {"endpoint", "endpoint_url", "profile", "project", "region_name", "requester_pays"}


class StorageOptions(Mapping[str, Any]):
    """Keyword arguments for a filesystem, or a dict of them for each protocol."""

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
        yield from (word for word in value.split() if len(word) >= SHORTEST_SECRET)
    elif isinstance(value, Mapping):
        yield from _secrets([inner for name, inner in value.items() if name not in _PUBLIC])
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner)
