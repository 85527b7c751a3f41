"""Tables that are read in several slices."""

import hashlib
import json
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from anndata import AnnData

import cellpipes

# Just over one slice.
N = 70_000
NAMES = [f"cé{i}" for i in range(N)]


def add_anndata(group, names):
    group["X"] = np.arange(len(names), dtype=np.float32)[:, None]
    for table, index in (("obs", names), ("var", ["g"])):
        group.create_dataset(f"{table}/_index", data=index, dtype=h5py.string_dtype())


def write(path, **modalities):
    with h5py.File(path, "w") as file:
        for key, names in modalities.items():
            add_anndata(file if key == "plain" else file.create_group(f"mod/{key}"), names)
    return path


def in_zarr(folder):
    root = zarr.open_group(folder / "a.zarr", mode="w", zarr_format=2)
    root["X"] = np.ones((N, 1), np.float32)
    for table, names in (("obs", NAMES), ("var", ["g"])):
        root.create_array(f"{table}/_index", shape=(len(names),), dtype=str, chunks=(33_000,))[:] = names
    return folder / "a.zarr"


def in_mtx(folder):
    (folder / "matrix.mtx").write_text(f"%%MatrixMarket matrix coordinate integer general\n1 {N} 1\n1 1 1\n")
    (folder / "barcodes.tsv").write_text("\n".join(NAMES), encoding="utf-8")
    (folder / "features.tsv").write_text("g\n")
    return folder


SOURCES = {
    "h5ad": lambda folder: write(folder / "a.h5ad", plain=NAMES),
    "zarr": in_zarr,
    "mtx": in_mtx,
    "memory": lambda folder: AnnData(np.ones((N, 1)), obs=pd.DataFrame(index=NAMES)),
    "paired": lambda folder: write(folder / "a.h5mu", a=NAMES, b=NAMES),
    "mosaic": lambda folder: write(folder / "a.h5mu", a=NAMES[:-5], b=NAMES[5:]),
}


def state_of(cells):
    return json.dumps(cells.batch(8).loader().state_dict())


@pytest.mark.parametrize("source", SOURCES)
def test_a_checkpoint_has_the_digest_of_all_barcodes(tmp_path, source):
    digest = hashlib.sha256("".join(f"{name}\0" for name in NAMES).encode()).hexdigest()[:16]
    assert f"{N} cells, {digest}" in state_of(cellpipes.open(SOURCES[source](tmp_path)))


def test_modalities_that_differ_only_at_the_end_are_paired_by_barcode(tmp_path):
    swapped = [*NAMES[:-2], NAMES[-1], NAMES[-2]]
    cells = cellpipes.open(write(tmp_path / "a.h5mu", a=NAMES, b=swapped))
    (batch,) = cells.batch(N)
    assert batch["a"][-3:, 0].tolist() == [N - 3, N - 2, N - 1]
    assert batch["b"][-3:, 0].tolist() == [N - 3, N - 1, N - 2]


def test_pairing_and_a_checkpoint_never_hold_all_barcodes(tmp_path):
    def peak(n_cells):
        names = np.arange(n_cells).astype("S18")
        with h5py.File(tmp_path / f"{n_cells}.h5mu", "w") as file:
            for key in "ab":
                file[f"mod/{key}/X"] = np.ones((n_cells, 1), np.uint8)
                file[f"mod/{key}/obs/_index"], file[f"mod/{key}/var/_index"] = names, names[:1]
        tracemalloc.start()
        try:
            state_of(cellpipes.open(tmp_path / f"{n_cells}.h5mu"))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # One Python string alone takes over 50 bytes.
    assert peak(4 * N) - peak(2 * N) < 20 * 2 * N
