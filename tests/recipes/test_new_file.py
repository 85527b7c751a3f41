"""The whole job: train on several studies, save, and in a fresh process write results for a new file."""

import json

import anndata
import numpy as np
import pytest
import scanpy as sc
import torch

import cellpipes
import cellpipes.simulate

pytestmark = pytest.mark.slow

APPLY = """
import json
from pathlib import Path
import torch
import cellpipes

model = torch.nn.Sequential(torch.nn.Linear(200, 16), torch.nn.Linear(16, 4 + 200))
model.load_state_dict(torch.load("model.pt", weights_only=True))

def predict(batch):
    logits, denoised = model(batch["X"]).split([4, 200], dim=1)
    return {"cell_type": logits.argmax(1), "X": denoised}

pipe = cellpipes.open("new.h5ad").batch(64).apply(json.loads(Path("recipe.json").read_text()))
pipe.map(predict).write("result.h5ad", X="X", obs={"predicted": "cell_type"})
"""


def test_a_saved_classifier_writes_predictions_and_denoised_values(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    data = cellpipes.simulate.multiome(1200, n_genes=600, genes_per_cell=200, n_peaks=10, n_types=4)["rna"]
    # Each study lacks some genes and one cell type, so its own codes are not the model's.
    studies = []
    for number, lacking in enumerate(data.obs["cell_type"].cat.categories[:3]):
        study = data[number::4, rng.permutation(600)[:580]]
        studies.append(study[study.obs["cell_type"] != lacking].copy())
        studies[-1].write_h5ad(f"study{number}.h5ad")
    new = data[3::4, rng.permutation(600)].copy()
    truth = new.obs.pop("cell_type")
    new.write_h5ad("new.h5ad")

    cells = cellpipes.open("study*.h5ad", obs=["cell_type"], join="inner", source="study")
    genes = cells.highly_variable("X", 200, batch="study")
    logged = cells.shuffle(seed=0).batch(64).normalize("X", None).log1p("X").select("X", genes).cache()
    pipe = logged.scale("X", logged.statistics("X"), max_value=10)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(200, 16), torch.nn.Linear(16, 4 + 200))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for batch in (batch for _ in range(5) for batch in pipe):
        logits, denoised = model(batch["X"]).split([4, 200], dim=1)
        loss = torch.nn.functional.cross_entropy(logits, batch["cell_type"])
        optimizer.zero_grad()
        (loss + (denoised - batch["X"]).square().mean()).backward()
        optimizer.step()
    torch.save(model.state_dict(), "model.pt")
    (tmp_path / "recipe.json").write_text(json.dumps(pipe.recipe()))

    python.output("-c", APPLY)

    train = anndata.concat(studies)
    new, median = new[:, train.var_names].copy(), np.median(np.ravel(train.X.sum(axis=1)))
    for each in (train, new):
        sc.pp.normalize_total(each, target_sum=median)
        sc.pp.log1p(each)
    fitted, values = (each[:, genes].X.toarray() for each in (train, new))
    scaled = ((values - fitted.mean(axis=0)) / fitted.std(axis=0, ddof=1)).clip(-10, 10)
    result = anndata.read_h5ad("result.h5ad")
    assert (list(result.obs_names), list(result.var_names)) == (list(new.obs_names), list(genes))
    np.testing.assert_allclose(result.X, model(torch.from_numpy(scaled))[:, 4:].detach(), atol=1e-4)
    assert (result.obs["predicted"].astype(str) == truth.astype(str)).mean() > 0.95
