import warnings

import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.sparse
import skmisc.loess

import cellpipes
from cellpipes._statistics.variable import FLAVORS, loess, variable_features
from tests.statistics.samples import by_scanpy, chosen, counts, dense


@pytest.mark.parametrize("batch", [None, "donor"])
@pytest.mark.parametrize("flavor", FLAVORS)
def test_as_scanpy(data, flavor, batch):
    values = dense(data.X).astype(np.float32)
    # An outlier to cap, a gene that no cell has, and one that a batch lacks.
    values[3, 20], values[:, 21], values[data.obs["donor"] == "a", 22] = 5000, 0, 0
    data.X = scipy.sparse.csr_matrix(values)
    cells, expected = cellpipes.open(data), by_scanpy(data, 60, flavor, batch)
    with warnings.catch_warnings(action="error"):
        found = cells.highly_variable("X", 60, flavor=flavor, batch=batch)
    pd.testing.assert_index_equal(found, chosen(expected))
    table = variable_features(cells._selection, "X", 60, flavor, batch)
    np.testing.assert_allclose(table["score"], expected["score"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("flavor", FLAVORS)
def test_cells_that_lack_the_modality_are_left_out(paired, flavor):
    found = cellpipes.open(paired).highly_variable("rna", 60, flavor=flavor, batch="donor")
    assert found.equals(chosen(by_scanpy(paired["rna"], 60, flavor, "donor")))


@pytest.mark.parametrize("flavor", FLAVORS)
def test_each_file_of_an_outer_join_scores_what_it_measured(parts, flavor):
    cells = cellpipes.open(parts, join="outer", source="file")
    table = variable_features(cells._selection, "X", 60, flavor, "file")
    scores = pd.concat([by_scanpy(part, 60, flavor)["score"] for part in parts], axis=1)
    np.testing.assert_allclose(table["score"], scores.mean(axis=1)[table.index], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("flavor", FLAVORS)
def test_values_that_are_not_counts(data, flavor):
    data.X.data[-1] = 0.5
    with pytest.warns(UserWarning, match="takes raw counts") as seen:
        assert len(cellpipes.open(data).highly_variable("X", 10, flavor=flavor)) == 10
    assert seen[0].filename == __file__
    for value in (np.nan, -1):
        data.X.data[-1] = value
        with pytest.raises(ValueError, match="has NaN, infinite or negative"):
            cellpipes.open(data).highly_variable("X", 10, flavor=flavor)


@pytest.mark.parametrize("flavor", FLAVORS)
def test_more_than_there_are_gives_all_that_vary(data, flavor):
    # So many are never expressed that some of Cell Ranger's bins coincide.
    data.X = scipy.sparse.csr_matrix(dense(data.X).astype(np.float32) * (np.arange(400) < 300))
    with pytest.warns(UserWarning, match="Only 300 of the 400 features vary") as seen:
        assert cellpipes.open(data).highly_variable("X", flavor=flavor).equals(data.var_names[:300])
    assert seen[0].filename == __file__


def test_a_repeated_name_is_refused_only_among_the_chosen(data):
    ranked = by_scanpy(data, 21, "seurat_v3").sort_values("score", ascending=False).index
    data.var_names = data.var_names.where(data.var_names != ranked[-1], ranked[20])
    cells = cellpipes.open(data)
    assert set(cells.highly_variable("X", 20)) == set(ranked[:20])
    with pytest.raises(ValueError, match=f"share the names '{ranked[20]}'"):
        cells.highly_variable("X", 21)
    unique = cells.select("X", ~cells.var["X"].index.duplicated(keep=False))
    assert len(unique.highly_variable("X", 21)) == 21


def test_ties_between_batches_keep_stored_order():
    data, n_tied = counts(400), 0
    parts = [by_scanpy(data[data.obs["day"] == day], 400, "seurat_v3") for day in (0, 1)]
    ranks, cells = pd.concat([part["highly_variable_rank"] for part in parts], axis=1), cellpipes.open(data)
    for n in range(20, 200, 9):
        top = ranks.where(ranks < n)
        table = pd.DataFrame({"rank": top.median(axis=1), "lacking": top.isna().sum(axis=1)})
        table = table.sort_values(["rank", "lacking"])
        n_tied += table.iloc[n - 1].equals(table.iloc[n])
        assert set(cells.highly_variable("X", n, batch="day")) == set(table.index[:n])
    assert n_tied >= 3


def test_cells_of_no_batch_are_refused(data):
    data.obs.loc[data.obs_names[:7], "donor"] = None
    with pytest.raises(ValueError, match="7 cells have no 'donor'"):
        cellpipes.open(data).highly_variable("X", 10, batch="donor")


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("size", [20, 21, 57, 400, 5000])
def test_loess_is_netlibs(size, is_tied):
    n_compared = 0
    for seed in range(10):
        random = np.random.default_rng(seed)
        totals = random.lognormal(2.5, 1.5, size)
        x = np.log10(np.ceil(totals) if is_tied else totals)
        y, span = x + 0.2 * x**2 + random.normal(0, 0.2, size), (0.3, 0.5, 0.75, 1.0)[seed % 4]
        model = skmisc.loess.loess(x, y, span=span, degree=2)
        try:
            model.fit()
        except ValueError:
            assert loess(x, y, span) is None
        else:
            np.testing.assert_allclose(loess(x, y, span), model.outputs.fitted_values, atol=1e-8)
            n_compared += 1
    assert n_compared >= 5


def test_the_number_of_local_fits_does_not_grow_with_the_features(monkeypatch):
    fit, calls = np.linalg.lstsq, []
    monkeypatch.setattr(np.linalg, "lstsq", lambda *given, **named: calls.append(1) or fit(*given, **named))
    x = np.log10(np.ceil(np.random.default_rng(0).lognormal(3, 1, 200_000)))
    np.testing.assert_allclose(loess(x, x**2, 0.3), x**2, atol=1e-8)
    assert len(calls) <= 34


@pytest.mark.parametrize("flavor", FLAVORS)
def test_tiny_and_degenerate_batches(data, flavor):
    plain = cellpipes.open(data).subset(slice(1, None)).highly_variable("X", 30, flavor=flavor)
    alone = cellpipes.open(data).assign(well=np.minimum(np.arange(240), 1))
    assert alone.highly_variable("X", 30, flavor=flavor, batch="well").equals(plain)
    with pytest.raises(ValueError, match="varies among these 240 cells, within any batch"):
        alone.assign(well=np.arange(240)).highly_variable("X", flavor=flavor, batch="well")
    for n_cells, n_genes in [(2, 400), (3, 25), (50, 2), (50, 5)]:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            assert len(cellpipes.open(counts(n_cells, n_genes)).highly_variable("X", 2, flavor=flavor)) == 2


def test_a_wider_span_serves_where_scanpys_fails():
    data = counts(20)
    data.X = scipy.sparse.csr_matrix(
        np.hstack([dense(data.X)[:, :250], np.eye(20)[:, np.arange(150) % 20]]), dtype="f4"
    )
    with pytest.raises(ValueError, match=r"singularities|condition number|neighborhood|svddc"):
        scanpy.pp.highly_variable_genes(data, n_top_genes=30, flavor="seurat_v3")
    scanpy.pp.highly_variable_genes(data, n_top_genes=30, flavor="seurat_v3", span=0.5)
    with pytest.warns(UserWarning, match="smoother trend"):
        assert cellpipes.open(data).highly_variable("X", 30).equals(chosen(data.var))


def test_a_parabola_stands_in_where_loess_cannot_fit():
    data = counts(100, 10)
    with pytest.warns(UserWarning, match="too few cells or features in the batches '0', '1' for the usual"):
        cellpipes.open(data).highly_variable("X", 3, batch="day")
    with pytest.warns(UserWarning, match="smoother trend"):
        table = variable_features(cellpipes.open(data)._selection, "X", 3, "seurat_v3", None)
    x, y = np.log10(dense(data.X).mean(axis=0)), np.log10(dense(data.X).var(axis=0, ddof=1))
    np.testing.assert_allclose(table["score"], 10 ** (y - np.polyval(np.polyfit(x, y, 2), x)))


def test_mistakes(data):
    cells = cellpipes.open(data)
    with pytest.raises(ValueError, match="Did you mean 'cell_ranger'"):
        cells.highly_variable("X", flavor="cellranger")
    with pytest.raises(ValueError, match="n must be 1 or more"):
        cells.highly_variable("X", 0)
    with pytest.raises(KeyError, match="no obs column 'batch'"):
        cells.highly_variable("X", batch="batch")
    with pytest.raises(TypeError, match=r"needs cells from cellpipes\.open"):
        cellpipes.indexed(np.arange(3)).highly_variable("X")
