"""`cellpipes inspect --qc` and `--plot`."""

import json
import re
from pathlib import Path

import matplotlib.figure
import numpy as np
import pytest
import scanpy

from cellpipes.simulate import multiome
from tests.cli.files import cells, dense, paired, save


def figures(run, path):
    return json.loads(run("inspect", path, "--qc", "--json"))["qc"]


@pytest.fixture
def drawn(monkeypatch):
    """The figures that would have been saved. Rendering them takes most of the time."""
    saved = []
    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", lambda figure, *_, **__: saved.append(figure))
    return saved


@pytest.mark.parametrize(
    ("name", "symbol"),
    [
        ("MT-ND1", "a"),
        ("mt-Nd1", "a"),
        ("hg19_MT-ND1", "a"),
        ("chrM:1-500", "a"),
        ("ENSG00000198888", "MT-ND1"),
    ],
)
def test_the_figures_are_scanpys(run, name, symbol):
    data = cells(40, ["MTOR", name, "MT1A", "NMT-1"])
    data.var["symbol"] = ["b", symbol, "c", "d"]
    found = figures(run, save(data, "in.h5ad"))["X"]
    data.var["mt"] = [False, True, False, False]
    expected, _ = scanpy.pp.calculate_qc_metrics(data, qc_vars=["mt"], percent_top=None)
    assert found["mitochondrial_features"] == 1
    for figure in ("n_genes_by_counts", "total_counts", "pct_counts_mt"):
        quantiles = expected[figure].astype(float).quantile([0, 0.05, 0.5, 0.95, 1])
        np.testing.assert_allclose(list(found[figure].values()), quantiles, rtol=1e-5)


def test_each_matrix_of_counts_is_read_over_the_cells_that_have_it(run):
    rna, protein = cells("abcd"), cells("cdefg", seed=1)
    rna.layers["counts"], rna.X = rna.X, rna.X.log1p()
    rna.obsm["spatial"] = np.arange(8).reshape(4, 2)
    protein.X = dense(protein.X) - 0.5
    path = save(paired(rna=rna, protein=protein), "in.h5mu")
    found = figures(run, path)
    assert {name: (each["cells"], each["are_counts"]) for name, each in found.items()} == {
        "rna/layers/counts": (4, True),
        "protein/X": (5, False),
    }
    out = run("inspect", path, "--qc")
    assert "QC of rna/layers/counts: 4 cells, no mitochondrial features found" in out
    assert "QC of protein/X: 5 cells, not counts" in out
    assert re.search(rf"total_counts +{rna.layers['counts'].sum(axis=1).min():.0f} ", out)
    assert "QC" not in run("inspect", path)


def test_the_plots_show_the_cells_and_scanpys_variable_genes(run, drawn):
    rna = multiome(300, n_genes=200, n_peaks=10, genes_per_cell=80, n_mito_genes=2)["rna"]
    run("inspect", save(rna, "in.h5ad"), "--plot", "qc.png")
    *histograms, scatter = drawn[0].axes
    assert [sum(bar.get_height() for bar in axes.patches) for axes in histograms] == [300] * 3
    others, chosen = scatter.lines
    assert len(chosen.get_xdata()) == (len(others.get_xdata()) + len(chosen.get_xdata())) // 4
    scanpy.pp.highly_variable_genes(rna, n_top_genes=len(chosen.get_xdata()), flavor="seurat_v3")
    expected = rna.var.query("highly_variable")[["means", "variances"]]
    np.testing.assert_allclose(chosen.get_xydata(), expected, rtol=1e-4)


@pytest.mark.parametrize("value", [0, 3, -0.5, np.nan])
def test_values_that_never_vary_are_drawn(run, drawn, value):
    data = cells()
    data.X = np.full(data.shape, value, np.float32)
    run("inspect", save(data, "in.h5ad"), "--plot", "qc.png")
    assert drawn[0].axes[3].texts[0].get_text() == "No feature varies"


def test_a_name_stays_text_in_the_picture(run):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        run("inspect", save(paired(**{"$x^$": cells(30, 30)}), "in.h5mu"), "--plot", "qc.svg")
    picture = Path("qc.svg").read_text()
    assert ">$x^$/X: 30 cells<" in picture
    assert "mathdefault" not in picture


def test_a_picture_that_cannot_be_saved_is_refused_first(refusal):
    assert "--plot must name a file" in refusal("inspect", "absent.h5ad", "--plot", "in.h5ad")
