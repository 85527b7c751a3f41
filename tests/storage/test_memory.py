import pickle

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from cellpipes._storage import as_matrix
from tests.storage.files import assert_reads, counts

VALUES = counts()


def test_csr_is_not_copied():
    source = sp.csr_array(VALUES)
    got = as_matrix(source, "X").read(np.array([4, 2]))
    assert got.data is source.data
    assert not got.owned


def test_csr_with_odd_arrays():
    source = sp.csr_array(VALUES)
    source.data = source.data.astype("f2").repeat(2)[::2]
    source.indices = source.indices.astype(">i4")
    assert_reads(as_matrix(source, "X"), VALUES, [5, 5, 0, 1])


def test_csr_follows_its_owner():
    source = sp.csr_array(VALUES)
    matrix = as_matrix(source, "X")
    source.data = np.where(source.data > 50, source.data, 0)
    source.eliminate_zeros()
    assert_reads(matrix, np.where(VALUES > 50, VALUES, 0))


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
    matrix = as_matrix(source, "the counts")
    spoil(source)
    with pytest.raises(ValueError, match="the counts has changed"):
        matrix.read(np.arange(61))


def test_view_pickles_without_its_parent():
    parent = ad.AnnData(sp.csr_matrix(counts((2000, 100))))
    assert len(pickle.dumps(as_matrix(parent[:5].X, "X"))) < 5000


def test_vectors_are_one_column():
    for vector in (VALUES[:, 3], sp.coo_array(VALUES[:, 3])):
        assert_reads(as_matrix(vector, "X"), VALUES[:, 3:4])


def test_masked_and_missing_values_are_nan():
    expected = np.array([[1, np.nan], [3, 4]])
    assert_reads(as_matrix(np.ma.masked_equal([[1, 2], [3, 4]], 2), "X"), expected)
    assert_reads(as_matrix(pd.DataFrame({"a": [1, 3], "b": pd.array([None, 4])}), "X"), expected)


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
    with pytest.raises(error, match=f"obsm/thing.*{message}"):
        as_matrix(value, "obsm/thing")


def test_corrupt_csc_is_not_converted():
    source = sp.csc_array(VALUES)
    source.indices[7] = 61
    with pytest.raises(ValueError, match="index 61 is out of range for 61 cells"):
        as_matrix(source, "X")
