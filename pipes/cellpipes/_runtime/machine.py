"""The CPUs and the memory that this rank may use, as its launcher and the system tell.

Containers and SLURM jobs set their limits through Linux control groups (cgroups), of version 1 or 2. A limit
may be on the process's own group, or on any group above it.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

_PROCESS = Path("/proc/self")
# With more, the threads mostly wait for the GIL.
_MOST_THREADS = 16


def usable_cpus(*, shared: bool = True, ranks: int | None = None) -> int:
    """Count the CPUs that this process may use, by default shared among the `ranks` on its machine."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpus = min([cpus, *_cpu_limits()])
    return min(max(cpus_of_rank(cpus, ranks) if shared else cpus, 1), _MOST_THREADS)


def cpus_of_rank(cpus: int, ranks: int | None = None) -> int:
    """Return this rank's share of the `cpus` that it may run on. `ranks` is their number here, if known."""
    if by_torchrun := _count("LOCAL_WORLD_SIZE"):
        return cpus // by_torchrun
    bound = max(_slurm_tasks(), _count("OMPI_COMM_WORLD_LOCAL_SIZE"), _count("MPI_LOCALNRANKS"))
    if bound > 1:
        # These launchers may have bound each rank to its share already, so divide what they all have.
        return min(cpus, (_count("SLURM_CPUS_ON_NODE") or os.cpu_count() or cpus) // bound)
    return cpus // (ranks or _ranks_by_world())


def _slurm_tasks() -> int:
    """Read this node's entry in a list such as "4(x2),3". `srun` sets it, and a batch script has none."""
    node = _count("SLURM_NODEID")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return 0


def _ranks_by_world() -> int:
    """Estimate from the world size, which is all that Lightning's launchers and `mp.spawn` tell."""
    if dist.is_available() and dist.is_initialized():
        world_size = dist.get_world_size()
    else:
        world_size = _count("WORLD_SIZE") if "LOCAL_RANK" in os.environ else 1
    if world_size <= 1 or os.environ.get("MASTER_ADDR", "").startswith(("127.", "localhost", "::1")):
        return max(world_size, 1)
    return min(world_size, max(torch.cuda.device_count(), _count("LOCAL_RANK") + 1))


def _count(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def memory_limit() -> int:
    """Return the bytes that the machine has, or that this process's container or job may use of them."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(most for most, _ in _memory_limits())])


def free_memory() -> int:
    """Return the bytes that this process can still take, within the limits of its container or job."""
    import psutil

    left = [max(most - used, 0) for most, used in _memory_limits()]
    return min([int(psutil.virtual_memory().available), *left])


def format_bytes(count: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def require_batch_fits(n_bytes: float, what: str, remedy: str) -> None:
    """Refuse a batch that could never fit. Allocating it may succeed, and filling it then kills the job."""
    if n_bytes > PHYSICAL_MEMORY:
        raise ValueError(
            f"{what} would take {format_bytes(n_bytes)} in each batch, and this process may use "
            f"{format_bytes(PHYSICAL_MEMORY)} of memory. {remedy}"
        )


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yield the bytes that each group with a limit allows, and those that it uses beside cached files."""
    for folder in _cgroup_folders("memory"):
        words = _words(folder, "memory.stat")
        stat = {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False)}
        names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")  # Version 1, or 2.
        used = sum(stat.get(name, 0) for name in names)
        for word in _words(folder, "memory.max", "memory.limit_in_bytes"):
            if word.isdecimal():
                yield int(word), used
        # Version 1 also tells the limit of the groups above, which a container may hide.
        if "hierarchical_memory_limit" in stat:
            yield stat["hierarchical_memory_limit"], used


def _cpu_limits() -> Iterator[int]:
    """Yield each group's quota of CPU time, rounded up to whole CPUs. Cpusets show in the affinity mask."""
    for folder in _cgroup_folders("cpu"):
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # With no quota, it is "max" or -1.
            yield -(-int(words[0]) // int(words[1]))


def _cgroup_folders(controller: str) -> Iterator[Path]:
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


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names for word in _text(folder / name).split()]


def _text(path: Path) -> str:
    """Return a file's text, or none if this system has no such file."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""


PHYSICAL_MEMORY = memory_limit()
