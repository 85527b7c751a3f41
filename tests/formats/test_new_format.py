"""A format is one module and one entry in the list. This module is such a format, for .npz files."""

import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cellpipes
from cellpipes._cli import main
from cellpipes._formats import detect
from cellpipes._formats.dataset import NO_MODALITY, Dataset, Element, Modality
from cellpipes._formats.tables import FrameTable
from cellpipes._matrix.memory import MemoryCSR

VALUES = np.array([[0, 2], [3, 0], [0, 0]], np.float32)


class Npz(Modality):
    def __init__(self, name):
        self.name, self._values = name, sp.load_npz(name)
        self.obs = FrameTable(pd.DataFrame({"kind": list("BTB")}, index=list("abc")), name)

    def elements(self):
        return ["X"]

    def open(self, path):
        return Element(MemoryCSR(self._values, self.name), FrameTable(pd.DataFrame(index=list("xy")), "var"))


def read(location, name):
    return Dataset(name, {NO_MODALITY: Npz(name)}, format="npz") if name.endswith(".npz") else None


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(detect, "FORMATS", [*detect.FORMATS, detect.Format(__name__, detect.LOCATION, "npz")])
    sp.save_npz(tmp_path / "a.npz", sp.csr_array(VALUES))
    return str(tmp_path / "a.npz")


def test_it_is_loaded(path):
    (batch,) = cellpipes.open([path, path], obs="kind").batch(6).densify()
    np.testing.assert_array_equal(batch["X"], np.vstack([VALUES, VALUES]))
    assert batch["kind"].tolist() == [0, 1, 0] * 2


def test_it_is_inspected(path, capsys):
    assert main(["inspect", path, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["cells"], report["obs"]["kind"]["classes"]) == ("npz", 3, 2)
    assert [report["matrices"]["X"][key] for key in ("layout", "stored_values", "values")] == [
        "csr",
        2,
        "counts",
    ]


def test_it_is_repacked(path, tmp_path):
    assert main(["repack", path, str(tmp_path / "a.h5ad")]) == 0
    written = ad.read_h5ad(tmp_path / "a.h5ad")
    np.testing.assert_array_equal(written.X.toarray(), VALUES)
    assert (list(written.obs_names), list(written.var_names)) == (list("abc"), list("xy"))


def test_it_is_listed_for_an_unknown_file(path, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    with pytest.raises(ValueError, match="10x mtx folders, and npz"):
        cellpipes.open(tmp_path / "a.txt")
