"""Runs under torchrun on a mesh of 2 by 2, and writes what this rank saw to FOLDER/RANK.json."""

import json
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader
from torchdata.dataloader2 import DataLoader2

import cellpipes
from tests.loading.data import epochs, numbers, order


def with_noise(pipe, **options):
    with pipe.map(lambda rows, rng: [rows.tolist(), rng.random()], rng=True).loader(**options) as loader:
        return list(loader)


def error_of(pipe, **options):
    try:
        epochs(pipe, 1, **options)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def main(folder):
    dist.init_process_group("cpu:gloo")  # As under NCCL, the backend's name is not "gloo".
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    group, of_first = mesh.get_group("dp"), dist.new_group([0])
    os.environ["GLOO_SOCKET_IFNAME"] = "absent"  # From here on, no gloo group can be made.
    torch.manual_seed(rank)
    seeded, drawn = (numbers(50).shuffle(seed).batch(4) for seed in (0, None))
    with DataLoader2(seeded, reading_service=cellpipes.ReadingService(group=group)) as stock:
        report = {"service": order(stock)}
    report |= {
        "world": epochs(drawn, 1)[0],
        "group": with_noise(seeded, group=group, workers=1),
        "mesh": with_noise(drawn, mesh=mesh, mesh_dims="dp"),
        "last dimension": with_noise(drawn, mesh=mesh, mesh_dims="tp"),
        "submesh": with_noise(seeded, mesh=mesh["dp"]),
        "both dimensions": epochs(drawn, 1, mesh=mesh, mesh_dims=["tp", "dp"])[0],
        "sampler": with_noise(numbers(4).batch_from([[0], [1]]), mesh=mesh, mesh_dims="dp"),
        "dataset": order(DataLoader(seeded.as_dataset(group=group), batch_size=None, num_workers=2)),
        # As with pipeline parallelism, where only some stages read.
        "one group alone": epochs(seeded, 1, group=group)[0] if rank % 2 else None,
        "drawn": error_of(drawn, group=group),
        "disagreeing": error_of(numbers(50).batch(4 + rank % 2), mesh=mesh, mesh_dims="dp"),
        "no dimension": error_of(seeded, mesh=mesh),
        "wrong dimension": error_of(seeded, mesh=mesh, mesh_dims="data"),
        "mesh as group": error_of(seeded, group=mesh),
        "two ways": error_of(seeded, group=group, rank=0, world_size=1),
        "outside": error_of(seeded, group=of_first),
    }
    (folder / f"{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()
