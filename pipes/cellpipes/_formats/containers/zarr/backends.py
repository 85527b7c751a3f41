"""The named objects of a zarr store, in a local folder, in a zip file or on a server."""

import hashlib
import math
import os
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from cellpipes._errors import changed
from cellpipes._formats.containers.missing_chunks import ZarrFiles
from cellpipes._io.file import File
from cellpipes._io.local import LocalFile, Stamp
from cellpipes._io.location import Location
from cellpipes._io.many import for_each_file
from cellpipes._io.remote.client import ByteRange, Client, fetch_merged
from cellpipes._io.remote.retries import RefusedError
from cellpipes._matrix.checks import check_fits
from cellpipes._matrix.matrix import Version
from cellpipes._types import Bytes

_METADATA = ("zarr.json", ".zgroup", ".zarray")
# A cache folder asks for the version of each file of a remote array, up to this many. Past it, it reads them.
_MOST_FILES_ASKED = 1 << 20


class ZarrBackend(ABC):
    """Picklable, and holds no descriptor. A request's name is a key within the store."""

    name: str

    @abstractmethod
    def read(self, requests: Sequence[ByteRange]) -> list[Bytes | None]:
        """Return the bytes asked for, or None where there is no such object."""

    @abstractmethod
    def snapshot(self, prefix: str) -> "ZarrBackend":
        """Return the part under `prefix` as it is now: reading it raises once it has changed."""

    @abstractmethod
    def check(self) -> None:
        """Raise if this snapshot's objects have changed."""

    @abstractmethod
    def version(self) -> Version | None:
        """Return what differs once this snapshot's objects are written again, if anything shows it."""

    def sizes(self) -> dict[str, int]:
        """Return the stored size of each object of this snapshot, or nothing if that takes requests."""
        return {}

    def expect(self, files: ZarrFiles) -> None:
        """Raise if this snapshot's array has lost a file: now if its keys are known, or else on reading."""
        files.check_listing(self.sizes())

    def exists(self, key: str) -> bool:
        return self.read([ByteRange(key)])[0] is not None

    def list_dir(self, prefix: str) -> list[str]:
        return sorted({key.partition("/")[0] for key in self.snapshot(prefix).sizes()})

    def _bounds(self, request: ByteRange, size: int) -> tuple[int, int]:
        """Return the start and length of a request for an object of `size` bytes."""
        start = max(0, size + request.start) if request.start < 0 else request.start
        stop = size if request.stop is None else request.stop
        if not start <= stop <= size:
            raise ValueError(
                f"{self.name}/{request.name} is truncated or corrupt: it has {size:,} bytes, but needs "
                f"{max(start, stop):,}."
            )
        return start, stop - start


