"""Unit tests of the private matrix wrappers, with parts and hints that no file can produce."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

from cellpipes._formats.anndata.objects import as_matrix
from cellpipes._matrix.matrix import RowReader, RowSpans
from cellpipes._matrix.views import move_columns, stack, take_columns, take_rows
from cellpipes._plan.profile import ReadProfile
from tests.catalog.samples import counts


def read(matrix, rows=None):
    """Densify rows, and check on the way what the layers above rely on."""
    rows = np.arange(matrix.shape[0]) if rows is None else np.asarray(rows, np.int64)
    matrix.will_need(rows)
    assert matrix.read_order(rows).shape == rows.shape
    found = matrix.read(rows, lambda shape, dtype: np.ones(shape, dtype))
    assert isinstance(found, RowSpans) == matrix.is_sparse
    if not matrix.is_sparse:
        assert (found.dtype, found.flags.c_contiguous) == (matrix.dtype, True)
        return found
    assert found.data.dtype == matrix.dtype
    assert found.starts.dtype == found.ends.dtype == np.int64
    assert matrix.guesses_sizes or (found.ends - found.starts <= matrix.row_sizes(rows)).all()
    out = np.zeros((len(rows), matrix.shape[1]), matrix.dtype)
    for row, start, end in zip(out, found.starts, found.ends, strict=True):
        np.add.at(row, found.indices[start:end], found.data[start:end])
    return out


class Spans(RowReader):
    """Two rows with the given column numbers, which nothing has checked."""

    def __init__(self, indices, name="bad.h5ad:X"):
        self.name, self.shape, self.dtype, self.is_sparse = name, (2, 3), np.dtype("f4"), True
        self.read_profile, self.indices, self.hints = ReadProfile(self.shape[0], 8), indices, []

    def read(self, rows, allocate=np.empty):
        return RowSpans(rows * 0, self.row_sizes(rows), self.indices, np.ones(len(self.indices), "f4"), False)

    def row_sizes(self, rows):
        return np.full(len(rows), len(self.indices))

    def will_need(self, rows):
        self.hints.append(rows.tolist())


def random_part(rng, width):
    values = counts(rng.integers(1, 7), rng.integers(1, 7), rng.integers(999)).astype(
        rng.choice(["f4", "i4"])
    )
    matrix = as_matrix(sp.csr_matrix(values) if rng.random() < 0.6 else values, "part")
    if rng.random() < 0.5:
        columns = rng.integers(values.shape[1], size=width)
        matrix, values = take_columns(matrix, columns), values[:, columns]
    else:
        targets = rng.permutation(np.r_[np.arange(width), [-1] * 6])[: values.shape[1]].astype(np.int32)
        moved = np.zeros((len(values), width), values.dtype)
        moved[:, targets[targets >= 0]] = values[:, targets >= 0]
        matrix, values = move_columns(matrix, targets, width), moved
    if rng.random() < 0.5:
        rows = rng.integers(-1, len(values), size=rng.integers(0, 8))
        matrix, values = take_rows(matrix, rows), values[rows] * (rows >= 0)[:, None]
    return matrix, values


def test_random_stacks_equal_numpy():
    rng = np.random.default_rng(0)
    for _ in range(300):
        width = rng.integers(1, 6)
        parts = [random_part(rng, width) for _ in range(rng.integers(1, 4))]
        parts.insert(rng.integers(3), (None, np.zeros((rng.integers(1, 3), width))))
        expected = np.concatenate([values for _, values in parts])
        matrix = pickle.loads(pickle.dumps(stack([part for part, _ in parts], [len(v) for _, v in parts])))
        rows = rng.integers(len(expected), size=rng.choice([0, 1, 2, 20]))
        np.testing.assert_array_equal(read(matrix, rows), expected[rows])


def test_identities_get_no_wrapper():
    matrix = as_matrix(counts(3, 4), "m")
    assert take_rows(matrix, np.arange(3)) is matrix
    assert take_columns(matrix, np.arange(4)) is matrix
    assert stack([matrix], [3]) is matrix
    assert take_rows(matrix, np.arange(2)).shape == (2, 4)
    assert take_columns(matrix, np.arange(3)).shape == (3, 3)


@pytest.mark.parametrize(
    "column", [np.int32(3), np.int32(-1), np.int64(2**32 + 1), np.uint64(2**63)], ids=str
)
def test_a_column_out_of_range_is_blamed_on_its_part(column):
    bad, good = Spans(np.array([column])), Spans(np.array([1], np.int32), "good")
    wider = move_columns(bad, np.array([0, 1, 4], np.int32), 9)
    cases = [
        (wider, [0]),
        (take_columns(bad, np.array([0, 0])), [0]),
        (stack([wider, None], [2, 2]), [0, 2]),
        (stack([good, bad], [2, 2]), [0, 2]),
        (stack([good, bad], [2, 2]), [2]),
    ]
    for matrix, rows in cases:
        with pytest.raises(
            ValueError, match=r"^bad.h5ad:X holds the column index -?\d+, which is out of range"
        ):
            matrix.read(np.array(rows))


def test_repeated_entries_survive():
    matrix = move_columns(Spans(np.array([2, 0, 2], np.int32)), np.array([1, -1, 0], np.int32), 2)
    assert read(stack([None, matrix], [1, 2])).tolist() == [[0, 0], [2, 1], [2, 1]]


def test_mixed_types_lose_nothing():
    parts = [
        as_matrix(np.array([[2**24 + 1]], "i4"), "a"),
        as_matrix(sp.csr_matrix([[0.5]], dtype="f4"), "b"),
    ]
    assert read(stack(parts, [1, 1])).tolist() == [[2**24 + 1], [0.5]]


def test_hints_and_order_reach_the_stored_rows():
    first, second = (Spans(np.array([0], np.int32)) for _ in range(2))
    matrix = stack(
        [take_rows(first, np.array([1, -1, 0])), take_columns(second, np.array([0, 2, 1]))], [3, 2]
    )
    matrix.will_need(np.array([4, 0, 1]))
    assert (first.hints, second.hints) == ([[1]], [[1]])
    rows = np.array([4, 0, 3, 2])
    assert rows[np.argsort(matrix.read_order(rows))].tolist() == [2, 0, 3, 4]


def test_many_parts_ask_for_a_window():
    part = as_matrix(counts(2, 2), "m")
    assert stack([part] * 8, [2] * 8).read_profile.chunk_rows == 0
    assert stack([part] * 9, [2] * 9).read_profile.chunk_rows >= 1


def test_a_few_columns_of_a_dense_matrix_are_read_in_steps(monkeypatch):
    values, asked = counts(25, 100), []
    wide = as_matrix(values, "m")
    monkeypatch.setattr("cellpipes._matrix.views._DENSE_STEP_BYTES", 10 * values[0].nbytes)
    monkeypatch.setattr(wide, "read", lambda rows, allocate=None: asked.append(len(rows)) or values[rows])
    np.testing.assert_array_equal(read(take_columns(wide, np.array([7, 3]))), values[:, [7, 3]])
    assert asked == [10, 10, 5]
