"""Where data is: a local path or a URL, and the wildcards in it, with the meaning that a shell gives them.

fsspec's `glob` takes a folder that it fails to list for an empty one, which would silently lose files. It and
`glob.glob` also take the brackets in a real folder's name for a pattern.
"""

from __future__ import annotations

import errno
import fnmatch
import gzip
import io
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, Protocol, TypeAlias, TypeGuard, runtime_checkable
from urllib.parse import quote, unquote

from cellpipes._io import urls
from cellpipes._io.file import File
from cellpipes._io.local import LocalFile
from cellpipes._io.many import for_each_file
from cellpipes._io.remote.client import Client, known_of
from cellpipes._io.remote.retries import RefusedError
from cellpipes._io.urls import NO_OPTIONS, StorageOptions, for_protocol, options_in_force

_WILDCARD = re.compile(r"[*?]|\[[^/]+\]")
_REMEDY = "Restore access to it, or give a pattern or a list of files that leaves it out."
# Only these endings show that a broken link was to a file. Folders have names like "sample.A" and "a.zarr".
_FILE_NAME = re.compile(
    r"\.(ba[im]|bed|cloupe|cram|[ct]sv|fastq|gz|h5(ad|mu)?|html|json|log|loom|md|pdf|png|rds|tar|tbi|txt|zip)$",
    re.IGNORECASE,
)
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
    fills_gaps
        The value of the attribute of that name.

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
    fills_gaps
        Whether the user passed `missing_chunks="fill"`. Derived locations have this too.

    Examples
    --------
    >>> import cellpipes
    >>> location = cellpipes.formats.Location("study") / "counts.npy"
    >>> location.basename, location.parent.basename, location.is_remote
    ('counts.npy', 'study', False)
    """

    def __init__(
        self,
        path_or_url: PathOrURL,
        storage_options: Mapping[str, Any] | None = None,
        *,
        fills_gaps: bool = False,
    ) -> None:
        self.fills_gaps = fills_gaps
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

    def __truediv__(self, child: str) -> Location:
        path, query = urls.split_query(self.address)
        return self._at(f"{path.rstrip('/')}/{quote(child) if urls.is_http(path) else child}{query}")

    def _at(self, address: str) -> Location:
        return Location(address, self.storage_options, fills_gaps=self.fills_gaps)

    @property
    def basename(self) -> str:
        return urls.plain_name(self.name, urls.split_query(self.name)[0].rpartition("/")[2])

    @property
    def parent(self) -> Location:
        path, query = urls.split_query(self.address)
        folder = os.path.dirname(path)
        return self if self.is_remote and "://" not in folder else self._at(folder + query)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        if self.is_remote:
            return known_of(self.address, self.storage_options).version() is not None
        return stat.S_ISREG(self._mode())

    def is_dir(self) -> bool:
        if self.is_remote:
            is_file = known_of(self.address, self.storage_options).is_no_folder()
            return not is_file and bool(Client(self.storage_options).list_folder(self.address))
        return stat.S_ISDIR(self._mode())

    def _mode(self) -> int:
        """Return a local path's mode, or 0 if nothing is there. `os.path` says that of any failure."""
        try:
            return os.stat(self.name).st_mode
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                raise
            return 0

    def children(self) -> list[Location]:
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

    def glob(self, pattern: str) -> list[Location]:
        """Return what matches a pattern such as `data/*.parquet` under this folder, in natural order."""
        return _find(self, pattern.split("/"))

    def expand(self) -> list[Location]:
        """Return what this location's own wildcards match, in natural order, or raise if that is nothing.

        A location that has no wildcard, or that exists under this very name, stands for itself.
        """
        name, query = urls.split_query(self.address)
        top, path = urls.split_host(name) if self.is_remote else ("", name)
        wildcard = _WILDCARD.search(path)
        if wildcard is None:
            return [self]
        cut = path.rfind("/", 0, wildcard.start())
        folder = self._at(f"{top}{path[:cut]}{query}" or "/")
        refusal = None
        try:
            if self.exists():
                return [self]
        except (PermissionError, RefusedError) as error:  # A server may take offence at the wildcard itself.
            refusal = error
        if "*" not in path and urls.is_http(name) and not folder.is_dir():
            return [self]  # Perhaps a zarr store on a server that lists nothing.
        if found := _find(folder, [urls.plain_name(name, part) for part in path[cut:].split("/")]):
            return found
        if "*" not in path:  # Perhaps no pattern at all.
            return [self]
        advice = " A web server must list its folders for a pattern to work." if urls.is_http(name) else ""
        raise refusal or FileNotFoundError(f"Nothing matches {self.name}.{advice}")

    def file(self) -> File:
        """Return a handle on the present version of the file."""
        return known_of(self.address, self.storage_options).file() if self.is_remote else LocalFile(self.name)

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
    return entry.is_symlink() and not _FILE_NAME.search(entry.name) and not os.path.exists(entry.path)


