"""Each rank's CPUs and memory, under the variables that launchers set and the limits of simulated cgroups."""

import os

import psutil
import pytest

from cellpipes._runtime import machine
from cellpipes._runtime.machine import cpus_of_rank, free_memory, memory_limit, usable_cpus

LIGHTNING = {"WORLD_SIZE": "4", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
SRUN = {"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_CPUS_ON_NODE": "32"}


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "MPI_", "LOCAL_", "WORLD_", "MASTER_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(os, "cpu_count", lambda: 32)


@pytest.mark.parametrize(
    ("variables", "allowed", "expected"),
    [
        ({}, 32, 32),
        (LIGHTNING, 32, 8),
        ({"WORLD_SIZE": "4"}, 32, 32),
        (SRUN | {"SLURM_NODEID": "1"}, 32, 8),
        (SRUN | {"SLURM_NODEID": "2"}, 32, 16),
        (SRUN, 8, 8),  # Bound to its share already.
        ({"SLURM_TASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "32"}, 32, 32),  # The batch script itself.
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "1"} | LIGHTNING, 32, 8),
        (SRUN | {"LOCAL_WORLD_SIZE": "2"}, 8, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 32, 8),
        ({"MPI_LOCALNRANKS": "4"}, 4, 4),
    ],
)
def test_ranks_share_the_cpus(monkeypatch, variables, allowed, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cpus_of_rank(allowed) == expected


def test_a_trainers_count_of_devices_replaces_the_estimate(monkeypatch):
    for name, value in LIGHTNING.items():
        monkeypatch.setenv(name, value)
    assert cpus_of_rank(32, ranks=2) == 16


NO_LIMIT = 9223372036854771712
V1_MOUNTS = [
    "40 36 0:36 {root} {folder}/memory rw,relatime shared:7 - cgroup cgroup rw,memory",
    "41 36 0:37 {root} {folder}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct",
    "42 36 0:38 {root} {folder}/cpuset rw - cgroup cgroup rw,cpuset",
    "43 36 0:39 / {folder}/unified rw - cgroup2 cgroup2 rw",
]
V2_MOUNTS = ["29 22 0:26 {root} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"]


@pytest.fixture
def simulate_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)

    def write(groups, mounts, files, root="/"):
        mounted = "\n".join(["22 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts])
        files = {"cgroup": groups, "mountinfo": mounted.format(root=root, folder=tmp_path), **files}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_a_slurm_jobs_limits_hold_for_its_tasks_in_cgroup_v1(simulate_cgroups):
    job, task = "slurm/uid_1/job_7", "slurm/uid_1/job_7/step_0/task_0"
    files = {
        f"memory/{job}/memory.limit_in_bytes": 9000,
        f"memory/{job}/memory.stat": "rss 0\ntotal_cache 5000\ntotal_rss 2000\ntotal_shmem 500",
        f"memory/{task}/memory.limit_in_bytes": NO_LIMIT,
        f"memory/{task}/memory.stat": "hierarchical_memory_limit 9000\ntotal_rss 100",
        "memory/slurm/uid_1/job_8/memory.limit_in_bytes": 1,
        f"cpu,cpuacct/{job}/cpu.cfs_quota_us": 250_000,
        f"cpu,cpuacct/{job}/cpu.cfs_period_us": 100_000,
        f"cpu,cpuacct/{job}/step_0/cpu.cfs_quota_us": -1,
        f"cpu,cpuacct/{job}/step_0/cpu.cfs_period_us": 100_000,
    }
    simulate_cgroups(f"5:cpuset:/\n4:memory:/{task}\n3:cpu,cpuacct:/{job}/step_0\n0::/", V1_MOUNTS, files)
    assert (memory_limit(), free_memory(), usable_cpus()) == (9000, 6500, 3)


def test_a_container_sees_its_own_groups_and_a_memory_limit_above_them(simulate_cgroups):
    files = {
        "memory/memory.limit_in_bytes": NO_LIMIT,
        "memory/memory.stat": "hierarchical_memory_limit 4000\ntotal_rss 1000",
        "cpu,cpuacct/inner/cpu.cfs_quota_us": 200_000,
        "cpu,cpuacct/inner/cpu.cfs_period_us": 100_000,
    }
    simulate_cgroups("4:memory:/docker/a\n3:cpu,cpuacct:/docker/a/inner", V1_MOUNTS, files, root="/docker/a")
    assert (memory_limit(), free_memory(), usable_cpus()) == (4000, 3000, 2)


def test_the_tightest_of_nested_groups_holds_in_cgroup_v2(simulate_cgroups):
    files = {
        "job/memory.max": 8000,
        "job/memory.stat": "anon 3000\nfile 4000\nshmem 1000",
        "job/cpu.max": "400000 100000",
        "job/step/memory.max": 7000,
        "job/step/memory.stat": "anon 10\nshmem 0",
        "job/step/cpu.max": "800000 100000",
        "job/step/task/memory.max": "max",
        "job/step/task/cpu.max": "max 100000",
    }
    simulate_cgroups("0::/job/step/task", V2_MOUNTS, files)
    assert (memory_limit(), free_memory(), usable_cpus()) == (7000, 4000, 4)


@pytest.mark.usefixtures("simulate_cgroups")
def test_a_system_with_no_cgroups_has_the_whole_machine():
    assert usable_cpus() == 12
    assert memory_limit() == pytest.approx(psutil.virtual_memory().total, rel=0.01)
