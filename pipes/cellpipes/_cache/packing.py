"""Pack a matrix's rows part by part, on all cores or on a team's."""

import functools
import hashlib
import itertools
import socket
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import numpy as np

from cellpipes._cache import folder as files
from cellpipes._cache.drafts import Part, SavedParts, drafting
from cellpipes._cache.matrices import Directory
from cellpipes._errors import changed
from cellpipes._io.local import release_files
from cellpipes._matrix.matrix import RowReader
from cellpipes._packed import codec
from cellpipes._packed.rows import pack_apart
from cellpipes._runtime.machine import usable_cpus
from cellpipes._runtime.parts import Progress, Work
from cellpipes._runtime.resources import BufferPool, Resources
from cellpipes._runtime.threads import map_on_threads
from cellpipes._types import Rows

# Parts that are packed to estimate the size of all. At about 8 MB each, they take a fraction of a second.
_SAMPLED_PARTS = 8
# A build that is over sooner shows no bar.
_QUIET_SECONDS = 0.5
# A rank or worker begins a new draft after this many parts. Each goes once it is copied into the cache file,
# so that takes little more room than the file.
_PARTS_IN_DRAFT = 128


class Build:
    """The work of packing `rows` of `matrix`: sorted, distinct rows, or None for all."""

    def __init__(self, key: str, matrix: RowReader, rows: Rows | None) -> None:
        self.key, self.matrix, self.rows = key, matrix, rows
        self.n_rows = matrix.shape[0] if rows is None else len(rows)
        # Once the values are known by their digest, every later pass must find the same ones.
        self._digest: str | None = None
        # The parts that need not be packed again.
        self.saved: SavedParts | None = None

    def versions(self) -> files.Versions | None:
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

    def digest_values(self, n_threads: int) -> str:
        self._digest = self._write(lambda _: None, n_threads, "checking", hashes=True)[1]
        return self._digest

    def write(self, sink: Callable[[Part], object], n_threads: int) -> Directory:
        """Pass each part to `sink`, and return where each row is among their bytes."""
        directory, digest = self._write(sink, n_threads, "caching", hashes=self._digest is not None)
        if self._digest not in (None, digest):
            raise changed(self.matrix.name, "two reads for its cache gave different values")
        return directory

    def _write(
        self, sink: Callable[[Part], object], n_threads: int, verb: str, *, hashes: bool
    ) -> tuple[Directory, str]:
        directory, at, digest = Directory.empty(self.n_rows, self.matrix.n_sums), 0, hashlib.sha256()
        with self.bar(verb, self.n_rows) as bar, closing(self._pack_all(self._divide(), n_threads)) as parts:
            for part in parts:
                sink(part)
                if hashes:
                    digest.update(part.buffer.data)
                for column, own in zip(directory, part.directory, strict=True):
                    column[part.slots] = own
                directory.starts[part.slots] += at
                at += len(part.buffer)
                bar.update(len(part.slots))
        for column in directory if hashes else ():
            digest.update(column.data)
        return directory, digest.hexdigest()

    def not_among(self, saved: SavedParts) -> list[int]:
        """Return the numbers of the parts that no draft lists."""
        return [number for number, slots in enumerate(self._divide()) if not saved.lists(slots)]

    def bar(self, verb: str, total: int) -> Any:
        from cellpipes._runtime.progress import progress_bar  # It imports tqdm.

        options = {"unit": " cells", "unit_scale": True, "delay": _QUIET_SECONDS}
        return progress_bar(total=total, desc=f"{verb} {self.key}", **options)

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

    def _pack_in_steps(self, slots: Rows, resources: Resources) -> Part:
        if self.saved and (part := self.saved.read(slots)):
            return part
        if len(steps := self.matrix.read_profile.in_steps(len(slots))) == 1:
            return self._pack(slots, resources)
        packed = (self._pack(slots[step], resources) for step in steps)
        # A copy frees the room that the rows did not need.
        directories, buffers = zip(*((each.directory, each.buffer.copy()) for each in packed), strict=True)
        directory = Directory._make(map(np.concatenate, zip(*directories, strict=True)))
        directory.starts[1:] = directory.n_bytes[:-1].cumsum(dtype=np.int64)
        return Part(slots, directory, np.concatenate(buffers))

    def _pack(self, slots: Rows, resources: Resources) -> Part:
        matrix = self.matrix
        found, sums = matrix.read_with_sums(self._rows_at(slots), resources.allocate)
        offsets, sizes, buffer = pack_apart(found, matrix.shape[1], matrix.name, resources)
        checksums = np.empty(len(slots), np.uint32)
        codec.checksum_rows(offsets, buffer.view(np.uint32), checksums)
        counts = np.diff(offsets).astype(np.uint32), sizes.astype(np.uint32)
        directory = Directory(offsets[:-1], *counts, checksums, np.ascontiguousarray(sums, np.float64))
        return Part(slots, directory, buffer)

    def _pack_all(self, parts: list[Rows], n_threads: int) -> Generator[Part, None, None]:
        work = functools.partial(self._pack_in_steps, resources=Resources(BufferPool().allocate))
        try:
            yield from map_on_threads(work, parts, n_threads)
        finally:
            release_files()


class Drafting(Work[None]):
    """Packs the parts `numbers` of a build into drafts, from which one process then makes the file."""

    name = "cache"

    def __init__(self, build: Build, entry: files.Entry, numbers: list[int]) -> None:
        self._build, self._entry, self._numbers, self.n_parts = build, entry, numbers, len(numbers)
        self.n_cells = sum(map(len, self._slots(range(self.n_parts))))
        self.n_bytes = self.n_cells * build.matrix.read_profile.row_bytes

    def _slots(self, parts: range) -> list[Rows]:
        divided = self._build._divide()
        return [divided[self._numbers[part]] for part in parts]

    def results(self, parts: range, progress: Progress, n_threads: int | None) -> Generator[None, None, None]:
        if not (folder := self._entry.path.parent).is_dir():
            raise FileNotFoundError(
                f"The folder {folder} is not on {socket.gethostname()}. To divide the building of a cache, "
                "choose a folder that all machines share. Otherwise call .cache() outside the block."
            )
        with closing(self._build._pack_all(self._slots(parts), n_threads or usable_cpus())) as packed:
            for _ in parts[::_PARTS_IN_DRAFT]:
                with drafting(self._entry, goes_on=False) as draft:
                    for part in itertools.islice(packed, _PARTS_IN_DRAFT):
                        draft.add(part)
                        progress(len(part.slots))
                        yield None

    def merge(self, earlier: None, later: None) -> None:
        return None
