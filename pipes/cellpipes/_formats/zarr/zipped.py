"""A zarr store in a zip file."""

import zipfile
import zlib
from collections.abc import Sequence

import numpy as np

from cellpipes._formats.zarr.backends import METADATA, ZarrBackend, bounds
from cellpipes._io.file import File
from cellpipes._io.remote.client import ByteRange
from cellpipes._matrix.checks import check_fits
from cellpipes._types import Bytes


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
        tops = [name.rpartition("/")[0] for name in entries if name.rpartition("/")[2] in METADATA]
        return cls(file, entries).snapshot(min(tops, key=len) if find_top else "") if tops else None

    def snapshot(self, prefix: str) -> "ZipBackend":
        prefix = f"{prefix}/" if prefix else ""
        inside = {key[len(prefix) :]: info for key, info in self._entries.items() if key.startswith(prefix)}
        return ZipBackend(self._file, inside)

    def check(self) -> None:
        self._file.check()

    def version(self) -> str | None:
        return self._file.version

    def stored_bytes(self) -> int | None:
        return sum(info.compress_size for info in self._entries.values())

    def known_keys(self) -> list[str] | None:
        return list(self._entries)

    def list_dir(self, prefix: str) -> list[str]:
        return sorted({key.partition("/")[0] for key in self.snapshot(prefix)._entries})

    def read(self, requests: Sequence[ByteRange]) -> list[Bytes | None]:
        present = [request for request in requests if request.name in self._entries]
        self._find_starts({request.name for request in present})
        # A compressed entry is read whole, once.
        wanted = {r: ByteRange(r.name) if self._entries[r.name].compress_type else r for r in present}
        spans = {
            request: bounds(request, self._entries[request.name].compress_size, f"{self.name}:{request.name}")
            for request in wanted.values()
        }
        starts = [self._starts[request.name] + start for request, (start, _) in spans.items()]
        found = dict(
            zip(spans, self._file.read_many(starts, [length for _, length in spans.values()]), strict=True)
        )
        for request in found:
            if request == ByteRange(request.name):
                found[request] = self._unpack(request.name, found[request])
        for request, whole in wanted.items():
            if request != whole:
                start, length = bounds(request, len(found[whole]), f"{self.name}:{request.name}")
                found[request] = found[whole][start : start + length]
        return [found.get(request) for request in requests]

    def _find_starts(self, keys: set[str]) -> None:
        """Read entries' own headers, whose lengths the zip's directory lacks."""
        new = [key for key in keys if key not in self._starts]
        if not new:
            return
        places = [self._entries[key].header_offset for key in new]
        for key, place, header in zip(
            new, places, self._file.read_many(places, [30] * len(new)), strict=True
        ):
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
