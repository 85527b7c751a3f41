"""Dense batches on a GPU, from RNA counts in memory: `python -m benchmarks.gpu`."""

import argparse
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_matrix

import cellpipes
from benchmarks.scale import FULL
from cellpipes import simulate

BASELINE = "scipy: densify, pin, copy"
SPARSE_COPY = ".pin().to(device).densify()"
DENSE_COPY = ".densify().pin().to(device)"
TARGET = 10


class _Scipy:
    def __init__(self, matrix: csr_matrix, batch_size: int, device: torch.device) -> None:
        self.matrix, self.batch_size, self.device = matrix, batch_size, device
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        order = self.rng.permutation(self.matrix.shape[0])
        for start in range(0, len(order), self.batch_size):
            rows = order[start : start + self.batch_size]
            dense = torch.from_numpy(self.matrix[rows].toarray())
            if self.device.type == "cuda":
                dense = dense.pin_memory()
            yield {"X": dense.to(self.device, non_blocking=True), "index": torch.from_numpy(rows)}


def measure(device: torch.device, n_cells: int, batch_size: int, repeats: int) -> dict[str, list[float]]:
    """Cells a second of each way, in whole epochs taken in turn, after one that is checked against scipy."""
    shape = {"n_genes": FULL.genes, "genes_per_cell": FULL.genes_per_cell, "n_peaks": 1, "n_types": 10}
    rna = simulate.multiome(n_cells, **shape)["rna"]
    pipe = cellpipes.open(rna).shuffle(seed=0).batch(batch_size)
    with ExitStack() as stack:
        ways = {
            BASELINE: _Scipy(rna.X, batch_size, device),
            DENSE_COPY: stack.enter_context(pipe.densify().pin().to(device).loader()),
            SPARSE_COPY: stack.enter_context(pipe.pin().to(device).densify().loader()),
        }
        for name, batches in ways.items():
            for batch in batches:
                expected = rna.X[batch["index"].cpu().numpy()].toarray()
                if batch["X"].device.type != device.type or not np.array_equal(batch["X"].cpu(), expected):
                    raise RuntimeError(f"{name} gave a batch that is not scipy's, or is not on {device}")
        speeds: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(repeats):
            for name, batches in ways.items():
                speeds[name].append(_speed(batches, device))
    return speeds


def _speed(batches: Iterable[Any], device: torch.device) -> float:
    start = time.perf_counter()
    cells = sum(len(batch["X"]) for batch in batches)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return cells / (time.perf_counter() - start)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries the code, and says nothing about a GPU")
    parser.add_argument("--cells", type=int, default=FULL.cells)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=FULL.max_repeats)
    options = parser.parse_args(arguments)
    device = torch.device(options.device)
    on_gpu = device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} finds no CUDA GPU. To try the code without one, pass --device cpu."
        )

    print(f"{torch.cuda.get_device_name(device) if on_gpu else device}, torch {torch.__version__}\n")
    speeds = measure(device, options.cells, options.batch_size, options.repeats)
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    print("| Way | Cells/s | Range | Against scipy |\n| --- | --- | --- | --- |")
    for name, values in speeds.items():
        spread = f"{min(values):,.0f} to {max(values):,.0f}"
        print(f"| `{name}` | {medians[name]:,.0f} | {spread} | {medians[name] / medians[BASELINE]:.1f} |")
    if on_gpu:
        verdict = "met" if medians[SPARSE_COPY] >= TARGET * medians[BASELINE] else "missed"
        print(f"\nThe target for `{SPARSE_COPY}`, {TARGET} times scipy, is {verdict}.")


if __name__ == "__main__":
    main()
