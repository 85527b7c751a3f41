"""`scale`, `tfidf`, `clr` and `normalize(totals=)`, against scanpy and muon."""

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse
import torch
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from tests.references import muon

pytestmark = pytest.mark.filterwarnings(
    "ignore:Some cells have zero counts", "ignore:.*filled with zeros", "ignore:.*divide:RuntimeWarning"
)


def statistics_of(values, names):
    """NaN stands for a value that was not measured."""
    table = pd.DataFrame(np.asarray(values, np.float64), columns=names)
    return pd.DataFrame(
        {"mean": table.mean(), "var": table.var(), "n_cells": (table.abs() > 0).sum(), "total": table.sum()}
    )


def by_library(function, values, **options):
    data = anndata.AnnData(np.array(values, np.float64))
    function(data, **options)
    return data.X.toarray() if scipy.sparse.issparse(data.X) else data.X


def gathered(pipe, key="X"):
    return np.concatenate([batch[key].cpu() for batch in pipe.densify(key)])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-6)


def counts(n_cells=12, width=6):
    values = np.random.default_rng(0).poisson(2, (n_cells, width)).astype(np.float32)
    return anndata.AnnData(
        scipy.sparse.csr_matrix(values), var={"var_names": [f"g{i}" for i in range(width)]}
    )


COUNTS = counts().X.toarray()
STATISTICS = statistics_of(COUNTS, counts().var_names)
SIGNAC = {"log_tf": False, "log_idf": False, "log_tfidf": True}
# How to add each stage, given the statistics of the counts and of their logarithms, and its reference.
STAGES = {
    "scale": (lambda pipe, plain, _: pipe.scale("X", plain), sc.pp.scale, {}),
    "clipped": (
        lambda pipe, plain, _: pipe.scale("X", plain, max_value=0.5),
        sc.pp.scale,
        {"max_value": 0.5},
    ),
    "muon": (lambda pipe, plain, _: pipe.tfidf("X", plain), muon.atac.pp.tfidf, {}),
    "signac": (lambda pipe, plain, _: pipe.tfidf("X", plain, method="signac"), muon.atac.pp.tfidf, SIGNAC),
    "clr by cell": (lambda pipe, *_: pipe.clr("X"), muon.prot.pp.clr, {"axis": 1}),
    "clr by feature": (lambda pipe, _, logged: pipe.clr("X", logged), muon.prot.pp.clr, {}),
}


@pytest.fixture(scope="module")
def real_counts(shared_data):
    peaks = anndata.read_h5ad(shared_data / "multiome_bmmc_atac_csc.h5ad")
    proteins = anndata.read_h5ad(shared_data / "citeseq_pbmc10k_dense_lzf_protein_in_obsm.h5ad")
    return {
        ("multiome_bmmc_atac_csc.h5ad", "layers/counts"): peaks.layers["counts"].toarray(),
        ("citeseq_pbmc10k_dense_lzf_protein_in_obsm.h5ad", "obsm/protein_expression"): np.asarray(
            proteins.obsm["protein_expression"]
        ),
    }


@pytest.mark.parametrize("stage", STAGES)
def test_real_peaks_and_proteins_equal_scanpy_and_muon(shared_data, real_counts, stage, device):
    add, reference, options = STAGES[stage]
    for (name, element), values in real_counts.items():
        pipe = cellpipes.open(shared_data / name, matrices={"X": element}).batch(64).to(device)
        tables = [statistics_of(each, pipe.var["X"].index)[::-1] for each in (values, np.log1p(values))]
        expected = np.nan_to_num(
            by_library(reference, values, **options)
        )  # muon divides empty cells by zero.
        assert_close(gathered(add(pipe, *tables)), expected)


