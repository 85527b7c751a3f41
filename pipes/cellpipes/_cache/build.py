"""Pack matrices on all cores, and put them in memory, in a folder or on a device, if they fit there."""

import errno
import hashlib
import io
import shutil
from collections import deque
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cellpipes._cache import folder as files
from cellpipes._cache.matrices import (
    ANY_GPU,
    KEEP_LESS,
    DeviceCache,
    Directory,
    MemoryCache,
    PackedMatrix,
    free_on,
    no_device_room,
)
from cellpipes._errors import changed
from cellpipes._io.local import release_files
from cellpipes._matrix.matrix import RowReader, RowSpans
from cellpipes._packed import codec
from cellpipes._packed.rows import BYTE, pack
from cellpipes._runtime.machine import format_bytes, free_memory, usable_cpus
from cellpipes._runtime.resources import BufferPool, Resources
from cellpipes._runtime.threads import Task, ThreadPool
from cellpipes._types import Array, Rows

# Parts that are packed to estimate the size of all. At about 8 MB each, they take a fraction of a second.
_SAMPLED_PARTS = 8
# A build that is over sooner shows no bar.
_QUIET_SECONDS = 0.5


def cache_matrices(
    matrices: Mapping[str, RowReader], rows: Rows | None, folder: Path | None, device: torch.device | None
) -> dict[str, PackedMatrix]:
    """Pack `rows`, which are sorted and distinct, or None for all. A device's come by way of the host."""
    builds = [Build(key, matrix, rows) for key, matrix in matrices.items()]
    caches = _in_memory(builds, device) if folder is None else _in_folder(builds, folder)
    if folder is not None:
        for source in (source for matrix in matrices.values() for source in matrix.sources()):
            source.cached_in(folder)
    return {key: DeviceCache(cache, rows, device) if device else cache for key, cache in caches.items()}


class _Part(NamedTuple):
    slots: Rows
    offsets: Rows
    sizes: Rows
    checksums: Array
    sums: Array
    buffer: Array


class Build:
    """The work of packing `rows` of `matrix`: sorted, distinct rows, or None for all."""

    def __init__(self, key: str, matrix: RowReader, rows: Rows | None) -> None:
        self.key, self.matrix, self.rows = key, matrix, rows
        self.n_rows = matrix.shape[0] if rows is None else len(rows)
        # Once the values are known by their digest, every later pass must find the same ones.
        self._digest: str | None = None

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

    def write(self, sink: files.Sink, n_threads: int) -> Directory:
        """Pass the packed bytes to `sink`, and return where each row is among them."""
        directory, digest = self._write(sink, n_threads, "caching", hashes=self._digest is not None)
        if self._digest not in (None, digest):
            raise changed(self.matrix.name, "two reads for its cache gave different values")
        return directory

    def _write(self, sink: files.Sink, n_threads: int, verb: str, *, hashes: bool) -> tuple[Directory, str]:
        from cellpipes._runtime.progress import progress_bar  # It imports tqdm.

        directory, at, digest = Directory.empty(self.n_rows, self.matrix.n_sums), 0, hashlib.sha256()
        options = {"unit": " cells", "unit_scale": True, "delay": _QUIET_SECONDS}
        with (
            progress_bar(total=self.n_rows, desc=f"{verb} {self.key}", **options) as bar,
            closing(self._pack_all(self._divide(), n_threads)) as parts,
        ):
            for slots, offsets, sizes, checksums, sums, buffer in parts:
                sink(buffer.data)
                if hashes:
                    digest.update(buffer.data)
                directory.starts[slots], directory.n_bytes[slots] = at + offsets[:-1], np.diff(offsets)
                directory.sizes[slots], directory.checksums[slots] = sizes, checksums
                directory.sums[slots] = sums
                at += len(buffer)
                bar.update(len(slots))
        for column in directory if hashes else ():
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
        found, sums = matrix.read_with_sums(rows, resources.allocate)
        room = found.ends - found.starts if isinstance(found, RowSpans) else matrix.row_sizes(rows)
        buffer = resources.allocate((self._most_bytes(room),), BYTE)
        offsets, checksums = np.zeros(len(slots) + 1, np.int64), np.empty(len(slots), np.uint32)
        sizes = pack(found, matrix.shape[1], matrix.name, resources, offsets, buffer)
        codec.checksum_rows(offsets, buffer.view(np.uint32), checksums)
        return _Part(slots, offsets, sizes, checksums, sums, buffer[: offsets[-1]])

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


