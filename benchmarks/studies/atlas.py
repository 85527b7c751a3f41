"""The memory that each cell of an atlas costs, with long barcodes and ten obs columns."""

import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch.distributed as dist

import cellpipes
from benchmarks.atlas import COLUMNS, write_atlas
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, in_fresh_process, proc_sizes
from benchmarks.scale import Scale

Use = Callable[[Path], None]

# Enough cells to load every kernel that the atlas needs.
_FEW_CELLS = 40_000
_RANKS = 2


def memory(data: Datasets, scale: Scale) -> dict[str, float]:
    """For each use: the seconds, the resident bytes before it, and its peak above those for each cell."""
    small, large = (data.folder / f"atlas-{n_cells}" for n_cells in (_FEW_CELLS, scale.atlas_cells))
    in_fresh_process(lambda: (write_atlas(small, _FEW_CELLS), write_atlas(large, scale.atlas_cells)))
    uses: dict[str, Use] = {
        "uniform": _start_training,
        "blocks": partial(_start_training, block=32, window=16_384),
        "pairing": partial(_start_training, file="both.h5mu", obs=[]),
        "split": _split,
    }
    # Compiling has a peak of its own.
    in_fresh_process(lambda: [use(small) for use in uses.values()])
    found = {name: in_fresh_process(partial(_measure, use, small, large)) for name, use in uses.items()}
    found["ranks"] = _on_ranks(partial(_measure, _start_training, small, large))
    figures = {}
    for name, (peak, before, seconds) in found.items():
        figures |= {f"{name}_bytes": peak / scale.atlas_cells, f"{name}_before": before}
        figures[f"{name}_seconds"] = seconds
    return figures


def _start_training(folder: Path, file: str = "rna.h5ad", obs: list[str] = COLUMNS, **shuffle: int) -> None:
    """Open, take the first batch and a checkpoint, and read the obs of ten cells from all over the file."""
    cells = cellpipes.open(folder / file, obs=obs)
    with cells.shuffle(seed=0, **shuffle).batch(256).loader() as loader:
        next(iter(loader))
        loader.state_dict()
        shape = cells.subset([len(cells) * tenth // 10 for tenth in range(10)]).obs.shape
    if shape[0] != 10 or shape[1] < len(COLUMNS):
        raise ValueError(f"The subset's obs has the shape {shape}.")


def _split(folder: Path) -> None:
    cellpipes.open(folder / "rna.h5ad").split(0.9, by=["sample", "plate"], stratify=["drug", "cell_line"])


def _measure(use: Use, small: Path, large: Path) -> tuple[int, int, float]:
    use(small)  # Loads the libraries and kernels, whose memory does not grow with the cells.
    before, start = proc_sizes("self/status")["VmRSS"], time.perf_counter()
    use(large)
    return proc_sizes("self/status")["VmHWM"] - before, before, time.perf_counter() - start


def _on_ranks(measure: Callable[[], tuple[int, int, float]]) -> tuple[int, int, float]:
    """Return the figures of the rank with the highest peak."""

    def on_rank(rank: int) -> tuple[int, int, float]:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=_RANKS, rank=rank)
        try:
            return measure()
        finally:
            dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ranks = [stack.enter_context(Remote(lambda: on_rank)) for _ in range(_RANKS)]
        with ThreadPoolExecutor(_RANKS) as threads:
            return max(threads.map(lambda rank: ranks[rank].call("__call__", rank), range(_RANKS)))
