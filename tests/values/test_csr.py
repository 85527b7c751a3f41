import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

from cellpipes import CSR, Batch


def repeated():
    return scipy.sparse.csr_matrix(([1, 2, 3, 4], [2, 0, 2, 1], [0, 3, 3, 4]), shape=(3, 4))


@pytest.mark.parametrize(
    "matrix",
    [
        repeated(),
        repeated().astype(np.uint16).tocsc(),
        torch.sparse_coo_tensor([[0, 0, 0, 2], [2, 0, 2, 1]], [1, 2, 3, 4], (3, 4), check_invariants=False),
        torch.sparse_csr_tensor([0, 3, 3, 4], [2, 0, 2, 1], [1, 2, 3, 4], (3, 4), check_invariants=False),
    ],
)
def test_every_form_has_the_values_that_scipy_gives(matrix):
    ours, expected = CSR(matrix), repeated().toarray()
    assert (ours.shape, ours.indices.tolist()) == ((3, 4), [0, 2, 1])
    for form in (
        ours,
        pickle.loads(pickle.dumps(ours)),
        copy.deepcopy(ours),
        ours.to("cpu"),
        ours.pin_memory(),
    ):
        np.testing.assert_array_equal(form.to_dense(), expected)
        np.testing.assert_array_equal(form.to_scipy().toarray(), expected)
        np.testing.assert_array_equal(form.to_torch().to_dense(), expected)


@pytest.mark.parametrize(
    ("part", "values", "message"),
    [
        ("indptr", [0, 3, 2, 3], "decreases"),
        ("indptr", [0, 2, 2, 9], "past its"),
        ("indices", [0, 4, 1], "index 4"),
    ],
)
def test_a_matrix_that_was_broken_afterwards_raises(part, values, message):
    matrix = CSR(repeated())
    setattr(matrix, part, torch.tensor(values))
    with pytest.raises(ValueError, match=message):
        matrix.to_dense()


def test_a_batch_moves_whole_and_is_left_as_it_was():
    batch = Batch(X=CSR(repeated()), index=torch.arange(3), note="kept")
    moved = batch.to("meta")
    assert type(moved) is type(batch.copy()) is Batch
    assert (moved["X"].device.type, moved["index"].device.type, moved["note"]) == ("meta", "meta", "kept")
    assert batch["X"].device.type == "cpu"