def _estimate(builds: list[Build], room: int) -> int:
    """Return the bytes that the builds will take, or an upper bound that is within `room`."""
    share = room // max(len(builds), 1)
    return sum(build.estimate_bytes(share, usable_cpus()) for build in builds)


def _in_memory(builds: list[Build], bound_for: torch.device | None) -> dict[str, PackedMatrix]:
    """Build in host memory, unless the rows will not fit there or on the device that they are bound for."""
    free = free_memory()
    # Asking a GPU for its room would start a context there, so `ANY_GPU` is not asked.
    gpu = bound_for if bound_for and bound_for.type == "cuda" and bound_for != ANY_GPU else None
    needed = _estimate(builds, min(free, free_on(gpu)) if gpu else free)
    if gpu and needed > free_on(gpu):
        raise no_device_room("These cells", needed, gpu)
    if needed > free:
        raise MemoryError(
            f"These cells need about {format_bytes(needed)} in a cache, and {format_bytes(free)} of memory "
            f'is free. Cache them on disk, with .cache("folder"), or {KEEP_LESS}.'
        )
    caches: dict[str, PackedMatrix] = {}
    for build in builds:
        stream = io.BytesIO()  # It grows in place, where joining the parts would take twice the memory.
        directory = build.write(stream.write, usable_cpus())
        buffer = np.frombuffer(stream.getbuffer(), np.uint8)
        caches[build.key] = MemoryCache(build.matrix, build.rows, directory, buffer)
    return caches


def _in_folder(builds: list[Build], folder: Path) -> dict[str, PackedMatrix]:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"A cache needs a folder, and {folder} is a file.")
    caches: dict[str, PackedMatrix] = {}
    missing: dict[Build, files.Entry] = {}
    for build in builds:
        provenance, whole = build.versions(), None
        if provenance is None:
            provenance = [("", build.digest_values(usable_cpus()))]
        elif build.rows is not None:
            whole = files.Entry(folder, build.matrix, None, provenance).open()
        entry = files.Entry(folder, build.matrix, build.rows, provenance)
        if cache := whole or entry.open():
            caches[build.key] = cache
        else:
            missing[build] = entry
    if missing:
        caches |= _build_files(missing, folder)
    return {build.key: caches[build.key] for build in builds}


def _build_files(entries: dict[Build, files.Entry], folder: Path) -> dict[str, PackedMatrix]:
    with files.sole_builder(folder) as is_alone:
        # Another rank may have built them meanwhile, and two keys may name one matrix.
        found = {build: entry.open() for build, entry in entries.items()}
        builds = list({entries[build].path: build for build, cache in found.items() if not cache}.values())
        for build in builds:
            entries[build].remove_if_broken()
        if is_alone:
            files.clear_out(folder, [entries[build] for build in builds])
        try:
            free = shutil.disk_usage(folder).free
            if _estimate(builds, free) > free:
                raise OSError(errno.ENOSPC, f"Only {format_bytes(free)} is free on the disk")
            # The machine's other ranks are waiting, so their cores are free.
            n_threads = usable_cpus(shared=not is_alone)
            return {
                build.key: found[build] or entry.open() or entry.write(build.write, n_threads)
                for build, entry in entries.items()
            }
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise OSError(
                error.errno,
                f"{error.strerror}, and these cells need about {format_bytes(_estimate(builds, 0))} in "
                f"{folder}. Make room, choose another folder, use memory with .cache(), or {KEEP_LESS}.",
            ) from None
