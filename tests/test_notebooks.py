"""Runs each notebook, and then one more cell that checks what the notebook computed."""

import sys
import tarfile
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))

pytestmark = pytest.mark.slow

# These run in the notebook's own namespace, on simulated and on real data.
CHECKS = {
    "1_multiome_model": """
import anndata
import pandas as pd
import scanpy as sc
from sklearn.neighbors import KNeighborsClassifier

if SIMULATED:
    folders = sorted(study.glob("*/outs"))
    runs = [sc.read_10x_h5(outs / "filtered_feature_bc_matrix.h5", gex_only=False) for outs in folders]
    called = [set(run.var_names[run.var["feature_types"] == "Peaks"]) for run in runs]
    assert list(map(bool, called)) == [True, True, True, False] and not called[0] & called[1]
    rna = anndata.concat(runs)
    # A merged peak that the first sample did not call has counts there, and they are those of its fragments.
    lines = pd.read_csv(folders[0] / "atac_fragments.tsv.gz", sep="\\t", comment="#", header=None)
    lines, regions = lines[lines[3].isin(runs[0].obs_names)], raw.var["atac"]
    cuts = {chrom: np.sort(own[[1, 2]].to_numpy().ravel()) for chrom, own in lines.groupby(0)}
    totals = [np.ptp(cuts[each.chrom].searchsorted([each.start, each.end])) for each in regions.itertuples()]
    np.testing.assert_array_equal(raw.fetch(range(len(runs[0])))["atac"].to_dense().sum(0), totals)
    assert np.count_nonzero(totals) > len(called[0]) and raw.measured["atac"][:3].all()
else:
    rna = sc.read_h5ad(DATA["rna"])
    rna.X = rna.layers["counts"]
rna.var["mt"] = rna.var_names.str.startswith(MITO_PREFIX)
expected, _ = sc.pp.calculate_qc_metrics(rna, qc_vars=["mt"], percent_top=None)
np.testing.assert_allclose(qc, expected.loc[qc.index, qc.columns], rtol=1e-5)
kept = expected.query("pct_counts_mt < @MAX_MITO_PERCENT and n_genes_by_counts >= @MIN_GENES").index
assert obs.index.tolist() == kept.tolist() and latent.shape == (len(kept), 10)
assert imputed.index.equals(kept[-5:]) and set(imputed.columns) == set(peaks[-4:])
sound = rna[kept].copy()
sound.obs["sample"] = obs["sample"]
# Genes with equal scores may fall on either side of the cut, and each sample has a cut of its own.
for chosen, key, least in [(cells.highly_variable("rna", N_GENES), None, 0.99), (genes, "sample", 0.97)]:
    sc.pp.highly_variable_genes(sound, n_top_genes=N_GENES, flavor="seurat_v3", batch_key=key)
    assert len(chosen) == N_GENES and sound.var["highly_variable"][chosen].mean() > least

types, has_atac = obs[LABEL].astype(str).to_numpy(), cells.present["atac"]
if SIMULATED:
    assert len(kept) < len(rna) and 0 < has_atac.sum() < len(kept)
    by_type, by_sample = (silhouette_score(latent, obs[column]) for column in (LABEL, "sample"))
    assert by_type > 0.7 and by_sample < 0.05, (by_type, by_sample)
    # Each sample's cells, also those with no ATAC, lie among the other samples' cells of their type.
    for rows in obs.groupby("sample", observed=True).indices.values():
        others = KNeighborsClassifier().fit(np.delete(latent, rows, axis=0), np.delete(types, rows))
        assert others.score(latent[rows], types[rows]) > 0.95
    # The peaks alone tell the types apart.
    opened = model.get_latent_representation(cells.subset(has_atac), modality="accessibility")
    assert silhouette_score(opened, types[has_atac]) > 0.5
    # What is imputed for a type differs from the mean as its measured peaks do.
    measured = cells.batch().select("atac", peaks).binarize("atac").to_anndata(X="atac").to_df()[has_atac]
    estimated = model.get_normalized_accessibility()[~has_atac]
    one, other = (x.groupby(obs[LABEL], observed=True).mean() - x.mean() for x in (measured, estimated))
    assert np.corrcoef(one.to_numpy().ravel(), other[one.columns].to_numpy().ravel())[0, 1] > 0.8
else:  # Real types overlap, so they need only beat a guess by far.
    accuracy = KNeighborsClassifier().fit(latent[::2], types[::2]).score(latent[1::2], types[1::2])
    assert accuracy > 2 * obs[LABEL].value_counts(normalize=True).max(), accuracy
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
import tiledbsoma.io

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
    own = {
        "1_multiome_model": paired + "\nOPTIONS = {'matrices': COUNTS}",
        "3_atlas": f"PATHS, DONOR = {[rna, rna]}, 'batch'",
        "5_tokens": f"PATH, COUNTS = {rna!r}, 'layers/counts'",
    }
    run(path, own.get(path.stem, paired))