def _find(folder: Location, parts: Sequence[str]) -> list[Location]:
    """Return what lies at `parts` below `folder`. Numbers in names sort by value: plate2, then plate10."""
    from natsort import natsorted

    # Once a listing has named a folder, it is an error if the folder then seems not to exist.
    found, are_listed = [folder], False
    parts = [part for part in parts if part]
    parts += ["*"] if parts[-1:] == ["**"] else []
    for number, part in enumerate(parts, 1):
        is_last = number == len(parts)
        if part == "**":
            found, are_listed = _with_folders_below(found, are_listed=are_listed), False
        elif _WILDCARD.search(part):
            found, are_listed = _matches(found, part, only_folders=not is_last, are_listed=are_listed), True
        else:
            found, are_listed = [_child(each, part) for each in found], False
            if is_last:
                found = list(compress(found, for_each_file(_exists, found, map(str, found))))
    # Sorted by name first, since "a1" and "a01" tie.
    by_name = sorted(set(found), key=lambda each: each.address)
    return natsorted(by_name, lambda each: urls.plain_name(each.address, each.address).split("/"))


def _child(folder: Location, name: str) -> Location:
    """Return what is in a folder under this name, unless a broken link would make it seem absent."""
    child = folder / name
    for each in () if folder.is_remote else (folder, child):
        if os.path.islink(each.name) and not each.exists():
            raise _unlisted(each)
    return child


def _exists(location: Location) -> bool:
    """Do as `Location.exists`, which takes a web folder that refuses its listing for none."""
    return (location.is_file() or bool(location._entries())) if location.is_remote else location.exists()


def _unlisted(folder: Location) -> OSError:
    reason = "gives no listing" if folder.is_remote else "is a broken link, or has been removed"
    return OSError(f"{folder.name} {reason}, so the pattern's matches there would be left out. {_REMEDY}")


def _matches(where: list[Location], pattern: str, *, only_folders: bool, are_listed: bool) -> list[Location]:
    found = []
    for folder, entries in zip(
        where, for_each_file(_listing, where, map(str, where), "listing"), strict=True
    ):
        if entries is None and are_listed:
            raise _unlisted(folder)
        names = [name for name, is_folder in (entries or {}).items() if is_folder or not only_folders]
        # Hidden files are left out, such as the "._a.h5ad" that macOS puts beside "a.h5ad".
        shown = (name for name in names if pattern.startswith(".") or not name.startswith("."))
        is_literal = pattern in names and "*" not in pattern
        found += [folder / name for name in ([pattern] if is_literal else fnmatch.filter(shown, pattern))]
    return found


def _listing(folder: Location) -> dict[str, bool] | None:
    try:
        return folder._entries()
    except (PermissionError, RefusedError) as error:
        error.add_note(f"A pattern needs the listing of {folder.name}. {_REMEDY}")
        raise


def _with_folders_below(folders: list[Location], *, are_listed: bool) -> list[Location]:
    """Return these folders and all in them. One that links lead to again, as in a loop, comes once."""
    found: dict[str, Location] = {}
    while folders:
        real = {
            each.name if each.is_remote else os.path.realpath(each.name): each
            for each in sorted(folders, key=str, reverse=True)
        }
        new = {name: each for name, each in real.items() if name not in found}
        found |= new
        folders, are_listed = _matches([*new.values()], "*", only_folders=True, are_listed=are_listed), True
    return list(found.values())
