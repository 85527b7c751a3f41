"""Each rank's CPUs, under the variables that each launcher sets."""

import os

import pytest

from cellpipes._runtime.machine import cpus_of_rank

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
