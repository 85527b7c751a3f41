"""A `.map` that reorders a matrix's columns is refused where something after it goes by their names."""

import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse
import torch

import cellpipes
from cellpipes._torch import feature_order

GENES = [f"gene{number}" for number in range(30)]
COUNTS = np.float32(np.random.default_rng(0).poisson(0.8, (96, 30)))
ORDER = np.random.default_rng(1).permutation(30)
SWAP = [1, 0, *range(2, 30)]


def refused():
    return pytest.raises(ValueError, match=r"has reordered the columns of .*\.select\(")


def batches(values=COUNTS, size=32):
    var = pd.DataFrame(index=GENES)
    return cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(values), var=var)).batch(size)


def on_x(function):
    return lambda batch: {**batch, "X": function(batch["X"])}


def reorder(batch):
    return {**batch, "X": batch["X"][:, ORDER]}


BY_NAME = {
    "select": lambda pipe: list(pipe.select("X", GENES[:5])),
    "select by a mask with names": lambda pipe: list(pipe.select("X", pd.Series(ORDER < 5, GENES))),
    "scale": lambda pipe: list(pipe.scale("X", batches().statistics("X"))),
    "tfidf": lambda pipe: list(pipe.tfidf("X", batches().statistics("X"))),
    "clr": lambda pipe: list(pipe.clr("X", batches().log1p("X").statistics("X"))),
    "project": lambda pipe: list(pipe.project("X", batches().pca("X", 2))),
    "vocabulary": lambda pipe: list(pipe.tokenize("X", 4, vocabulary=pd.Series(range(30), GENES))),
    "scales of tokens": lambda pipe: list(pipe.tokenize("X", 4, scale=dict.fromkeys(GENES, 2.0))),
    "statistics": lambda pipe: pipe.statistics("X"),
    "pca": lambda pipe: pipe.pca("X", 2),
    "to_anndata": lambda pipe: pipe.to_anndata(),
    "under another key": lambda pipe: list(pipe.select("X", range(9), out="few").select("few", GENES[:2])),
    "after another map": lambda pipe: list(pipe.map(dict).select("X", GENES[:5])),
    "after third-party stages": lambda pipe: list(pipe.filter(bool).concat(pipe).select("X", GENES[:5])),
}


@pytest.mark.parametrize("use", BY_NAME.values(), ids=BY_NAME)
def test_all_that_goes_by_name_refuses_it(use):
    dense = batches().densify()
    use(dense.map(on_x(lambda x: x * 2)))
    with refused():
        use(dense.map(reorder))


def test_one_branch_of_a_fork_goes_by_name():
    def zipped(function):
        first, second = batches().densify().map(function).fork(2, buffer_size=1)
        return list(first.select("X", GENES[:5]).zip(second))

    for few, whole in zipped(dict):
        torch.testing.assert_close(few["X"], whole["X"][:, :5])
    with refused():
        zipped(reorder)


def in_place(batch):
    batch["X"].copy_(batch["X"][:, ORDER])
    return batch


def some_cells_backwards(batch):
    return {"X": batch["X"][3:].flip(0)[:, ORDER], "index": batch["index"][3:].flip(0)}


@pytest.mark.parametrize(
    "function",
    [
        on_x(lambda x: x[:, SWAP]),
        on_x(lambda x: x.flip(1).to(torch.bfloat16)),
        on_x(lambda x: (x / x.sum(1, keepdim=True)).log1p()[:, ORDER]),
        on_x(lambda x: x.numpy()[:, ORDER]),
        on_x(lambda x: x[:, ORDER].to_sparse()),
        lambda batch: reorder(batch) if batch["index"][0] == 64 else batch,
        in_place,
        some_cells_backwards,
    ],
)
def test_any_way_of_reordering_dense_rows(function):
    with refused():
        list(batches().densify().map(function).select("X", GENES[:5]))


@pytest.mark.parametrize("convert", [cellpipes.CSR.to_scipy, cellpipes.CSR.to_dense])
def test_sparse_rows(convert):
    with refused():
        list(batches().map(on_x(lambda x: convert(x)[:, ORDER])).select("X", GENES[:5]))


@pytest.mark.parametrize(
    "values",
    [COUNTS + 0.5, COUNTS[:1], COUNTS * (np.arange(96) > 3)[:, None]],
    ids=["no zeros", "one cell", "empty cells first"],
)
def test_small_batches_that_show_little(values):
    with refused():
        list(batches(values, size=4).densify().map(reorder).select("X", GENES[:5]))


