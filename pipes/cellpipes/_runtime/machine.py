"""The CPUs and the free memory that this rank may use, as its launcher and the system tell."""

import os
import re

import torch
import torch.distributed as dist

from cellpipes._runtime import cgroups


def _count(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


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


# With more, the threads mostly wait for the GIL.
_MOST_THREADS = 16


def usable_cpus(*, shared: bool = True, ranks: int | None = None) -> int:
    """Count the CPUs that this process may use, by default shared among the `ranks` on its machine."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpus = min([cpus, *cgroups.cpu_limits()])
    return min(max(cpus_of_rank(cpus, ranks) if shared else cpus, 1), _MOST_THREADS)


def free_memory() -> int:
    """Return the bytes that this process can still take, within the limits of its container or job."""
    import psutil

    left = [max(most - used, 0) for most, used in cgroups.memory_limits()]
    return min([int(psutil.virtual_memory().available), *left])
