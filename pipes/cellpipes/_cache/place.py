"""Putting caches in memory, in a folder or on a device, if they fit there."""

import contextlib
import errno
import io
import itertools
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import torch

from cellpipes._cache import folder as files
from cellpipes._cache.build import Build
from cellpipes._cache.matrices import DeviceCache, Directory, MemoryCache, PackedMatrix
from cellpipes._matrix.matrix import Matrix, RowSpans
from cellpipes._runtime.machine import usable_cpus
from cellpipes._runtime.sizes import format_bytes
from cellpipes._types import Rows

_UPLOAD_BYTES = 64 << 20
_LESS = "keep less, with .select() or .subset() before .cache()"


def cache_matrices(
    matrices: Mapping[str, Matrix], rows: Rows | None, folder: Path | None, device: torch.device | None
) -> dict[str, PackedMatrix]:
    """Pack `rows`, which are sorted and distinct, or None for all. A device's come by way of the host."""
    builds = [Build(key, matrix, rows) for key, matrix in matrices.items()]
    if device is not None and device.type == "cuda":
        _require_device_room(_estimate(builds, _free_on(device)) if folder is None else 0, device)
    caches = _in_memory(builds) if folder is None else _in_folder(builds, folder)
    return caches if device is None else _on_device(caches, rows, device)


def _estimate(builds: list[Build], room: int) -> int:
    share = room // max(len(builds), 1)
    return sum(build.estimate_bytes(share, usable_cpus()) for build in builds)


def free_memory() -> int:
    """Return the bytes that this process can still take, within its container's limit if it has one."""
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError, KeyError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/")
        for level in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):  # No limit at this level.
                home = "/sys/fs/cgroup" / level
                used = dict(line.split() for line in (home / "memory.stat").read_text().splitlines())
                free = min(
                    free, int((home / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])
                )
    return free


def _in_memory(builds: list[Build]) -> dict[str, PackedMatrix]:
    free = free_memory()
    needed = _estimate(builds, free)
    if needed > free:
        raise MemoryError(
            f"These cells need about {format_bytes(needed)} in a cache, and {format_bytes(free)} of memory "
            f'is free. Cache them on disk, with .cache("folder"), or {_LESS}.'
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
    found: dict[str, PackedMatrix | None] = {}
    entries = {}
    for build in builds:
        provenance, whole = build.matrix.provenance(), None
        if provenance is None:
            provenance = [("", build.digest_values(usable_cpus()))]
        elif build.rows is not None:
            whole = files.Entry(folder, build.matrix, None, provenance).open()
        entries[build.key] = files.Entry(folder, build.matrix, build.rows, provenance)
        found[build.key] = whole or entries[build.key].open()
    if missing := [build for build in builds if found[build.key] is None]:
        _build_files(missing, entries, folder)
    caches = {key: cache or entries[key].open() for key, cache in found.items()}
    if None in caches.values():
        raise OSError(f"A cache file in {folder} was removed or changed as soon as it was written.")
    return caches  # type: ignore[return-value]


def _build_files(builds: list[Build], entries: dict[str, files.Entry], folder: Path) -> None:
    with files.sole_builder(folder) as is_alone:
        # Another rank may have built them meanwhile, and two keys may name one matrix.
        by_path = {entries[build.key].path: build for build in builds if not entries[build.key].open()}
        builds = list(by_path.values())
        if is_alone:
            files.clear_out(folder, [entries[build.key] for build in builds])
        try:
            free = shutil.disk_usage(folder).free
            if _estimate(builds, free) > free:
                raise OSError(errno.ENOSPC, f"Only {format_bytes(free)} is free on the disk")
            for build in builds:
                # The machine's other ranks are waiting, so their cores are free.
                entries[build.key].write(build, usable_cpus(shared=not is_alone))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise OSError(
                error.errno,
                f"{error.strerror}, and these cells need about {format_bytes(_estimate(builds, 0))} in "
                f"{folder}. Make room, choose another folder, use memory with .cache(), or {_LESS}.",
            ) from None


def _free_on(device: torch.device) -> int:
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def _no_device_room(needed: int, device: torch.device) -> MemoryError:
    return MemoryError(
        f"These cells need about {format_bytes(needed)} in a cache, and {device} has "
        f"{format_bytes(_free_on(device))} free. Cache them in host memory with .cache(), or on disk with "
        f'.cache("folder"), and add .to("{device}") to the pipe. Or {_LESS}.'
    )


def _require_device_room(needed: int, device: torch.device) -> None:
    if needed > _free_on(device):
        raise _no_device_room(needed, device)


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
    for start, stop in itertools.pairwise(edges):
        if cache.dtype == np.uint64:
            _require_signed_room(cache, np.arange(start, stop) if rows is None else rows[start:stop])
        piece = np.empty(offsets[stop] - offsets[start], np.uint8)
        cache.copy_into(slots[start:stop], offsets[start : stop + 1] - offsets[start], piece)
        buffer[offsets[start] : offsets[stop]].copy_(torch.from_numpy(piece))
    directory = Directory(offsets[:-1], *(column[slots] for column in cache.directory[1:]))
    return DeviceCache(cache, rows, directory, buffer)


def _require_signed_room(cache: PackedMatrix, rows: Rows) -> None:
    found = cache.read(rows)
    largest = (found.data if isinstance(found, RowSpans) else found).max(initial=0)
    if largest > np.iinfo(np.int64).max:
        raise OverflowError(f"{cache.name} holds {largest}, and a device has no integer type that large.")
