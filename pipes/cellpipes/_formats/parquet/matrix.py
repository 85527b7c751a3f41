"""The list columns of some parquet files as one sparse matrix, with every entry checked."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import csr_array

from cellpipes._formats.contract import Matrix
from cellpipes._formats.parquet.files import ParquetFile, entry_type
from cellpipes._kernels.lists import copy_lists, nonzeros
from cellpipes._runtime.kept import Kept
from cellpipes._types import Array, Rows

# Values that are decoded at a time: enough that Python's share is small, and fewer in a group that is kept
# open, since its buffers grow with them.
_PIECE_VALUES, _KEPT_PIECE_VALUES = 1 << 19, 1 << 17
# A row group with more values than this is kept open for the next read. Decoding them takes some 30 ms.
_LARGE_GROUP_VALUES = 2 << 20
# What a group that is kept open takes, whatever its size.
_CURSOR_BYTES = 7 << 20
# Tokens below this are looked up in an array, which is ten times as fast as a hash table.
_LARGEST_ARRAY = 1 << 22
_MARKER_ADVICE = "If each cell begins with a marker, open cellpipes.formats.Parquet(..., marker=its token)."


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
        if lists.features is not None:  # Footers do not tell how many of a dense list's values are zeros.
            self.stored_values = int(self._n_values.sum()) - self.shape[0] * (lists.marker is not None)
        self.compression = parts[0].compression
        # By row group, and the row from which each can go on. A thread takes one out to use it.
        self._cursors: Kept[tuple[int, int], _Cursor] = Kept()
        versions = [(file.name, file.file.version) for file in self._files]
        if all(version is not None for _, version in versions):
            meaning = (lists.features, lists.values, lists.marker, lists.vocabulary.digest)
            self.version = hashlib.sha256(repr((versions, meaning)).encode()).hexdigest()

    def row_sizes(self, rows: Rows) -> Rows | None:
        if self._lists.features is None:
            return None
        return np.asarray(self._mean_sizes[self._edges.searchsorted(rows, side="right") - 1])

    def read(self, rows: Rows) -> csr_array:
        groups, firsts = np.unique(self._edges.searchsorted(rows, side="right") - 1, return_index=True)
        # An eighth more than the guess, so that the arrays seldom grow.
        sizes = self.row_sizes(rows)
        out = _SparseRows(0 if sizes is None else int(sizes.sum()) * 9 // 8, self.dtype)
        for group, some in zip(groups.tolist(), np.split(rows, firsts[1:]), strict=True):
            own = some - self._edges[group]
            # A shuffle may end one part of a group and begin an earlier one. What lies between is skipped.
            starts = [0, *sorted(start for of, start in self._cursors.keys() if of == group)]  # noqa: SIM118
            for start, part in zip(starts, np.split(own, own.searchsorted(starts[1:])), strict=True):
                if len(part):
                    self._read_group(group, part, self._cursors.pop((group, start)), out)
        return out.to_csr(self.shape[1])

    def _read_group(self, group: int, rows: Rows, cursor: _Cursor | None, out: _SparseRows) -> None:
        number = int(self._first_groups.searchsorted(group, side="right")) - 1
        file, own_group = self._files[number], group - int(self._first_groups[number])
        is_large = bool(self._n_values[group] > _LARGE_GROUP_VALUES)
        if cursor is None:
            n_values = _KEPT_PIECE_VALUES if is_large else _PIECE_VALUES
            n_rows = max(n_values // max(int(self._mean_sizes[group]), 1), 1)
            cursor = _Cursor(file.pieces(self._lists.columns, own_group, n_rows, is_large=is_large))
        done = 0
        for piece in cursor.take(rows):
            try:
                self._lists.decode(piece, out)
            except _BadRow as bad:
                row = file.group_rows[:own_group].sum() + rows[done + bad.row]
                raise ValueError(f"Row {row} of {file.name} {bad.problem}") from None
            done += piece.num_rows
        if done < len(rows):
            raise ValueError(f"{file.name} is damaged: row group {own_group} ends before its last row.")
        if is_large and rows[-1] + 1 < self._edges[group + 1] - self._edges[group]:
            self._cursors.put((group, cursor.start), cursor, _CURSOR_BYTES)


class Part(NamedTuple):
    """A file whose schema has been checked."""

    file: ParquetFile
    dtype: np.dtype[Any]
    # In each row group. Markers count as values, and so does each empty list.
    n_values: Rows
    compression: str | None

    @classmethod
    def of(cls, file: ParquetFile, lists: Lists) -> Part:
        dtype, chunks = lists.check_schema(file.schema, file.name), file.chunks(lists.values)
        codec = chunks[0].compression.lower() if chunks else "uncompressed"
        n_values = np.array([chunk.num_values for chunk in chunks], np.int64)
        return cls(file, dtype, n_values, None if codec == "uncompressed" else codec)


@dataclass(frozen=True)
class Lists:
    """What the columns are called, and what their entries mean."""

    # None if each list has every feature's value.
    features: str | None
    values: str
    vocabulary: Vocabulary
    marker: int | str | None = None
    # A negative count shows a marker that the layout was not known to have.
    are_counts: bool = False

    @property
    def columns(self) -> list[str]:
        return [self.values] if self.features is None else [self.features, self.values]

    def check_schema(self, schema: pa.Schema, name: str) -> np.dtype[Any]:
        """Return the type of the values."""
        for column in self.columns:
            if schema.names.count(column) != 1:
                raise ValueError(f"{name} must have one column {column!r}, but has {schema.names}.")
        if self.features is not None:
            self._check_tokens(schema.field(self.features).type, name)
        values = entry_type(kind := schema.field(self.values).type) or pa.null()
        if not (pa.types.is_integer(values) or pa.types.is_floating(values) or pa.types.is_boolean(values)):
            raise TypeError(f"The column {self.values!r} of {name} holds {kind}, not lists of numbers.")
        return np.dtype(np.float32 if pa.types.is_float16(values) else values.to_pandas_dtype())

    def _check_tokens(self, kind: pa.DataType, name: str) -> None:
        tokens, is_text = entry_type(kind) or pa.null(), self.vocabulary.is_text
        if not (pa.types.is_large_string(tokens) if is_text else pa.types.is_integer(tokens)):
            raise TypeError(
                f"The column {self.features!r} of {name} holds {kind}, but to match "
                f"{self.vocabulary.name} it must hold lists of {'text' if is_text else 'integers'}."
            )
        if self.marker is not None and isinstance(self.marker, str) != is_text:
            raise TypeError(
                f"marker={self.marker!r} can match nothing in {self.features!r} of {name}, which holds "
                f"{kind}."
            )

    def decode(self, piece: pa.RecordBatch, out: _SparseRows) -> None:
        if self.features is None:
            self._decode_dense(piece, out)
            return
        (sizes, tokens), (value_sizes, numbers) = (
            _flat(piece, each) for each in (self.features, self.values)
        )
        if len(uneven := np.flatnonzero(sizes != value_sizes)):
            row = int(uneven[0])
            raise _BadRow(
                row,
                f"has lists out of step: {sizes[row]} entries in {self.features!r}, but {value_sizes[row]} "
                f"in {self.values!r}.",
            )
        ends = sizes.cumsum()
        starts = ends - sizes
        if self.marker is not None:
            rows = np.flatnonzero(sizes)
            starts[rows] += tokens.take(starts[rows]).to_numpy(zero_copy_only=False) == self.marker
        numbered, first = self.vocabulary.number(tokens)
        values = numbers.to_numpy(zero_copy_only=False).astype(out.dtype, copy=False)
        columns, data = out.add(ends - starts)
        width = len(self.vocabulary.var)
        is_outside, is_negative = copy_lists(starts, ends, numbered, values, first, width, columns, data)
        if is_outside or (is_negative and self.are_counts):
            places = np.flatnonzero((numbered - first).view(np.uint64) >= width if is_outside else values < 0)
            rows = ends.searchsorted(places, side="right")
            chosen = np.argmax(places >= starts[rows])  # The first that is no marker.
            row, at = int(rows[chosen]), int(places[chosen])
            token = tokens[at].as_py()
            problem = (
                f"lists the feature {token!r}, which is not in {self.vocabulary.name}. Check that the table "
                "belongs to these files."
                if is_outside
                else f"has the count {values[at]} for token {token!r}."
            )
            may_be_marker = at == starts[row] and self.marker is None
            raise _BadRow(row, f"{problem} {_MARKER_ADVICE}" if may_be_marker else problem)

    def _decode_dense(self, piece: pa.RecordBatch, out: _SparseRows) -> None:
        (sizes, numbers), width = _flat(piece, self.values), len(self.vocabulary.var)
        if len(wrong := np.flatnonzero(sizes != width)):
            raise _BadRow(
                int(wrong[0]),
                f"has {sizes[wrong[0]]} values in {self.values!r}, but {self.vocabulary.name} has {width} "
                "features. If another column lists each cell's features, name it with features=.",
            )
        values = numbers.to_numpy(zero_copy_only=False).reshape(len(sizes), width)
        counts, places, found = nonzeros(values)
        columns, data = out.add(counts)
        columns[:], data[:] = places, found


class Vocabulary:
    """`tokens[i]` stands for the feature in row `i` of `var`."""

    def __init__(self, var: pd.DataFrame, tokens: pd.Index, name: str) -> None:
        if tokens.hasnans:
            raise ValueError(f"{name} has a feature with no token.")
        if tokens.dtype.kind == "f" and (tokens % 1 == 0).all():
            tokens = tokens.astype(np.int64)
        self.var, self.name, self.is_text = var, name, tokens.dtype.kind not in "iu"
        self._tokens = pd.Index(tokens.to_numpy(object if self.is_text else np.int64))
        if not self._tokens.is_unique:
            repeated = tokens[tokens.duplicated()].tolist()[0]
            raise ValueError(f"{name} lists {repeated!r} for several features. Keep one row for each.")
        self.digest = hashlib.sha256(pd.util.hash_array(self._tokens.to_numpy()).tobytes()).hexdigest()
        self._columns: Rows | None = None
        # The first token, if the others count up from it.
        self._first: int | None = None
        if not self.is_text and len(tokens) and 0 <= tokens.min() <= tokens.max() < _LARGEST_ARRAY:
            # The last entry stands for every larger token.
            self._columns = np.full(int(tokens.max()) + 2, -1, np.int64)
            self._columns[self._tokens] = np.arange(len(tokens))
            self._first = int(self._tokens[0]) if (np.diff(self._tokens) == 1).all() else None

    def number(self, tokens: pa.Array) -> tuple[Rows, int]:
        """Return a number for each token, and that of the first column. An unknown token's is no column's."""
        if self.is_text:
            coded = tokens.dictionary_encode()
            found = self._tokens.get_indexer(coded.dictionary.to_numpy(zero_copy_only=False))
            return np.asarray(found, np.int64).take(coded.indices.to_numpy()), 0
        numbers = tokens.to_numpy().astype(np.int64, copy=False)
        if self._first is not None:
            return numbers, self._first
        if self._columns is None or numbers.min(initial=0) < 0:
            return np.asarray(self._tokens.get_indexer(numbers), np.int64), 0
        return self._columns.take(numbers, mode="clip"), 0


class _Cursor:
    """Goes forward through the decoded pieces of one row group, which pyarrow decodes only from its start."""

    def __init__(self, pieces: Iterator[pa.RecordBatch]) -> None:
        self._pieces = pieces
        self._piece: pa.RecordBatch | None = None
        # The rows of the piece in hand.
        self.start = self._stop = 0

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        """Yield `rows`, which ascend from `start` or later, in pieces. Stop early if the group ends."""
        while len(rows):
            while self._piece is None or rows[0] >= self._stop:
                if (piece := next(self._pieces, None)) is None:
                    return
                self._piece, self.start, self._stop = piece, self._stop, self._stop + piece.num_rows
            count = rows.searchsorted(self._stop)
            own, rows = rows[:count] - self.start, rows[count:]
            is_run = own[-1] - own[0] == len(own) - 1
            yield self._piece.slice(own[0], len(own)) if is_run else self._piece.take(own)


class _SparseRows:
    """Rows, end to end, in arrays that grow."""

    def __init__(self, expected_values: int, dtype: np.dtype[Any]) -> None:
        self._sizes: list[Rows] = [np.zeros(1, np.int64)]
        self._columns, self._values = np.empty(expected_values, np.int32), np.empty(expected_values, dtype)
        self._used, self.dtype = 0, dtype

    def add(self, sizes: Rows) -> tuple[Array, Array]:
        """Return the room for the columns and values of further rows."""
        start, stop = self._used, self._used + int(sizes.sum())
        if stop > len(self._columns):
            self._columns, self._values = (
                np.pad(each[:start], (0, stop * 3 // 2 - start), "empty")
                for each in (self._columns, self._values)
            )
        self._sizes.append(sizes)
        self._used = stop
        return self._columns[start:stop], self._values[start:stop]

    def to_csr(self, width: int) -> csr_array:
        # scipy would widen the columns to the type of the offsets.
        indptr = np.concatenate(self._sizes).cumsum(dtype=np.int32 if self._used < 1 << 31 else np.int64)
        arrays = self._values[: self._used], self._columns[: self._used], indptr
        return csr_array(arrays, shape=(len(indptr) - 1, width))


class _BadRow(Exception):
    """A row of a piece cannot be read. The caller knows which file and row that is."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem


def _flat(piece: pa.RecordBatch, column: str) -> tuple[Rows, pa.Array]:
    """Return the length of each list, and all their entries."""
    lists = piece.column(column)
    if lists.null_count:
        raise _BadRow(
            lists.is_null().index(True).as_py(),
            f"has null in place of a list in {column!r}. A cell with no values needs empty lists.",
        )
    # pyarrow's own `value_lengths` and `flatten` take a tenth of the time of decoding.
    if pa.types.is_fixed_size_list(lists.type):
        offsets = (np.arange(len(lists) + 1) + lists.offset) * lists.type.list_size
    else:
        offsets = lists.offsets.to_numpy().astype(np.int64)
    sizes, entries = offsets[1:] - offsets[:-1], lists.values.slice(offsets[0], offsets[-1] - offsets[0])
    if entries.null_count:
        at = entries.is_null().index(True).as_py()
        raise _BadRow(
            int(sizes.cumsum().searchsorted(at, side="right")), f"has a null within its list in {column!r}."
        )
    return sizes, entries.dictionary_decode() if pa.types.is_dictionary(entries.type) else entries
