"""Write the simulated datasets, each in its writer's default layout."""

import json
import shutil
import time
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import anndata
import h5py
import hdf5plugin
import numpy as np
from anndata import AnnData
from mudata import MuData
from scipy.sparse import csr_matrix

from benchmarks.scale import Scale
from benchmarks.specimens import specimens
from benchmarks.truth import Truth
from cellpipes import simulate

CONVERTED = {"rna.annbatch.zarr": "rna.h5ad", "narrow.annbatch.zarr": "narrow.h5ad"}
CONVERTED |= {"tenfold.annbatch.zarr": "tenfold.h5ad", "collection.annbatch.zarr": "collection"}
CONVERTED |= {"rna.cellstream.shad": "rna.h5ad"}


def generate(folder: Path, scale: Scale) -> None:
    """Write what cellpipes reads, unless the folder holds it already."""
    shape = {key: value for key, value in asdict(scale).items() if key not in _NOT_OF_THE_DATA}
    stamp = folder / "shape.json"
    if stamp.exists() and json.loads(stamp.read_text()) == shape:
        return
    print(f"Simulating the {scale.name} datasets", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)
    (folder / "conversion.json").unlink(missing_ok=True)
    _write_multiome_and_its_parts(folder, scale)

    narrow = _simulate(scale.cells, scale.narrow_genes, scale.narrow_genes // 10)["rna"]
    _write_h5ad(folder, "narrow", narrow)
    tenfold = _simulate(10 * scale.cells, scale.genes, scale.genes_per_cell)["rna"]
    _write_h5ad(folder, "tenfold", tenfold)
    tenfold.write_h5ad(folder / "tenfold.gzip.h5ad", compression="gzip")
    del tenfold

    objects = specimens(scale.objects)
    parts = [Truth.of({"X": csr_matrix(o.values[None])}, np.array([o.cell_type])) for o in objects]
    checksums = {"X": np.concatenate([part.checksums["X"] for part in parts])}
    labels = np.concatenate([part.labels for part in parts])
    Truth(labels, parts[0].widths, checksums).save(folder / "objects.truth.npz")
    stamp.write_text(json.dumps(shape))


def convert(folder: Path) -> dict[str, float]:
    """Write the peers' stores where they are missing, and return the seconds that each took."""
    record = folder / "conversion.json"
    seconds: dict[str, float] = json.loads(record.read_text()) if record.exists() else {}
    for store, source in CONVERTED.items():
        if store in seconds and (folder / store).exists():
            continue
        peer = store.split(".")[1]
        print(f"Converting {source} for {peer}", flush=True)
        converter = import_module(f"benchmarks.contenders.{peer}")
        shutil.rmtree(folder / store, ignore_errors=True)
        sources = sorted((folder / source).iterdir()) if (folder / source).is_dir() else [folder / source]
        start = time.perf_counter()
        converter.convert(sources, folder / store)
        seconds[store] = time.perf_counter() - start
        record.write_text(json.dumps(seconds))
    return seconds


_NOT_OF_THE_DATA = {"atlas_cells", "epochs", "sample_seconds", "max_repeats"}


def _simulate(cells: int, genes: int, per_cell: int, peaks: int = 2, peaks_per_cell: int = 1) -> MuData:
    data = simulate.multiome(
        cells,
        n_genes=genes,
        genes_per_cell=per_cell,
        n_peaks=peaks,
        peaks_per_cell=peaks_per_cell,
        n_types=10,
    )
    # Every loader delivers this column, which identifies a cell even in a store that was shuffled.
    for obs in (data.obs, data["rna"].obs, data["atac"].obs):
        obs["row"] = np.arange(cells)
    return data


def _write_multiome_and_its_parts(folder: Path, scale: Scale) -> None:
    data = _simulate(scale.cells, scale.genes, scale.genes_per_cell, scale.peaks, scale.peaks_per_cell)
    rna = data["rna"]
    Truth.of({"rna": rna.X, "atac": data["atac"].X}, _labels(rna)).save(folder / "multiome.truth.npz")
    data.write(folder / "multiome.h5mu")

    _write_h5ad(folder, "rna", rna)
    rna.write_h5ad(folder / "rna.gzip.h5ad", compression="gzip")
    _write_with_filter(folder / "rna.blosc.h5ad", rna, hdf5plugin.Blosc())
    _write_with_filter(folder / "rna.zstd.h5ad", rna, hdf5plugin.Zstd())
    rna.write_zarr(folder / "rna.zarr")
    _write_h5ad(folder, "tenth", _every(10, rna))

    half = _every(2, rna)
    Truth.of({"X": half.X}, _labels(half)).save(folder / "collection.truth.npz")
    shutil.rmtree(folder / "collection", ignore_errors=True)
    (folder / "collection").mkdir()
    with anndata.settings.override(remove_unused_categories=False):
        for i, rows in enumerate(np.array_split(np.arange(half.n_obs), scale.collection_files)):
            half[rows].copy().write_h5ad(folder / "collection" / f"{i:03}.h5ad")


def _every(step: int, rna: AnnData) -> AnnData:
    part = rna[::step].copy()
    part.obs["row"] = np.arange(part.n_obs)
    return part


def _labels(rna: AnnData) -> Any:
    return rna.obs["cell_type"].cat.codes.to_numpy(np.int64)


def _write_h5ad(folder: Path, name: str, rna: AnnData) -> None:
    Truth.of({"X": rna.X}, _labels(rna)).save(folder / f"{name}.truth.npz")
    rna.write_h5ad(folder / f"{name}.h5ad")


def _write_with_filter(path: Path, rna: AnnData, compression: Any) -> None:
    # Only the matrix is compressed: the Blosc filter cannot take variable-length strings.
    AnnData(obs=rna.obs, var=rna.var).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        anndata.io.write_elem(file, "X", rna.X, dataset_kwargs=dict(compression))
