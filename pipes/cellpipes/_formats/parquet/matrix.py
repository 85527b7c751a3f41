"""The two list columns of some parquet files, as one sparse matrix."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from cellpipes._formats.contract import Matrix
from cellpipes._formats.parquet import cursors
from cellpipes._formats.parquet.files import ParquetFile
from cellpipes._formats.parquet.lists import BadRow, Lists, SparseRows

# Values that are decoded at a time: enough that Python's share is small, and fewer in a group that is kept
# open, since its buffers grow with them.
_PIECE_VALUES, _KEPT_PIECE_VALUES = 1 << 19, 1 << 17
# A row group with more values than this is kept open for the next read. Decoding them takes some 30 ms.
_LARGE_GROUP_VALUES = 2 << 20


class Part(NamedTuple):
    """A file whose schema has been checked."""

    file: ParquetFile
    dtype: np.dtype[Any]
    # In each row group. Markers count as values, and so does each empty list.
    n_values: NDArray[np.int64]
    compression: str | None

    @classmethod
    def of(cls, file: ParquetFile, lists: Lists) -> "Part":
        dtype, chunks = lists.check_schema(file.schema, file.name), file.chunks(lists.values)
        codec = chunks[0].compression.lower() if chunks else "uncompressed"
        n_values = np.array([chunk.num_values for chunk in chunks], np.int64)
        return cls(file, dtype, n_values, None if codec == "uncompressed" else codec)


class ListMatrix(Matrix):
    def __init__(self, parts: Sequence[Part], lists: Lists) -> None:
        self._files, self._lists = [part.file for part in parts], lists
        self.row_groups = sizes = np.concatenate([file.group_rows for file in self._files])
        self._edges = np.concatenate([[0], sizes.cumsum()])
        self._first_groups = np.cumsum([0, *(len(file.group_rows) for file in self._files)])
        self._n_values = np.concatenate([part.n_values for part in parts])
        self._mean_sizes = -(-self._n_values // sizes.clip(1))
        self.shape = (int(self._edges[-1]), len(lists.vocabulary.var))
        self.dtype = np.result_type(*{part.dtype for part in parts})
        self.stored_values = int(self._n_values.sum()) - self.shape[0] * (lists.marker is not None)
        self.compression = parts[0].compression
        versions = [(file.name, file.file.version) for file in self._files]
        if all(version is not None for _, version in versions):
            meaning = (lists.features, lists.values, lists.marker, lists.vocabulary.digest)
            self.version = hashlib.sha256(repr((versions, meaning)).encode()).hexdigest()

    def row_sizes(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.asarray(self._mean_sizes[self._edges.searchsorted(rows, side="right") - 1])

    def read(self, rows: NDArray[np.int64]) -> csr_array:
        groups, firsts = np.unique(self._edges.searchsorted(rows, side="right") - 1, return_index=True)
        # An eighth more than the guess, so that the arrays seldom grow.
        out = SparseRows(int(self.row_sizes(rows).sum()) * 9 // 8, self.dtype)
        for group, some in zip(groups.tolist(), np.split(rows, firsts[1:]), strict=True):
            own = some - self._edges[group]
            # A shuffle may end one part of a group and begin an earlier one. What lies between is skipped.
            for part in np.split(own, own.searchsorted(cursors.starts(self, group))):
                if len(part):
                    self._read_group(group, part, out)
        return out.to_csr(self.shape[1])

    def _read_group(self, group: int, rows: NDArray[np.int64], out: SparseRows) -> None:
        number = int(self._first_groups.searchsorted(group, side="right")) - 1
        file, own_group = self._files[number], group - int(self._first_groups[number])
        is_large = bool(self._n_values[group] > _LARGE_GROUP_VALUES)
        cursor = cursors.resume(self, group, int(rows[0])) if is_large else None
        if cursor is None:
            names = [self._lists.features, self._lists.values]
            n_values = _KEPT_PIECE_VALUES if is_large else _PIECE_VALUES
            n_rows = max(n_values // max(int(self._mean_sizes[group]), 1), 1)
            cursor = cursors.Cursor(file.pieces(names, own_group, n_rows, is_large=is_large))
        done = 0
        for piece in cursor.take(rows):
            try:
                self._lists.decode(piece, out)
            except BadRow as bad:
                self._refuse(number, int(self._edges[group] + rows[done + bad.row]), bad.problem)
            done += piece.num_rows
        if done < len(rows):
            raise ValueError(f"{file.name} is damaged: row group {own_group} ends before its last row.")
        if is_large and rows[-1] + 1 < self._edges[group + 1] - self._edges[group]:
            cursors.keep(self, group, cursor)

    def _refuse(self, number: int, row: int, problem: str) -> NoReturn:
        own_row = row - self._edges[self._first_groups[number]]
        raise ValueError(f"Row {own_row} of {self._files[number].name} {problem}") from None
