"""`Batches.to_anndata` and `Batches.write`, read back by anndata, mudata and scanpy."""

import anndata
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import cellpipes
from cellpipes._write import elements

pytestmark = pytest.mark.filterwarnings("ignore:Observation names are not unique", "ignore:.*autosharding")
N = 60
SCATTERED = [41, 7, 7, 59, 0, 23, 7, 12, 41, 30]


def counts(n=N, genes="abcdefg", seed=0):
    random = np.random.default_rng(seed)
    values = random.poisson(0.8, (n, len(genes))).astype(np.float32)
    kind = pd.Categorical(random.choice(["B", "T", "NK"], n), ["T", "B", "NK"])
    obs = pd.DataFrame({"kind": kind, "age": random.integers(0, 90, n)}, [f"cell{i}" for i in range(n)])
    var = pd.DataFrame({"id": [f"id-{gene}" for gene in genes]}, list(genes))
    return anndata.AnnData(scipy.sparse.csr_matrix(values), obs, var)


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


@pytest.fixture(params=["memory", "h5ad", "zarr"])
def result(request, tmp_path):
    def run(pipe, **keys):
        if request.param == "memory":
            return pipe.to_anndata(**keys)
        pipe.write(path := tmp_path / f"out.{request.param}", overwrite=True, **keys)
        return getattr(anndata, f"read_{request.param}")(path)

    return run


@pytest.fixture
def in_memory():
    return cellpipes.open(counts(), obs=["kind"])


