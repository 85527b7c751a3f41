"""Cache files that are being written, from which a later build takes the finished parts.

A draft is the start of a cache file: its header and some parts' rows. The journal beside it has a record for
each of those parts. Nothing in either is trusted, so neither is synced or locked: a part is used only if its
record's seal and its rows' checksums are right, and is packed again otherwise.
"""

import contextlib
import hashlib
import os
import secrets
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from cellpipes._cache.folder import SEAL_BYTES, Entry, journal_of, remove_draft
from cellpipes._cache.matrices import Directory, FileCache
from cellpipes._io.local import rename_unless_taken
from cellpipes._packed import codec
from cellpipes._types import Array, Rows

# A record has the part's name, its number of rows and their place in the draft; its directory; and a seal.
_HEAD = struct.Struct("<16sQQ")


class Place(NamedTuple):
    draft: Path
    in_draft: int
    in_journal: int


class Part(NamedTuple):
    """Packed rows, which lie end to end in `buffer`."""

    slots: Rows
    directory: Directory
    buffer: Array
    # Where a draft holds it already.
    place: Place | None = None


def _name_of(slots: Rows) -> bytes:
    return hashlib.sha256(slots.astype("<i8").data).digest()[:16]


class SavedParts:
    """The parts that an entry's drafts list now."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self.n_bytes = entry, 0
        self._places: dict[bytes, list[Place]] = {}
        # The last part of each draft.
        self.lasts: dict[Path, Place] = {}
        for draft in entry.drafts():
            with contextlib.suppress(OSError):
                self._list(draft)

    def _list(self, draft: Path) -> None:
        row_bytes = sum(column.nbytes for column in Directory.empty(1, self._entry.n_sums))
        with journal_of(draft).open("rb") as journal:
            at, size = 0, os.fstat(journal.fileno()).st_size
            while len(head := os.pread(journal.fileno(), _HEAD.size, at)) == _HEAD.size:
                name, n_rows, start = _HEAD.unpack(head)
                place, at = Place(draft, start, at), at + _HEAD.size + n_rows * row_bytes + SEAL_BYTES
                if at > size:
                    break
                self._places.setdefault(name, []).append(place)
                self.lasts[draft] = place
        self.n_bytes += draft.stat().st_size

    def lists(self, slots: Rows) -> bool:
        return _name_of(slots) in self._places

    def read(self, slots: Rows) -> Part | None:
        for place in self._places.get(_name_of(slots), ()) if self._places else ():
            with contextlib.suppress(OSError):
                if part := self._read_at(slots, place):
                    return part
        return None

    def _read_at(self, slots: Rows, place: Place) -> Part | None:
        directory = Directory.empty(len(slots), self._entry.n_sums)
        with journal_of(place.draft).open("rb") as journal:
            journal.seek(place.in_journal + _HEAD.size)
            for column in directory:
                journal.readinto(column.data)
            if journal.read(SEAL_BYTES) != self._entry.seal(directory, (_name_of(slots), place.in_draft)):
                return None
        offsets = np.append(directory.starts, directory.starts[-1] + directory.n_bytes[-1])
        buffer, checksums = np.empty(offsets[-1], np.uint8), np.empty(len(slots), np.uint32)
        with place.draft.open("rb") as file:
            file.seek(place.in_draft)
            if file.readinto(buffer.data) != len(buffer):
                return None
        codec.checksum_rows(offsets, buffer.view(np.uint32), checksums)
        return Part(slots, directory, buffer, place) if (checksums == directory.checksums).all() else None


class Draft:
    """Takes parts one after another."""

    def __init__(self, entry: Entry, path: Path, file: BinaryIO, journal: BinaryIO) -> None:
        self._entry, self.path, self._file, self._journal = entry, path, file, journal
        file.write(entry.header())

    def add(self, part: Part) -> None:
        file, journal = self._file, self._journal
        name, start = _name_of(part.slots), file.tell()
        head, columns = _HEAD.pack(name, len(part.slots), start), (each.data for each in part.directory)
        if part.place == (self.path, start, journal.tell()):  # A stopped build has left it just here.
            file.seek(start + len(part.buffer))
        else:
            file.write(part.buffer.data)
            file.flush()
        journal.writelines([head, *columns, self._entry.seal(part.directory, (name, start))])
        journal.flush()

    def finish(self, directory: Directory) -> FileCache:
        """Make it the entry's file. Without locks, the first process to finish gives that."""
        entry, file = self._entry, self._file
        file.writelines([*(column.data for column in directory), entry.seal(directory, file.tell())])
        file.truncate()
        os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):  # Another has finished, and removed all drafts.
            rename_unless_taken(self.path, entry.path)
        if cache := entry.open():
            entry.remove_drafts()
            return cache
        raise OSError(f"{entry.path} was removed or damaged as it was being built. Call .cache() again.")


@contextlib.contextmanager
def drafting(entry: Entry, *, goes_on: bool) -> Iterator[Draft]:
    """Begin a draft. One that `goes_on` writes over the last such draft, so it needs the folder's lock."""
    # Some file systems' locks hold only within a host, and another user's draft may not be writable.
    own = hashlib.sha256(f"{socket.gethostname()} {os.getuid()}".encode()).hexdigest()[:8]
    path = entry.path.with_suffix(f".{own if goes_on else secrets.token_hex(4)}.partial")

    def keeping(name: str, flags: int) -> int:
        return os.open(name, flags & ~os.O_TRUNC, 0o666)

    # In this order, since a draft with no journal is taken for rubbish.
    with open(journal_of(path), "wb", opener=keeping) as journal, open(path, "wb", opener=keeping) as file:
        try:
            yield Draft(entry, path, file, journal)
        finally:
            if not os.fstat(journal.fileno()).st_size:
                remove_draft(path)
