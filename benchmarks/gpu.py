"""Batches onto a GPU, alone and in a training loop: `python -m benchmarks.gpu`."""

import argparse
import datetime
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import recipes
from benchmarks.gpu_ways import WAYS, GpuData, Way
from benchmarks.processes import describe_machine, keep_freed_memory
from benchmarks.results import GPU_RESULTS, Row, Table, save
from benchmarks.tables import of_rows, rounded

SIZES = (256, 4096)
_METHOD = (
    "The data is {cells:,} simulated cells with {values:,.0f} non-zeros each. Every batch is shuffled, ends "
    "up on the GPU, and is checked against scipy first. Each figure is the median of {repeats} repeats, "
    "which include the wait for the GPU. The share is the speed of training a small MLP on the loader's "
    "batches, over its speed on one reused batch. `make gpu` measures them."
)


def check(way: Way, batches: Iterable[Mapping[str, Any]], data: GpuData) -> None:
    """Compare some rows of the first batches with scipy's."""
    for _, batch in zip(range(3), batches, strict=False):
        rows = batch["row"].cpu().numpy().ravel()[:16]
        found, matrix = batch["X_tokens" if way.output == "tokens" else "X"], data.matrix[rows]
        if found.device.type != data.device.type or not recipes.agrees(way.output, found[:16].cpu(), matrix):
            raise RuntimeError(f"{way.label} gave a batch that is not scipy's, or is not on {data.device}")


def speed(batches: Iterable[Any], step: Callable[[Any], object], whole_epochs: bool, seconds: float) -> float:
    """Cells a second over at least this long, once the device has finished all that was queued."""
    cells, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        for batch in batches:
            step(batch)
            cells += batch["row"].shape[0]
            if not whole_epochs and time.perf_counter() - start >= seconds:
                break
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return cells / (time.perf_counter() - start)


def training_step(width: int, device: torch.device) -> Callable[[Mapping[str, Any]], None]:
    layers = torch.nn.Linear(width, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(batch: Mapping[str, Any]) -> None:
        optimizer.zero_grad()
        model(batch["X"]).square().mean().backward()
        optimizer.step()

    return step


def measure(way: Way, data: GpuData, size: int, repeats: int, seconds: float) -> Row:
    """Each figure is the median of the repeats, which follow each other with no pause and a warm-up."""
    with closing(way.build(data, size)) as feed:
        check(way, feed.batches, data)
        whole = feed.cycle is None
        speeds = [speed(feed.batches, lambda batch: None, whole, seconds) for _ in range(repeats + 1)]
        row = Row(way.label, speed=statistics.median(speeds[1:]))
        if way.trains:
            step, shares = training_step(data.matrix.shape[1], data.device), []
            reused = [
                {"X": torch.rand(size, data.matrix.shape[1], device=data.device), "row": np.empty(size)}
            ] * 20
            for _ in range(repeats + 1):
                limit = speed(reused, step, True, seconds)
                shares.append(speed(feed.batches, step, whole, seconds) / limit)
            row = replace(row, training_share=statistics.median(shares[1:]))
    return row


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries the code, and says nothing about a GPU")
    parser.add_argument("--cells", type=int, default=150_000)
    parser.add_argument(
        "--batch-size", type=int, action="append", help="can be repeated (default: 256 and 4096)"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5, help="the least length of a repeat")
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="a regular expression to find in labels"
    )
    parser.add_argument("--output", type=Path, help=f"a file for the results (default: {GPU_RESULTS.name})")
    options = parser.parse_args(arguments)
    device, sizes = torch.device(options.device), options.batch_size or SIZES
    on_gpu = device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} finds no CUDA GPU. To try the code without one, pass --device cpu."
        )

    if on_gpu and device.index is not None:
        torch.cuda.set_device(device)  # The peers, and each wait for the GPU, use the current one.
    keep_freed_memory()
    rows: dict[int, list[Row]] = {size: [] for size in sizes}
    with tempfile.TemporaryDirectory() as folder:
        data = GpuData(Path(folder), options.cells, device)
        for way in (way for way in WAYS if re.search(options.only, way.label)):
            if missing := [name for name in way.needs if find_spec(name) is None]:
                print(f"Left out {way.label}, which needs {' and '.join(missing)}.", file=sys.stderr)
                continue
            for size in sizes:
                rows[size].append(measure(way, data, size, options.repeats, options.seconds))
                print(f"{way.label}, {size}: {rounded(rows[size][-1].speed)}", file=sys.stderr, flush=True)

    card = torch.cuda.get_device_name(device) if on_gpu else "no GPU"
    machine, today = f"{card}, with {describe_machine()}", datetime.date.today().isoformat()
    method = _METHOD.format(
        cells=options.cells, values=data.matrix.nnz / options.cells, repeats=options.repeats
    )
    tables = {
        str(size): Table(f"On a GPU, in batches of {size:,}", method, machine, today, found)
        for size, found in rows.items()
    }
    print(machine, *(f"{table.title}\n{of_rows(table.rows)}" for table in tables.values()), sep="\n\n")
    # The manual shows only whole runs on a GPU.
    if options.output or (on_gpu and not options.only and not options.batch_size):
        save(tables, options.output or GPU_RESULTS)


if __name__ == "__main__":
    main()
