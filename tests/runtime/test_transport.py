"""Values of every kind leave a worker as they were."""

import copy
import enum
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import cellpipes
from cellpipes._runtime.pickling import Opaque


def tensors(length):
    base = torch.arange(2.0 * length).reshape(2, length)
    kinds = (torch.bool, torch.uint8, torch.int16, torch.uint16, torch.bfloat16, torch.float64)
    return [
        *(base.remainder(3).to(kind) for kind in (*kinds, torch.complex64, torch.complex128)),
        *(base.t(), base[:, ::3], base[1], base[0, 1], base[:0], base[:1].expand(3, length)),
        torch.complex(base, base).conj(),
        torch.complex(base, base).conj().imag,
        base.clone().requires_grad_(),
        torch.nn.Parameter(base.clone()),
        base.to_sparse(),
    ]


def arrays(length):
    base = np.arange(2 * length).reshape(2, length)
    frozen = base.copy()
    frozen.flags.writeable = False
    return [
        *(base, base.T, base[:, ::-2], base[:0], np.array(3), frozen),
        *(base.astype(kind) for kind in (">i4", "U5", "M8[s]", object, [("a", "i2"), ("b", "f4")])),
        np.ma.masked_less(base, 3),
    ]


def from_worker(make, **options):
    with (
        cellpipes.indexed(np.arange(2)).batch(1).map(lambda _: make()).loader(workers=1, **options) as loader
    ):
        first, _ = loader
    return first


@pytest.mark.parametrize("length", [4, 1000, 40_000])
def test_tensors_and_arrays_keep_their_types_and_values(length):
    matrix = scipy.sparse.csr_matrix(np.arange(length)[None] % 3)
    found_tensors, found_arrays, found = from_worker(lambda: (tensors(length), arrays(length), matrix))
    for ours, theirs in zip(found_tensors, tensors(length), strict=True):
        assert (type(ours), ours.requires_grad) == (type(theirs), theirs.requires_grad)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for ours, theirs in zip(found_arrays, arrays(length), strict=True):
        assert type(ours) is type(theirs)
        assert ours.dtype.newbyteorder("=") == theirs.dtype.newbyteorder("=")
        assert ours.flags.writeable or not theirs.flags.writeable
        assert ours.tolist() == theirs.tolist()
    assert (found != matrix).nnz == 0


def test_thousands_of_arrays_and_a_long_message():
    parts, text = from_worker(lambda: ([np.full(600, n) for n in range(2000)], b"ab" * 2_000_000))
    assert np.array_equal(parts, np.arange(2000).repeat(600).reshape(2000, 600))
    assert text == b"ab" * 2_000_000


def test_a_local_enum_keeps_its_identity():
    class Colour(enum.Enum):
        RED = 1

    assert from_worker(lambda: Colour.RED) is Colour.RED


@pytest.mark.parametrize(
    ("method", "kind", "message"),
    [
        ("fork", pickle.UnpicklingError, "Late was made inside a worker"),
        pytest.param("forkserver", TypeError, "cannot leave its worker.*Late", marks=pytest.mark.slow),
    ],
)
def test_a_class_made_in_the_worker_is_named(method, kind, message):
    with pytest.raises(kind, match=message):
        from_worker(lambda: type("Late", (), {})(), start_method=method)


def test_a_sealed_value_is_shared_by_copies_and_carried_by_pickles():
    sealed = Opaque((np.arange(3), lambda: 5))
    assert copy.deepcopy([sealed])[0] is sealed
    values, function = pickle.loads(pickle.dumps(sealed)).value
    assert (values.tolist(), function()) == ([0, 1, 2], 5)
    assert not np.shares_memory(values, sealed.value[0])
