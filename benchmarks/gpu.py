"""Batches onto a GPU, alone and in a training loop: `python -m benchmarks.gpu`."""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import recipes
from benchmarks.gpu_ways import WAYS, GpuData, Way
from benchmarks.processes import keep_freed_memory
from benchmarks.tables import markdown, rounded

SIZES = (256, 4096)
# For each way and batch size: its speed in cells a second, and the training loop's share of its own limit.
Figures = dict[str, dict[str, dict[str, float]]]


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


def measure(way: Way, data: GpuData, size: int, repeats: int, seconds: float) -> dict[str, float]:
    """Each figure is the median of the repeats, which follow each other with no pause and a warm-up."""
    with closing(way.build(data, size)) as feed:
        check(way, feed.batches, data)
        whole = feed.cycle is None
        speeds = [speed(feed.batches, lambda batch: None, whole, seconds) for _ in range(repeats + 1)]
        figures = {"speed": statistics.median(speeds[1:])}
        if way.trains:
            step, shares = training_step(data.matrix.shape[1], data.device), []
            reused = [
                {"X": torch.rand(size, data.matrix.shape[1], device=data.device), "row": np.empty(size)}
            ] * 20
            for _ in range(repeats + 1):
                limit = speed(reused, step, True, seconds)
                shares.append(speed(feed.batches, step, whole, seconds) / limit)
            figures["share"] = statistics.median(shares[1:])
    return figures


def tables(figures: Figures, sizes: Iterable[int], with_targets: bool) -> str:
    def cells(way: Way, size: int, figure: str) -> list[str]:
        value, target = figures[way.label][str(size)][figure], way.targets.get((figure, size))
        form = rounded if figure == "speed" else "{:.0%}".format
        if target is None or not with_targets:
            return [form(value), ""]
        return [form(value), form(target) + ("" if value >= target else " **missed**")]

    header = [text for size in sizes for text in (f"Batches of {size:,}", "Target")]
    titles = {"speed": "Cells/s", "share": "A small MLP's speed, as a share of that on one reused batch"}
    return "\n\n".join(
        markdown(
            [title, *header],
            [
                [way.label, *(text for size in sizes for text in cells(way, size, figure))]
                for way in WAYS
                if way.label in figures and (figure == "speed" or way.trains)
            ],
        )
        for figure, title in titles.items()
    )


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
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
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
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as folder:
        data = GpuData(Path(folder), options.cells, device)
        for way in (way for way in WAYS if re.search(options.only, way.label)):
            try:
                figures[way.label] = {
                    str(n): measure(way, data, n, options.repeats, options.seconds) for n in sizes
                }
            except ImportError as error:  # annbatch raises this one where CuPy is missing.
                print(f"Left out {way.label}: {error}.", file=sys.stderr)
                continue
            print(way.label, figures[way.label], file=sys.stderr, flush=True)
            if options.output:
                options.output.write_text(json.dumps(figures, indent=1))
    name = torch.cuda.get_device_name(device) if on_gpu else device
    print(f"{name}, torch {torch.__version__}, {data.matrix.nnz / options.cells:,.0f} non-zeros a cell\n")
    print(tables(figures, sizes, on_gpu))


if __name__ == "__main__":
    main()
