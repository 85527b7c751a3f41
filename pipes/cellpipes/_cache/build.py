"""Put packed matrices in memory, in a folder or on a device, if they fit there."""

import errno
import functools
import io
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from cellpipes._cache import folder as files
from cellpipes._cache.drafts import Part, SavedParts, drafting
from cellpipes._cache.matrices import (
    ANY_GPU,
    KEEP_LESS,
    DeviceCache,
    MemoryCache,
    PackedMatrix,
    free_on,
    no_device_room,
)
from cellpipes._cache.packing import Build, Drafting
from cellpipes._errors import FileChangedError
from cellpipes._matrix.matrix import RowReader
from cellpipes._runtime.machine import format_bytes, free_memory, usable_cpus
from cellpipes._runtime.parts import Team, current_team
from cellpipes._types import Rows


def cache_matrices(
    matrices: Mapping[str, RowReader], rows: Rows | None, folder: Path | None, device: torch.device | None
) -> dict[str, PackedMatrix]:
    """Pack `rows`, which are sorted and distinct, or None for all. A device's come by way of the host."""
    builds = [Build(key, matrix, rows) for key, matrix in matrices.items()]
    if folder is not None:  # Before the build, so that whichever process reads a source knows the folder.
        for source in (source for matrix in matrices.values() for source in matrix.sources()):
            source.cached_in(folder)
    caches = _in_memory(builds, device) if folder is None else _in_folder(builds, folder)
    return {key: DeviceCache(cache, rows, device) if device else cache for key, cache in caches.items()}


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
        directory = build.write(functools.partial(_append, stream), usable_cpus())
        buffer = np.frombuffer(stream.getbuffer(), np.uint8)
        caches[build.key] = MemoryCache(build.matrix, build.rows, directory, buffer)
    return caches


def _append(stream: io.BytesIO, part: Part) -> None:
    stream.write(part.buffer.data)


def _in_folder(builds: list[Build], folder: Path) -> dict[str, PackedMatrix]:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"A cache needs a folder, and {folder} is a file.")
    caches: dict[Build, PackedMatrix | None] = {}
    entries: dict[Build, files.Entry] = {}
    for build in builds:
        provenance, whole = build.versions(), None
        if provenance is None:
            provenance = [("", build.digest_values(usable_cpus()))]
        elif build.rows is not None:
            whole = files.Entry(folder, build.matrix, None, provenance).open()
        entries[build] = files.Entry(folder, build.matrix, build.rows, provenance)
        caches[build] = whole or entries[build].open()
    if team := current_team():
        _build_together(team, entries, caches, folder)
    if missing := {build: entry for build, entry in entries.items() if not caches[build]}:
        caches |= _build_files(missing, folder)
    return {build.key: cache for build, cache in caches.items() if cache}


def _build_together(
    team: Team, entries: dict[Build, files.Entry], caches: dict[Build, PackedMatrix | None], folder: Path
) -> None:
    """Add to `caches`. Ranks may have found different files there, so the leader's findings decide."""
    paths = {f"{build.key} in": str(entry.path) for build, entry in entries.items()}
    team.agree(lambda: {"call": "cache", **paths})
    missing = {build: entry for build, entry in entries.items() if not caches[build]}

    def plan() -> dict[str, list[int]]:
        if not missing:
            return {}
        with files.sole_builder(folder) as is_alone:
            builds = _make_room(missing, folder, is_alone=is_alone)
        return {build.key: build.not_among(SavedParts(entries[build])) for build in builds}

    def finish() -> None:
        if missing:
            caches.update(_build_files(missing, folder))

    numbers = team.lead(plan)
    with _undone_if_full(missing, folder):
        for build, entry in entries.items():
            if numbers.get(build.key):
                work = Drafting(build, entry, numbers[build.key])
                with build.bar("caching", work.n_cells) as bar:
                    team.complete(work, bar.update)
    team.lead(finish)
    caches |= {build: entry.open() for build, entry in entries.items() if not caches[build]}


def _build_files(entries: dict[Build, files.Entry], folder: Path) -> dict[Build, PackedMatrix]:
    with files.sole_builder(folder) as is_alone:
        _make_room(entries, folder, is_alone=is_alone)
        with _undone_if_full(entries, folder):
            return {
                build: entry.open() or _write_file(build, entry, is_alone=is_alone)
                for build, entry in entries.items()
            }


def _make_room(entries: dict[Build, files.Entry], folder: Path, *, is_alone: bool) -> list[Build]:
    """Return the builds that are still to be done, if they fit on the disk."""
    # Another rank may have built them meanwhile, and two keys may name one matrix.
    builds = list({entry.path: build for build, entry in entries.items() if not entry.open()}.values())
    for build in builds:
        entries[build].remove_if_broken()
    if is_alone:
        files.clear_out(folder, [entries[build] for build in builds])
    free = shutil.disk_usage(folder).free
    room = free + sum(SavedParts(entries[build]).n_bytes for build in builds)
    # To size a source that is still to be counted, this process would do the work of the whole team.
    sized = [build for build in builds if not any(source.is_uncounted for source in build.matrix.sources())]
    if _estimate(sized, room) > room:
        raise _no_room(errno.ENOSPC, f"Only {format_bytes(free)} is free on the disk", builds, folder)
    return builds


def _write_file(build: Build, entry: files.Entry, *, is_alone: bool) -> PackedMatrix:
    build.saved = saved = SavedParts(entry)

    def add(part: Part) -> None:
        draft.add(part)
        if is_alone and part.place and part.place.draft != draft.path and part.place in saved.lasts.values():
            files.remove_draft(part.place.draft)

    try:
        with drafting(entry, goes_on=is_alone) as draft:
            # The machine's other ranks are waiting, so their cores are free.
            return draft.finish(build.write(add, usable_cpus(shared=not is_alone)))
    except FileChangedError:  # Its parts may be of two versions of the values.
        entry.remove_drafts()
        raise


@contextmanager
def _undone_if_full(entries: dict[Build, files.Entry], folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        for entry in entries.values():
            entry.remove_drafts()
        raise _no_room(error.errno, str(error.strerror), list(entries), folder) from None


def _no_room(number: int, cause: str, builds: list[Build], folder: Path) -> OSError:
    return OSError(
        number,
        f"{cause}, and these cells need about {format_bytes(_estimate(builds, 0))} in {folder}. Make room, "
        f"choose another folder, use memory with .cache(), or {KEEP_LESS}.",
    )
