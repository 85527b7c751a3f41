"""A third party's format, written against `cellpipes.formats` alone: a folder of .npy arrays."""

import json
import os
import re
import subprocess
import sys

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import scipy.stats
import torch

import cellpipes
from cellpipes import formats
from cellpipes._cli import main
from cellpipes._formats import registry

VALUES = np.random.default_rng(0).poisson(0.7, (50, 6)).astype(np.float32)
OBS = pd.DataFrame({"kind": list("BT") * 25}, index=[f"c{i}" for i in range(50)])
VAR = pd.DataFrame(index=list("uvwxyz"))


class Npy(formats.Matrix):
    def __init__(self, path, is_sparse, chunk_rows):
        self.path, self.is_sparse, self.chunk_rows = path, is_sparse, chunk_rows
        self.shape, self.dtype = VALUES.shape, VALUES.dtype

    def read(self, rows):
        assert len(rows)
        assert (np.diff(rows) > 0).all()
        values = np.load(self.path)[rows]
        return sp.csr_array(values) if self.is_sparse else values


@pytest.fixture(autouse=True)
def _nothing_registered(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.fixture(params=[(True, 0), (True, 8), (False, 8)], ids=["sparse", "chunked", "dense"])
def path(request, tmp_path):
    def read(source):
        if not isinstance(source, formats.Location) or not source.name.endswith(".npy"):
            return None
        matrices = {
            "X": Npy(source.name, *request.param),
            "layers/never": lambda: 1 / 0,
            "obsm/two": VALUES[:, :2],
        }
        return formats.Modality(
            OBS, VAR, matrices if "all" in source.name.rpartition("/")[2] else {"X": matrices["X"]}
        )

    formats.register("npy", read)
    np.save(tmp_path / "a.npy", VALUES)
    np.save(tmp_path / "all.npy", VALUES)
    return str(tmp_path / "a.npy")


def test_it_is_stacked_and_drawn_from(path):
    cells = cellpipes.open([path, path], obs="kind")
    for batch in cells.sample(200, seed=0).batch(32).densify():
        np.testing.assert_array_equal(batch["X"], VALUES[batch["index"] % 50])
        assert torch.equal(batch["kind"], batch["index"] % 2)


def test_only_the_matrices_asked_for_are_opened(path):
    (batch,) = cellpipes.open(path.replace("a.npy", "all.npy"), matrices={"two": "obsm/two"}).batch(50)
    np.testing.assert_array_equal(batch["two"], VALUES[:, :2])


def test_it_is_cached_and_summed(path):
    cells = cellpipes.open(path)
    np.testing.assert_array_equal(cells.qc("X")["total_counts"], VALUES.sum(1))
    (batch,) = cells.cache().batch(50).densify()
    np.testing.assert_array_equal(batch["X"], VALUES)


def test_it_is_inspected(path, capsys):
    assert main(["inspect", path, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["cells"], report["obs"]["kind"]["classes"]) == ("npy", 50, 2)
    assert report["matrices"]["X"]["values"] == "counts"


def test_it_is_repacked(path, tmp_path):
    assert main(["repack", path, str(tmp_path / "a.h5ad")]) == 0
    written = ad.read_h5ad(tmp_path / "a.h5ad")
    np.testing.assert_array_equal(sp.csr_array(written.X).toarray(), VALUES)
    assert (list(written.obs_names), list(written.var_names)) == (list(OBS.index), list(VAR.index))


def test_it_is_listed_for_an_unknown_file(path, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    with pytest.raises(ValueError, match=", and npy"):
        cellpipes.open(tmp_path / "a.txt")


class Source:
    def __init__(self, found):
        self.found = found


def open_object(found):
    formats.register("objects", lambda source: source.found if isinstance(source, Source) else None)
    return cellpipes.open(Source(found))


def test_modalities_of_an_object_are_paired_by_barcode():
    rna, atac = (formats.Modality(OBS[::step], VAR, {"X": VALUES[::step]}) for step in (1, -1))
    (batch,) = open_object({"rna": rna, "atac": atac}).batch(50)
    np.testing.assert_array_equal(batch["atac"], VALUES)


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (sp.csr_array(VALUES[:49]), ValueError, r"returned the shape \(49, 6\) for \(50, 6\)"),
        (VALUES, TypeError, "returned a ndarray, but is_sparse is True"),
        (sp.csr_array(VALUES.astype(np.float64)), TypeError, "float64 values, but its dtype is float32"),
    ],
)
def test_a_wrong_answer_is_refused(answer, error, message):
    class Wrong(Npy):
        def read(self, rows):
            return answer

    with pytest.raises(error, match=message):
        list(open_object(formats.Modality(OBS, VAR, {"X": Wrong("", True, 0)})).batch(50))


def test_a_reader_that_returns_something_else_is_named():
    with pytest.raises(TypeError, match="format 'objects' returned a list"):
        open_object([])


def test_its_graphs_give_neighbours():
    following = sp.csr_array(np.roll(np.eye(50, dtype=np.float32), 1, axis=1))
    graphs = {"next": following, "never": lambda: 1 / 0}
    cells = open_object(formats.Modality(OBS, VAR, {"X": VALUES}, graphs=graphs))
    (batch,) = cells.batch(50).neighbors("obsp/next", 1)
    np.testing.assert_array_equal(batch["neighbor_X"].reshape(50, 6), np.roll(VALUES, -1, axis=0))
    with pytest.raises(KeyError, match=r"no graph 'obsp/nxt'.*Did you mean 'obsp/next'"):
        cells.batch(50).neighbors("obsp/nxt", 1)


def test_repack_reports_its_graphs_as_left_out(tmp_path, capsys):
    modality = formats.Modality(
        OBS, lambda: VAR, {"X": VALUES}, unread=["notes"], graphs={"g": sp.eye_array(50)}
    )
    formats.register("any", lambda source: modality if str(source).endswith(".any") else None)
    (tmp_path / "a.any").touch()
    assert main(["repack", str(tmp_path / "a.any"), str(tmp_path / "a.h5ad")]) == 0
    assert "notes, obsp" in "".join(capsys.readouterr())
    assert list(ad.read_h5ad(tmp_path / "a.h5ad").var_names) == list(VAR.index)


PLUGIN = """
import pandas as pd
from cellpipes import formats

def read(source):
    if not isinstance(source, formats.Location) or not source.name.endswith(".table"):
        return None
    table = pd.read_csv(source.address, index_col=0)
    return formats.Modality(table[[]], table.T[[]], {"X": table.to_numpy()})
"""


def install(folder, value):
    """Lay out a package as pip leaves it."""
    info = folder / "lab_formats-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lab-formats\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[cellpipes.formats]\nlab table = {value}\n")
    (folder / "lab_formats.py").write_text(PLUGIN)
    return str(folder)


