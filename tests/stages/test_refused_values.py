"""No stage makes NaN or infinity from finite values, and a device is asked only where there is no proof."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import cellpipes
from tests.stages.conftest import TorchCalls

FORMS = pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, np.array], ids=["sparse", "dense"])
TABLE = pd.DataFrame({"mean": 0.5, "var": 1e-4}, ["0", "1", "2"])


def half(pipe):
    return pipe.densify(dtype=torch.float16)


def cells_with(row, form=scipy.sparse.csr_matrix):
    """The row comes after a harmless one, and after NaN, which must not hide a fault."""
    values = np.float32([[1, 0, 2], [np.nan, 0, 1], row])
    return cellpipes.open(anndata.AnnData(form(values))).assign(total=[3, 1, 1e-3])


TOO_LARGE, NO_LOG, NO_TOTAL = "torch.float16 cannot", r"\.log1p\(\), which needs values above -1", "total is"
# A row, the stages, and what they must raise.
FAULTS = {
    "count": ([65_520, 0, 1], half, OverflowError, f"65520.0, which {TOO_LARGE}"),
    "negative": ([-70_000, 0, 1], half, OverflowError, TOO_LARGE),
    "bfloat16": ([3.4e38, 0, 1], lambda p: p.densify(dtype=torch.bfloat16), OverflowError, "bfloat16 cannot"),
    "per million": ([3, 0, 1], lambda p: half(p.normalize("X", 1e6)), OverflowError, TOO_LARGE),
    "in halves": ([3, 0, 1], lambda p: half(p).normalize("X", 1e6), OverflowError, "large for torch.float16"),
    "given total": ([3, 0, 1], lambda p: half(p.normalize("X", totals="total")), OverflowError, TOO_LARGE),
    "scaled to half": ([900, 0, 1], lambda p: half(p.scale("X", TABLE)), OverflowError, TOO_LARGE),
    "scaled halves": ([900, 0, 1], lambda p: half(p).scale("X", TABLE), OverflowError, TOO_LARGE),
    "scale": ([1e38, 0, 1], lambda p: p.scale("X", TABLE), OverflowError, r"\.scale\(\) is too large"),
    "log of 0": ([-1, 0, 5], lambda p: p.log1p("X"), ValueError, NO_LOG),
    "log": ([-2, 0, 5], lambda p: p.log1p("X").select("X", [2, 0]).densify(), ValueError, NO_LOG),
    "hidden by binarize": ([-2, 0, 5], lambda p: p.log1p("X").binarize("X"), ValueError, NO_LOG),
    "hidden by clipping": (
        [-1, 0, 5],
        lambda p: p.log1p("X").scale("X", TABLE, max_value=3),
        ValueError,
        NO_LOG,
    ),
    "log after scale": ([0, 0, 1], lambda p: p.scale("X", TABLE).log1p("X"), ValueError, NO_LOG),
    "normalized log": ([-0.1, 0, 5], lambda p: p.normalize("X").log1p("X").densify(), ValueError, NO_LOG),
    "negative total": (
        [-3, 0, 1],
        lambda p: p.normalize("X"),
        ValueError,
        f"{NO_TOTAL} -2.0, and .normalize",
    ),
    "dropped": ([-3, 0, 1], lambda p: p.normalize("X").select("X", [2]), ValueError, NO_TOTAL),
    "cancelled total": ([-1, 0, 1], lambda p: p.normalize("X").densify(), ValueError, f"{NO_TOTAL} 0"),
    "tfidf": ([-0.1, 0, 5], lambda p: p.tfidf("X", TABLE), ValueError, r"\.tfidf\(\).*scaled already"),
    "clr": ([-2, 0, 5], lambda p: p.clr("X").select("X", [2]), ValueError, r"-2.0 within \.clr\(\)"),
    "clr's own log": ([-0.9, 0, -0.9], lambda p: p.clr("X"), ValueError, r"\.clr\(\)"),
    "clr by feature": ([-2, 0, 5], lambda p: p.clr("X", TABLE), ValueError, r"\.clr\(\)"),
}


@FORMS
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_raise_on_the_host_and_in_torch_operations(fault, form, device):
    row, build, error, message = FAULTS[fault]
    cells = cells_with(row, form)
    for start in (cells.batch(), cells.cache().batch(), cells.batch().to(device).map(dict)):
        with pytest.raises(error, match=message):
            list(build(start))


@FORMS
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_raise_from_packed_rows(fault, form, packed_device):
    row, build, error, message = FAULTS[fault]
    cells = cells_with(row, form)
    for source in (cells, cells.cache(), cells.cache(device=packed_device)):
        with pytest.raises(error, match=message):
            list(build(source.batch().to(packed_device)))


@pytest.mark.cuda
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_raise_in_batches_that_were_copied_to_a_gpu(fault):
    row, build, error, message = FAULTS[fault]
    with pytest.raises(error, match=message):
        list(build(cells_with(row).batch().map(dict).pin().to("cuda")))


def test_a_fault_in_a_file_comes_after_the_batches_before_it(tmp_path):
    """The batches are large enough to be read in slices."""
    values = np.ones((600, 2000), np.float32)
    values[-1, -1] = -4
    anndata.AnnData(scipy.sparse.csr_matrix(values)).write_h5ad(tmp_path / "cells.h5ad")
    batches = iter(cellpipes.open(tmp_path / "cells.h5ad").batch(300).log1p("X").densify())
    np.testing.assert_allclose(next(batches)["X"], np.log1p(values[:300]), rtol=1e-6)
    with pytest.raises(ValueError, match=r"cells\.h5ad.*-4\.0 within"):
        next(batches)


@FORMS
def test_signed_values_with_a_result_and_stored_nan_pass(form, packed_device):
    values = np.float32([[-0.5, 0, 2], [np.nan, 0, 65_519], [np.inf, -np.inf, 1], [0, 0, 0]])
    cells = cellpipes.open(anndata.AnnData(form(values)))
    for pipe in (cells.batch(), cells.batch().map(dict), cells.batch().to(packed_device)):
        [batch] = half(pipe.log1p("X", out="log").normalize("X", 3, out="share"))
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(batch["log"].cpu(), np.log1p(values), rtol=1e-3)
        np.testing.assert_array_equal(batch["X"].cpu(), values.astype(np.float16))
        assert batch["share"][[0, 3]].tolist() == [[-1, 0, 4], [0, 0, 0]]


def test_repeated_entries_are_judged_by_their_sum():
    def batches(first, second):
        matrix = scipy.sparse.csr_matrix((np.float32([first, second]), [0, 0], [0, 2]), shape=(1, 2))
        return cellpipes.open(anndata.AnnData(matrix)).batch()

    assert next(iter(batches(-2, 2).normalize("X").log1p("X").densify()))["X"].tolist() == [[0, 0]]
    with pytest.raises(OverflowError, match="80000"):
        list(half(batches(40_000, 40_000)))


def test_a_tiny_total_gives_its_shares(packed_device):
    [batch] = cells_with([3e-37, 0, 1e-37]).batch().to(packed_device).normalize("X").densify()
    np.testing.assert_allclose(batch["X"][2].cpu(), [7500, 0, 2500], rtol=1e-6)


def normalized_by(total, row, form, device):
    pipe = cells_with(row, form).batch().map(lambda batch: batch | {"t": torch.tensor([0, 1, total])})
    return pipe.to(device).normalize("X", 8, totals="t")


@FORMS
@pytest.mark.parametrize("total", [-5.0, np.nan, np.inf])
def test_only_an_empty_cell_may_get_an_impossible_total_from_a_map(total, form, device):
    with pytest.raises(ValueError, match=rf"total is {total}.*\.map\(\)"):
        list(normalized_by(total, [1, 0, 1], form, device))
    [batch] = normalized_by(total, [0, 0, 0], form, device)
    assert batch["X"].to_dense()[[0, 2]].tolist() == [[1, 0, 2], [0, 0, 0]]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(7e4, torch.float16), (1e39, torch.float32), (500, torch.float8_e4m3fn), (128, torch.int8)],
)
def test_to_dense_and_densify_refuse_any_narrow_type(device, value, dtype):
    values = np.float64([[0, value], [100, 0]])
    matrix = cellpipes.CSR(scipy.sparse.csr_matrix(values)).to(device)
    with pytest.raises(OverflowError, match=str(dtype)):
        matrix.to_dense(dtype)
    for stored in (values, scipy.sparse.csr_matrix(values)):
        pipe = cellpipes.open(anndata.AnnData(stored)).batch()
        for start in (pipe, pipe.to(device), pipe.to(device).map(dict)):
            with pytest.raises(OverflowError, match=str(dtype)):
                list(start.densify(dtype=dtype))


COUNTS = np.random.default_rng(0).poisson([0.3, 2, 5000], (8, 3))
USUAL = {
    "bfloat16": lambda pipe: pipe.densify(dtype=torch.bfloat16),
    "counts": half,
    "logs": lambda pipe: half(pipe.normalize("X", 1e6).log1p("X").select("X", [2, 0])),
    "shares": lambda pipe: half(pipe.normalize("X")),
    "sparse": lambda pipe: pipe.select("X", [2, 0]).normalize("X").log1p("X"),
    "totals": lambda pipe: half(pipe.normalize("X", totals="total").log1p("X")),
    "scale": lambda pipe: half(pipe.normalize("X").log1p("X").scale("X", TABLE)),
    "tfidf": lambda pipe: half(pipe.tfidf("X", TABLE, method="signac")),
    "clr": lambda pipe: half(pipe.clr("X")),
}


def looks_at_values(pipe):
    with pipe.loader(threads=1) as loader:
        list(loader)
        with TorchCalls() as calls:
            list(loader)
    return "__invert__" in calls.names  # Every check looks for values that are not finite.


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("name", USUAL)
@pytest.mark.sweep
def test_usual_pipes_are_proved_safe_on_the_host(name, dtype, packed_device):
    matrix = scipy.sparse.csr_matrix(COUNTS.astype(dtype))
    cells = cellpipes.open(anndata.AnnData(matrix)).assign(total=COUNTS.sum(axis=1))
    for source in (cells, cells.cache(), cells.cache(device=packed_device)):
        assert not looks_at_values(USUAL[name](source.batch(8).to(packed_device)))


@pytest.mark.parametrize("name", USUAL)
def test_values_are_known_after_a_map_on_the_host_but_not_after_one_on_the_device(name):
    matrix = scipy.sparse.csr_matrix(COUNTS.astype(np.float32))
    pipe = cellpipes.open(anndata.AnnData(matrix)).assign(total=COUNTS.sum(axis=1)).batch(8)
    assert not looks_at_values(USUAL[name](pipe.map(dict).to("meta")))
    assert looks_at_values(USUAL[name](pipe.to("meta").map(dict)))
    assert looks_at_values(half(pipe.densify().map(lambda batch: {"X": batch["X"] * 100}).to("meta")))


@FORMS
def test_a_missing_total_is_checked_on_the_device_unless_its_cell_is_empty(form):
    assert looks_at_values(normalized_by(np.nan, [1, 0, 1], form, "meta"))
    assert not looks_at_values(normalized_by(np.nan, [0, 0, 0], form, "meta"))
