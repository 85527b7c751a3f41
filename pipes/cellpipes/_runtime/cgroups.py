"""The limits that Linux control groups put on this process, as containers and SLURM jobs do.

Both versions of cgroups are read. A limit may be on the process's own group, or on any group above it.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PROCESS = Path("/proc/self")


class MemoryLimit(NamedTuple):
    most: int
    # What the group's processes hold, without the cached files that the kernel can drop.
    used: int


def memory_limits() -> Iterator[MemoryLimit]:
    """Yield the bytes that each group with a limit allows, and those that it uses."""
    for folder in _folders("memory"):
        words = _words(folder / "memory.stat")
        stat = {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False)}
        used = sum(stat.get(name, 0) for name in ("total_rss", "total_shmem")) or sum(
            stat.get(name, 0) for name in ("anon", "shmem")
        )
        for word in (*_words(folder / "memory.max"), *_words(folder / "memory.limit_in_bytes")):
            if word.isdecimal():
                yield MemoryLimit(int(word), used)
        # Version 1 also tells the limit of the groups above, which a container may hide.
        if "hierarchical_memory_limit" in stat:
            yield MemoryLimit(stat["hierarchical_memory_limit"], used)


def cpu_limits() -> Iterator[int]:
    """Yield each group's quota of CPU time, rounded up to whole CPUs. Cpusets show in the affinity mask."""
    for folder in _folders("cpu"):
        words = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdecimal():  # With no quota, it is "max" or -1.
            yield -(-int(words[0]) // int(words[1]))


def _folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of those above it, as far up as they are mounted."""
    # A line is "number:controllers:path". Version 2 has one, which names no controller.
    groups = [line.split(":", 2) for line in _text(_PROCESS / "cgroup").splitlines()]
    paths = {name: Path(path) for _, names, path in groups for name in names.split(",")}
    for line in _text(_PROCESS / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, _, options = file_system.partition(" ")
        if kind == "cgroup2":
            path = paths.get("")
        elif kind == "cgroup" and controller in options.rpartition(" ")[2].split(","):
            path = paths.get(controller)
        else:
            continue
        # A container mounts its own group, and not the root.
        root, place = mount.split()[3:5]
        if path is not None and path.is_relative_to(root):
            own = path.relative_to(root)
            yield from (place / level for level in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    """Return a file's text, or none if this system has no such file."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""
