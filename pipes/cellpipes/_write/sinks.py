"""Where the rows of one matrix go as they come: into memory, into a file, or first into a scratch file."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import scipy.sparse

from cellpipes._matrix.matrix import index_dtype
from cellpipes._matrix.readers import MemoryCSR, MemoryDense, SparseArrays
from cellpipes._matrix.views import take_rows
from cellpipes._types import Array, Rows
from cellpipes._write.elements import ArrayWriter, CSRWriter, Group, write_csr, write_dense


class Sink(Protocol):
    """It is made from the first rows, a scipy CSR matrix or an array. The others are like them."""

    def add(self, positions: Rows, rows: Any) -> None: ...

    def finish(self) -> Any: ...


class InMemory:
    def __init__(self, n_rows: int, first: Any) -> None:
        self._dense = (
            None if scipy.sparse.issparse(first) else np.empty((n_rows, *first.shape[1:]), first.dtype)
        )
        self._parts: list[Any] = []
        self._positions: list[Rows] = []

    def add(self, positions: Rows, rows: Any) -> None:
        if self._dense is None:
            self._parts.append(rows)
            self._positions.append(positions)
        else:
            self._dense[positions] = rows

    def finish(self) -> Any:
        if self._dense is not None:
            return self._dense
        matrix, positions = scipy.sparse.vstack(self._parts, format="csr"), np.concatenate(self._positions)
        self._parts.clear()
        return matrix[np.argsort(positions)] if (positions[1:] < positions[:-1]).any() else matrix


class InOrder:
    """For rows that come in the file's order."""

    def __init__(self, parent: Group, name: str, n_rows: int, first: Any) -> None:
        self._writer: CSRWriter | ArrayWriter
        if scipy.sparse.issparse(first):
            self._writer = CSRWriter(parent, name, (n_rows, first.shape[1]), first.dtype)
        else:
            self._writer = ArrayWriter(parent, name, first.shape[1:], first.dtype, n_rows)

    def add(self, positions: Rows, rows: Any) -> None:
        self._writer.append(rows)

    def finish(self) -> None:
        self._writer.close()


class Spooled:
    """For rows in any other order. They wait in files with no name, which `stack` closes."""

    def __init__(
        self, parent: Group, name: str, n_rows: int, first: Any, folder: Path, stack: ExitStack
    ) -> None:
        self._parent, self._name = parent, name
        self._shape, self._dtype = (n_rows, first.shape[1]), first.dtype
        self._is_sparse = scipy.sparse.issparse(first)
        self._indices = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._values = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._indptr, self._n_rows = np.zeros(n_rows + 1, np.int64), 0
        # Where each of the file's rows is among those that have come.
        self._row_of = np.empty(n_rows, np.int64)

    def add(self, positions: Rows, rows: Any) -> None:
        start, self._n_rows = self._n_rows, self._n_rows + len(positions)
        self._row_of[positions] = np.arange(start, self._n_rows)
        if self._is_sparse:
            self._indptr[start + 1 : self._n_rows + 1] = self._indptr[start] + rows.indptr[1:]
            self._indices.write(rows.indices.astype(index_dtype(self._shape[1]), copy=False).tobytes())
        self._values.write((rows.data if self._is_sparse else rows).tobytes())

    def finish(self) -> None:
        values = _mapped(self._values, self._dtype)
        if self._is_sparse:
            indices = _mapped(self._indices, index_dtype(self._shape[1]))
            sparse = MemoryCSR(SparseArrays(self._shape, self._indptr, indices, values), self._name)
            write_csr(self._parent, self._name, take_rows(sparse, self._row_of))
        else:
            dense = MemoryDense(values.reshape(self._shape), self._name)
            write_dense(self._parent, self._name, take_rows(dense, self._row_of))


def _mapped(file: IO[bytes], dtype: np.dtype[Any]) -> Array:
    file.flush()
    return np.asarray(np.memmap(file, dtype, "r+")) if file.tell() else np.empty(0, dtype)
