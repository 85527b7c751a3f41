"""Libraries are imported when a source needs them. One fresh process forks for each case."""

import pickle
import subprocess
import sys

import anndata as ad
import cloudpickle
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import scipy.sparse as sp

import cellpipes

VALUES = np.arange(2400, dtype=np.float32).reshape(200, 12) % 5

SCRIPT = """
import os, pickle, sys, traceback
import cellpipes, numpy as np

def loaded():
    names = "anndata dask h5py hdf5plugin mudata numcodecs pandas scipy.sparse zarr"
    return [name for name in names.split() if name in sys.modules]

def check(cells):
    (batch,) = cells.batch(200).densify()
    assert np.array_equal(batch["X"], np.arange(2400).reshape(200, 12) % 5)
    assert cells.obs["n"].tolist() == [7] * 200

def in_fork(name, make):
    assert "hdf5plugin" not in sys.modules
    if not (pid := os.fork()):
        try:
            check(make())
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0, name

assert loaded() == [], loaded()
check(cellpipes.open("gzip.h5ad"))
# numba imports scipy.linalg to run a kernel, and in scipy 1.13 that imports scipy.sparse.
assert set(loaded()) - {"scipy.sparse"} == {"h5py", "pandas"}, loaded()
for name in ("blosc", "bzip2", "column", "virtual"):
    in_fork(name, lambda: cellpipes.open(f"{name}.h5ad"))
in_fork("as a spawned worker gets it", lambda: pickle.load(open("bzip2.pickle", "rb")))

import anndata
in_fork("backed", lambda: cellpipes.open(anndata.read_h5ad("bzip2.h5ad", backed="r")))
in_fork("dask", lambda: pickle.load(open("dask.pickle", "rb")))
"""


def write(path, member, values=VALUES, **options):
    obs = pd.DataFrame({"n": 7}, index=[f"c{i}" for i in range(200)])
    ad.AnnData(values, obs=obs).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        stored, attributes = file[member][()], dict(file[member].attrs)
        del file[member]
        dataset = file.create_dataset(member, data=stored, chunks=stored.shape, **options)
        dataset.attrs.update(attributes)
        assert dataset.id.get_storage_size() < stored.nbytes  # Else HDF5 has skipped the filter.
    return path


def test_libraries_and_filters_are_imported_when_needed(tmp_path):
    write(tmp_path / "gzip.h5ad", "X/data", sp.csr_matrix(VALUES), compression="gzip")
    write(tmp_path / "blosc.h5ad", "X/data", sp.csr_matrix(VALUES), **hdf5plugin.Blosc())
    write(tmp_path / "column.h5ad", "obs/n", **hdf5plugin.Zstd())
    with h5py.File(write(tmp_path / "virtual.h5ad", "X", **hdf5plugin.Zstd()), "r+") as file:
        file.move("X", "stored")
        layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
        layout[:] = h5py.VirtualSource(file["stored"])
        file.create_virtual_dataset("X", layout)
    path = write(tmp_path / "bzip2.h5ad", "X", **hdf5plugin.BZip2())
    (tmp_path / "bzip2.pickle").write_bytes(pickle.dumps(cellpipes.open(path)))
    with h5py.File(path) as file:
        lazy = ad.AnnData(ad.experimental.read_elem_lazy(file["X"]), obs=ad.io.read_elem(file["obs"]))
        (tmp_path / "dask.pickle").write_bytes(cloudpickle.dumps(cellpipes.open(lazy)))
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
