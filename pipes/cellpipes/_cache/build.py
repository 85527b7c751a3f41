"""Reading and packing a matrix's rows on all cores, a bounded number of parts at a time."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple, TypeAlias

import numpy as np

from cellpipes._cache.matrices import Directory
from cellpipes._errors import changed
from cellpipes._io.local import release_files
from cellpipes._matrix.matrix import RowReader, RowSpans
from cellpipes._packed import codec
from cellpipes._packed.rows import pack
from cellpipes._runtime.resources import BufferPool, Resources
from cellpipes._runtime.threads import Task, ThreadPool
from cellpipes._types import Array, Rows

# Parts that are packed to estimate the size of all. At about 8 MB each, they take a fraction of a second.
_SAMPLED_PARTS = 8
# A build that is over sooner shows no bar.
_QUIET_SECONDS = 0.5

# A `Provenance` whose versions have all been found.
Versions: TypeAlias = list[tuple[str, str]]


class _Part(NamedTuple):
    slots: Rows
    offsets: Rows
    sizes: Rows
    checksums: Array
    buffer: Array


class Build:
    """The work of packing `rows` of `matrix`: sorted, distinct rows, or None for all."""

    def __init__(self, key: str, matrix: RowReader, rows: Rows | None) -> None:
        self.key, self.matrix, self.rows = key, matrix, rows
        self.n_rows = matrix.shape[0] if rows is None else len(rows)
        # Once the values are known by their digest, every later pass must find the same ones.
        self._digest: str | None = None

    def versions(self) -> Versions | None:
        """Return the matrix's provenance as it is now, or None if only its values can tell."""
        if (provenance := self.matrix.provenance()) is None:
            return None
        found = [(name, version() if callable(version) else version) for name, version in provenance]
        known = [(name, version) for name, version in found if version is not None]
        return known if len(known) == len(found) else None

    def estimate_bytes(self, room: int, n_threads: int) -> int:
        """Return the size that the rows will take. It is only a generous one if that is within `room`."""
        parts = self._divide()
        bounds = [self._most_bytes(self.matrix.row_sizes(self._rows_at(slots))) for slots in parts]
        if sum(bounds) <= room:
            return sum(bounds)
        sampled = np.unique(np.linspace(0, len(parts) - 1, _SAMPLED_PARTS).astype(int)).tolist()
        found = sum(len(part.buffer) for part in self._pack_all([parts[i] for i in sampled], n_threads))
        return found * sum(bounds) // sum(bounds[i] for i in sampled)

    def write(self, sink: Callable[[memoryview], object], n_threads: int, verb: str = "caching") -> Directory:
        """Pass the packed bytes to `sink`, and return where each row is among them."""
        if self._digest is None:
            return self._write(sink, n_threads, verb)
        directory, digest = self._write_and_digest(sink, n_threads, verb)
        if digest != self._digest:
            raise changed(self.matrix.name, "two reads for its cache gave different values")
        return directory

    def _write(self, sink: Callable[[memoryview], object], n_threads: int, verb: str) -> Directory:
        from cellpipes._runtime.progress import progress_bar  # It imports tqdm.

        directory, at = Directory.empty(self.n_rows), 0
        options = {"unit": " cells", "unit_scale": True, "delay": _QUIET_SECONDS}
        with (
            progress_bar(total=self.n_rows, desc=f"{verb} {self.key}", **options) as bar,
            closing(self._pack_all(self._divide(), n_threads)) as parts,
        ):
            for slots, offsets, sizes, checksums, buffer in parts:
                sink(buffer.data)
                for column, values in zip(
                    directory, (at + offsets[:-1], np.diff(offsets), sizes, checksums), strict=True
                ):
                    column[slots] = values
                at += len(buffer)
                bar.update(len(slots))
        return directory

    def digest_values(self, n_threads: int) -> str:
        _, self._digest = self._write_and_digest(lambda _: None, n_threads, "checking")
        return self._digest

    def _write_and_digest(
        self, sink: Callable[[memoryview], object], n_threads: int, verb: str
    ) -> tuple[Directory, str]:
        digest = hashlib.sha256()

        def take(part: memoryview) -> None:
            digest.update(part)
            sink(part)

        directory = self._write(take, n_threads, verb)
        for column in directory:
            digest.update(column.data)
        return directory, digest.hexdigest()

    def _rows_at(self, slots: Rows) -> Rows:
        return slots if self.rows is None else self.rows[slots]

    def _divide(self) -> list[Rows]:
        """Return the slots of each part, in the order in which the source holds them."""
        keys = self.matrix.read_order(self._rows_at(np.arange(self.n_rows)))
        order = np.argsort(keys, kind="stable")
        return [order[part] for part in self.matrix.read_profile.divide(keys[order])] if self.n_rows else []

    def _most_bytes(self, sizes: Rows) -> int:
        matrix = self.matrix
        return codec.most_bytes(len(sizes), int(sizes.sum()), matrix.shape[1], matrix.dtype.itemsize)

    def _pack_in_steps(self, slots: Rows, resources: Resources) -> list[_Part]:
        steps = self.matrix.read_profile.in_steps(len(slots))
        parts = (self._pack(slots[step], resources) for step in steps)
        # A copy frees the room that the rows did not need.
        return [part if len(steps) == 1 else part._replace(buffer=part.buffer.copy()) for part in parts]

    def _pack(self, slots: Rows, resources: Resources) -> _Part:
        matrix = self.matrix
        rows = self._rows_at(slots)
        found = matrix.read(rows, resources.allocate)
        room = found.ends - found.starts if isinstance(found, RowSpans) else matrix.row_sizes(rows)
        buffer = resources.allocate((self._most_bytes(room),), np.dtype(np.uint8))
        offsets, checksums = np.zeros(len(slots) + 1, np.int64), np.empty(len(slots), np.uint32)
        sizes = pack(found, matrix.shape[1], matrix.name, resources, offsets, buffer)
        codec.checksum_rows(offsets, buffer.view(np.uint32), checksums)
        return _Part(slots, offsets, sizes, checksums, buffer[: offsets[-1]])

    def _pack_all(self, parts: list[Rows], n_threads: int) -> Generator[_Part, None, None]:
        threads, resources = ThreadPool(n_threads), Resources(BufferPool().allocate)
        pending: deque[Task] = deque()
        try:
            for slots in parts:
                pending.append(threads.submit(self._pack_in_steps, slots, resources))
                if len(pending) > n_threads:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            threads.close()
            release_files()
