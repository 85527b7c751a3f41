import dataclasses
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.sparse
import threadpoolctl
import torch
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from cellpipes._statistics import pca
from tests.catalog.samples import quietly
from tests.references import muon
from tests.statistics.samples import counts, dense, with_gaps


@pytest.fixture(params=["one pass", "iterating"])
def tolerance(request, monkeypatch):
    """Choose the method, and return how far its loadings may lie from the exact ones."""
    if request.param == "iterating":
        monkeypatch.setattr("cellpipes._statistics.pca._MOST_FOR_ONE_PASS", 0)
    return 1e-5 if request.param == "one pass" else 3e-3


def scores_of(pipe, key="X"):
    return torch.cat([batch[key] for batch in pipe]).numpy()


def assert_as_svd(components, values, tolerance, center=True):
    """Compare with numpy. NaN stands for a value that was not measured. Return the cells' scores."""
    mean = np.nanmean(values, axis=0) * center
    centred = np.nan_to_num(values - mean)
    _, singular, right = np.linalg.svd(centred, full_matrices=False)
    n = components.loadings.shape[1]
    expected = right[:n].T * np.sign(right[np.arange(n), np.abs(right[:n]).argmax(axis=1)])
    np.testing.assert_allclose(components.loadings, expected, atol=tolerance)
    np.testing.assert_allclose(components.mean, mean, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(components.variance, singular[:n] ** 2 / (len(values) - 1), rtol=1e-5)
    np.testing.assert_allclose(components.variance_ratio, singular[:n] ** 2 / (singular**2).sum(), rtol=1e-5)
    return centred @ components.loadings.to_numpy()


def assert_as_scanpy(pipe, data, n, tolerance):
    components = pipe.pca("X", n)
    data.X = dense(data.X)
    scanpy.pp.pca(data, n, svd_solver="arpack", dtype="float64")
    signs = np.sign((components.loadings * data.varm["PCs"]).sum().to_numpy())
    assert components.loadings.index.equals(data.var_names)
    np.testing.assert_allclose(components.loadings, data.varm["PCs"] * signs, atol=tolerance)
    for name in ("variance", "variance_ratio"):
        np.testing.assert_allclose(getattr(components, name), data.uns["pca"][name], rtol=1e-5)
    expected = data.obsm["X_pca"] * signs
    scores = scores_of(pipe.project("X", components))
    np.testing.assert_allclose(scores, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.sweep
@pytest.mark.parametrize("max_value", ["not scaled", None, 1.5])
@pytest.mark.parametrize("source", ["simulated", "multiome_bmmc_rna_csc.h5ad"])
def test_equals_scanpy(request, tolerance, source, max_value):
    if source == "simulated":
        data = counts()
        cells = cellpipes.open(data.copy())
    else:
        path = request.getfixturevalue("shared_data") / source
        cells, data = cellpipes.open(path, matrices={"X": "layers/counts"}), anndata.read_h5ad(path)
        data = anndata.AnnData(data.layers["counts"].tocsr(), var=data.var[[]])
    genes = data.var_names[:-150:-1]
    pipe = cells.batch(100).normalize("X").log1p("X")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of empty cells, and of densifying.
        scanpy.pp.normalize_total(data, target_sum=1e4)
        scanpy.pp.log1p(data)
        if max_value != "not scaled":
            pipe = pipe.scale("X", pipe.statistics("X"), max_value=max_value)
            scanpy.pp.scale(data, max_value=max_value)
    assert_as_scanpy(pipe.select("X", genes), data[:, genes].copy(), 6, tolerance)


@pytest.mark.parametrize("source", ["multiome_bmmc_atac_csc.h5ad", "multiome_muon_early_no_obsmap.h5mu"])
def test_lsi_equals_muon(shared_data, tolerance, source):
    matrices = {"X": "layers/counts" if source.endswith("h5ad") else "atac/X"}
    cells = cellpipes.open(shared_data / source, matrices=matrices)
    cells = cells.subset(cells.qc("X")["total_counts"] > 0)
    cells = cells.select("X", cells.batch().statistics("X")["total"] > 0)
    pipe = cells.batch().tfidf("X", cells.batch().statistics("X"))
    data = anndata.AnnData(cells.fetch(np.arange(len(cells)))["X"].to_scipy().astype(np.float64))
    muon.atac.pp.tfidf(data)
    muon.atac.tl.lsi(data, n_comps=8)
    components = pipe.pca("X", 8, center=False)
    signs = np.sign((components.loadings * data.varm["LSI"]).sum().to_numpy())
    np.testing.assert_allclose(components.loadings, data.varm["LSI"] * signs, atol=tolerance)
    np.testing.assert_allclose(components.variance**0.5, data.uns["lsi"]["stdev"], rtol=1e-5)
    scores = pipe.project("X", components)
    scaled = scores_of(scores.scale("X", scores.statistics("X"))) * np.sqrt(len(cells) / (len(cells) - 1))
    np.testing.assert_allclose(scaled, data.obsm["X_lsi"] * signs, atol=30 * tolerance)


@pytest.mark.sweep
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("form", ["sparse", "dense", "scaled", "filled by a map"])
def test_unmeasured_features_and_absent_cells(parts, tolerance, form, center):
    for part in parts:
        part.X = part.X.multiply(part.X > 2).tocsr()
        part.X = part.X.toarray() if form == "dense" else part.X
    protein = counts(30, 5)
    sources = [{"rna": parts[0], "adt": parts[0][:, :5].copy()}, {"adt": protein}, {"rna": parts[1]}]
    pipe = cellpipes.open(sources, join="outer").batch(64).log1p("rna")
    values = np.log1p(with_gaps(parts, pipe.var["rna"].index))
    if form == "scaled":
        pipe = pipe.scale("rna", pipe.statistics("rna"), max_value=0.5)
        deviations = np.nanstd(values, axis=0, ddof=1)
        values = ((values - np.nanmean(values, axis=0)) / np.where(deviations, deviations, 1)).clip(-0.5, 0.5)
    elif form == "filled by a map":
        pipe = pipe.map(lambda batch: {**batch, "rna": (batch["rna"].to_dense() + 1).to_sparse()})
        values += 1
    components = pipe.pca("rna", 4, center=center)
    expected = np.insert(assert_as_svd(components, values, tolerance, center), [150] * 30, 0, axis=0)
    np.testing.assert_allclose(scores_of(pipe.project("rna", components), "rna"), expected, atol=1e-4)


def test_public_files_with_unmeasured_features_and_absent_cells(shared_data):
    names = (
        "multiome_bmmc_rna_csc.h5ad",
        "multiome_bmmc_atac_csc.h5ad",
        "pbmc68k_legacy_compound_obs_raw.h5ad",
    )
    first, atac, second = (shared_data / name for name in names)
    parts = [quietly(anndata.read_h5ad, path) for path in (first, second)]
    genes = parts[0].var_names[:100].union(parts[1].var_names[:100])
    cells = cellpipes.open([{"rna": first}, {"atac": atac}, {"rna": second}], join="outer")
    values = with_gaps(parts, genes)
    filled = anndata.AnnData(np.where(np.isnan(values), np.nanmean(values, axis=0), values))
    scanpy.pp.pca(filled, 5, svd_solver="arpack", dtype="float64")
    pipe = cells.batch().select("rna", genes)
    scores, has_rna = scores_of(pipe.project("rna", pipe.pca("rna", 5)), "rna"), cells.present["rna"]
    expected = filled.obsm["X_pca"] * np.sign((filled.obsm["X_pca"] * scores[has_rna]).sum(axis=0))
    np.testing.assert_allclose(scores[has_rna], expected, atol=1e-4 * np.abs(expected).max())
    assert np.isnan(values).any()
    assert np.unique(scores[~has_rna]).tolist() == [0]


def test_sparse_rows_stay_sparse_after_scale(monkeypatch, data):
    pipe = cellpipes.open(data).batch().log1p("X")
    scaled = pipe.scale("X", pipe.statistics("X"), max_value=3).select("X", data.var_names[::-2])
    values = scores_of(scaled).astype(np.float64)
    monkeypatch.setattr("cellpipes._rowpass.operations.Standardize.instructions", None)
    components = scaled.pca("X", 3)
    expected = assert_as_svd(components, values, 1e-5)
    np.testing.assert_allclose(scores_of(scaled.project("X", components)), expected, atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda pipe, table: pipe.scale("X", table, out="Y").select("Y", [5, 3, 9, 1], out="Z"),
        lambda pipe, table: pipe.scale("X", table, max_value=1, out="Z").densify(),
        lambda pipe, table: pipe.downsample("X", 0.5, out="Z").scale("Z", table, max_value=1).densify(),
        lambda pipe, table: pipe.scale("X", table).reads_to_fragments("X", out="Z"),
        lambda pipe, table: pipe.scale("X", table, out="Z").densify(dtype=torch.int32),
        lambda pipe, table: pipe.select("X", table.index, out="Z").scale("Z", table).binarize("Z", out="Y"),
    ],
)
def test_other_stages_around_scale_mean_what_they_did(build):
    pipe = cellpipes.open(counts(100, 30)).batch(32)
    pipe = build(pipe, pipe.statistics("X"))
    components = pipe.pca("Z", 2)
    expected = assert_as_svd(components, scores_of(pipe, "Z").astype(np.float64), 1e-5)
    projected = pipe.project("Z", components)
    np.testing.assert_allclose(scores_of(projected, "Z"), expected, atol=1e-4)
    for key in set(pipe.var) - {"Z"}:
        np.testing.assert_array_equal(*(scores_of(each.densify(), key) for each in (pipe, projected)))


def test_threads_and_order_change_no_bit(monkeypatch, tolerance):
    monkeypatch.setattr("cellpipes._statistics.pca._FEWEST_VALUES_IN_PART", 1)
    data = counts(300, 200)
    data.X = data.X.multiply(data.X > 3).tocsr()
    cells, results = cellpipes.open(data), []
    for threads, start in [(1, cells.batch(7)), (3, cells.shuffle().batch(64, drop_last=True))]:
        monkeypatch.setattr("cellpipes._engine.engine.usable_cpus", lambda threads=threads: threads)
        with threadpoolctl.threadpool_limits(threads):
            results.append(start.log1p("X").pca("X", 3))
    assert_equal_to_the_bit(*results)


def test_a_parallel_block_changes_no_bit(monkeypatch, tmp_path, tolerance):
    monkeypatch.setattr("cellpipes._statistics.passes._SHARED_BYTES", 0)
    monkeypatch.setattr("cellpipes._statistics.passes._FEWEST_PARTS", 4)
    counts(200, 80).write_h5ad(tmp_path / "counts.h5ad")
    pipe = cellpipes.open(tmp_path / "counts.h5ad").batch().log1p("X")
    pipe = pipe.scale("X", pipe.statistics("X"), max_value=2)
    with ThreadPoolExecutor(2) as pool, cellpipes.parallel(pool):
        divided = pipe.pca("X", 2)
    assert_equal_to_the_bit(divided, pipe.pca("X", 2))


def assert_equal_to_the_bit(*results):
    for field in dataclasses.fields(cellpipes.Components):
        np.testing.assert_array_equal(*(getattr(each, field.name) for each in results))


def test_a_large_mean_does_not_swamp_a_small_variance():
    noise = np.random.default_rng(0).normal(0, [4, 3, 2, 1], (300, 4))
    values = 1e9 + noise
    pipe = cellpipes.open(anndata.AnnData(values)).batch()
    components = pipe.pca("X", 2)
    expected = assert_as_svd(components, values, 1e-5)
    np.testing.assert_allclose(scores_of(pipe.project("X", components)), expected, atol=1e-5)


@pytest.mark.parametrize(("n_cells", "rank"), [(12, 12), (200, 3), (200, 8)])
def test_a_low_rank(tolerance, n_cells, rank):
    values = dense(counts(rank, 100).X)[np.arange(n_cells) % rank]
    components = cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(values))).batch().pca("X", 6)
    expected = np.linalg.eigvalsh(np.cov(values.T))[::-1][:6]
    np.testing.assert_allclose(components.variance, expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(components.loadings.T @ components.loadings, np.eye(6), atol=1e-8)


def test_the_stated_residual_holds_or_is_an_error(monkeypatch):
    values = scipy.sparse.random(300, 5001, 0.01, "csr", random_state=0)
    pipe = cellpipes.open(anndata.AnnData(values)).batch()
    components = pipe.pca("X", 3, center=False)
    loadings, variance = components.loadings.to_numpy(), components.variance.to_numpy()
    residuals = np.linalg.norm(values.T @ (values @ loadings) / 299 - loadings * variance, axis=0)
    assert residuals.max() <= 1e-4 * variance[-1]
    monkeypatch.setattr("cellpipes._statistics.pca._MOST_PASSES", 5)
    with pytest.raises(RuntimeError, match="did not converge"):
        pipe.pca("X", 3)


def test_iteration_does_not_wait_for_its_spare_vectors(monkeypatch):
    # Five components stand out. The next ones lie close together, and would take many more passes.
    passes = []
    call = pca._Multiply.__call__
    monkeypatch.setattr(pca._Multiply, "__call__", lambda *given: passes.append(1) or call(*given))
    values = scipy.sparse.diags(np.r_[np.arange(9, 4, -1) / 3, np.linspace(1, 0, 4996)], format="csr")
    components = cellpipes.open(anndata.AnnData(values)).batch().pca("X", 5, center=False)
    np.testing.assert_allclose(components.variance * 5000, values.data[:5] ** 2, rtol=1e-7)
    assert len(passes) < 20


def test_features_are_matched_by_name(data):
    components = cellpipes.open(data[:, 50:150].copy()).batch().pca("X", 3)
    expected = (dense(data.X)[:, 50:150] - components.mean.to_numpy()) @ components.loadings.to_numpy()
    pipe = cellpipes.open(data[:, ::-1].copy()).batch(100)
    projected = pipe.project("X", pickle.loads(pickle.dumps(components)), out="scores")
    assert list(projected.var["scores"].index) == ["PC1", "PC2", "PC3"]
    assert projected.var["X"].index.equals(data.var_names[::-1])
    for each, key in [(projected, "scores"), (pipe.project("X", components).cache(), "X")]:
        np.testing.assert_allclose(scores_of(each, key), expected, atol=1e-3)

    fewer = cellpipes.open(data[:, 60:].copy()).batch()
    with pytest.raises(KeyError, match=r"lacks 10 of the components' 100 features \(10.0%\).*missing='zero'"):
        fewer.project("X", components)
    with pytest.warns(UserWarning, match="filled with zeros"):
        fewer = fewer.select("X", components.loadings.index, missing="zero")
    expected = (dense(data.X)[:, 60:150] - components.mean.to_numpy()[10:]) @ components.loadings[10:]
    np.testing.assert_allclose(scores_of(fewer.project("X", components)), expected, atol=1e-3)


def test_features_with_no_names_go_by_position(data):
    named = cellpipes.open(data).batch(100)
    foreign = cellpipes.Batches(IterableWrapper(list(named)))
    halved = named.map(lambda batch: {"X": batch["X"].to_dense()[:, :200]})
    for pipe, width in [(foreign, 400), (halved, 200)]:
        components = pipe.pca("X", 2)
        assert components.loadings.index.equals(pd.RangeIndex(width))
        expected = assert_as_svd(components, dense(data.X)[:, :width], 1e-5)
        np.testing.assert_allclose(scores_of(pipe.project("X", components)), expected, atol=1e-3)
    with pytest.raises(ValueError, match="goes by name"):
        foreign.project("X", named.pca("X", 2))
    with pytest.raises(ValueError, match="have 200 features, but 'X' has 400"):
        named.project("X", components)
    with pytest.raises(ValueError, match="built for 200 features, but the batch has 400"):
        list(foreign.project("X", components))


def test_a_checkpoint_must_match_the_components(data):
    pipe = cellpipes.open(data).batch(100)
    with pipe.project("X", pipe.pca("X", 2)).loader() as loader:
        state = loader.state_dict()
    with pipe.project("X", pipe.pca("X", 2, center=False)).loader() as loader:  # noqa: SIM117
        with pytest.raises(ValueError, match="project"):
            loader.load_state_dict(state)


def test_refusals(tolerance, monkeypatch):
    monkeypatch.setattr("cellpipes._statistics.pca._FEWEST_SPARE", 2)  # So that 30 features can iterate.
    values = dense(counts(40, 30).X)

    def pipe_of(values):
        return cellpipes.open(anndata.AnnData(values)).batch()

    for bad, n, message in [
        (values, 0, "positive whole number"),
        (values, 2.5, "positive whole number"),
        (values, 50, "30 features, which is too few for 50"),
        (values[:5], 5, "5 cells have 'X', which is too few for 5"),
        (np.where(np.arange(30) == 7, np.nan, values), 2, "NaN, infinite or huge values in '7'"),
        (np.where(np.arange(30) == 7, np.inf, values), 2, "NaN, infinite or huge values in '7'"),
        (0 * values, 2, "No feature of 'X' varies"),
        (0 * values + 0.1, 2, "No feature of 'X' varies"),
    ]:
        with pytest.raises(ValueError, match=message):
            pipe_of(bad).pca("X", n)
    pipe = pipe_of(values)
    components = pipe.pca("X", 2)
    with pytest.raises(KeyError, match=r"\.pca\(\) found no matrix 'rna'"):
        pipe.pca("rna")
    with pytest.raises(TypeError, match="not a DataFrame"):
        pipe.project("X", components.loadings)
    with pytest.raises(ValueError, match="same features"):
        pipe.project("X", dataclasses.replace(components, mean=components.mean[::-1]))
    with pytest.raises(ValueError, match="finite"):
        pipe.project("X", dataclasses.replace(components, mean=components.mean * np.nan))
    with pytest.raises(MemoryError, match="Pass a lower n"):
        pipe_of(scipy.sparse.csr_matrix((2, 10**6))).pca("X", 10**5)
