import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy
import scvi

import cellpipes
from cellpipes.scvi import MULTIVI, SCVI, TOTALVI
from tests.integrations import scvi_learning as learning
from tests.integrations.scvi_warnings import ignore_scvi_warnings

pytestmark = [pytest.mark.slow, ignore_scvi_warnings]
QUIET = {"accelerator": "cpu", "enable_progress_bar": False}


@pytest.fixture(autouse=True)
def _seeded():
    scvi.settings.seed = 0


def read_counts(path):
    data = anndata.read_h5ad(path)
    return anndata.AnnData(data.layers["counts"].tocsr(), data.obs, data.var[[]])


def assert_learns_and_matches(model, whole):
    """Train, and compare with scvi-tools' own reading of the saved model and the whole data."""
    untrained = model.get_elbo()
    model.train(4, batch_size=64, **QUIET)
    assert model.get_elbo() > untrained
    model.save("model")
    expected = type(model.scvi_model).load("model", adata=whole).get_latent_representation()
    for ours in (model, type(model).load("model", model.cells)):
        np.testing.assert_allclose(ours.get_latent_representation(), expected, rtol=1e-3, atol=1e-4)


def test_scvis_held_out_elbo_is_close_to_its_own_loaders(shared_data):
    path = shared_data / "multiome_bmmc_rna_csc.h5ad"
    train, held_out = cellpipes.open(path, matrices="layers/counts").split(0.8)
    whole = read_counts(path)
    split = [whole.obs_names.get_indexer(part.obs.index) for part in (train, held_out)]
    scvi.model.SCVI.setup_anndata(whole, batch_key="batch")
    elbos = {"untrained": [], "cellpipes": [], "scvi-tools": []}
    for seed in range(3):
        scvi.settings.seed = seed
        ours = SCVI(train, batch_key="batch", sample_size=64)
        elbos["untrained"].append(ours.get_elbo(held_out))
        ours.train(40, validation=held_out, **QUIET)
        elbos["cellpipes"].append(ours.get_elbo(held_out))
        scvi.settings.seed = seed
        theirs = scvi.model.SCVI(whole)
        theirs.train(40, datasplitter_kwargs={"external_indexing": [*split, np.array([], int)]}, **QUIET)
        elbos["scvi-tools"].append(float(theirs.get_elbo(indices=split[1])))
    print(elbos)
    untrained, ours, theirs = map(np.mean, elbos.values())
    assert ours == pytest.approx(theirs, rel=0.01)
    assert abs(ours - theirs) < 0.05 * (theirs - untrained)


@pytest.mark.parametrize(
    ("compare", "modality"),
    [(learning.scanvi, "rna"), (learning.peakvi, "atac"), (learning.query, "rna")],
    ids=["SCANVI", "PEAKVI", "query"],
)
@pytest.mark.filterwarnings("ignore:Category .* has fewer than 3 cells")
def test_other_models_gain_as_much_as_on_their_own_loaders(shared_data, compare, modality):
    """A short run with one seed. A query gains in ELBO alone."""
    figures = compare(shared_data / f"multiome_bmmc_{modality}_csc.h5ad", seed=0, epochs=8)
    figures.pop("A query onto SCANVI: accuracy, %", None)
    for measure, (before, theirs, ours) in figures.items():
        # Over eight seeds, scvi-tools' own accuracy runs from 31 to 47, so ours may well be far above it.
        gap = theirs - ours if "accuracy" in measure else abs(theirs - ours)
        assert gap < 0.25 * (theirs - before), measure


def test_multivi_on_bone_marrow_where_cells_lack_a_modality(shared_data):
    whole = {name: read_counts(shared_data / f"multiome_bmmc_{name}_csc.h5ad") for name in ("rna", "atac")}
    whole["atac"][:149:-1].copy().write_h5ad("atac.h5ad")
    cells = cellpipes.open(
        {"rna": shared_data / "multiome_bmmc_rna_csc.h5ad", "atac": "atac.h5ad"},
        matrices={"rna": "rna/layers/counts", "atac": "atac/X"},
    )
    assert (~cells.present["atac"]).sum() == 150
    whole["atac"].X.data[: whole["atac"].X.indptr[150]] = 0
    paired = mudata.MuData(whole)
    paired.obs["batch"] = whole["rna"].obs["batch"]
    assert_learns_and_matches(MULTIVI(cells, batch_key="batch", sample_size=64), paired)


@pytest.mark.filterwarnings("ignore:Transforming to str index")
def test_totalvi_with_proteins_in_obsm(shared_data):
    path = shared_data / "citeseq_pbmc10k_dense_lzf_protein_in_obsm.h5ad"
    data = anndata.read_h5ad(path)
    genes = np.argsort(-data.X.sum(axis=0))[:500]
    cells = cellpipes.open(path, matrices={"rna": "X", "protein": "obsm/protein_expression"})
    model = TOTALVI(cells, rna_features=genes, sample_size=100)
    counts = np.asarray(data.obsm["protein_expression"], np.float32)
    proteins = anndata.AnnData(counts, data.obs[[]], pd.DataFrame(index=cells.var["protein"].index))
    whole = mudata.MuData({"rna": data[:, genes].copy(), "protein": proteins})

    scvi.model.TOTALVI.setup_mudata(whole, modalities={"rna_layer": "rna", "protein_layer": "protein"})
    ours, theirs = (
        built.module.background_pro_alpha.detach() for built in (model.scvi_model, scvi.model.TOTALVI(whole))
    )
    np.testing.assert_allclose(ours, theirs, rtol=0.15)
    assert_learns_and_matches(model, whole)


@pytest.mark.filterwarnings(
    "ignore:Variable names are not unique", "ignore:Cannot join columns with the same name"
)
def test_totalvi_on_a_10x_file_with_repeated_names(shared_data):
    path = shared_data / "tenx_citeseq_rna_adt.h5"
    data = scanpy.read_10x_h5(path, gex_only=False)
    is_gene = (data.var["feature_types"] == "Gene Expression").to_numpy()
    has_rna = np.asarray(data[:, is_gene].X.sum(axis=1)).ravel() > 0
    cells = cellpipes.open(path).subset(has_rna)
    model = TOTALVI(cells, protein="prot")
    proteins = data[has_rna, ~is_gene].copy()
    proteins.X = proteins.X.toarray()
    assert_learns_and_matches(
        model, mudata.MuData({"rna": data[has_rna, is_gene].copy(), "protein": proteins})
    )
