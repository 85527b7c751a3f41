import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse
import torch
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from cellpipes._runtime.resources import BufferPool
from tests.references import muon

pytestmark = pytest.mark.filterwarnings("ignore:Some cells have zero counts")


def awkward():
    """Counts with empty cells, explicit zeros, and unsorted and repeated columns."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(0, 30, 90) * (rng.random(90) > 0.2)
    arrays = rng.integers(0, 5, sizes.sum()), rng.integers(0, 40, sizes.sum()), np.append(0, sizes.cumsum())
    var = pd.DataFrame({"length": np.arange(40)}, index=[f"gene{number}" for number in range(40)])
    return anndata.AnnData(scipy.sparse.csr_matrix(arrays, shape=(90, 40)), var=var)


@pytest.fixture(params=["awkward", "multiome_bmmc_atac_csc.h5ad", "tenx_v3_descending_indices.h5"])
def data(request):
    """A pipe whose matrix is X, and the same counts for scanpy."""
    if request.param == "awkward":
        source, element, reference = awkward(), "X", awkward()
    else:
        source = request.getfixturevalue("shared_data") / request.param
        if source.suffix == ".h5":
            element, reference = "rna/X", sc.read_10x_h5(source)
        else:
            element, reference = "layers/counts", anndata.read_h5ad(source)
            reference.X = reference.layers["counts"]
    reference = anndata.AnnData(scipy.sparse.csr_matrix(reference.X.toarray(), dtype="f4"), var=reference.var)
    return cellpipes.open(source, matrices={"X": element}).batch(64), reference


@pytest.fixture(params=["sparse", "dense"])
def case(request, data, device):
    pipe, reference = data
    pipe = pipe.to(device)
    return (pipe.densify() if request.param == "dense" else pipe), reference, request.param == "sparse"


def gathered(pipe, key, sparse):
    values = [batch[key] for batch in pipe]
    assert all(isinstance(value, cellpipes.CSR) == sparse for value in values)
    for value in values if sparse else ():
        assert value.to_scipy().has_canonical_format
    return np.concatenate([value.to_scipy().toarray() if sparse else value.cpu() for value in values])


def test_normalize_and_log1p_equal_scanpy_and_out_keeps_the_counts(case):
    pipe, reference, sparse = case
    pipe = pipe.normalize("X", 500, out="scaled").log1p("scaled")
    np.testing.assert_array_equal(gathered(pipe, "X", sparse), reference.X.toarray())
    sc.pp.normalize_total(reference, target_sum=500)
    sc.pp.log1p(reference)
    np.testing.assert_allclose(gathered(pipe, "scaled", sparse), reference.X.toarray(), rtol=2e-6)


def test_log1p_of_raw_counts_equals_scanpy(case):
    pipe, reference, sparse = case
    sc.pp.log1p(reference)
    np.testing.assert_allclose(gathered(pipe.log1p("X"), "X", sparse), reference.X.toarray(), rtol=2e-6)


def test_binarize_equals_muon(case):
    pipe, reference, sparse = case
    muon.atac.pp.binarize(reference)
    np.testing.assert_array_equal(gathered(pipe.binarize("X"), "X", sparse), reference.X.toarray())


def test_reads_to_fragments_equals_numpy(case):
    pipe, reference, sparse = case
    found = gathered(pipe.reads_to_fragments("X"), "X", sparse)
    np.testing.assert_array_equal(found, np.ceil(reference.X.toarray() / 2))


def test_normalize_uses_the_features_that_the_pipe_has_at_that_stage(case):
    pipe, reference, sparse = case
    names = np.random.default_rng(0).choice(reference.var_names, 25, replace=False)
    first, second = reference.copy(), reference[:, names].copy()
    sc.pp.normalize_total(first, target_sum=1e4)
    sc.pp.normalize_total(second, target_sum=1e4)
    found = gathered(pipe.normalize("X").select("X", names), "X", sparse)
    np.testing.assert_allclose(found, first[:, names].X.toarray(), rtol=2e-6)
    found = gathered(pipe.select("X", names).normalize("X"), "X", sparse)
    np.testing.assert_allclose(found, second.X.toarray(), rtol=2e-6)


@pytest.mark.parametrize("scaled", [False, True])
def test_tokenize_ranks_by_value_then_number(case, scaled):
    pipe, reference, _ = case
    scale = (
        np.random.default_rng(0).choice([0.5, 1, 2, 3], reference.n_vars)
        if scaled
        else np.ones(reference.n_vars)
    )
    given = pd.Series(scale, reference.var_names)[::-1] if scaled else None
    pipe = pipe.tokenize("X", 12, scale=given, pad=0)
    tokens, mask = gathered(pipe, "X_tokens", False), gathered(pipe, "X_mask", False)
    assert (tokens.dtype, mask.dtype) == (np.int64, bool)
    for row, found, kept in zip(reference.X.toarray() / scale, tokens, mask, strict=True):
        expected = sorted(np.flatnonzero(row).tolist(), key=lambda column, row=row: (-row[column], column))[
            :12
        ]
        assert found.tolist() == expected + [0] * (12 - len(expected))
        assert kept.tolist() == [True] * len(expected) + [False] * (12 - len(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_densify_after_to(data, device, dtype):
    pipe, reference = data
    dense = torch.cat([batch["X"] for batch in pipe.pin().to(device).densify(dtype=dtype)])
    assert dense.device.type == device
    assert torch.equal(dense.cpu(), torch.from_numpy(reference.X.toarray()).to(dtype))


@pytest.mark.parametrize("sparse", [True, False])
def test_select_fills_absent_features_and_var_follows(device, sparse):
    pipe = cellpipes.open(awkward()).batch(64).to(device)
    with pytest.warns(UserWarning, match=r"1 of the 4 features \(25.0%\)"):
        pipe = (pipe if sparse else pipe.densify()).select(
            "X", ["gene7", "new", "gene0", "gene3"], missing="zero"
        )
    expected = awkward().X.toarray()[:, [7, 0, 0, 3]] * [1, 0, 1, 1]
    np.testing.assert_array_equal(gathered(pipe, "X", sparse), expected)
    assert list(pipe.var["X"].index) == ["gene7", "new", "gene0", "gene3"]
    np.testing.assert_array_equal(pipe.var["X"]["length"], [7, np.nan, 0, 3])
    assert pipe.measured["X"].tolist() == [[True, False, True, True]]
    again = pipe.select("X", [True, False, False, True], out="two")
    assert list(again.var["two"].index) == ["gene7", "gene3"]
    np.testing.assert_array_equal(gathered(again, "two", sparse), expected[:, [0, 3]])


def test_select_before_densify_never_builds_the_wide_matrix(monkeypatch):
    wide = anndata.AnnData(scipy.sparse.random(64, 100_000, 0.001, "csr", "f4", random_state=0))
    shapes, allocate = [], BufferPool.allocate
    monkeypatch.setattr(
        BufferPool, "allocate", lambda pool, *asked: shapes.append(asked[0]) or allocate(pool, *asked)
    )
    [batch] = cellpipes.open(wide).batch(64).normalize("X").select("X", np.arange(2000)).densify()
    assert max(shapes, key=np.prod) == batch["X"].shape == (64, 2000)


@pytest.mark.parametrize(
    "convert",
    [lambda X: X, lambda X: X.tocoo(), lambda X: X.toarray(), lambda X: cellpipes.CSR(X).to_torch()],
)
def test_transforms_serve_other_datapipes_and_leave_their_values_alone(convert):
    counts = awkward().X
    value = convert(counts)
    pipe = cellpipes.Batches(IterableWrapper([{"X": value}], deepcopy=False))
    [batch] = pipe.log1p("X").select("X", [5, 1]).densify("X")
    np.testing.assert_allclose(batch["X"], np.log1p(awkward().X.toarray()[:, [5, 1]]), rtol=1e-6)
    np.testing.assert_array_equal(counts.indices, awkward().X.indices)


def test_half_floats_are_normalized_without_overflow():
    pipe = cellpipes.open(anndata.AnnData(np.full((2, 100), 1000, np.float32))).batch()
    [batch] = pipe.densify(dtype=torch.float16).normalize("X")
    assert batch["X"].dtype == torch.float16
    assert (batch["X"] == 100).all()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda pipe: pipe.select("X", ["gene1", "new"]), KeyError, 'missing="zero"'),
        (lambda pipe: pipe.select("X", ["new"], missing="zero"), KeyError, "named like"),
        (lambda pipe: pipe.select("X", ["gene1", "gene1"]), ValueError, "more than once"),
        (lambda pipe: pipe.select("X", [40]), IndexError, "out of range"),
        (lambda pipe: pipe.select("X", {"gene1"}), TypeError, "ordered list"),
        (lambda pipe: pipe.normalize("rna"), KeyError, "no matrix 'rna'"),
        (lambda pipe: pipe.normalize("X", 0), ValueError, "target_sum"),
        (lambda pipe: pipe.log1p("X", out="index"), ValueError, "overwrite"),
        (lambda pipe: pipe.tokenize("X", 4, scale=np.zeros(40)), ValueError, "positive"),
        (lambda pipe: pipe.tokenize("X", 4, scale=[1]), ValueError, "40 features"),
        (
            lambda pipe: list(pipe.densify().map(lambda b: {"X": b["X"][:, 1:]}).select("X", ["gene1"])),
            ValueError,
            "built for 40 features",
        ),
    ],
)
def test_bad_transforms(build, error, message):
    with pytest.raises(error, match=message):
        build(cellpipes.open(awkward()).batch())


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_a_repeated_feature_name_is_refused_only_when_selected():
    data = awkward()
    data.var_names = ["twin", "twin", *data.var_names[2:]]
    pipe = cellpipes.open(data).batch(90)
    np.testing.assert_array_equal(gathered(pipe.select("X", ["gene9"]), "X", True), data.X.toarray()[:, [9]])
    with pytest.raises(ValueError, match="'twin' more than once"):
        pipe.select("X", ["twin"])


def test_repr_shows_stages_settings_shapes_and_bytes():
    text = repr(cellpipes.open(awkward()).shuffle(seed=4).batch(50).select("X", [1, 2, 3]).densify().pin())
    lines = [line.strip() for line in text.splitlines()]
    assert lines[1:5] == [
        "open: 90 cells",
        "shuffle(seed=4, block=1, window=16384)",
        "batch(50)",
        "select('X', 3 features)",
    ]
    assert "workers" in lines[5]
    assert lines[6:10] == [
        "densify(dtype=torch.float32)",
        "pin()",
        "each batch, about 1 KB:",
        "X: dense float32 (50, 3)",
    ]


def test_pruning_one_matrix_in_scipy_leaves_the_counts_beside_it():
    def drop_out(batch):
        batch["noisy"] = noisy = batch["noisy"].to_scipy()
        noisy.data[::2] = 0
        noisy.eliminate_zeros()
        return batch

    [batch] = cellpipes.open(awkward()).batch(90).log1p("X", out="noisy").map(drop_out).densify()
    np.testing.assert_array_equal(batch["X"], awkward().X.toarray())


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("fused", [True, False])
def test_densify_to_integers_never_wraps_around(form, fused):
    def densified(value, dtype):
        pipe = cellpipes.open(anndata.AnnData(form(np.array([[0, value]], np.float32)))).batch()
        return next(iter((pipe if fused else pipe.map(dict)).densify(dtype=dtype)))["X"].tolist()

    assert densified(255, torch.uint8) == [[0, 255]]
    assert densified(256, torch.bool) == [[False, True]]
    for value, dtype in [(256, torch.uint8), (-1, torch.uint8), (40_000, torch.int16), (np.nan, torch.int64)]:
        with pytest.raises(OverflowError, match=f"holds {value}.*{dtype}"):
            densified(value, dtype)


def test_select_takes_a_mask_that_pandas_holds_as_objects():
    data = awkward()
    pipe, mask = cellpipes.open(data).batch(), (data.var["length"] < 2).astype(object)
    for given in (mask, mask.to_numpy()):
        assert list(pipe.select("X", given).var["X"].index) == ["gene0", "gene1"]
    with pytest.raises(ValueError, match="no value for 38 of the features"):
        pipe.select("X", mask.where(mask.astype(bool)))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_repr_names_the_type_that_batches_hold(dtype):
    pipe = cellpipes.open(anndata.AnnData(np.ones((2, 3), dtype))).batch()
    assert f"dense {str(next(iter(pipe))['X'].dtype).removeprefix('torch.')} (2, 3)" in repr(pipe)


def test_to_with_a_dtype_points_to_densify():
    with pytest.raises(TypeError, match=r"densify\(dtype=torch.float16\)"):
        cellpipes.open(awkward()).batch().to(torch.float16)


@pytest.mark.parametrize("scores", ["spread", "nearly equal", "outliers", "signed"])
def test_tokenize_is_exact_for_any_scores(device, scores):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 4, (6, 5000)) * (
        rng.random((6, 5000)) < [[0], [1e-3], [0.02], [0.2], [0.7], [1]]
    )
    values, scale = values.astype(np.float64), rng.lognormal(0, 2, 5000)
    if scores != "spread":  # They differ only in their last bits, or not at all.
        scale = 1 + rng.integers(0, 3000, 5000) * 2.0**-52
    if scores == "outliers":
        values[2:, :3] = np.inf, 1e-300, np.nan
    if scores == "signed":
        values *= rng.choice([-1, 1], values.shape)
    [batch] = (
        cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(values)))
        .batch()
        .to(device)
        .tokenize("X", 4000, scale=scale)
    )
    for row, found in zip(values, batch["X_tokens"].tolist(), strict=True):
        columns = np.flatnonzero((row != 0) & ~np.isnan(row))
        expected = columns[np.argsort(-row[columns] / scale[columns], kind="stable")][:4000].tolist()
        assert found == expected + [-1] * (4000 - len(expected))
