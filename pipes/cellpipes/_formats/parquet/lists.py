"""From a pair of list columns to sparse rows, with everything that a file could get wrong checked."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array

from cellpipes._formats.parquet.vocabulary import Vocabulary
from cellpipes._kernels.lists import copy_lists

_MARKER_ADVICE = "If each cell begins with a marker, open cellpipes.formats.Parquet(..., marker=its token)."


class SparseRows:
    """Rows, end to end, in arrays that grow."""

    def __init__(self, expected_values: int, dtype: np.dtype[Any]) -> None:
        self._sizes: list[NDArray[np.int64]] = [np.zeros(1, np.int64)]
        self._columns, self._values = np.empty(expected_values, np.int32), np.empty(expected_values, dtype)
        self._used, self.dtype = 0, dtype

    def add(self, sizes: NDArray[np.int64]) -> tuple[NDArray[np.int32], NDArray[Any]]:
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


class BadRow(Exception):
    """A row of a piece cannot be read. The caller knows which file and row that is."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem


def entry_type(kind: pa.DataType) -> pa.DataType | None:
    """Return the type of a list's entries, or None for what is not a list."""
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return plain_type(kind.value_type) if is_list else None


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Return one type for the ways in which Arrow holds the same values."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.large_string() if pa.types.is_string(kind) or pa.types.is_string_view(kind) else kind


@dataclass(frozen=True)
class Lists:
    """What the two columns are called, and what their entries mean."""

    features: str
    values: str
    vocabulary: Vocabulary
    marker: int | str | None = None
    # A negative count shows a marker that the layout was not known to have.
    are_counts: bool = False

    def check_schema(self, schema: pa.Schema, name: str) -> np.dtype[Any]:
        """Return the type of the values."""
        for column in (self.features, self.values):
            if schema.names.count(column) != 1:
                raise ValueError(f"{name} must have one column {column!r}, but has {schema.names}.")
        kinds = [schema.field(column).type for column in (self.features, self.values)]
        tokens, values = (entry_type(kind) or pa.null() for kind in kinds)
        is_text = self.vocabulary.is_text
        if not (pa.types.is_large_string(tokens) if is_text else pa.types.is_integer(tokens)):
            raise TypeError(
                f"The column {self.features!r} of {name} holds {kinds[0]}, but to match "
                f"{self.vocabulary.name} it must hold lists of {'text' if is_text else 'integers'}."
            )
        if self.marker is not None and isinstance(self.marker, str) != is_text:
            raise TypeError(
                f"marker={self.marker!r} can match nothing in {self.features!r} of {name}, which holds "
                f"{kinds[0]}."
            )
        if not (pa.types.is_integer(values) or pa.types.is_floating(values) or pa.types.is_boolean(values)):
            raise TypeError(f"The column {self.values!r} of {name} holds {kinds[1]}, not lists of numbers.")
        return np.dtype(np.float32 if pa.types.is_float16(values) else values.to_pandas_dtype())

    def decode(self, piece: pa.RecordBatch, out: SparseRows) -> None:
        (sizes, tokens), (value_sizes, numbers) = (
            _flat(piece, each) for each in (self.features, self.values)
        )
        if len(uneven := np.flatnonzero(sizes != value_sizes)):
            row = int(uneven[0])
            raise BadRow(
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
        if is_outside:
            is_bad = (numbered - first).view(np.uint64) >= width
            row, at = _first_among(is_bad, starts, ends)
            problem = f"lists the feature {tokens[at].as_py()!r}, which is not in {self.vocabulary.name}."
            self._refuse(row, at == starts[row], f"{problem} Check that the table belongs to these files.")
        if is_negative and self.are_counts:
            row, at = _first_among(values < 0, starts, ends)
            self._refuse(
                row, at == starts[row], f"has the count {values[at]} for token {tokens[at].as_py()!r}."
            )

    def _refuse(self, row: int, is_first: bool, problem: str) -> NoReturn:
        raise BadRow(row, f"{problem} {_MARKER_ADVICE}" if is_first and self.marker is None else problem)


def _first_among(
    is_bad: NDArray[np.bool_], starts: NDArray[np.int64], ends: NDArray[np.int64]
) -> tuple[int, int]:
    """Return the row and the place of the first bad entry that is no marker."""
    places = np.flatnonzero(is_bad)
    rows = ends.searchsorted(places, side="right")
    first = np.argmax(places >= starts[rows])
    return int(rows[first]), int(places[first])


def _flat(piece: pa.RecordBatch, column: str) -> tuple[NDArray[np.int64], pa.Array]:
    """Return the length of each list, and all their entries."""
    lists = piece.column(column)
    if lists.null_count:
        raise BadRow(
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
        raise BadRow(
            int(sizes.cumsum().searchsorted(at, side="right")), f"has a null within its list in {column!r}."
        )
    return sizes, entries.dictionary_decode() if pa.types.is_dictionary(entries.type) else entries