@pytest.fixture(scope="module")
def atlas(shared_data):
    """Three files of real RNA: with some genes, with none, and with others. Some cells lack the RNA too."""
    rna = anndata.read_h5ad(shared_data / "multiome_bmmc_rna_csc.h5ad")
    values = rna.layers["counts"].toarray().astype(np.float32)
    values = pd.DataFrame(values, rna.obs_names, rna.var_names).iloc[
        :30, np.argsort(-values.sum(axis=0))[:40]
    ]
    files, parts = [], []
    for cells, genes in [
        (slice(0, 14), slice(0, 30)),
        (slice(14, 17), None),
        (slice(17, 30), slice(39, 9, -1)),
    ]:
        barcodes = values.index[cells]
        modalities = {"other": anndata.AnnData(pd.DataFrame({"o": np.float32(1)}, barcodes))}
        if genes:
            parts.append(values.iloc[cells, genes].drop(barcodes[[1, 5]]))
            modalities["X"] = anndata.AnnData(parts[-1])
            modalities["X"].X = scipy.sparse.csr_matrix(parts[-1])
        files.append(mudata.MuData(modalities))
    cells = cellpipes.open(files, join="outer", matrices={"X": "mod/X/X"})
    return cells, pd.concat(parts).reindex(index=cells.obs.index, columns=cells.var["X"].index), parts


def scaled_where_measured(table):
    columns = {
        name: pd.Series(by_library(sc.pp.scale, own.to_frame(), max_value=2)[:, 0], own.index)
        for name, own in ((name, column.dropna()) for name, column in table.items())
    }
    return pd.DataFrame(columns).reindex_like(table).fillna(0)


def test_what_was_not_measured_stays_zero_and_is_left_out_of_clr(atlas, packed_device):
    cells, table, parts = atlas
    genes = ["new", *table.columns[::-2]]
    by_cell = [part * 0 + by_library(muon.prot.pp.clr, part, axis=1) for part in parts]
    expected = {"scaled": scaled_where_measured(table), "clr": pd.concat(by_cell).reindex_like(table)}

    def build(pipe):
        pipe = pipe.scale("X", statistics_of(table, table.columns), max_value=2, out="scaled")
        pipe = pipe.select("X", ["new", *table.columns], missing="zero").clr("X", out="clr")
        return pipe.select("scaled", genes, missing="zero").select("clr", genes).densify("clr")

    start = cells.subset(np.arange(30)[::-1]).batch(16)
    for pipe in (build(start), build(start.map(dict)), build(start).to(packed_device)):
        batches = list(pipe)
        for key, values in expected.items():
            found = torch.cat([batch[key] for batch in batches]).cpu()
            assert_close(found, values.reindex(columns=genes).fillna(0)[::-1])


def test_workers_send_sparse_rows_and_scale_follows_a_map_that_drops_cells(atlas):
    cells, table, _ = atlas
    pipe = cells.batch(10).scale("X", statistics_of(table, table.columns), max_value=2)
    assert repr(pipe).index("-- workers") < repr(pipe).index("scale('X', max_value=2)")
    assert "each batch, about 1.76 KB:\n    X: dense float32 (10, 40)" in repr(pipe)
    with pipe.loader(workers=1) as loader:
        assert_close(torch.cat([batch["X"] for batch in loader]), scaled_where_measured(table))

    def after(function):
        return (
            cells.batch(10)
            .densify()
            .map(function)
            .scale("X", statistics_of(table, table.columns), max_value=2)
        )

    found = gathered(after(lambda batch: {key: value[1::2] for key, value in batch.items()}))
    assert_close(found, scaled_where_measured(table)[1::2])
    for lost in ("index", "X_present"):
        with pytest.raises(KeyError, match=f"needs the batch's '{lost}' to tell"):
            list(after(lambda batch, lost=lost: {key: batch[key] for key in batch.keys() - {lost}}))


def test_a_mix_of_sources_whose_files_cannot_be_told_apart_is_refused():
    def stacked(split):
        return cellpipes.open([counts()[:split, :4].copy(), counts()[split:].copy()], join="outer").batch()

    with pytest.raises(ValueError, match="before you combine them"):
        stacked(3).concat(stacked(8)).scale("X", STATISTICS)


