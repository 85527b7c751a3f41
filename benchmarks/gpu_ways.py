"""The data of the GPU benchmark, and the ways of getting it onto the device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
import torch

import cellpipes
from benchmarks import recipes
from benchmarks.scale import FULL
from benchmarks.work import Feed, Output
from cellpipes import simulate

_SIMULATED_CELLS = 15_000
_GENES_PER_CELL = 2_330


class GpuData:
    """RNA counts in memory and in an h5ad. Past 15,000 the simulated cells repeat, which saves minutes."""

    def __init__(self, folder: Path, n_cells: int, device: torch.device) -> None:
        self.folder, self.device, self.path = folder, device, folder / "rna.h5ad"
        shape = {"n_genes": FULL.genes, "genes_per_cell": _GENES_PER_CELL, "n_peaks": 1, "n_types": 10}
        rna = simulate.multiome(min(n_cells, _SIMULATED_CELLS), **shape)["rna"]
        rows = np.arange(n_cells) * rna.n_obs // n_cells
        self.matrix = rna.X[rows]
        obs = {"cell_type": rna.obs["cell_type"].array[rows], "row": np.arange(n_cells)}
        anndata.AnnData(self.matrix, pd.DataFrame(obs, np.arange(n_cells).astype(str))).write_h5ad(self.path)

    @cached_property
    def h5ad(self) -> cellpipes.Cells:
        return cellpipes.open(self.path, obs=["cell_type", "row"])

    @cached_property
    def in_folder(self) -> cellpipes.Cells:
        return self.h5ad.cache(self.folder / "cache")

    @cached_property
    def in_memory(self) -> cellpipes.Cells:
        return self.h5ad.cache()

    @cached_property
    def on_device(self) -> cellpipes.Cells:
        return self.h5ad.cache(device=self.device)

    @cached_property
    def annbatch_store(self) -> Path:
        import_module("benchmarks.contenders.annbatch").convert(
            [self.path], self.folder / "rna.annbatch.zarr"
        )
        return self.folder / "rna.annbatch.zarr"


@dataclass(frozen=True)
class Way:
    label: str
    build: Callable[[GpuData, int], Feed]
    output: Output = "dense"
    trains: bool = False
    # The packages without which it is left out.
    needs: tuple[str, ...] = ()


class _Repeatable:
    def __init__(self, epoch: Callable[[], Iterator[Any]]) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        return self._epoch()


def _scipy(data: GpuData, size: int) -> Feed:
    rng = np.random.default_rng(0)

    def epoch() -> Iterator[dict[str, torch.Tensor]]:
        order = rng.permutation(data.matrix.shape[0])
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            dense = torch.from_numpy(data.matrix[rows].toarray())
            dense = dense.pin_memory() if data.device.type == "cuda" else dense
            yield {"X": dense.to(data.device, non_blocking=True), "row": torch.from_numpy(rows)}

    return Feed(_Repeatable(epoch), size)


def _annbatch(data: GpuData, size: int, *, preload: int) -> Feed:
    peer = import_module("benchmarks.contenders.annbatch")
    loader = peer.on_device(data.annbatch_store, size, max(preload, size), data.device)

    def epoch() -> Iterator[dict[str, torch.Tensor]]:
        for batch in loader:
            yield {"X": batch["X"].to_dense(), "row": torch.from_numpy(np.array(batch["obs"]["row"]))}

    return Feed(_Repeatable(epoch))


def _ours(label: str, source: str, output: Output) -> Way:
    def build(data: GpuData, size: int) -> Feed:
        pipe = getattr(data, source).shuffle(seed=0).batch(size).pin().to(data.device)
        loader = recipes.with_stages(pipe, output).loader()
        return Feed(loader, close=loader.shutdown)

    return Way(f"{label} → {output}", build, output, trains=output == "dense")


WAYS = [
    Way("scipy: densify, pin, copy", _scipy),
    *(
        Way(
            f"annbatch, converted, {preload:,} cells preloaded to the GPU",
            partial(_annbatch, preload=preload),
            trains=True,
            needs=("annbatch", "cupy", "zarrs"),
        )
        for preload in (4096, 32_768)
    ),
    _ours("cellpipes, h5ad", "h5ad", "dense"),
    _ours("cellpipes, h5ad", "h5ad", "prepared"),
    _ours("cellpipes, h5ad", "h5ad", "tokens"),
    _ours("`.cache(folder)`", "in_folder", "dense"),
    _ours("`.cache()`", "in_memory", "dense"),
    _ours("`.cache()`", "in_memory", "prepared"),
    _ours('`.cache(device="cuda")`', "on_device", "dense"),
    _ours('`.cache(device="cuda")`', "on_device", "prepared"),
]
