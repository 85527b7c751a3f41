"""Where data is: a local path or a URL."""

import errno
import gzip
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, unquote

from cellpipes._io import network
from cellpipes._io.files import File, LocalFile
from cellpipes._io.remote import RemoteFile

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# What a remote stream reads at once: enough that the round trip costs less than the transfer.
_STREAM_BYTES = 4 << 20


class Location:
    """A local path, made absolute, or an fsspec URL. It need not exist."""

    def __init__(self, path_or_url: "str | os.PathLike[str] | Location") -> None:
        if isinstance(path_or_url, Location):
            text = path_or_url.name
        elif _URL.match(str(path_or_url)):  # A cloud path object, whose `fspath` would download it.
            text = str(path_or_url)
        else:
            text = os.fsdecode(path_or_url)
        if text.startswith("file://"):
            text = text.removeprefix("file://")
            text = text if os.path.exists(text) else unquote(text)
        self.is_remote: bool = _URL.match(text) is not None
        if self.is_remote:
            self.name: str = text if "?" in text else text.rstrip("/")
        else:
            text = os.path.expanduser(text)
            # After a symbolic link, ".." is not the folder that the text suggests.
            self.name = os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text)

    def __repr__(self) -> str:
        return f"Location({self.name!r})"

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __truediv__(self, child: str) -> "Location":
        path, query = self._split()
        return Location(f"{path.rstrip('/')}/{quote(child) if network.is_http(path) else child}{query}")

    def _split(self) -> tuple[str, str]:
        path, mark, query = self.name.partition("?") if network.is_http(self.name) else (self.name, "", "")
        return path, mark + query

    @property
    def basename(self) -> str:
        last = self._split()[0].rpartition("/")[2]
        return unquote(last) if network.is_http(self.name) else last

    @property
    def parent(self) -> "Location":
        path, query = self._split()
        folder = os.path.dirname(path)
        return self if self.is_remote and "://" not in folder else Location(folder + query)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return network.describe(self.name) is not None if self.is_remote else os.path.isfile(self.name)

    def is_dir(self) -> bool:
        return bool(network.list_names(self.name)) if self.is_remote else os.path.isdir(self.name)

    def children(self) -> "list[Location]":
        """List a folder, in order of name."""
        names = network.list_names(self.name) if self.is_remote else os.listdir(self.name)
        return [self / name for name in sorted(names)]

    def file(self) -> File:
        """Return a handle on the present version of the file."""
        return RemoteFile(self.name) if self.is_remote else LocalFile(self.name)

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
        return FileNotFoundError(errno.ENOENT, "No such file or folder", self.name)