class FolderBackend(ZarrBackend):
    """A snapshot lists every file at once, since a chunk that vanished would otherwise read as zeros."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._stamps: dict[str, Stamp] = {}

    def snapshot(self, prefix: str) -> ZarrBackend:
        part, folders = FolderBackend(os.path.join(self.name, prefix).rstrip("/")), [""]
        for folder in folders:
            with os.scandir(f"{part.name}/{folder}") as entries:
                for entry in entries:
                    if entry.is_dir():
                        folders.append(f"{folder}{entry.name}/")
                    else:
                        part._stamps[folder + entry.name] = Stamp.of(entry.stat())
        return part

    def check(self) -> None:
        for key in _METADATA:
            if key in self._stamps:
                self._stamps[key].check(f"{self.name}/{key}")

    def version(self) -> str:
        return hashlib.sha256(repr(sorted(self._stamps.items())).encode()).hexdigest()

    def sizes(self) -> dict[str, int]:
        return {key: stamp.size for key, stamp in self._stamps.items()}

    def read(self, requests: Sequence[ByteRange]) -> list[Bytes | None]:
        pieces: list[Bytes | None] = []
        for key, group in groupby(requests, lambda request: request.name):
            path = f"{self.name}/{key}"
            if key in self._stamps:
                file = LocalFile(path, self._stamps[key])
                spans = [self._bounds(request, file.size) for request in group]
                pieces.extend(file.read_many(*zip(*spans, strict=True)))
            elif os.path.isfile(path):
                raise changed(self.name, f"{key} was added")
            else:
                pieces.extend(None for _ in group)
        return pieces


class ZipBackend(ZarrBackend):
    """Of entries with one name, the last counts."""

    def __init__(self, file: File, entries: dict[str, zipfile.ZipInfo]) -> None:
        self.name = file.name
        self._file = file
        self._entries = entries
        self._starts: dict[str, int] = {}

    @classmethod
    def open(cls, file: File, *, find_top: bool = True) -> "ZipBackend | None":
        """Return the zarr store in a zip file, at its top or in a folder, or None if it holds none."""
        try:
            with file.open() as stream, zipfile.ZipFile(stream) as archive:
                entries = {info.filename: info for info in archive.infolist() if not info.is_dir()}
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
            raise ValueError(f"{file.name} is a zip file, but is truncated or corrupt: {error}") from error
        tops = [name.rpartition("/")[0] for name in entries if name.rpartition("/")[2] in _METADATA]
        return cls(file, entries).snapshot(min(tops, key=len) if find_top else "") if tops else None

    def snapshot(self, prefix: str) -> "ZipBackend":
        prefix = f"{prefix}/" if prefix else ""
        inside = {key[len(prefix) :]: info for key, info in self._entries.items() if key.startswith(prefix)}
        return ZipBackend(self._file, inside)

    def check(self) -> None:
        self._file.check()

    def version(self) -> str | None:
        return self._file.version

    def sizes(self) -> dict[str, int]:
        return {key: info.compress_size for key, info in self._entries.items()}

    def read(self, requests: Sequence[ByteRange]) -> list[Bytes | None]:
        entries, present = self._entries, [request for request in requests if request.name in self._entries]
        self._find_starts({request.name for request in present})
        # A compressed entry is read whole, once.
        wanted = {
            each: ByteRange(each.name) if entries[each.name].compress_type else each for each in present
        }
        spans = {each: self._bounds(each, entries[each.name].compress_size) for each in wanted.values()}
        starts = [self._starts[request.name] + start for request, (start, _) in spans.items()]
        stored = self._file.read_many(starts, [length for _, length in spans.values()])
        found = {
            request: self._unpack(request.name, piece) if request == ByteRange(request.name) else piece
            for request, piece in zip(spans, stored, strict=True)
        }
        for request, whole in wanted.items():
            if request != whole:
                start, length = self._bounds(request, len(found[whole]))
                found[request] = found[whole][start : start + length]
        return [found.get(request) for request in requests]

    def _find_starts(self, keys: set[str]) -> None:
        """Read entries' own headers, whose lengths the zip's directory lacks."""
        new = [key for key in keys if key not in self._starts]
        if not new:
            return
        places = [self._entries[key].header_offset for key in new]
        headers = self._file.read_many(places, [30] * len(new))
        for key, place, header in zip(new, places, headers, strict=True):
            if header[:4].tobytes() != b"PK\x03\x04":
                raise ValueError(f"{self.name} is corrupt: the entry {key} is not where its directory says.")
            self._starts[key] = place + 30 + int(header[26:].view("<u2").sum())

    def _unpack(self, key: str, stored: Bytes) -> Bytes:
        info = self._entries[key]
        check_fits(info.file_size, f"its entry {key}", self.name)
        try:
            if info.compress_type == zipfile.ZIP_DEFLATED:
                stored = np.frombuffer(
                    zlib.decompressobj(-15).decompress(stored.data, info.file_size + 1), np.uint8
                )
            elif info.compress_type:
                with self._file.open() as stream, zipfile.ZipFile(stream) as archive:
                    stored = np.frombuffer(archive.read(info), np.uint8)
        except (zlib.error, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{self.name} is corrupt: the entry {info.filename} cannot be unpacked: {error}"
            ) from error
        if zlib.crc32(stored.data) != info.CRC:
            raise ValueError(
                f"{self.name} is corrupt: the checksum of the entry {info.filename} does not match."
            )
        return stored


@dataclass(frozen=True)
class _ChunkVersions:
    """The version of a remote array, from that of each chunk: new values leave its metadata alone."""

    metadata: str
    survey: Callable[[], dict[str, str | None] | None] = field(compare=False)

    def __call__(self) -> str | None:
        if (versions := self.survey()) is None or None in versions.values():
            return None
        return hashlib.sha256(repr((self.metadata, versions)).encode()).hexdigest()


class RemoteBackend(ZarrBackend):
    """Reads detect a rewrite by the metadata and each answer. Listing all chunks is slow, or not allowed."""

    def __init__(self, location: Location, marker: File | None = None, top: File | None = None) -> None:
        """`marker` is an array's metadata, and `top` a whole store's, which its container checks."""
        self.name, self._location, self._marker = location.name, location, marker
        self._client = Client(location.storage_options, marker or top)
        self._files: ZarrFiles | None = None
        self._surveyed: frozenset[str] = frozenset()

    def snapshot(self, prefix: str) -> ZarrBackend:
        part = self._location / prefix if prefix else self._location
        return RemoteBackend(part, find_metadata(part))

    def check(self) -> None:
        if self._marker:
            self._marker.check()

    def version(self) -> Version | None:
        metadata = self._marker.version if self._marker else None
        return None if metadata is None else _ChunkVersions(metadata, self._survey)

    def expect(self, files: ZarrFiles) -> None:
        self._files = files

    def exists(self, key: str) -> bool:
        return self._client.fetch([ByteRange((self._location / key).address, 0, 1)])[0] is not None

    def list_dir(self, prefix: str) -> list[str]:
        return sorted(self._client.list_folder((self._location / prefix).address))

    def read(self, requests: Sequence[ByteRange]) -> list[Bytes | None]:
        addressed = [request._replace(name=(self._location / request.name).address) for request in requests]
        pieces = fetch_merged(self._client, addressed)
        for request, piece in zip(requests, pieces, strict=True):
            if piece is None and self._files:
                self.check()  # A store that was deleted or written again has an error of its own.
                if request.name in self._surveyed:
                    raise changed(self.name, f"its chunk {request.name} is no longer found")
                self._files.check_missing(request.name, self.exists)
            if piece is None:
                self._client.watch.check_missing((self._location / request.name).address)
        return pieces

    def _survey(self) -> dict[str, str | None] | None:
        """Return the version of each file that the array has. From then on, a read must find them."""
        files = self._files
        if files is None or not files.is_regular or math.prod(files.grid) > _MOST_FILES_ASKED:
            return None

        def find(key: str) -> File | None:
            try:
                return (self._location / key).file()
            except FileNotFoundError:
                return None

        keys = list(files.keys(range(files.grid[0])))
        found = zip(keys, for_each_file(find, keys, [self.name], "checking chunks"), strict=True)
        versions = {key: file.version for key, file in found if file is not None}
        self.check()
        self._surveyed = frozenset(versions)
        files.check_listing(versions)  # A cache of it may have been made with missing_chunks="fill".
        return versions


def find_metadata(folder: Location) -> File | None:
    """Return the file that makes `folder` a zarr group or array."""
    for key in _METADATA:
        try:
            return (folder / key).file()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (PermissionError, RefusedError):
            # A server may say this of any name that it lacks, or that a link was not signed for.
            if not folder.is_remote:
                raise
    return None
