"""A format's `Matrix` as the loader reads it: any rows in any order, with every answer checked."""

from typing import Any

import numpy as np

from cellpipes._errors import reading
from cellpipes._formats.protocol import contract
from cellpipes._imports import scipy
from cellpipes._matrix import checks
from cellpipes._matrix.matrix import Provenance, ReadProfile, RowReader, RowSpans
from cellpipes._matrix.memory import check_sparse_arrays
from cellpipes._types import Allocate, Array, Rows

# Enough to estimate the size of a row, and quick to read from any matrix.
_SAMPLED_ROWS = 64


class CheckedMatrix(RowReader):
    def __init__(self, source: contract.Matrix, name: str) -> None:
        self._source, self.name = source, name
        self.shape = checks.matrix_shape(source.shape, name)
        self.dtype = checks.value_dtype(np.dtype(source.dtype), name)
        self.is_sparse, self.compression = source.is_sparse, source.compression
        self.encoding = source.layout or ("csr" if self.is_sparse else "dense")
        self.stored_values = self._count_values()
        value_bytes = self.dtype.itemsize + (4 if self.is_sparse else 0)
        edges = self._find_group_edges()
        self.guesses_sizes = self.is_sparse
        # To go on in a group where the last read stopped, a format must keep that group open.
        self.keeps = "open row groups" if edges is not None and not source.chunk_rows else None
        self.read_profile = ReadProfile(
            self.shape[0],
            value_bytes * self.stored_values / max(1, self.shape[0]),
            float(source.chunk_rows) if edges is None else self.shape[0] / (len(edges) - 1),
            group_edges=edges,
            restart_rows=0.0 if edges is None else float(source.chunk_rows),
        )

    def _find_group_edges(self) -> Rows | None:
        if self._source.row_groups is None:
            return None
        sizes = np.asarray(self._source.row_groups, np.int64)
        if sizes.ndim != 1 or (sizes < 0).any() or sizes.sum() != self.shape[0]:
            raise ValueError(
                f"The row_groups of {self.name} must be sizes that add up to its {self.shape[0]} rows."
            )
        return np.unique([0, *sizes.cumsum()]) if self.shape[0] else None

    def _count_values(self) -> int:
        if not self.is_sparse or not self.shape[0]:
            return self.shape[0] * self.shape[1]
        if self._source.stored_values is not None:
            return int(self._source.stored_values)
        rows = np.arange(min(self.shape[0], _SAMPLED_ROWS))
        sizes = self._source.row_sizes(rows)
        mean = self._read(rows).nnz / len(rows) if sizes is None else np.mean(sizes)
        return round(float(mean) * self.shape[0])

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans | Array:
        distinct, slots = np.unique(rows, return_inverse=True)
        if not self.is_sparse:
            out = allocate((len(rows), self.shape[1]), self.dtype)
            if len(rows):
                out[...] = np.asarray(self._read(distinct))[slots]
            return out
        if not len(rows):
            return RowSpans(slots, slots, np.empty(0, np.int32), np.empty(0, self.dtype), owned=True)
        found = self._read(distinct)
        indptr = found.indptr.astype(np.int64)
        indices, data = np.ascontiguousarray(found.indices), np.ascontiguousarray(found.data, self.dtype)
        return RowSpans(indptr[slots], indptr[slots + 1], indices, data, owned=False)

    def _read(self, rows: Rows) -> Any:
        """Return a CSR matrix if this one is sparse, and otherwise an array."""
        with reading(self.name):
            found = self._source.read(rows.astype(np.int64, copy=False))
        reader = f"{type(self._source).__name__}.read, for {self.name},"
        if scipy.sparse.issparse(found) != self.is_sparse or not hasattr(found, "dtype"):
            raise TypeError(f"{reader} returned a {type(found).__name__}, but is_sparse is {self.is_sparse}.")
        if found.shape != (len(rows), self.shape[1]):
            raise ValueError(f"{reader} returned the shape {found.shape} for {(len(rows), self.shape[1])}.")
        if not np.can_cast(found.dtype, self.dtype):
            raise TypeError(f"{reader} returned {found.dtype} values, but its dtype is {self.dtype}.")
        if self.is_sparse:
            found = found.tocsr()  # type: ignore[union-attr]
            check_sparse_arrays(found, len(rows), self.name)
        return found

    def row_sizes(self, rows: Rows) -> Rows:
        if not self.is_sparse or not len(rows):
            return np.full(len(rows), self.shape[1], np.int64)
        distinct, slots = np.unique(rows, return_inverse=True)
        sizes = self._source.row_sizes(distinct)
        if sizes is None:
            return np.full(len(rows), -(-self.stored_values // self.shape[0]), np.int64)
        return np.asarray(sizes).astype(np.int64).clip(0)[slots]

    def provenance(self) -> Provenance | None:
        return None if self._source.version is None else [(self.name, self._source.version)]
