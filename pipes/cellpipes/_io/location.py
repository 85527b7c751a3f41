"""Where data is: a local path or a URL."""

import errno
import gzip
import io
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias, TypeGuard, runtime_checkable
from urllib.parse import quote, unquote

from cellpipes._io import globs, urls
from cellpipes._io.files import File, LocalFile
from cellpipes._io.network import Client
from cellpipes._io.options import NO_OPTIONS, StorageOptions, for_protocol, options_in_force
from cellpipes._io.remote import RemoteFile

# What a remote stream reads at once: enough that the round trip costs less than the transfer.
_STREAM_BYTES = 4 << 20


@runtime_checkable
class _ProtocolPath(Protocol):
    """A path whose `str` is its URL, such as a `UPath`. A remote one is no `os.PathLike`."""

    @property
    def protocol(self) -> str: ...

    def joinpath(self, *parts: str) -> object: ...


PathOrURL: TypeAlias = "str | os.PathLike[str] | _ProtocolPath | Location"


def is_location(value: object) -> TypeGuard[PathOrURL]:
    return isinstance(value, str | os.PathLike | Location | _ProtocolPath)


class Location:
    """A local path, made absolute, or an fsspec URL. It need not exist, and it can be pickled.

    Parameters
    ----------
    path_or_url
        Text, a path, or a path with a protocol such as a `UPath`, whose own options take precedence.
    storage_options
        For the URL's fsspec filesystem. By default, those of the `cellpipes.open` call that is running.

    Attributes
    ----------
    address
        The absolute path, or the URL as it was given.
    name
        The same, with a URL's signature or password hidden. Use it in messages; `str` gives it too.
    is_remote
        Whether it is a URL.
    storage_options
        A mapping to pass on as `**storage_options`, whose `repr` hides secrets. It is empty for a local path.
        Locations that are derived from this one have the same.
    """

    def __init__(self, path_or_url: PathOrURL, storage_options: Mapping[str, Any] | None = None) -> None:
        own = getattr(path_or_url, "storage_options", NO_OPTIONS)
        if isinstance(path_or_url, Location):
            path_or_url = path_or_url.address
        # The `fspath` of a cloud path object would download it.
        is_path = isinstance(path_or_url, os.PathLike) and not urls.is_url(str(path_or_url))
        text = os.fsdecode(path_or_url) if is_path else str(path_or_url)  # type: ignore[arg-type]
        if text.startswith(("file://", "local://")):
            text = text.partition("://")[2]
            text = text if os.path.exists(text) else unquote(text)
        self.is_remote: bool = urls.is_url(text)
        self.storage_options: StorageOptions = NO_OPTIONS
        if self.is_remote:
            self.address: str = text if "?" in text else text.rstrip("/")
            given = options_in_force() if storage_options is None else StorageOptions(storage_options)
            self.storage_options = StorageOptions({**for_protocol(given, urls.protocol_of(text)), **own})
        else:
            text = os.path.expanduser(text)
            # After a symbolic link, ".." is not the folder that the text suggests.
            self.address = os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text)
        self.name: str = urls.shown(self.address)

    def __repr__(self) -> str:
        return f"Location({self.name!r})"

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self.address == other.address

    def __hash__(self) -> int:
        return hash(self.address)

    def __truediv__(self, child: str) -> "Location":
        path, query = urls.split_query(self.address)
        return self._at(f"{path.rstrip('/')}/{quote(child) if urls.is_http(path) else child}{query}")

    def _at(self, address: str) -> "Location":
        return Location(address, self.storage_options)

    @property
    def basename(self) -> str:
        return urls.plain_name(self.name, urls.split_query(self.name)[0].rpartition("/")[2])

    @property
    def parent(self) -> "Location":
        path, query = urls.split_query(self.address)
        folder = os.path.dirname(path)
        return self if self.is_remote and "://" not in folder else self._at(folder + query)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        if self.is_remote:
            return Client(self.storage_options).describe(self.address) is not None
        return stat.S_ISREG(self._mode())

    def is_dir(self) -> bool:
        if self.is_remote:
            return bool(Client(self.storage_options).list_folder(self.address))
        return stat.S_ISDIR(self._mode())

    def _mode(self) -> int:
        """Return a local path's mode, or 0 if nothing is there. `os.path` says that of any failure."""
        try:
            return os.stat(self.name).st_mode
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                raise
            return 0

    def children(self) -> "list[Location]":
        """List a folder, in order of name."""
        names = (self._entries() or {}) if self.is_remote else os.listdir(self.name)
        return [self / name for name in sorted(names)]

    def _entries(self) -> dict[str, bool] | None:
        """Return whether each name in this folder is itself a folder, or None if there is no such folder."""
        if self.is_remote:
            return Client(self.storage_options).entries(self.address)
        try:
            with os.scandir(self.name) as entries:
                return {entry.name: entry.is_dir() or _is_lost_folder(entry) for entry in entries}
        except (FileNotFoundError, NotADirectoryError):
            return None

    def glob(self, pattern: str) -> "list[Location]":
        """Return what matches a pattern such as "data/*.parquet" under this folder, in natural order."""
        return globs.find(self, [part for part in pattern.split("/") if part])

    def expand(self) -> "list[Location]":
        """Return what this location's own wildcards match, in natural order, or raise if that is nothing.

        A location that has no wildcard, or that exists under this very name, stands for itself.
        """
        return globs.expand(self)

    def file(self) -> File:
        """Return a handle on the present version of the file."""
        return RemoteFile(self.address, self.storage_options) if self.is_remote else LocalFile(self.name)

    def open(self) -> io.BufferedReader:
        """Open the file for reading."""
        if self.is_remote:
            return io.BufferedReader(self.file().open(), _STREAM_BYTES)  # type: ignore[arg-type]
        return open(self.name, "rb")

    @contextmanager
    def open_decompressed(self) -> Iterator[io.BufferedIOBase]:
        """Open a plain or gzipped file. Its content decides, since browsers unzip files and keep the name."""
        with self.open() as stream:
            yield gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream

    def not_found(self) -> FileNotFoundError:
        """Return the error that says that nothing is here."""
        # `pathlib` turns a URL into a local path.
        name = urls.hide_signatures(self.name) if ":/" in self.name else self.name
        return FileNotFoundError(errno.ENOENT, "No such file or folder", name)


def _is_lost_folder(entry: os.DirEntry[str]) -> bool:
    """Return whether this is a broken link, as to a disk that is not mounted, with no file's extension."""
    return entry.is_symlink() and "." not in entry.name and not os.path.exists(entry.path)