def test_training_statistics_serve_a_file_with_other_features():
    training = COUNTS.astype(np.float64) * [1, 0, 1, np.nan, 1, 1]  # One has no counts, and one no cells.
    plain, logged = (statistics_of(each, STATISTICS.index) for each in (training, np.log1p(training)))
    pipe = cellpipes.open(counts()[:, [3, 1, 0]].copy()).batch(5)
    pipe, values = pipe.select("X", ["g0", "g1", "g3", "g4", "new"], missing="zero"), COUNTS[:, [0, 1, 3]]
    tf = 1e4 * values[:, 0] / values.sum(axis=1).clip(min=1)
    for stage, first, second in [
        ("scale", by_library(sc.pp.scale, COUNTS)[:, 0], values[:, 1]),
        ("muon", np.log1p(tf) * np.log1p(12 / values[:, 0].sum()), np.zeros(12)),
        ("signac", np.log1p(tf * 12 / values[:, 0].sum()), np.zeros(12)),
        ("clr by feature", by_library(muon.prot.pp.clr, COUNTS)[:, 0], np.log1p(values[:, 1])),
    ]:
        with pytest.warns(UserWarning, match="NaN for 1 of the 5 features of 'X', such as 'g3'"):
            built = STAGES[stage][0](pipe, plain, logged)
        assert_close(gathered(built), np.pad(np.stack([first, second], axis=1), ((0, 0), (0, 3))))


def test_repeated_names_and_unknown_features_match_by_position():
    data, expected = counts(), by_library(sc.pp.scale, COUNTS)
    data.var_names = ["twin", "twin", *data.var_names[2:]]
    table, pipe = STATISTICS.set_axis(data.var_names), cellpipes.open(data).batch()
    assert_close(gathered(pipe.scale("X", table)), expected)
    with pytest.raises(ValueError, match="'twin' occurs more than once"):
        pipe.scale("X", table[1:])
    other = cellpipes.Batches(IterableWrapper([{"X": data.X, "X_present": np.arange(12) > 0}]))
    with pytest.raises(ValueError, match="have no known names"):
        other.scale("X", table)
    scaled = other.scale("X", table.reset_index(drop=True))
    assert_close(gathered(scaled), expected * (np.arange(12) > 0)[:, None])
    for add in (other.scale, other.tfidf, other.clr):
        with pytest.raises(ValueError, match="built for 5 features, but the batch has 6"):
            list(add("X", table[1:].reset_index(drop=True)))


def test_stages_after_scale_see_its_dense_values(packed_device):
    scaled = by_library(sc.pp.scale, COUNTS, max_value=0.9)
    start = cellpipes.open(counts()).assign(total=np.arange(1, 13)).batch(5)
    for pipe in (start, start.to(packed_device)):
        pipe = pipe.scale("X", STATISTICS, max_value=0.9)
        found = gathered(pipe.log1p("X").normalize("X", 2, totals="total"))
        assert_close(found, np.log1p(scaled) * 2 / np.arange(1, 13)[:, None])
        tokens = torch.cat([batch["X_tokens"] for batch in pipe.tokenize("X", 6)])
        ranked = [[at for at in np.argsort(-row, kind="stable") if row[at]] for row in scaled]
        assert [row[row >= 0].tolist() for row in tokens] == ranked


