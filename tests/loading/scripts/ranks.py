"""Runs under torchrun, and writes what this rank saw in each scenario to FOLDER/RANK.json."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchdata.datapipes.iter import IterableWrapper

import cellpipes
from cellpipes._kernels import read_ranges
from tests.loading.data import assert_right, counts, epochs, numbers, order, rows_of
from tests.loading.processes import bytes_read, children


def train(n_cells, size):
    data = counts(n_cells)
    torch.manual_seed(dist.get_rank())  # So each rank draws another seed for the shuffle.
    pipe = cellpipes.open(data).shuffle().batch(size).densify()
    model = DistributedDataParallel(torch.nn.Linear(data.n_vars, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    first, seen = model.module.weight.tolist(), []
    with pipe.loader(workers=2) as loader:
        for _ in range(2):
            seen.append([])
            for batch in loader:
                assert_right(batch, data)
                optimizer.zero_grad()
                (model(batch["X"] / 1000) - 1).square().mean().backward()
                optimizer.step()
                seen[-1].append(rows_of(batch))
        report = {"epochs": seen, "len": len(loader), "state": loader.state_dict()}
    return report | {"first weights": first, "weights": model.module.weight.tolist()}


def error_of(loader):
    with loader:
        try:
            next(iter(loader))
        except ValueError as error:
            return str(error)
    return None


def disagreements(odd):
    cells = cellpipes.open(counts(30))
    late = cells.batch(4).loader()
    late.set_epoch(odd)
    other = counts(30)
    other.obs_names = [f"{odd}-{name}" for name in other.obs_names]
    return {
        "barcodes": error_of(cellpipes.open(other).batch(4).loader(workers=1)),
        "cells": error_of(cells.subset(range(20 + odd)).batch(4).loader()),
        "size": error_of(cells.batch(4 + odd).loader()),
        "seed": error_of(cells.shuffle(odd).batch(4).loader()),
        "transforms": error_of(cells.batch(4).normalize("X", 1 + odd).loader()),
        "epoch": error_of(late),
    }


@mock.patch.object(read_ranges, "CAN_COPY_FROM_MAP", False)  # Linux counts no copy from a map as a read.
def share_read(path, workers):
    pipe = cellpipes.open(path).shuffle(0, block=64, window=256).batch(64)
    alone = {"rank": 0, "world_size": 1}
    epochs(pipe, 1, **alone)  # Loads the kernels, which is reading too.
    spent = []
    for options in (alone, {"workers": workers}):
        start = bytes_read()
        epochs(pipe, 6, **options)  # The first reads of one more epoch come on top, however many there are.
        spent.append(bytes_read() - start)
    return spent[1] / spent[0]


def resume(folder):
    """Take seven steps from where the launch before this one stopped, or else finish its epoch."""
    checkpoint = folder.parent / "state.json"
    is_first = not checkpoint.exists()
    dist.barrier()
    with numbers(1001).shuffle(block=8, window=64).batch(16).loader(workers=0 if is_first else 2) as loader:
        if not is_first:
            loader.load_state_dict(json.loads(checkpoint.read_text()))
            return order(loader)
        batches = iter(loader)
        seen = [rows_of(next(batches)) for _ in range(7)]
        if dist.get_rank() == 1:
            checkpoint.write_text(json.dumps(loader.state_dict()))
    return seen


def main(folder, backend, plain, compressed):
    torch.manual_seed(int(os.environ["RANK"]))  # Forked ranks would draw the same seeds.
    built_early = numbers(40).shuffle().batch(4).loader()
    dist.init_process_group(backend)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    report = {"train": train(*{2: (5, 2), 3: (1001, 32)}[world_size]), "built early": order(built_early)}
    report["impossible"] = error_of(numbers(world_size - 1).batch(4).loader())
    report["disagreements"] = disagreements(int(rank == world_size - 1))
    if rank == 0:
        pipe = numbers(10).shuffle().batch(4)
        report["alone"] = [order(pipe), *epochs(pipe, 1, rank=0, world_size=1)]
    report["shares"] = [share_read(path, workers) for path in (plain, compressed) for workers in (0, 2)]
    report["resume"] = resume(folder)
    with torch.inference_mode(), torch.device("meta"):
        report["evaluation"] = epochs(numbers(11).shuffle().batch(2), 1)[0]
    report["third_party"] = list(
        cellpipes.Loader(IterableWrapper(range(60)).shuffle().sharding_filter(), workers=2)
    )
    hosted = DataLoader(numbers(60).shuffle().batch(5), batch_size=None, num_workers=2)
    report["torch"] = order(hosted)
    report["children"] = list(children())
    (folder / f"{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
