"""The gather and scatter kernels, through the functions that every batch passes."""

import numpy as np
import pytest
import scipy.sparse
import torch

from cellpipes._matrix.matrix import RowSpans
from cellpipes._rowpass.numba_pass import densify_spans
from cellpipes._runtime.resources import DEFAULT_RESOURCES, Resources
from cellpipes._runtime.threads import ThreadPool
from cellpipes._values.canonical import canonical

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
VALUES = ["bool", *INTEGERS, "float32", "float64"]


def messy_rows(rng, width, index_type="int32", value_type="float32", rows=12, most=40, repeats=True):
    """Return spans over unsorted, repeated and empty rows, and scipy's matrix of the same rows."""
    sizes = rng.integers(0, most, rows) * (rng.random(rows) > 0.25)
    if not repeats:
        sizes = np.minimum(sizes, width)
    indptr = np.concatenate([[0], np.cumsum(sizes)])
    pool = rng.integers(0, width, most) if width > 10**6 else width
    indices = np.concatenate([rng.choice(pool, size, replace=repeats) for size in sizes])
    data = (rng.random(len(indices)) * rng.choice([2, 120]) * (rng.random(len(indices)) > 0.1)).astype(
        value_type
    )
    chosen = rng.integers(0, rows, rng.integers(0, 2 * rows))
    expected = scipy.sparse.csr_matrix((data.copy(), indices, indptr), shape=(rows, width))[chosen]
    return RowSpans(indptr[chosen], indptr[chosen + 1], indices.astype(index_type), data, False), expected


def summed(matrix):
    """Sum the repeats with scipy, in a type that holds the sums."""
    arrays = matrix.data, matrix.indices, matrix.indptr
    wide = matrix.data.astype(np.int64) if matrix.dtype.kind in "iu" else matrix.data
    result = scipy.sparse.csr_matrix((wide, *arrays[1:]), shape=matrix.shape, copy=True)
    result.sum_duplicates()
    fits = (result.data.astype(matrix.dtype) == result.data).all()
    return result.astype(matrix.dtype) if fits else result


def assert_canonical_equals(spans, expected):
    indptr, indices, data = canonical(spans, expected.shape[1], "test", DEFAULT_RESOURCES, may_widen=True)
    expected = summed(expected)
    np.testing.assert_array_equal(indptr, expected.indptr)
    np.testing.assert_array_equal(indices, expected.indices)
    assert data.dtype == expected.dtype
    if data.dtype.kind == "f":  # scipy's sort is not stable, so it may add repeats in another order.
        np.testing.assert_allclose(data, expected.data, rtol=1e-6)
    else:
        np.testing.assert_array_equal(data, expected.data)


@pytest.mark.parametrize(
    ("index_type", "value_type"),
    [(INTEGERS[place % len(INTEGERS)], value_type) for place, value_type in enumerate(VALUES)],
)
@pytest.mark.sweep
def test_every_index_and_value_type(index_type, value_type):
    rng = np.random.default_rng(0)
    for trial in range(30):
        width = int(rng.integers(1, 127))
        spans, expected = messy_rows(rng, width, index_type, value_type, repeats=trial % 2 == 0)
        before = spans.indices.copy(), spans.data.copy()
        dense = densify_spans(spans, width, "test", torch.float32, DEFAULT_RESOURCES)
        whole = summed(expected) if expected.dtype.kind in "iu" else expected
        np.testing.assert_array_equal(dense.numpy(), whole.toarray().astype(np.float32))
        assert_canonical_equals(spans, expected)
        np.testing.assert_array_equal(spans.indices, before[0])
        np.testing.assert_array_equal(spans.data, before[1])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool])
def test_every_output_type(dtype):
    rng = np.random.default_rng(1)
    for _ in range(10):
        spans, expected = messy_rows(rng, 50)
        dense = densify_spans(spans, 50, "test", dtype, DEFAULT_RESOURCES)
        assert torch.equal(dense, torch.from_numpy(expected.toarray()).to(dtype))


@pytest.mark.parametrize("width", [200_000, 3_088_286_401])
def test_very_wide_rows_are_sorted_and_summed(width):
    rng = np.random.default_rng(2)
    for _ in range(5):
        assert_canonical_equals(*messy_rows(rng, width, "int64"))


@pytest.mark.parametrize(("width", "rows"), [(36_601, 300), (3, 400_000), (17, 90_000)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_outputs_larger_than_the_cache_over_dirty_buffers(width, rows, dtype):
    rng = np.random.default_rng(3)
    few, reference = messy_rows(rng, width, rows=40, repeats=False)
    chosen = rng.integers(0, len(few.starts), rows)
    spans = few._replace(starts=few.starts[chosen], ends=few.ends[chosen])
    threads = ThreadPool(3)
    dirty = Resources(lambda shape, dtype: np.full(shape, 7, dtype), threads.split)
    dense = densify_spans(spans, width, "test", dtype, dirty)
    threads.close()
    assert torch.equal(dense, torch.from_numpy(reference[chosen].toarray()).to(dtype))


@pytest.mark.parametrize("wrong", [5, -1, 2**32 + 1, -(2**32) + 1])
@pytest.mark.parametrize("place", range(3))
def test_a_column_out_of_range_is_named_and_nothing_is_written_outside(wrong, place):
    indices = np.array([0, 2, 4])
    indices[place] = wrong
    spans = RowSpans(np.array([0]), np.array([3]), indices, np.ones(3, np.float32), False)
    guarded = np.full((3, 5), 9, np.float32)
    between_guards = Resources(
        lambda shape, dtype: guarded[1:2] if shape == (1, 5) else np.empty(shape, dtype)
    )
    with pytest.raises(ValueError, match=f"file/X holds the column index {wrong},"):
        densify_spans(spans, 5, "file/X", torch.float32, between_guards)
    assert (guarded[[0, 2]] == 9).all()
    with pytest.raises(ValueError, match=f"column index {wrong},"):
        canonical(spans, 5, "file/X", DEFAULT_RESOURCES)
