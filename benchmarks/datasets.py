"""Write the simulated datasets, hold some in memory, and control the page cache."""

import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import anndata
import mudata
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from benchmarks.processes import in_fresh_process
from benchmarks.scale import Scale
from benchmarks.truth import Truth
from benchmarks.work import Work
from cellpipes import simulate

ROOT = Path(__file__).parents[1]
# The release that the targets for compiling and for the GPU path's Python are set against.
_EARLIER = "a9abab3"


@dataclass
class Specimen:
    """A Python object of 400 KB, which is costly to send between processes."""

    row: int
    cell_type: int
    values: NDArray[np.float32]


class Datasets:
    """A folder of datasets, each in its writer's default layout.

    Names that agree up to the first dot hold the same cells. The word after that dot may name the
    compression, as in `rna.gzip.h5ad`, or the peer whose store it is, as in `rna.annbatch.zarr`.
    """

    def __init__(self, folder: Path, scale: Scale, caches: Path | None = None) -> None:
        self.folder, self.scale, self._caches = folder, scale, caches or folder
        self._held: dict[str, Any] = {}

    def once(self, name: str, write: Callable[[Path], None]) -> Path:
        """Return a path in the folder, after `write` has filled it now or in an earlier run."""
        path, done = self.folder / name, self.folder / f"{name}.done"
        if not done.exists():
            print(f"Writing {path}", flush=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(path, ignore_errors=True)
            in_fresh_process(lambda: write(path))  # This process must stay free of threads, since it forks.
            done.touch()
        return path

    def path(self, name: str) -> Path:
        """Return a dataset's path. It is simulated or converted if it is missing."""
        return self.once(name, self._write)

    def earlier_source(self) -> Path:
        """Return the folder from which to import an earlier release. It needs git."""

        def extract(folder: Path) -> None:
            archive = folder.with_suffix(".zip")
            subprocess.run(["git", "-C", ROOT, "archive", "-o", archive, _EARLIER, "pipes"], check=True)
            shutil.unpack_archive(archive, folder)

        return self.once(_EARLIER, extract) / "pipes"

    def truth(self, name: str) -> Truth:
        cells = name.partition(".")[0]
        counts = "multiome.h5mu" if cells == "multiome" else f"{cells}.h5ad"
        return Truth.load(self.folder / f"{cells}.truth.npz", self.folder / counts)

    def cache_folder(self, work: Work) -> Path:
        return self._caches / f"{work.dataset}.cache"

    def in_memory(self, name: str) -> Any:
        if name not in self._held:
            path = self.path(name)
            read = {".h5mu": mudata.read_h5mu, ".h5ad": anndata.read_h5ad}.get(path.suffix)
            self._held[name] = read(path) if read else self._specimens()
        return self._held[name]

    def prepare(self, work: Work) -> None:
        """Load the data, or bring its files into the page cache. Processes forked later inherit both."""
        if work.in_memory:
            self.in_memory(work.dataset)
            return
        buffer = bytearray(1 << 22)
        for path in self._files(work):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def evict(self, work: Work) -> None:
        for path in self._files(work):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # Dirty pages are not dropped.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _files(self, work: Work) -> list[Path]:
        roots = [self.path(work.dataset), *([self.cache_folder(work)] if work.cache == "folder" else [])]
        return [path for root in roots for path in (root, *root.rglob("*")) if path.is_file()]

    def _write(self, path: Path) -> None:
        scale = self.scale
        match path.name.split("."):
            case ["multiome", "h5mu"]:
                data = _simulate(
                    scale.cells, scale.genes, scale.genes_per_cell, scale.peaks, scale.peaks_per_cell
                )
                _save_truth(path, {key: part.X for key, part in data.mod.items()}, data["rna"])
                data.write(path)
            case ["rna", "h5ad"]:
                _write_h5ad(path, mudata.read_h5mu(self.path("multiome.h5mu"))["rna"])
            case ["atac", "h5ad"]:
                mudata.read_h5mu(self.path("multiome.h5mu"))["atac"].write_h5ad(path)
            case ["narrow", "h5ad"]:
                _write_h5ad(path, _simulate(scale.cells, scale.narrow_genes, scale.narrow_genes // 10)["rna"])
            case [("fivefold" | "tenfold") as name, "h5ad"]:
                n_cells = (5 if name == "fivefold" else 10) * scale.cells
                _write_h5ad(path, _simulate(n_cells, scale.genes, scale.genes_per_cell)["rna"])
            case ["objects"]:  # They are quick to make again, so only their truth is kept.
                objects = self._specimens()
                labels = np.array([each.cell_type for each in objects])
                rows = (csr_matrix(each.values[None]) for each in objects)
                checksums = np.concatenate([Truth.of({"X": row}, labels).checksums["X"] for row in rows])
                Truth(labels, {"X": len(objects[0].values)}, {"X": checksums}).save(_truth_file(path))
            case [cells, "gzip", "h5ad"]:
                anndata.read_h5ad(self.path(f"{cells}.h5ad")).write_h5ad(path, compression="gzip")
            case ["multiome", peer, "stores"]:  # For a peer that has one store for each modality.
                path.mkdir()
                for key in ("rna", "atac"):
                    import_module(f"benchmarks.contenders.{peer}").convert(
                        [self.path(f"{key}.h5ad")], path / key
                    )
            case [cells, peer, _]:
                import_module(f"benchmarks.contenders.{peer}").convert([self.path(f"{cells}.h5ad")], path)
            case _:
                raise ValueError(f"There is no dataset called {path.name}.")

    def _specimens(self) -> list[Specimen]:
        rng, n = np.random.default_rng(0), self.scale.objects
        return [Specimen(row, row * 10 // n, rng.random(100_000, np.float32)) for row in range(n)]


def _simulate(cells: int, genes: int, per_cell: int, peaks: int = 2, peaks_each: int = 1) -> mudata.MuData:
    data = simulate.multiome(
        cells, n_genes=genes, genes_per_cell=per_cell, n_peaks=peaks, peaks_per_cell=peaks_each, n_types=10
    )
    # Every loader delivers this column, which identifies a cell even in a store that was shuffled.
    for obs in (data.obs, data["rna"].obs, data["atac"].obs):
        obs["row"] = np.arange(cells)
    return data


def _write_h5ad(path: Path, rna: anndata.AnnData) -> None:
    _save_truth(path, {"X": rna.X}, rna)
    rna.write_h5ad(path)


def _save_truth(path: Path, matrices: dict[str, csr_matrix], rna: anndata.AnnData) -> None:
    Truth.of(matrices, rna.obs["cell_type"].cat.codes.to_numpy(np.int64)).save(_truth_file(path))


def _truth_file(path: Path) -> Path:
    return path.with_suffix(".truth.npz")
