import pickle

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from tests.formats.files import (
    assert_reads,
    counts,
    open_object,
)

VALUES = counts()


def test_csr_with_odd_arrays():
    source = sp.csr_array(VALUES)
    source.data = source.data.astype("f2").repeat(2)[::2]
    source.indices = source.indices.astype(">i4")
    assert_reads(open_object(source), VALUES, [5, 5, 0, 1])


def test_csr_follows_its_owner():
    source = sp.csr_array(VALUES)
    cells = open_object(source)
    source.data = np.where(source.data > 50, source.data, 0)
    source.eliminate_zeros()
    assert_reads(cells, np.where(VALUES > 50, VALUES, 0))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.indptr.__setitem__(5, 10**6),
        lambda x: x.indptr.__setitem__(5, -1),
        lambda x: x.resize((3, 3)),
        lambda x: setattr(x, "data", x.data[:5]),
        lambda x: setattr(x, "data", x.data.astype("f8")),
    ],
)
def test_csr_spoiled_after_opening(spoil):
    source = sp.csr_array(VALUES)
    cells = open_object(source)
    spoil(source)
    with pytest.raises(ValueError, match="_Holder:X has changed"):
        cells.fetch(np.arange(61))


def test_view_pickles_without_its_parent():
    parent = ad.AnnData(sp.csr_matrix(counts((2000, 100))))
    view, copy = (len(pickle.dumps(open_object(rows))) for rows in (parent[:5].X, parent.X[:5].copy()))
    assert view < copy + 500 < parent.X.data.nbytes / 10


def test_vectors_are_one_column():
    for vector in (VALUES[:, 3], sp.coo_array(VALUES[:, 3])):
        assert_reads(open_object(vector, (61, 1)), VALUES[:, 3:4])


def test_masked_and_missing_values_are_nan():
    expected = np.array([[1, np.nan], [3, 4]])
    assert_reads(open_object(np.ma.masked_equal([[1, 2], [3, 4]], 2)), expected)
    assert_reads(open_object(pd.DataFrame({"a": [1, 3], "b": pd.array([None, 4])})), expected)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (np.array([["a"]]), TypeError, "real numbers"),
        (np.ones((2, 2), complex), TypeError, "complex"),
        (np.ones((2, 2, 2)), ValueError, "two dimensions"),
        (pd.DataFrame({"label": ["a"]}), TypeError, "label"),
        ({"a": 1}, TypeError, "is a dict"),
    ],
)
def test_not_a_matrix(value, error, message):
    with pytest.raises(error, match=f"_Holder:X.*{message}"):
        open_object(value, (2, 2))


def test_corrupt_csc_is_not_converted():
    source = sp.csc_array(VALUES)
    source.indices[7] = 61
    with pytest.raises(ValueError, match="index 61 is out of range for 61 cells"):
        open_object(source)
