"""Runs each notebook, and then one more cell that checks what the notebook computed."""

import sys
import tarfile
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))

pytestmark = pytest.mark.slow

# On import, umap and pynndescent compile every kernel that has a signature, which takes over a minute in a
# new environment. Without their signatures, only the few that run are compiled. umap.utils needs its own.
LAZY_UMAP = """
from unittest import mock

import numba

njit = numba.njit


def lazy_njit(*given, **options):
    if given and hasattr(given[0], "__code__"):
        return njit(*given, **options)
    return lambda function: njit(*given * (function.__module__ == "umap.utils"), **options)(function)


with mock.patch("numba.njit", lazy_njit):
    import umap
"""

# These run in the notebook's own namespace, on simulated and on real data.
CHECKS = {
    "1_multiome_model": """
import mudata
import muon
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

whole = mudata.read_h5mu(DATA).mod if SIMULATED else {key: sc.read_h5ad(path) for key, path in DATA.items()}
rna, atac = whole["rna"], whole["atac"]
if not SIMULATED:
    rna.X, atac.X = rna.layers["counts"], atac.layers["counts"]
rna.var["mt"] = rna.var_names.str.startswith(MITO_PREFIX)
expected, _ = sc.pp.calculate_qc_metrics(rna, qc_vars=["mt"], percent_top=None)
np.testing.assert_allclose(qc, expected.loc[qc.index, qc.columns], rtol=1e-5)
kept = expected.query("pct_counts_mt < @MAX_MITO_PERCENT and n_genes_by_counts >= @MIN_GENES").index
assert adata.obs_names.tolist() == kept.tolist() and adata.X is None
if SIMULATED:
    assert not adata.obs["low_quality"].any() and len(adata) == (~rna.obs["low_quality"]).sum() < len(rna)

variable = sc.pp.highly_variable_genes(
    rna[train.obs.index].copy(), n_top_genes=N_GENES, flavor="seurat_v3", inplace=False
)["highly_variable"]
# Genes with equal scores may fall on either side of the cut.
assert len(genes) == N_GENES and variable[genes].mean() > 0.99
weighted = atac[train.obs.index].copy()
muon.atac.pp.tfidf(weighted)
np.testing.assert_allclose(next(iter(prepare(train)))["atac"].cpu(), weighted.X[:128].toarray(), rtol=1e-4)

assert np.isfinite(history).all()
assert (np.array(history[-1]) < history[0]).all(), "the training and validation losses must fall"
with torch.no_grad():
    alone = torch.cat([model.embed(batch) for batch in prepare(cells.subset(slice(None, None, 7)))])
np.testing.assert_allclose(adata.obsm["X_model"][::7], alone.cpu(), atol=1e-3)

points, types = adata.obsm["X_umap"], adata.obs[LABEL].astype(str).to_numpy()
assert points.shape == (len(kept), 2) and np.isfinite(points).all()
accuracy = cross_val_score(KNeighborsClassifier(), points, types, cv=2).mean()
commonest = adata.obs[LABEL].value_counts(normalize=True).max()
# Simulated types lie far apart. Real ones overlap, so they need only beat a guess by far.
assert accuracy > (0.95 if SIMULATED else 2 * commonest), (accuracy, commonest)
""",
    "2_devices_and_custom_data": """
np.testing.assert_allclose(dense, [256 * len(cells.var[key]) * 4 / 1e6 for key in matrices])
assert len(matrices) == 2 and sum(sparse) < sum(dense)
assert len(set(expected)) == 5 and expected != sorted(expected)

assert type(patch) is Patch and patch.pixels.shape == (100, 3, 16, 16)
sources, targets = patch.neighbours.edges.tolist()
assert len(set(sources)) == 100 and targets == [(source + 1) % 1000 for source in sources]
assert patch.neighbours.edges.device.type == device

assert [note["barcode"] for note in batch["note"]] == cells.obs.index[batch["index"].numpy()].tolist()
""",
    "3_atlas": """
import anndata

files = [anndata.read_h5ad(path) for path in PATHS]
assert len(atlas) == sum(file.n_obs for file in files)
assert set(atlas.var["X"].index) == {gene for file in files for gene in file.var_names}
last = files[-1][-3:].to_df().reindex(columns=atlas.var["X"].index, fill_value=0)
np.testing.assert_array_equal(atlas.fetch(np.arange(len(atlas))[-3:])["X"].to_dense(), last)

stored, blocks, default, uniform = (float(axis.get_title().split("\\n")[1].split()[0]) for axis in axes)
assert stored < uniform and uniform > 0.95 * np.log2(len(PATHS))
if SIMULATED:  # The real files are too small for blocks to matter.
    assert stored < blocks < default

assert len(train) and len(test) and len(train) + len(test) == len(atlas)
assert len(resumed) == len(pipe) - 3
rows = [row for batch in resumed for row in batch]
assert len(set(rows)) == len(rows) == len(train) - 3 * 64
""",
    "4_published_atlases": """
import pandas as pd

stored = pd.read_parquet(TAHOE / "data")
assert screen.obs.index.tolist() == stored["BARCODE_SUB_LIB_ID"].tolist()
for row in (0, len(stored) // 2, len(stored) - 1):
    expected, batch = np.zeros(len(screen.var["X"])), screen.fetch([row])
    expected[stored["genes"][row][1:] - 3] = stored["expressions"][row][1:]
    np.testing.assert_array_equal(batch["X"].to_dense()[0], expected)
    assert screen.labels("label", batch["label"].item()) == stored["cell_line_id"][row]

with tiledbsoma.open(SOMA) as experiment:
    whole = tiledbsoma.io.to_anndata(experiment, "RNA", X_layer_name=COUNTS.split("/")[-1], uns_keys=[])
kept = whole[whole.obs.eval(FILTER)]
assert census.obs.index.tolist() == kept.obs_names.tolist() and 0 < len(kept) < len(whole)
batch = census.fetch(range(len(kept)))
np.testing.assert_array_equal(batch["X"].to_dense(), kept.X.toarray())
assert census.labels("label", batch["label"]).tolist() == kept.obs[LABEL].tolist()

assert len(runs) == 2
for name, (train, test, model, losses, resumed, before, after) in runs.items():
    steps = -(-len(train) // BATCH_SIZE)
    assert len(losses) == EPOCHS * steps and steps < len(before) < 2 * steps
    assert before + after == losses and torch.equal(resumed.weight, model.weight), name
    assert np.mean(losses[-steps:]) < 0.5 * losses[0], (name, losses)
    right = torch.cat([resumed(batch["X"]).argmax(1) == batch["label"] for batch in prepare(test)])
    assert right.float().mean() > (0.95 if SIMULATED else 0.6), (name, right.float().mean())
""",
    "5_tokens": """
import anndata
import numpy as np
from sklearn.metrics import silhouette_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

whole = anndata.read_h5ad(PATH)
counts = whole.to_df(None if SIMULATED else "counts").astype(float)
normalised = counts.div(counts.sum(axis=1), axis=0).loc[train.obs.index, genes] * 1e4
np.testing.assert_allclose(scale, normalised[normalised > 0].mean(), rtol=1e-5)
restored = batch["X_tokens"].where(batch["X_labels"] == -100, batch["X_labels"])
for row, found, mask in zip(batch["index"].tolist(), restored, batch["X_mask"], strict=True):
    scores = (counts.iloc[row][genes] / scale).sort_values(ascending=False, kind="stable")
    assert names[found[mask].numpy()].tolist() == ["<cls>", *scores.index[scores > 0][: LENGTH - 2], "<eos>"]

assert len(losses) == 7 and abs(losses.iloc[0] - np.log(len(names))) < 0.1
assert losses.iloc[-1] < 0.9 * losses.iloc[0], losses.tolist()
embeddings, types = adata.obsm["X_bert"], adata.obs[LABEL].astype(str).to_numpy()
assert adata.obs_names.equals(whole.obs_names) and embeddings.shape == (len(whole), 32)
def embedded(cells):
    return torch.cat([embed(batch)["z"] for batch in tokenized(cells).to(model.device)]).cpu().numpy()
np.testing.assert_allclose(embeddings[::-7], embedded(raw.subset(slice(None, None, -7))), atol=1e-4)
accuracy = cross_val_score(KNeighborsClassifier(), embeddings, types, cv=2).mean()
assert accuracy > (0.95 if SIMULATED else 1.5 * adata.obs[LABEL].value_counts(normalize=True).max()), accuracy
if SIMULATED:  # Even random weights tell these types apart, so training must do so far more clearly.
    model = BertForMaskedLM(config).eval()
    before, after = (silhouette_score(x, types) for x in (embedded(raw), embeddings))
    assert after > 1.5 * before > 0, (before, after)
""",
    "6_perturbation_screen": """
import scanpy as sc

data = sc.read_h5ad(PATH)
sc.pp.normalize_total(data, target_sum=1e4)
values, genes = data.to_df(), data.obs[GENE]
working = genes.cat.categories[1:-2]
expected = {
    cell
    for gene in working
    for cell in values.index[(genes == gene) & (values[gene] < values[gene][genes == CONTROL].mean() / 2)]
}
assert set(kept.obs.index) == expected

splits = [set(zip(cells.obs[LINE], cells.obs[GENE])) for cells in (train, *tests.values())]
assert [len(groups) for groups in splits] == [3 * len(working) - 3, len(working), 3]
assert len(set.union(*splits)) == 4 * len(working)

assert history[-1] < history[0] / 2
for name, (seen, predicted) in changes.items():
    assert np.square(seen - predicted).mean() < 0.5 * np.square(seen).mean(), name
factors = pd.DataFrame(log_factors.weight.detach().exp(), screen.categories[GENE], data.var_names)
assert all(factors.loc[gene, gene] < 0.2 for gene in working)
""",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def run(path, data=None):
        notebook = nbformat.read(path, as_version=4)
        if data is not None:
            [cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
            cell.source += f"\n{data}"
        if any("sc.tl.umap" in cell.source for cell in notebook.cells):
            notebook.cells.insert(0, nbformat.v4.new_code_cell(LAZY_UMAP))
        notebook.cells.append(nbformat.v4.new_code_cell(f"SIMULATED = {data is None}{CHECKS[path.stem]}"))
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=250)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        assert any("image/png" in output.get("data", {}) for output in outputs)

    return run


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_the_right_results_on_simulated_data(run, path):
    run(path)


# The public files have no screen.
@pytest.mark.parametrize(
    "path", [each for each in NOTEBOOKS if "screen" not in each.stem], ids=lambda path: path.stem
)
def test_a_notebook_has_the_right_results_on_a_given_path(run, path, shared_data, tmp_path):
    if path.stem == "4_published_atlases":
        with tarfile.open(shared_data / "soma_pbmc_small.tar.gz") as archive:
            archive.extractall(tmp_path, filter="data")
        names = "COUNTS, LABEL, FILTER = 'RNA/X/counts', 'RNA_snn_res.1', 'nFeature_RNA > 30'"
        run(path, f"SOMA = {str(tmp_path / 'soma_pbmc_small')!r}\n{names}\nBATCH_SIZE, EPOCHS = 8, 6")
        return
    rna, atac = (str(shared_data / f"multiome_bmmc_{name}_csc.h5ad") for name in ("rna", "atac"))
    paired = f"DATA = { {'rna': rna, 'atac': atac} }"
    paired += "\nCOUNTS = {key: f'{key}/layers/counts' for key in DATA}"
    unpaired = {
        "3_atlas": f"PATHS, DONOR = {[rna, rna]}, 'batch'",
        "5_tokens": f"PATH, COUNTS = {rna!r}, 'layers/counts'",
    }
    run(path, unpaired.get(path.stem, paired))