def test_the_command_sees_a_format_that_is_installed(tmp_path):
    pd.DataFrame(VALUES, OBS.index, VAR.index).to_csv(tmp_path / "a.table")
    paths = [install(tmp_path / "site", "lab_formats:read"), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-m", "cellpipes", "inspect", str(tmp_path / "a.table"), "--json"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    report = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert (report["format"], report["matrices"]["X"]["shape"]) == ("lab table", [50, 6])


@pytest.fixture
def installed(tmp_path, monkeypatch):
    registry._installed.cache_clear()
    yield lambda value: monkeypatch.syspath_prepend(install(tmp_path / "site", value))
    registry._installed.cache_clear()
    sys.modules.pop("lab_formats", None)


def test_an_installed_format_is_read_until_its_name_is_registered(installed, tmp_path):
    installed("lab_formats:read")
    pd.DataFrame(VALUES, OBS.index, VAR.index).to_csv(tmp_path / "a.table")
    np.testing.assert_array_equal(cellpipes.open(tmp_path / "a.table").fetch(range(50))["X"], VALUES)
    formats.register("lab table", lambda source: None)
    with pytest.raises(ValueError, match="not in a known format"):
        cellpipes.open(tmp_path / "a.table")


@pytest.mark.parametrize("value", ["no_lab_formats:read", "lab_formats:raed", "lab_formats"])
def test_a_package_whose_format_cannot_be_loaded_is_named(installed, value):
    installed(value)
    with pytest.raises(ImportError, match=r"package lab-formats adds the format 'lab table'.*uninstall"):
        cellpipes.open(ad.AnnData(VALUES))


def test_groups_as_the_census_has_them_are_shuffled_in_long_blocks_that_still_mix():
    n_cells = 60 * 2048  # More than one window.

    class Tiled(formats.Matrix):
        shape, dtype = (n_cells, 1), np.dtype(np.float32)
        row_groups, chunk_rows, stored_values = [2048] * 60, 1000, n_cells * 2000

        def read(self, rows):
            return sp.csr_array((len(rows), 1), dtype=self.dtype)

        def row_sizes(self, rows):
            return np.zeros(len(rows), int)

    obs = pd.DataFrame(index=range(n_cells))
    formats.register("tiled", lambda matrix: formats.Modality(obs, VAR[:1], {"X": matrix}))
    cells = cellpipes.open(Tiled()).shuffle(seed=0)
    assert int(re.search(r"block=(\d+)", str(cells))[1]) > Tiled.chunk_rows / 2

    def entropy(order):
        counts = [np.bincount(rows * 50 // n_cells, minlength=50) for rows in order.reshape(-1, 256)]
        return scipy.stats.entropy(counts, axis=1).mean()

    order = np.concatenate([batch["index"] for batch in cells.batch(256)])
    assert entropy(order) > 0.98 * entropy(np.random.default_rng(0).permutation(n_cells))