def test_totals_over_all_genes_normalize_a_cache_of_a_few(shared_data, packed_device):
    data = sc.read_10x_h5(shared_data / "tenx_v3_descending_indices.h5")[:20].copy()
    data.obs["total"], genes = data.X.sum(axis=1).A1, data.var_names[np.argsort(-data.X.sum(axis=0).A1)[:9]]
    narrow = cellpipes.open(data, obs=["total"]).select("X", genes)
    sc.pp.normalize_total(normalized := data.copy(), target_sum=100)
    expected = normalized[:, genes].X.toarray()
    for cells, workers in [(narrow, 1), (narrow.cache(), 0), (narrow.cache(device=packed_device), 0)]:
        pipe = cells.batch(8).normalize("X", 100, totals="total")
        with pipe.to(packed_device).loader(workers) as loader:
            assert_close(torch.cat([batch["X"].to_dense().cpu() for batch in loader]), expected)
        assert_close(gathered(pipe.to(packed_device)), expected)


def test_a_cell_that_lacks_the_matrix_needs_no_total(atlas, packed_device):
    cells, table, _ = atlas
    pipe = cells.assign(total=table.sum(axis=1, min_count=1)).batch(30).densify()
    for start in (pipe, pipe.to(packed_device)):
        found = gathered(start.normalize("X", totals="total"))
        assert_close(found, by_library(sc.pp.normalize_total, table.fillna(0), target_sum=1e4))


def test_large_batches_give_each_row_its_own_total(tmp_path):
    """They are read in slices and filled in parts, past the CPU's cache."""
    values = np.random.default_rng(0).integers(0, 2, (2100, 4000), np.uint8).astype(np.float32)
    anndata.AnnData(matrix := scipy.sparse.csr_matrix(values)).write_h5ad(tmp_path / "cells.h5ad")
    totals, means = np.arange(1, 2101, dtype=np.float32), np.linspace(0, 1, 4000, dtype=np.float32)
    table = pd.DataFrame({"mean": means, "var": 4}, np.arange(4000).astype(str))
    for source in (tmp_path / "cells.h5ad", anndata.AnnData(matrix), anndata.AnnData(values)):
        pipe = cellpipes.open(source).assign(t=totals).batch(2100).normalize("X", 100, totals="t")
        with pipe.scale("X", table).loader(threads=2) as loader:
            [batch] = loader
        assert np.abs(batch["X"].numpy() - (values * (100 / totals[:, None]) - means) / 2).max() < 1e-5


def test_half_floats_do_not_overflow_within_tfidf():
    pipe = cellpipes.open(counts()).batch().densify(dtype=torch.float16)
    [batch] = pipe.tfidf("X", STATISTICS.assign(mean=1e-3), method="signac")
    assert batch["X"].dtype == torch.float16
    np.testing.assert_allclose(batch["X"], np.log1p(1e7 * COUNTS / COUNTS.sum(axis=1)[:, None]), rtol=1e-3)


