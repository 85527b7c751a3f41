"""Putting caches in memory, in a folder or on a device, if they fit there."""

import errno
import io
import itertools
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from cellpipes._cache import folder as files
from cellpipes._cache.build import Build
from cellpipes._cache.matrices import DeviceCache, Directory, MemoryCache, PackedMatrix
from cellpipes._matrix.matrix import RowReader, RowSpans
from cellpipes._packed.rows import range_of_packed
from cellpipes._runtime.machine import format_bytes, free_memory, usable_cpus
from cellpipes._types import Rows
from cellpipes._values.ranges import ValueRange

# Bounds the host memory that an upload takes.
_UPLOAD_BYTES = 64 << 20
_KEEP_LESS = "keep less, with .select() or .subset() before .cache()"


def cache_matrices(
    matrices: Mapping[str, RowReader], rows: Rows | None, folder: Path | None, device: torch.device | None
) -> dict[str, PackedMatrix]:
    """Pack `rows`, which are sorted and distinct, or None for all. A device's come by way of the host."""
    builds = [Build(key, matrix, rows) for key, matrix in matrices.items()]
    caches = _in_memory(builds, device) if folder is None else _in_folder(builds, folder)
    return caches if device is None else _on_device(caches, rows, device)


def _estimate(builds: list[Build], room: int) -> int:
    """Return the bytes that the builds will take, or an upper bound that is within `room`."""
    share = room // max(len(builds), 1)
    return sum(build.estimate_bytes(share, usable_cpus()) for build in builds)


def _in_memory(builds: list[Build], bound_for: torch.device | None) -> dict[str, PackedMatrix]:
    """Build in host memory, unless the rows will not fit there or on the device that they are bound for."""
    free = room = free_memory()
    if bound_for is not None and bound_for.type == "cuda":
        room = min(free, _free_on(bound_for))
    needed = _estimate(builds, room)
    if bound_for is not None and bound_for.type == "cuda" and needed > _free_on(bound_for):
        raise _no_device_room(needed, bound_for)
    if needed > free:
        raise MemoryError(
            f"These cells need about {format_bytes(needed)} in a cache, and {format_bytes(free)} of memory "
            f'is free. Cache them on disk, with .cache("folder"), or {_KEEP_LESS}.'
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
                build.key: found[build] or entry.open() or entry.write(build, n_threads)
                for build, entry in entries.items()
            }
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise OSError(
                error.errno,
                f"{error.strerror}, and these cells need about {format_bytes(_estimate(builds, 0))} in "
                f"{folder}. Make room, choose another folder, use memory with .cache(), or {_KEEP_LESS}.",
            ) from None


def _free_on(device: torch.device) -> int:
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def _no_device_room(needed: int, device: torch.device) -> MemoryError:
    return MemoryError(
        f"These cells need about {format_bytes(needed)} in a cache, and {device} has "
        f"{format_bytes(_free_on(device))} free. Cache them in host memory with .cache(), or on disk with "
        f'.cache("folder"), and add .to("{device}") to the pipe. Or {_KEEP_LESS}.'
    )


def _on_device(
    caches: dict[str, PackedMatrix], rows: Rows | None, device: torch.device
) -> dict[str, PackedMatrix]:
    slots = {
        key: cache.slots(np.arange(cache.shape[0]) if rows is None else rows) for key, cache in caches.items()
    }
    offsets = {key: cache.offsets(slots[key]) for key, cache in caches.items()}
    try:
        with torch.inference_mode(False):
            buffers = {
                key: torch.empty(int(each[-1]), dtype=torch.uint8, device=device)
                for key, each in offsets.items()
            }
    except torch.OutOfMemoryError:
        raise _no_device_room(sum(int(each[-1]) for each in offsets.values()), device) from None
    return {
        key: _upload(cache, rows, slots[key], offsets[key], buffers[key]) for key, cache in caches.items()
    }


def _upload(
    cache: PackedMatrix, rows: Rows | None, slots: Rows, offsets: Rows, buffer: torch.Tensor
) -> DeviceCache:
    edges = np.unique([*offsets.searchsorted(np.arange(0, offsets[-1], _UPLOAD_BYTES)), len(slots)]).tolist()
    known = ValueRange(0, 0, 1)
    for start, stop in itertools.pairwise(edges):
        if cache.dtype == np.uint64:
            _require_signed_room(cache, np.arange(start, stop) if rows is None else rows[start:stop])
        piece = np.empty(offsets[stop] - offsets[start], np.uint8)
        own_slots, own_offsets = slots[start:stop], offsets[start : stop + 1] - offsets[start]
        cache.copy_into(own_slots, own_offsets, piece)
        known = known.union(
            range_of_packed(own_offsets, cache.directory.sizes[own_slots], piece, cache.dtype)
        )
        buffer[offsets[start] : offsets[stop]].copy_(torch.from_numpy(piece))
    directory = Directory(offsets[:-1], *(column[slots] for column in cache.directory[1:]))
    return DeviceCache(cache, rows, directory, buffer, known)


def _require_signed_room(cache: PackedMatrix, rows: Rows) -> None:
    found = cache.read(rows)
    largest = (found.data if isinstance(found, RowSpans) else found).max(initial=0)
    if largest > np.iinfo(np.int64).max:
        raise OverflowError(f"{cache.name} holds {largest}, and a device has no integer type that large.")
