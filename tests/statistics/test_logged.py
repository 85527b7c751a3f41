"""Logarithms of logarithms are taken, with a warning. The suite makes any other warning an error."""

import anndata
import numpy as np
import pytest
import scipy.sparse

import cellpipes
from cellpipes._errors import CellpipesWarning
from tests.statistics.samples import counts, dense


def normalized(values, total=1e4):
    return values / values.sum(axis=1, keepdims=True) * total


def fractional(values):
    return values * np.random.default_rng(0).uniform(0.2, 1, values.shape)


def holding(values, is_sparse=True):
    values = values.astype(np.float32)
    return anndata.AnnData(scipy.sparse.csr_matrix(values) if is_sparse else values)


@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize(
    "logged",
    [
        np.log1p,
        lambda values: np.log1p(normalized(values)),
        lambda values: np.log1p(normalized(values))[:, :100],
        lambda values: np.log2(1 + normalized(values, 1e6)),
        lambda values: np.log1p(normalized(fractional(values))),
    ],
    ids=["counts", "normalized", "some_genes", "base_2", "fractional"],
)
def test_logged_values_are_logged_again_with_a_warning(data, logged, is_sparse):
    values = logged(dense(data.X))
    with pytest.warns(CellpipesWarning, match="already logged") as seen:
        pipe = cellpipes.open(holding(values, is_sparse)).batch(240).log1p("X")
    assert seen[0].filename == __file__
    np.testing.assert_allclose(next(iter(pipe.densify()))["X"], np.log1p(values), rtol=1e-5)


@pytest.mark.parametrize(
    "unlogged",
    [np.asarray, normalized, lambda values: normalized(values, 1), fractional, np.sign, np.zeros_like],
    ids=["counts", "normalized", "shares", "fractional", "binary", "zeros"],
)
def test_other_values_get_no_warning(data, unlogged):
    values = unlogged(dense(data.X))
    [batch] = cellpipes.open(holding(values)).batch(240).log1p("X").densify()
    np.testing.assert_allclose(batch["X"], np.log1p(values), rtol=1e-5)


def test_one_logged_file_of_a_list_is_named(tmp_path):
    paths = [tmp_path / f"part{number}.h5ad" for number in range(5)]
    for number, path in enumerate(paths):
        values = dense(counts(30, seed=number).X)
        holding(np.log1p(values) if number == 3 else values).write_h5ad(path)
    cells = cellpipes.open(paths)
    for some in (cells.shuffle(seed=0), cells.subset(slice(100, None)), cells.cache()):
        with pytest.warns(CellpipesWarning, match=r"a few cells of '[^']*part3[^']*'\. If"):
            some.batch(50).normalize("X").log1p("X")
    assert len(list(cells.subset(slice(0, 90)).batch(50).log1p("X"))) == 2


def test_every_stage_that_takes_logarithms_warns_after_another(data):
    raw = cellpipes.open(data).batch(240)
    table, logged = raw.statistics("X"), raw.log1p("X", out="logged").select("logged", range(400))
    for add in (logged.log1p, logged.clr, lambda key: logged.tfidf(key, table)):
        with pytest.warns(CellpipesWarning, match=r"already logged, by \.log1p"):
            add("logged")
        add("X")


def test_few_files_of_a_remote_list_are_read(tmp_path, web):
    paths = [tmp_path / f"part{number:02}.h5ad" for number in range(12)]
    for path in paths:
        holding(np.log1p(np.random.default_rng(0).poisson(2, (600, 400)))).write_h5ad(path)
    pipe = cellpipes.open([web.url(path) for path in paths]).batch(50)
    web.requests.clear()
    with pytest.warns(CellpipesWarning, match=r"part00.* and 1 more"):
        pipe.log1p("X")
    assert 0 < len(web.requests) <= 12
    assert len({path for path, _ in web.requests}) <= 4
