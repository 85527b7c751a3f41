import os
import re

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import scanpy
import torch
from scipy.spatial import KDTree

import cellpipes
from cellpipes._cli import demo_picture
from cellpipes._cli.demo import Autoencoder, prepare, survey
from cellpipes._cli.demo_picture import lay_out
from cellpipes._cli.inspect import best_label
from cellpipes.simulate import multiome
from tests.cli.files import cells, dense, save


def assert_loss_falls(out):
    first, last = map(float, re.search(r"Loss: (\S+) at the start, (\S+) at the end", out).groups())
    assert 0 < last < 0.95 * first


def test_it_trains_on_simulated_data(run):
    out = run("demo", "--steps", 60)
    assert_loss_falls(out)
    assert "simulated" in out
    assert "with 2 workers" in out
    assert re.search(r"[1-9][\d,]* cells/s", out)
    assert "coloured by cell_type" in out
    assert os.listdir() == ["embedding.png"]
    assert np.ptp(matplotlib.image.imread("embedding.png")[..., :3], axis=2).max() > 0.5


def test_it_trains_on_two_public_files(run, shared_data):
    files = [f"{key}={shared_data}/multiome_bmmc_{key}_csc.h5ad" for key in ("rna", "atac")]
    out = run("demo", *files, "--steps", 80)
    assert_loss_falls(out)
    assert "coloured by cell_type" in out


def test_it_trains_on_a_public_h5mu_without_labels(run, shared_data):
    out = run("demo", shared_data / "multiome_muon_early_no_obsmap.h5mu", "--steps", 80)
    assert_loss_falls(out)
    assert "uncoloured" in out


def test_it_trains_on_a_mosaic_with_scaled_and_missing_values(run):
    data = multiome(200, n_genes=60, n_peaks=60)
    rna, atac = data["rna"][:150].copy(), data["atac"][50:].copy()
    rna.X = np.log1p(dense(rna.X)) - 1
    rna.X[3, 4] = np.nan
    rna.obs["depth"] = np.linspace(0, 1, 150)
    files = f"rna.v2={save(rna, 'r.h5ad')}", f"atac={save(atac, 'a.h5ad')}"
    out = run("demo", *files, "--steps", 80, "--workers", 0, "--label", "depth", "--output", "out.pdf")
    assert_loss_falls(out)
    assert re.search("rna.v2: 150 cells.*used as it is", out)
    assert re.search("atac: 150 cells.*normalize and log1p", out)


def test_it_chooses_scanpys_variable_genes_of_counts_and_the_widest_of_other_values():
    rna = multiome(200, n_genes=2500, n_peaks=10, genes_per_cell=1000)["rna"]
    chosen = survey(cellpipes.open(rna))["X"].features
    scanpy.pp.highly_variable_genes(rna, n_top_genes=2000, flavor="seurat_v3")
    assert len(chosen) == 2000
    assert rna.var["highly_variable"].iloc[chosen].mean() > 0.99

    rna.X = np.random.default_rng(0).normal(size=rna.shape) * np.where(np.arange(2500) < 500, 0.1, 1)
    rna.X[0] = np.nan
    assert survey(cellpipes.open(rna))["X"].features.tolist() == list(range(500, 2500))


def test_absent_modalities_touch_neither_code_nor_loss():
    opened = cellpipes.open({"rna": cells("abcd"), "atac": cells("cdef", seed=1)})
    recipes = survey(opened)
    model = Autoencoder(recipes).eval()
    batch = next(iter(prepare(opened.batch(6), recipes).densify()))
    code, loss = model(batch)
    batch["atac"][~batch["atac_present"]] = 9
    torch.testing.assert_close(model(batch), (code, loss))
    batch["atac"][batch["atac_present"]] = 9
    assert model(batch)[1] > loss


def test_the_layout_keeps_groups_apart_that_two_components_would_not():
    groups = np.arange(600) % 12
    latent = (np.eye(12)[groups] * 8 + np.random.default_rng(0).normal(size=(600, 12))).astype(np.float32)
    points = lay_out(latent)
    assert (groups[KDTree(points).query(points, [2])[1][:, 0]] == groups).mean() > 0.95
    assert np.isfinite(lay_out(np.zeros((3, 4), np.float32))).all()


def test_many_classes_get_distinct_colours_and_a_rest(monkeypatch):
    figures = []
    monkeypatch.setattr(demo_picture.Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    labels = pd.Series([f"_$kind {i % 50}" for i in range(200)] + [None], name="kind")
    demo_picture.draw(np.random.default_rng(0).random((201, 2)), labels, "title", "unused.png")
    legend = figures[0].axes[0].get_legend()
    assert len({str(handle.get_color()) for handle in legend.legend_handles}) == 37
    assert legend.get_texts()[-1].get_text() == "14 smaller classes, or none"


@pytest.mark.parametrize(
    ("classes", "best"),
    [
        ({"batch": 4, "leiden": 9, "cell_type_ontology_term_id": 7, "rna:CellType": 7}, "rna:CellType"),
        ({"is_train": 2, "donor": 5, "cell_type": 1}, "donor"),
        ({"name": 9000}, None),
    ],
)
def test_the_guess_of_a_label(classes, best):
    assert best_label(classes) == best


def test_slips_are_refused_before_training(refusal):
    save(cells(kind=list("aabbcc")), "in.h5ad")
    assert "'kind'" in refusal("demo", "in.h5ad", "--label", "type")
    assert "writable folder" in refusal("demo", "in.h5ad", "--output", "nowhere/out.png")
    assert ".png" in refusal("demo", "in.h5ad", "--output", "in.h5ad")
    assert "2 or more" in refusal("demo", "in.h5ad", "--steps", 0)
    assert "too few" in refusal("demo", save(cells("a"), "one.h5ad"))


@pytest.mark.cuda
def test_it_uses_the_gpu(run):
    out = run("demo")
    assert "on cuda" in out
    assert_loss_falls(out)
