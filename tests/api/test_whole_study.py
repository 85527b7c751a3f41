"""A study from its output folders to a saved embedding, on samples that each called their own peaks."""

import anndata
import numpy as np
import pytest
import scanpy as sc
import torch

import cellpipes
import cellpipes.simulate


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore:There are too few cells or features", "ignore:Some cells have zero counts"
)
def test_from_runs_to_training_and_a_saved_embedding(tmp_path):
    study = cellpipes.simulate.arc(
        tmp_path / "runs", 150, n_samples=2, n_genes=60, n_peaks=80, n_mito_genes=5, low_quality=0.1
    )
    everyone = cellpipes.open(f"{study}/*/outs", peaks="merge", fragments=True, source="sample")
    cells = everyone.subset(everyone.qc("rna", mt="MT-")["pct_counts_mt"] < 10)
    genes = cells.highly_variable("rna", 20, batch="sample")
    peaks = cells.batch().statistics("atac")["n_cells"].nlargest(30).index

    def prepare(cells):
        rna = cells.batch(32).normalize("rna").log1p("rna").select("rna", genes)
        return rna.binarize("atac").select("atac", peaks).densify()

    with prepare(cells.shuffle(seed=0)).cache().loader(steps=12) as loader:
        batches = list(loader)
    embedded = prepare(cells).map(lambda batch: {"z": torch.cat([batch["rna"], batch["atac"]], dim=1)})
    embedded.write(tmp_path / "embedding.h5ad", obsm={"X_model": "z"})

    files = sorted(study.glob("*/outs/filtered_feature_bc_matrix.h5"))
    rna = anndata.concat([sc.read_10x_h5(file) for file in files], index_unique="_")
    counts = rna.to_df()
    is_kept = (counts.filter(regex="^MT-").sum(axis=1) < 0.1 * counts.sum(axis=1)).to_numpy()
    sc.pp.normalize_total(rna, target_sum=1e4)
    sc.pp.log1p(rna)
    atac = everyone.fetch(range(len(everyone)))["atac"].to_scipy().toarray()
    columns = everyone.var["atac"].index.get_indexer(peaks)
    expected = np.hstack([rna[:, genes].X.toarray(), atac[:, columns] > 0])

    assert 0 < is_kept.sum() < len(everyone)
    assert len(batches) == 12
    for batch in batches:
        assert is_kept[batch["index"]].all()
        found = np.hstack([batch["rna"], batch["atac"]])
        np.testing.assert_allclose(found, expected[batch["index"]], rtol=1e-5)
    saved = anndata.read_h5ad(tmp_path / "embedding.h5ad")
    np.testing.assert_allclose(saved.obsm["X_model"], expected[is_kept], rtol=1e-5)
    assert saved.obs["sample"].nunique() == 2
