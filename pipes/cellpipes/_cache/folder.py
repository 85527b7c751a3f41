"""A folder of cache files, which processes share and which may be found in any state.

A file has a header, the packed rows, their directory, and a seal: a digest of its key, size and directory.
It gets its name only when it is whole, so a reader never sees one that is being written.
Until then it is a draft, which `drafts.py` writes. A whole file is never replaced, since another process may
be reading it.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np

from cellpipes._cache.matrices import Directory, FileCache
from cellpipes._io.local import LocalFile, Stamp
from cellpipes._matrix.matrix import RowReader
from cellpipes._packed.codec import ALIGNMENT, PACKING_VERSION
from cellpipes._types import Rows

_MAGIC = b"cellpipes cache\n"
# Files from before version 2 may hold zeros for lost chunks, or stale values. They are never opened.
_FOLDER_VERSION = 2
_OURS = re.compile(r"cellpipes-[0-9a-f]{32}\.(packed|[0-9a-f]{8}\.partial)")
SEAL_BYTES = hashlib.sha256().digest_size
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


# A `Provenance` whose versions have all been found.
Versions: TypeAlias = list[tuple[str, str]]


class Entry:
    """The file that holds, or would hold, `rows` of a matrix whose values follow from `provenance`."""

    def __init__(self, folder: Path, matrix: RowReader, rows: Rows | None, provenance: Versions) -> None:
        self._matrix, self._rows, self.n_sums = matrix, rows, matrix.n_sums
        # Only a local path tells that two versions are of one source. Objects are named after their class,
        # and one URL leads to different files with another query or endpoint.
        self.versions = {name: version for name, version in provenance if os.path.isabs(name)}
        which = None if rows is None else hashlib.sha256(rows.data).hexdigest()
        kind = matrix.shape, matrix.dtype.str, matrix.is_sparse
        described = [_FOLDER_VERSION, PACKING_VERSION, provenance, which, *kind]
        self._key = hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]
        self.path = folder / f"cellpipes-{self._key}.packed"

    def open(self) -> FileCache | None:
        """Return the cache, or None if the file is missing or not whole."""
        n_rows = self._matrix.shape[0] if self._rows is None else len(self._rows)
        directory = Directory.empty(n_rows, self.n_sums)
        try:
            with self.path.open("rb") as file:
                stamp = Stamp.of(os.fstat(file.fileno()))
                end = stamp.size - SEAL_BYTES - sum(column.nbytes for column in directory)
                if end < len(_MAGIC):
                    return None
                file.seek(end)
                for column in directory:
                    file.readinto(column.data)
                if file.read() != self.seal(directory, end):
                    return None
        except FileNotFoundError:
            return None
        position = end - int(directory.n_bytes.sum(dtype=np.int64))
        return FileCache(self._matrix, self._rows, directory, LocalFile(str(self.path), stamp), position)

    def remove_if_broken(self) -> None:
        # In this order, since a file that was only missing may be another process's whole one by now.
        if self.path.exists() and self.open() is None:
            self.path.unlink(missing_ok=True)

    def header(self) -> bytes:
        text = json.dumps({"host": socket.gethostname(), "sources": self.versions}).encode()
        return _MAGIC + text + b" " * (-(len(text) + 1) % ALIGNMENT) + b"\n"

    def drafts(self) -> list[Path]:
        journals = self.path.parent.glob(f"{self.path.stem}.*.journal")
        return sorted(journal.with_suffix(".partial") for journal in journals)

    def remove_drafts(self) -> None:
        for path in self.drafts():
            remove_draft(path)

    def seal(self, directory: Directory, place: object) -> bytes:
        digest = hashlib.sha256(f"{self._key} {place}".encode())
        for column in directory:
            digest.update(column.data)
        return digest.digest()


def journal_of(draft: Path) -> Path:
    return draft.with_suffix(".journal")


def remove_draft(draft: Path) -> None:
    for path in (draft, journal_of(draft)):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            path.unlink()


def _is_stale(path: Path, versions: dict[str, str]) -> bool:
    """Return whether we wrote this file, from an earlier version of one of these arrays."""
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                return False
            header = json.loads(file.readline())
        shared = versions.keys() & header["sources"].keys()
        is_old = any(versions[name] != header["sources"][name] for name in shared)
        # On another host, the same path may be another file.
        return header["host"] == socket.gethostname() and is_old
    except (OSError, ValueError, KeyError):
        return False


@contextlib.contextmanager
def sole_builder(folder: Path) -> Iterator[bool]:
    """Wait until no other process builds in `folder`. Yield False if its file system has no locks."""
    folder.mkdir(parents=True, exist_ok=True)
    # The system releases the lock of a process that is killed.
    with (folder / "cellpipes.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"cellpipes: waiting for another process that is caching in {folder}.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            yield False
            return
        try:
            yield True
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if a fork has shared the descriptor.


def clear_out(folder: Path, to_build: list[Entry]) -> None:
    """Remove the drafts that no build can go on from, and what these entries replace. Hold the lock."""
    versions = {name: version for entry in to_build for name, version in entry.versions.items()}
    for path in folder.iterdir():
        if _OURS.fullmatch(path.name):
            is_built = path.with_suffix("").with_suffix(".packed").exists()
            is_spent = path.suffix == ".partial" and (is_built or not journal_of(path).exists())
            if is_spent or _is_stale(path, versions):
                remove_draft(path)
