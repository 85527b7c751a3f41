"""From a pair of list columns to sparse rows, with everything that a file could get wrong checked."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cellpipes._formats.parquet.vocabulary import Vocabulary

_MARKER_ADVICE = "If each cell begins with a marker, open cellpipes.formats.Parquet(..., marker=its token)."


class Decoded(NamedTuple):
    """Rows, end to end."""

    sizes: NDArray[np.int64]
    columns: NDArray[np.int32]
    values: NDArray[Any]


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
        if not (pa.types.is_integer(values) or pa.types.is_floating(values) or pa.types.is_boolean(values)):
            raise TypeError(f"The column {self.values!r} of {name} holds {kinds[1]}, not lists of numbers.")
        return np.dtype(values.to_pandas_dtype())

    def decode(self, piece: pa.RecordBatch) -> Decoded:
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
        columns, values = self.vocabulary.columns(tokens), numbers.to_numpy(zero_copy_only=False)
        found, is_kept = Decoded(sizes, columns, values), np.ones(len(columns), bool)
        if self.marker is not None:
            rows = np.flatnonzero(sizes)
            firsts = (sizes.cumsum() - sizes)[rows]
            is_marked = tokens.to_numpy(zero_copy_only=False)[firsts] == self.marker
            is_kept[firsts[is_marked]] = False
            found = Decoded(sizes.copy(), columns[is_kept], values[is_kept])
            found.sizes[rows[is_marked]] -= 1

        if found.columns.min(initial=0) < 0:
            at = int(np.argmax((columns < 0) & is_kept))
            problem = f"lists the feature {tokens[at].as_py()!r}, which is not in {self.vocabulary.name}."
            raise self._bad_entry(sizes, at, f"{problem} Check that the table belongs to these files.")
        if self.are_counts and found.values.min(initial=0) < 0:
            at = int(np.argmax((values < 0) & is_kept))
            raise self._bad_entry(sizes, at, f"has the count {values[at]} for token {tokens[at].as_py()!r}.")
        return found

    def _bad_entry(self, sizes: NDArray[np.int64], at: int, problem: str) -> BadRow:
        row = _row_of(sizes, at)
        is_first = at == sizes[:row].sum()
        return BadRow(row, f"{problem} {_MARKER_ADVICE}" if is_first and self.marker is None else problem)


def _row_of(sizes: NDArray[np.int64], at: int) -> int:
    return int(sizes.cumsum().searchsorted(at, side="right"))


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
        raise BadRow(_row_of(sizes, at), f"has a null within its list in {column!r}.")
    return sizes, entries.dictionary_decode() if pa.types.is_dictionary(entries.type) else entries
