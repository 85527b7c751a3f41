"""What reaches behind the public API: the `Matrix` of some `Cells`, and the pauses between retries."""

import asyncio
from collections import defaultdict

import numpy as np
import pytest

from cellpipes._formats.contract import OpenOptions
from cellpipes._formats.registry import open_container
from cellpipes._io.location import Location
from cellpipes._io.remote import retries


def matrix_of(cells):
    (matrix,) = cells._selection.catalog.matrices.values()
    return matrix


def open_matrix(path, **options):
    return open_container(Location(path), OpenOptions(**options)).matrix("X")


def _read_dense(matrix, rows=None):
    """Read rows, check what `Matrix.read` promises, and return them as a dense array."""
    rows = np.arange(matrix.shape[0]) if rows is None else np.asarray(rows, np.int64)
    asked = rows.copy()
    got = matrix.read(rows, lambda shape, dtype: np.full(shape, 77, dtype))
    np.testing.assert_array_equal(rows, asked)
    for array in (got.indices, got.data) if matrix.is_sparse else (got,):
        assert type(array) is np.ndarray
        assert array.flags.c_contiguous
        assert array.dtype.isnative
    if not matrix.is_sparse:
        assert (got.shape, got.dtype) == ((len(rows), matrix.shape[1]), matrix.dtype)
        return got
    assert (got.starts.dtype, got.ends.dtype, got.data.dtype) == (np.int64, np.int64, matrix.dtype)
    assert np.all((got.starts >= 0) & (got.starts <= got.ends) & (got.ends <= len(got.data)))
    assert np.all(got.ends - got.starts <= matrix.row_sizes(rows))
    dense = np.zeros((len(rows), matrix.shape[1]), matrix.dtype)
    for row, start, end in zip(dense, got.starts, got.ends, strict=True):
        np.add.at(row, got.indices[start:end], got.data[start:end])
    return dense


def assert_matrix_reads(matrix, values, rows=None):
    assert matrix.shape == values.shape
    np.testing.assert_array_equal(
        _read_dense(matrix, rows), values if rows is None else values[np.asarray(rows, int)]
    )


def forget_servers():
    """Forget which servers have answered or asked for a pause, as a new process does not know."""
    retries._servers.clear()


@pytest.fixture
def short_pauses(monkeypatch):
    """The seconds of each pause between attempts. They count against the limit, but take no time."""
    pauses = []

    async def pause(seconds):
        pauses.append(seconds)
        await asyncio.sleep(0)

    monkeypatch.setattr(retries, "pause", pause)
    monkeypatch.setattr(retries, "_servers", defaultdict(retries._Server))
    return pauses
