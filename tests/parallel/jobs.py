"""The calls that a `parallel` block divides, and functions for other processes to run."""

import functools
import hashlib
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch

import cellpipes
from cellpipes._statistics.variable import variable_features
from tests.cache.samples import counts, dense

N_CELLS = 3000
# With this, a cache of them has about 20 parts.
CACHE_PART_BYTES = 200_000


def write_files(folder):
    """Write about 4 MB of counts, which make 16 parts of a pass."""
    data = counts(N_CELLS)
    data.write_h5ad(folder / "plain.h5ad")
    data[:1700].copy().write_h5ad(folder / "first.h5ad", compression="gzip")
    data[1700:, 50:].copy().write_h5ad(folder / "second.h5ad")
    data.X.data += 1
    data.write_h5ad(folder / "same barcodes.h5ad")


def with_noise(batch):
    return {**batch, "X": batch["X"] + torch.rand(batch["X"].shape)}


def bits(result):
    if isinstance(result, pd.DataFrame):
        return [bits(result[column].to_numpy()) for column in result] + list(map(str, result.index[:3]))
    return hashlib.sha256(np.ascontiguousarray(result).tobytes()).hexdigest()


def results(folder):
    """Return digests of every kind of pass."""
    cells = cellpipes.open(folder / "plain.h5ad")
    joined = cellpipes.open([folder / "first.h5ad", folder / "second.h5ad"], join="outer")
    mixed = cells.subset(np.random.default_rng(0).permutation(N_CELLS)[:2500])
    found = {
        "qc": mixed.qc("X", ones="g1"),
        "median": cells.batch().normalize("X").log1p("X").statistics("X"),
        "groups": joined.batch().normalize("X", 1e4).statistics("X", by="donor"),
        "map": mixed.shuffle(seed=1).batch(200).densify().map(with_noise).statistics("X"),
        "pca": joined.batch().log1p("X").select("X", range(0, 100, 3)).pca("X", 3).loadings,
        "one cell": cells.subset([7]).qc("X"),
        "no cell": cells.subset([]).qc("X"),
        # With the scores, which the public method leaves out.
        "seurat_v3": variable_features(cells._selection, "X", 50, "seurat_v3", "donor"),
        "seurat": variable_features(joined._selection, "X", 50, "seurat", None),
    }
    return {name: bits(each) for name, each in found.items()}


def iterated_pca(folder):
    with mock.patch("cellpipes._statistics.pca._MOST_FOR_ONE_PASS", 0):
        pipe = cellpipes.open(folder / "plain.h5ad").batch().select("X", range(300))
        return bits(pipe.pca("X", 2, center=False).loadings)


def assert_caches(path, folder):
    found = dense(cellpipes.open(path).cache(folder))
    np.testing.assert_array_equal(found, counts(N_CELLS).X.toarray())


def _at_cell(cell, act, batch):
    if cell in batch["index"]:
        act()
    return batch


def statistics_that(act, path, cell=N_CELLS - 1):
    """Take statistics, and call `act` in the process that reads `cell`."""
    return cellpipes.open(path).batch(100).map(functools.partial(_at_cell, cell, act)).statistics("X")


def fail():
    raise KeyError("a bad cell")


def die(marker=None):
    """Kill this process. With a `marker`, only the first that gets here."""
    if marker is None or not Path(marker).exists():
        if marker is not None:
            Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
