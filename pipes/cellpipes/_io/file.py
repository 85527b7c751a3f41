"""One version of one file, read by byte ranges or as a stream."""

import io
import os
from abc import ABC, abstractmethod
from collections import OrderedDict
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from cellpipes._types import Bytes, Numbers

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# A block costs little more than a request's round trip. The streams' buffer of recent ones takes 32 MB.
_BLOCK = 128 << 10
_KEPT, _LONGEST_RUN = 256, 64
# For all streams, since a file is opened several times over, and each time its metadata is read again.
_recent: OrderedDict[tuple["File", int], Bytes] = OrderedDict()


class File(ABC):
    """A picklable handle that holds no descriptor, and raises once the file is no longer what it was.

    `Location.file` makes it. Several threads may read it at once.

    Examples
    --------
    >>> import tempfile, cellpipes
    >>> from pathlib import Path
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "genes.txt").write_bytes(b"CD3E CD19")
    ...     file = cellpipes.formats.Location(f"{folder}/genes.txt").file()
    ...     file.size, [bytes(part) for part in file.read_many([0, 5], [4, 4])]
    (9, [b'CD3E', b'CD19'])
    """

    name: str
    size: int
    # Differs once the file has been written again. None if nothing would show that.
    version: str | None
    # What reading it keeps within the shared budget of memory, for people to read.
    keeps: str | None = None

    @abstractmethod
    def check(self) -> None:
        """Raise if the file has changed."""

    @abstractmethod
    def read_into(self, ranges: Numbers, out: Bytes) -> None:
        """Read rows of (position in the file, position in `out`, length)."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """Return a seekable stream, for a library to parse."""

    def read_many(self, starts: ArrayLike, lengths: ArrayLike) -> list[Bytes]:
        """Read several ranges into one new buffer, and return a view of each."""
        ranges = np.empty((np.size(starts), 3), np.int64)
        ranges[:, 0], ranges[:, 2] = starts, lengths
        starts, lengths = ranges[:, 0], ranges[:, 2]
        if np.any((starts < 0) | (lengths < 0) | (starts > self.size) | (lengths > self.size - starts)):
            raise ValueError(
                f"{self.name} is truncated or corrupt: it lists data beyond its {self.size:,} bytes."
            )
        ranges[:, 1] = lengths.cumsum() - lengths
        buffer = np.empty(lengths.sum(), np.uint8)
        self.read_into(ranges, buffer)
        return [buffer[at : at + length] for _, at, length in ranges.tolist()]


class FileStream(io.RawIOBase):
    """A stream over a `File` whose reads are slow. It reads whole blocks, since parsers jump about."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0
        self._last_read = range(-2, -1)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"Cannot seek before the start of {self._file.name}.")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        out = np.frombuffer(memoryview(buffer), np.uint8)[: max(0, self._file.size - self._position)]
        if len(out) > _BLOCK:
            self._file.read_into(np.array([[self._position, 0, len(out)]]), out)
        else:
            done = 0
            while done < len(out):
                number, inside = divmod(self._position + done, _BLOCK)
                piece = self._block(number)[inside : inside + len(out) - done]
                out[done : done + len(piece)] = piece
                done += len(piece)
        self._position += len(out)
        return len(out)

    def readall(self) -> bytes:
        return self.read(max(0, self._file.size - self._position)) or b""

    def _block(self, number: int) -> Bytes:
        file = self._file
        block = _recent.pop((file, number), None)
        if block is None:
            # Each miss that follows on from the last doubles the read, as strings and chunks lie in runs.
            count = min(2 * len(self._last_read), _LONGEST_RUN) if number == self._last_read.stop else 1
            self._last_read, start = range(number, number + count), number * _BLOCK
            (run,) = file.read_many([start], [min(count * _BLOCK, file.size - start)])
            for later in range(1, -(-len(run) // _BLOCK)):
                _recent[file, number + later] = run[later * _BLOCK : (later + 1) * _BLOCK].copy()
            block = run[:_BLOCK].copy()
        _recent[file, number] = block
        while len(_recent) > _KEPT:
            _recent.popitem(last=False)
        return block