ORDERS = {
    "stored": lambda cells: cells.batch(7),
    "shuffled": lambda cells: cells.shuffle().batch(7, drop_last=True),
    "sampled": lambda cells: cells.sample(5).batch(4),
    "grouped": lambda cells: cells.shuffle().batch(4, by="kind"),
    "sets": lambda cells: cells.shuffle().batch_sets(2, 4, by="kind"),
    "sampler": lambda cells: cells.batch_from([[3, 3], [1]]),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("rows", [range(N), SCATTERED], ids=["all", "scattered"])
def test_each_cell_comes_once_in_the_order_of_obs(tmp_path, order, rows):
    source, rows = counts(), list(rows)
    source.write_h5ad(tmp_path / "in.h5ad", compression="gzip")
    cells = cellpipes.open(tmp_path / "in.h5ad").subset(rows).assign(dose=np.arange(len(rows)))
    pipe = ORDERS[order](cells).log1p("X", out="logged").densify("logged")
    pipe = pipe.map(lambda batch: {**batch, "z": batch["logged"][:, :2] + batch["dose"][:, None]})
    keys = {"X": "X", "layers": "logged", "obsm": {"X_model": "z"}, "obs": {"row": "index"}}
    pipe.write(tmp_path / "out.h5ad", **keys)
    expected = source.X[rows].toarray()
    for found in (pipe.to_anndata(**keys), anndata.read_h5ad(tmp_path / "out.h5ad")):
        assert found.X.format == "csr"
        assert np.array_equal(found.X.toarray(), expected)
        assert np.allclose(found.layers["logged"], np.log1p(expected))
        assert np.allclose(found.obsm["X_model"], np.log1p(expected[:, :2]) + np.arange(len(rows))[:, None])
        assert found.obs.pop("row").tolist() == rows
        assert found.obs.reset_index().to_dict("list") == cells.obs.reset_index().to_dict("list")
        assert found.var.to_dict() == source.var.to_dict()


def test_a_model_gets_the_batches_that_it_was_promised(in_memory):
    def check(batch):
        kinds = batch["kind"].reshape(-1, 4)
        assert len(kinds) <= 2
        assert (kinds == kinds[:, :1]).all()
        return {"filler": batch["repeat"]}

    assert not in_memory.batch_sets(2, 4, by="kind").map(check).to_anndata(obs="filler").obs["filler"].any()


def test_the_pipes_matrices_equal_scanpys(result, monkeypatch):
    scanpy = pytest.importorskip("scanpy")
    for name in ("_HDF5_CHUNK", "_ZARR_CHUNK"):
        monkeypatch.setattr(elements, name, 50)
    source = counts()
    source = source[source.X.getnnz(axis=1) > 0].copy()
    source.obsm["X_old"] = np.arange(2.0 * len(source)).reshape(-1, 2)
    cells = cellpipes.open(source, matrices={"X": "X", "counts": "X", "X_old": "obsm/X_old"})
    found = result(cells.batch(7).normalize("X").log1p("X").select("counts", ["c", "a"], out="few"))
    expected = source.copy()
    scanpy.pp.normalize_total(expected, target_sum=1e4)
    scanpy.pp.log1p(expected)
    assert np.allclose(found.X.toarray(), expected.X.toarray())
    assert np.array_equal(found.layers["counts"].toarray(), source.X.toarray())
    assert np.array_equal(found.obsm["few"].toarray(), source[:, ["c", "a"]].X.toarray())
    assert np.array_equal(found.obsm["X_old"], source.obsm["X_old"])
    assert np.allclose(scanpy.pp.scale(found.X.toarray()), scanpy.pp.scale(expected.X.toarray()), atol=1e-5)


def test_whatever_a_map_makes(result, in_memory):
    weight, reused = torch.ones(1, requires_grad=True), torch.empty(8, 7)

    def model(batch):
        values = batch["X"]
        reused[: len(values)] = values
        return {
            "graded": values * weight,
            "bfloat": values.bfloat16(),
            "half": values.half(),
            "reused": reused[: len(values)],
            "array": values.numpy(),
            "torch": (values * weight).bfloat16().to_sparse(),
            "scipy": scipy.sparse.coo_array(values.numpy()),
            "total": values.sum(1),
        }

    layers = ["bfloat", "half", "reused", "array", "torch", "scipy"]
    found = result(
        in_memory.batch(8).densify().map(model), X="graded", layers=layers, obsm="total", obs="total"
    )
    expected = counts().X.toarray()
    for name, matrix in {"X": found.X, **{name: found.layers[name] for name in layers}}.items():
        assert (matrix.dtype, scipy.sparse.issparse(matrix)) == (np.float32, name in ("torch", "scipy"))
        assert np.array_equal(dense(matrix), expected)
    assert found.var_names.tolist() == list("0123456")
    assert np.array_equal(found.obs["total"], expected.sum(1))
    assert np.array_equal(found.obsm["total"], expected.sum(1, keepdims=True))


def test_codes_become_labels(result, in_memory):
    def model(batch):
        kind = batch["kind"]
        return {
            "kind": torch.where(kind == 2, -1, 1 - kind),
            "code": kind,
            "text": in_memory.labels("kind", kind),
        }

    found = result(in_memory.batch(8).map(model), obs={"swapped": "kind", "code": "code", "text": "text"}).obs
    kind = counts().obs["kind"]
    assert found["swapped"].astype(object).fillna("").tolist() == [
        {"T": "B", "B": "T"}.get(k, "") for k in kind
    ]
    assert found["code"].tolist() == kind.cat.codes.tolist()
    assert found["text"].tolist() == found["kind"].tolist() == kind.tolist()


@pytest.mark.parametrize("cache", ["cells", "pipe"])
def test_from_a_cache(in_memory, cache):
    cells = in_memory.subset(SCATTERED)
    pipe = (
        (cells.cache() if cache == "cells" else cells).shuffle().batch(4).log1p("X").select("X", ["e", "a"])
    )
    found = (pipe.cache() if cache == "pipe" else pipe).to_anndata()
    assert found.var_names.tolist() == ["e", "a"]
    assert np.allclose(found.X.toarray(), np.log1p(counts().X.toarray()[SCATTERED][:, [4, 0]]))


def test_only_the_matrices_behind_the_named_keys_are_read(tmp_path):
    data = counts()
    data.layers["lost"] = data.X.copy()
    data.write_h5ad(path := tmp_path / "cells.h5ad")
    with h5py.File(path, "r+") as file:
        file["layers/lost/indices"][:] = 99
    cells = cellpipes.open(path, matrices={"X": "X", "lost": "layers/lost"})
    pipe = (
        cells.batch(8).pair(cells, on=[]).binarize("lost").binarize("X", out="Y").tokenize("X", 1).densify()
    )
    found = pipe.to_anndata(X="Y", obsm="control_X", obs=["control_index", "X_tokens"])
    np.testing.assert_array_equal(found.X, dense(data.X) != 0)
    np.testing.assert_array_equal(found.obsm["control_X"], dense(data.X)[found.obs["control_index"]])
    assert len(pipe.to_anndata(obs="X_tokens")) == N
    with pytest.raises(ValueError, match="column index 99"):
        pipe.map(dict).to_anndata(X="Y")


def test_partners(in_memory):
    pipe = in_memory.subset(SCATTERED).batch(4).pair(in_memory, on="kind")
    found = pipe.to_anndata(X="X", layers="control_X", obs=["control_index", "control_kind"])
    assert found.obs["control_kind"].tolist() == found.obs["kind"].tolist()
    assert np.array_equal(
        found.layers["control_X"].toarray(), counts().X[found.obs["control_index"]].toarray()
    )
    assert "control_X" not in pipe.to_anndata().layers


def taking(which):
    return lambda batch: {key: value[which(len(value))] for key, value in batch.items()}


def test_a_map_may_reorder_cells_and_copies_of_a_cell(result, in_memory):
    cells = in_memory.subset([5, 5, 9, 3, 5, 5]).assign(dose=range(6))
    pipe = cells.batch(2).densify().map(taking(lambda n: torch.arange(n).flip(0)))
    found = result(pipe.map(lambda batch: {"X": batch["X"], "d": batch["dose"]}), X="X", obs="d")
    assert np.array_equal(found.X, counts().X[[5, 5, 9, 3, 5, 5]].toarray())
    assert found.obs["d"].tolist() == list(range(6))


@pytest.mark.parametrize(
    ("function", "keys", "message"),
    [
        (taking(lambda n: slice(1, None)), {}, "dropped, repeated or changed"),
        (taking(lambda n: [0, *range(n - 1)]), {}, "dropped, repeated or changed"),
        (taking(lambda n: [0, *range(n)]), {}, "dropped, repeated or changed"),
        (lambda batch: {**batch, "index": batch["index"] + 1}, {}, "dropped, repeated or changed"),
        (lambda batch: {"X": batch["X"][1:]}, {}, "one row for each of a batch's 8 cells"),
        (lambda batch: {"X": batch["X"].sum()}, {}, "one row for each"),
        (lambda batch: {"X": batch["X"][:, : len(batch["X"])]}, {}, "7 columns in the first batch"),
        (lambda batch: {"X": batch["X"][:, :, None]}, {}, "Flatten"),
        (lambda batch: batch["X"], {}, "Map it to a dict"),
        (lambda batch: {**batch, "z": batch["X"][:, :2]}, {"X": "X", "layers": "z"}, "share one var"),
        (dict, {"obs": "X"}, "Name it in obsm="),
        (dict, {"obsm": "z"}, "found no 'z'"),
        (dict, {"obsm": {"z": np.eye(3)}}, "takes keys of the batches"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing(in_memory, tmp_path, function, keys, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        in_memory.batch(8).densify().map(function).write(tmp_path / "out.h5ad", **keys)
    assert not list(tmp_path.iterdir())


def test_layers_of_other_features_and_third_party_stages_are_refused(in_memory):
    pipe = in_memory.batch(8).select("X", list("gfedcba"), out="turned")
    with pytest.raises(ValueError, match="share one var"):
        pipe.to_anndata(X="X", layers="turned")
    with pytest.raises(TypeError, match="third-party"):
        pipe.filter(bool).to_anndata()


def test_a_dataset_of_ones_own(result):
    values = torch.arange(20.0).reshape(10, 2)
    pipe = cellpipes.indexed(values).subset([4, 1, 4]).shuffle().batch(2).map(lambda rows: {"z": rows})
    assert result(pipe, obsm="z").obsm["z"].tolist() == values[[4, 1, 4]].tolist()


@pytest.mark.parametrize("suffix", ["h5mu", "zarr"])
@pytest.mark.parametrize("order", ["stored", "grouped"])
def test_a_modality_holds_the_cells_that_have_it(tmp_path, suffix, order):
    parts = {"rna": counts()[:50].copy(), "atac": counts(genes="pqr", seed=1)[20:, :].copy()}
    parts["atac"].obs = parts["atac"].obs[["age"]]
    cells = cellpipes.open(parts).subset(slice(None, None, -1)).assign(kind=np.arange(N) % 3, z=np.eye(N))
    ORDERS[order](cells).log1p("rna", out="logged").densify("atac").write(path := tmp_path / f"out.{suffix}")
    found = getattr(mudata, f"read_{suffix}")(path)
    assert cellpipes.open(path).obs.index.tolist() == cells.obs.index.tolist()
    order = found.obs_names.get_indexer(cells.obs.index)  # mudata sorts the cells by modality as it reads.
    assert found.obs["kind"].iloc[order].tolist() == cells.obs["kind"].tolist()
    assert np.array_equal(found.obsm["z"][order], np.eye(N))
    for key, part in parts.items():
        assert found[key].obs_names.tolist() == part.obs_names[::-1].tolist()
        assert found[key].obs["age"].tolist() == part.obs["age"][::-1].tolist()
        assert np.array_equal(dense(found[key].X), part.X.toarray()[::-1])
        assert np.array_equal(np.ravel(found.obsm[key])[order], cells.present[key])
        assert np.array_equal(cellpipes.open(path).present[key], cells.present[key])
    assert np.allclose(found["rna"].layers["logged"].toarray(), np.log1p(found["rna"].X.toarray()))


def test_absent_modalities_in_an_anndata_and_with_repeats(tmp_path):
    parts = {"rna": counts()[:50].copy(), "atac": counts(genes="pqr")[20:].copy()}
    pipe = cellpipes.open(parts).subset([55, 3, 55, 30]).batch(3)
    found = pipe.to_anndata(X="rna")
    assert found.obs["rna_present"].tolist() == [False, True, False, True]
    assert np.array_equal(found.X.toarray(), counts().X[[55, 3, 55, 30]].toarray() * [[0], [1], [0], [1]])
    with pytest.raises(ValueError, match="X='rna'"):
        pipe.write(tmp_path / "out.h5ad")
    with pytest.raises(ValueError, match="cells that lack that modality"):
        pipe.densify().map(lambda batch: {**batch, "atac": batch["atac"] + 1}).write(tmp_path / "out.h5mu")
    with pytest.warns(UserWarning, match="Barcodes repeat"):
        pipe.write(tmp_path / "out.h5mu")
    assert mudata.read_h5mu(tmp_path / "out.h5mu")["atac"].obs_names.tolist() == [
        "cell55",
        "cell55-1",
        "cell30",
    ]


def test_a_mudata_refuses_cells_that_have_no_modality(tmp_path):
    cells = (
        cellpipes.open({"rna": counts(), "atac": counts(genes="xyz")}).mask("rna", [1, 2]).mask("atac", [2])
    )
    with pytest.raises(ValueError, match="1 cells have none of 'rna', 'atac'"):
        cells.batch().write(tmp_path / "all.h5mu")
    assert not list(tmp_path.iterdir())
    kept = cells.subset(cells.present["rna"] | cells.present["atac"])
    kept.batch().write(tmp_path / "kept.h5mu")
    assert list(cellpipes.open(tmp_path / "kept.h5mu").obs.index) == list(kept.obs.index)


def test_a_missing_value_in_a_list_of_labels_stays_missing(result, in_memory):
    pipe = in_memory.batch(4).map(lambda batch: {"name": [np.nan if i else "T" for i in batch["index"]]})
    assert result(pipe, obs="name").obs["name"].isna().tolist() == [False] + [True] * (N - 1)


def test_a_mudata_gets_distinct_barcodes(tmp_path):
    cells = cellpipes.open({"rna": counts(), "atac": counts(genes="pqr")}).subset([7, 3, 7])
    with pytest.warns(UserWarning, match="Barcodes repeat"):
        cells.assign(dose=range(3)).batch(2).write(tmp_path / "out.h5mu")
    found = mudata.read_h5mu(tmp_path / "out.h5mu")
    assert found.obs["dose"].to_dict() == {"cell7": 0, "cell3": 1, "cell7-1": 2}


def test_unmeasured_features_are_recorded(result):
    cells = cellpipes.open([counts(3, "abc"), counts(2, "cd")], join="outer").subset([4, 0, 3])
    found = result(cells.batch())
    measured = found.varm["measured"].T[found.obs["measured_column"]]
    assert measured.astype(int).tolist() == [[0, 0, 1, 1], [1, 1, 1, 0], [0, 0, 1, 1]]


def test_a_zarr_store_keeps_its_chunks_of_zeros(in_memory, tmp_path):
    in_memory.batch().map(lambda batch: {"X": torch.zeros(N, 7)}).write(tmp_path / "out.zarr")
    assert not cellpipes.open(tmp_path / "out.zarr").fetch([0, 1])["X"].any()


@pytest.mark.parametrize("cache", [False, True])
def test_an_assigned_array_is_a_dense_matrix(in_memory, cache):
    values = np.arange(12, dtype=np.float32).reshape(4, 3)
    values[3] = values[0]
    cells = (in_memory.cache() if cache else in_memory).subset([9, 2, 30, 9]).assign(z=torch.tensor(values))
    cells = cells.subset([2, 3, 1])
    assert "z" not in cells.obs
    batch = next(iter((cells.cache() if cache else cells).batch().log1p("z").select("z", [2, 0])))
    assert np.allclose(batch["z"], np.log1p(values[[2, 3, 1]][:, [2, 0]]))
    assert np.array_equal(cells.batch(2).to_anndata().obsm["z"], values[[2, 3, 1]])


def test_an_assigned_array_is_checked_and_copied(in_memory):
    values = np.ones((N, 2))
    cells = in_memory.assign(z=values)
    values[:] = 0
    assert cells.fetch([3])["z"].tolist() == [[1, 1]]
    with pytest.raises(ValueError, match="there are 60 cells"):
        in_memory.assign(z=np.eye(3))
    with pytest.raises(ValueError, match="already have the column 'kind'"):
        in_memory.assign(kind=values)
    with pytest.raises(ValueError, match="copies of one cell"):
        in_memory.subset([1, 1]).assign(z=np.eye(2))
