"""A file in an object store or on a web server."""

import errno
import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import BinaryIO, cast

import numpy as np

from cellpipes._errors import changed
from cellpipes._io import http, urls
from cellpipes._io.failures import RefusedError
from cellpipes._io.files import File
from cellpipes._io.http import Version
from cellpipes._io.network import ByteRange, Client, is_web
from cellpipes._io.options import StorageOptions
from cellpipes._io.stream import FileStream
from cellpipes._types import Bytes, Numbers

# A gap this small is cheaper to download than to skip with another request.
_GAP = 64 << 10
# Larger ranges go as several requests at once.
_REQUEST = 4 << 20


def fetch_merged(
    client: Client, requests: Sequence[ByteRange], version: Version | None = None
) -> list[Bytes | None]:
    """Fetch ranges, with one request for those that lie close together in an object."""
    merged: list[ByteRange] = []
    merged_into = [0] * len(requests)
    for i in sorted(range(len(requests)), key=lambda i: requests[i][:2]):
        name, start, stop = requests[i]
        last = merged[-1] if merged and merged[-1].name == name else None
        if last and last.stop and stop and start <= last.stop + _GAP and stop - last.start <= _REQUEST:
            merged[-1] = ByteRange(name, last.start, max(stop, last.stop))
        else:
            merged.append(requests[i])
        merged_into[i] = len(merged) - 1
    bodies = client.fetch(merged, version)
    pieces: list[Bytes | None] = []
    for (_, start, stop), number in zip(requests, merged_into, strict=True):
        body, first = bodies[number], merged[number].start
        part = slice(None) if stop is None else slice(start - first, stop - first)
        pieces.append(None if body is None else np.frombuffer(body, np.uint8)[part])
    return pieces


# Two, since a batch may read two modalities' files in turn.
@lru_cache(maxsize=2)
def _download(client: Client, url: str, version: Version) -> tuple[Bytes, bytes]:
    """Return a whole file and its digest."""
    (whole,) = fetch_merged(client, [ByteRange(url, 0, version.size)], version)
    if whole is None:
        raise changed(urls.shown(url), "it was deleted")
    return whole, hashlib.sha256(whole.data).digest()


class RemoteFile(File):
    def __init__(self, url: str, options: StorageOptions) -> None:
        self.name, self._url, self._client = urls.shown(url), url, Client(options)
        version = self._client.describe(url)
        if version is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.name)
        self.size = version.size
        self.version = f"{version.size} {version.tag} {version.modified}" if version.modified else None
        self._version = version
        # With no tag, only the content tells one version from another, so the file is always read whole.
        self._digest: bytes | None = None
        if version.size and not version.tag:
            if version.size > http.WHOLE_LIMIT:
                raise RefusedError(
                    f"The server of {self.name} sends neither ETag nor Last-Modified, so it would go "
                    "unnoticed if the file were replaced while it is read, and the file is over "
                    f"{http.WHOLE_LIMIT >> 20} MiB. Download it and open the copy."
                )
            self._digest = _download(self._client, url, version)[1]

    def check(self) -> None:
        now = self._client.describe(self._url)
        if now is None or now[:2] != self._version[:2]:
            raise changed(self.name, "it was deleted" if now is None else "it was replaced")

    def open(self) -> BinaryIO:
        return cast(BinaryIO, FileStream(self))

    def read_into(self, ranges: Numbers, out: Bytes) -> None:
        requests, targets = [], []
        for source, target, length in ranges.tolist():
            for done in range(0, length, _REQUEST):
                requests.append(ByteRange(self._url, source + done, source + min(length, done + _REQUEST)))
                targets.append(target + done)
        for piece, target in zip(self._fetch(requests), targets, strict=True):
            if piece is None:
                raise changed(self.name, "it was deleted")
            out[target : target + len(piece)] = piece

    def _fetch(self, requests: list[ByteRange]) -> list[Bytes | None]:
        if not requests:
            return []
        if self._digest or not self._version.serves_ranges:
            whole, digest = _download(self._client, self._url, self._version)
            if self._digest not in (None, digest):
                raise changed(self.name, "it was replaced")
            return [whole[start:stop] for _, start, stop in requests]
        try:
            pieces = fetch_merged(self._client, requests, self._version)
        except OSError as error:
            if not isinstance(error, ConnectionError | PermissionError) and not is_web(self.name):
                self.check()  # A store refuses a range beyond the end of a file that has shrunk.
            raise
        if not is_web(self.name):  # There, each answer has shown its version.
            self.check()
        return pieces