def test_on_a_device_and_after_pickling(device):
    pipe = batches().to(device).densify().map(reorder).select("X", GENES[:5])
    with refused():
        list(pickle.loads(pickle.dumps(pipe)).loader())


def test_a_file_gets_no_wrong_names(tmp_path):
    pipe = batches().densify().map(lambda batch: {**batch, "moved": batch["X"][:, ORDER]})
    with refused():
        pipe.write(tmp_path / "out.h5ad", X="X", layers="moved")
    assert not list(tmp_path.iterdir())
    np.testing.assert_array_equal(pipe.to_anndata(X="X", obsm="moved").obsm["moved"], COUNTS[:, ORDER])


def test_what_goes_by_position_may_follow_it():
    pipe = batches(size=96).densify().map(reorder)
    pipe.select("X", GENES[:5])  # Its check must not reach the pipe that it was made from.
    (batch,) = pipe.select("X", [4, 2]).tokenize("X", 1)
    np.testing.assert_array_equal(batch["X"], COUNTS[:, ORDER[[4, 2]]])
    loadings = pd.DataFrame(np.eye(30, 2), columns=["a", "b"])
    components = cellpipes.Components(loadings, pd.Series(np.zeros(30)), pd.Series(), pd.Series())
    totals = pipe.project("X", components).statistics("X")["total"]
    np.testing.assert_array_equal(totals, COUNTS[:, ORDER[:2]].sum(0))


def test_a_function_that_keeps_the_order_gives_scanpys_values():
    def backwards_and_logged(batch):
        return {"X": batch["X"].flip(0).log1p(), "index": batch["index"].flip(0)}

    pipe = batches().densify().map(backwards_and_logged)
    found = pipe.scale("X", pipe.statistics("X").iloc[::-1]).select("X", GENES[::-3]).to_anndata()
    assert found.var_names.tolist() == GENES[::-3]
    np.testing.assert_allclose(found.X, sc.pp.scale(np.log1p(COUNTS))[:, ::-3], atol=1e-5)


@pytest.mark.parametrize("size", [1, 8])
def test_noise_is_no_reordering_and_keeps_its_draws(size):
    def flip_some(batch, rng):
        is_flipped = torch.from_numpy(rng.random(batch["X"].shape) < 0.2)
        return {**batch, "X": batch["X"].where(~is_flipped, 1 - batch["X"])}

    pipe = batches(size=size).binarize("X").densify().map(dict).map(flip_some, rng=True)
    by_name, by_position = (list(pipe.select("X", chosen)) for chosen in (GENES[:9], range(9)))
    torch.testing.assert_close(by_name, by_position)


@pytest.mark.parametrize("size", [8, 32])
def test_swapping_two_values_of_each_cell_is_no_reordering(size):
    def swap(batch, rng):
        values, cells = batch["X"].clone(), torch.arange(len(batch["X"]))
        one, other = torch.from_numpy(rng.integers(30, size=(2, len(cells))))
        values[cells, one], values[cells, other] = values[cells, other], values[cells, one]
        return {**batch, "X": values}

    rare = np.float32(np.random.default_rng(0).poisson(0.02, (3200, 30)))
    pipe = batches(rare, size).densify().map(swap, rng=True)
    by_name, by_position = (list(pipe.select("X", chosen)) for chosen in (GENES[:9], range(9)))
    torch.testing.assert_close(by_name, by_position)


def test_a_function_may_put_barcodes_in_place_of_the_index():
    barcodes = pd.Index([f"cell{number}" for number in range(96)])
    pipe = batches(size=96).densify().map(lambda batch: {**batch, "index": barcodes[batch["index"].numpy()]})
    (batch,) = pipe.select("X", GENES[:5])
    np.testing.assert_array_equal(batch["X"], COUNTS[:, :5])
    with refused():
        list(pipe.map(reorder).select("X", GENES[:5]))


def test_a_matrix_that_is_passed_on_is_looked_at_once(monkeypatch):
    hashed, hash_columns = [], feature_order._hash_columns
    monkeypatch.setattr(feature_order, "_hash_columns", lambda *each: hashed.append(1) or hash_columns(*each))
    pipe = batches().map(dict).select("X", GENES[:9]).select("X", GENES[:5])
    assert len([*pipe, *pipe]) == 6
    assert len(hashed) == 2  # Before and after the function.