def test_clr_takes_values_whose_product_would_overflow():
    values = np.float32([[3e30] * 70, [-0.5, -0.25] * 35])
    found = gathered(cellpipes.open(anndata.AnnData(values)).batch().clr("X"))
    assert_close(found, by_library(muon.prot.pp.clr, values, axis=1))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda pipe: pipe.scale("X", STATISTICS["mean"]), TypeError, "DataFrame by feature.*Series"),
        (lambda pipe: pipe.scale("X", pd.concat({"a": STATISTICS})), ValueError, "choose one group"),
        (lambda pipe: pipe.scale("X", STATISTICS[["mean"]]), KeyError, "column 'var'"),
        (lambda pipe: pipe.scale("X", STATISTICS.astype(str)), TypeError, "not numbers"),
        (lambda pipe: pipe.scale("X", STATISTICS[1:]), KeyError, "lacks 1 of the 6.*'g0'"),
        (
            lambda pipe: pipe.scale("X", STATISTICS.reset_index()),
            KeyError,
            r"named like \[0, 1, 2\].*index_col=0",
        ),
        (lambda pipe: pipe.scale("X", pd.concat([STATISTICS] * 2)), ValueError, "more than once"),
        (lambda pipe: pipe.scale("X", STATISTICS.assign(var=np.nan)), ValueError, "NaN for 6 of the 6"),
        (lambda pipe: pipe.scale("X", STATISTICS.assign(var=np.inf)), ValueError, "infinite"),
        (lambda pipe: pipe.scale("X", STATISTICS.assign(var=-1)), ValueError, "negative var"),
        (lambda pipe: pipe.scale("X", STATISTICS, max_value=-1), ValueError, "max_value"),
        (lambda pipe: pipe.tfidf("X", STATISTICS, method="seurat"), ValueError, '"muon" or "signac"'),
        (lambda pipe: pipe.tfidf("X", STATISTICS.assign(mean=-1)), ValueError, "statistics of counts"),
        (lambda pipe: pipe.clr("X", STATISTICS.assign(mean=400)), ValueError, "logged counts"),
        (lambda pipe: pipe.normalize("X", totals=np.ones(12)), TypeError, "assign"),
        (lambda pipe: pipe.normalize("X", totals="n"), KeyError, r"obs=\['n'\]"),
        (lambda pipe: pipe.normalize("X", totals="text"), TypeError, "labels, not numbers"),
        (lambda pipe: pipe.normalize("X", totals="gaps"), ValueError, r"2 of the cells, such as '1' \(nan\)"),
        (lambda pipe: list(pipe.map(dict).normalize("X", totals="n")), KeyError, "no 'n' in the batch"),
        (lambda pipe: list(pipe.map(dict).normalize("X", totals="X")), TypeError, "needs numbers"),
        (
            lambda pipe: list(pipe.map(lambda b: b | {"n": [1]}).normalize("X", totals="n")),
            ValueError,
            "12 cells",
        ),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build(cellpipes.open(counts()).assign(text="7", gaps=[0, np.nan, -1, *range(9)]).batch(12))


def test_a_checkpoint_fits_only_the_same_options_and_statistics():
    start, other = cellpipes.open(counts()).assign(a=1, b=2).batch(4), STATISTICS * 2
    pipes = [start.normalize("X", totals=totals) for totals in (None, "a", "b")]
    pipes += [add(start, table, table) for table in (STATISTICS, other) for add, _, _ in STAGES.values()]
    states = [pipe.loader().state_dict() for pipe in pipes]
    assert states[0]["identity"]["transforms"] == "normalize:X:X:10000.0"
    assert len({state["identity"]["transforms"] for state in states}) == len(pipes) - 1  # clr by cell twice.
    start.scale("X", STATISTICS[::-1] * (1 + 1e-15)).loader().load_state_dict(states[3])
    with pytest.raises(ValueError, match="transforms"):
        start.scale("X", other).loader().load_state_dict(states[3])


def test_repr_shows_one_pass_that_selects_first():
    pipe = cellpipes.open(counts()).assign(total=1).batch()
    scaled = (
        pipe.normalize("X", totals="total").log1p("X").scale("X", STATISTICS).select("X", [1, 0]).densify()
    )
    steps = "select 2, given total, scale, log1p, densify, standardize]"
    assert f"X: [read, {steps}" in repr(scaled)
    assert f"X: [decode, {steps}, on the device" in repr(scaled.to("cuda"))
    assert "normalize('X', target_sum=10000, totals='total')" in repr(scaled)
    assert "Y: [read X, sum, scale, log1p, multiply]" in repr(pipe.tfidf("X", STATISTICS, out="Y"))
    assert "X: [read, log mean, scale, log1p]" in repr(pipe.clr("X"))


def test_saved_statistics_serve_features_that_are_named_by_numbers(tmp_path):
    data = counts()
    data.var_names = ["7157", "672", "1956", "1", "0", "2"]
    statistics_of(COUNTS, data.var_names)[::-1].to_csv(tmp_path / "genes.csv")
    pipe = cellpipes.open(data).batch().scale("X", pd.read_csv(tmp_path / "genes.csv", index_col=0))
    assert_close(gathered(pipe), by_library(sc.pp.scale, COUNTS))
