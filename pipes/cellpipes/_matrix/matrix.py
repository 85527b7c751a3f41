"""What every storage offers to the layers above it: a reader, and the rows that it returns."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from cellpipes._kernels.gather import OUT_OF_RANGE, gather
from cellpipes._plan.profile import ReadProfile
from cellpipes._runtime import kept
from cellpipes._runtime.machine import format_bytes
from cellpipes._types import Allocate, Array, Rows

# Text that differs once an array has been written again; or a function that finds such text, or None, where
# that takes many requests. Only a cache folder calls the function, just before it reads the array.
Version: TypeAlias = str | Callable[[], str | None]
# Pairs of a stored array's name and its version. A rearrangement of rows or columns has the name "".
Provenance: TypeAlias = list[tuple[str, Version]]


def for_a_copy(base: Provenance | None) -> Provenance | None:
    """Return the provenance of values that were read earlier, which a version found later would not fix."""
    return None if base is None or any(callable(version) for _, version in base) else base


def rearranged(base: Provenance | None, how: str, numbers: Array) -> Provenance | None:
    """Return the provenance of a matrix that follows from another's values and from `numbers`."""
    if base is None:
        return None
    return [*base, ("", f"{how} {hashlib.sha256(np.ascontiguousarray(numbers).data).hexdigest()}")]


class RowSpans(NamedTuple):
    """Sparse rows: row `i` is `indices[starts[i]:ends[i]]` with the same span of `data`.

    Spans may overlap and come in any order, so a reader can point into arrays that it already has. They
    lie inside the arrays, which are contiguous and in native byte order. Column numbers are as stored: of
    any integer type, and perhaps unsorted, repeated or out of range.
    """

    starts: Rows
    ends: Rows
    indices: Array
    data: Array
    # True if `indices` and `data` were made for this call, so that the caller may keep and change them.
    owned: bool

    def part(self, some: slice | Rows) -> "RowSpans":
        return self._replace(starts=self.starts[some], ends=self.ends[some])


class DenseRows(NamedTuple):
    """The rows `values[slots]`."""

    values: Array
    slots: Rows


class RowReader(ABC):
    """A cells by features matrix that gives rows on request.

    Instances are read-only, safe on several threads at once and after a fork, and picklable. One that reads
    a file pickles without the file's values, and opens it again where it is used.
    """

    # The file and the element, for error messages.
    name: str
    shape: tuple[int, int]
    # Of the values that `read` gives: bool, an integer type, float32 or float64, in native byte order.
    dtype: np.dtype[Any]
    is_sparse: bool
    read_profile: ReadProfile
    # How the source holds the values, for people to read: "csr", "csc", "dense" or "mtx".
    encoding: str = "dense"
    compression: str | None = None
    stored_values: int = 0
    # True if only a read shows how many values a row has, so that `row_sizes` may give too few.
    guesses_sizes: bool = False
    # True while `row_sizes` would have to go through the whole source.
    is_uncounted: bool = False
    # False if `read_order` is not the rows' own.
    is_in_stored_order: bool = True
    # For `print(pipe)`: the size of a copy converted at `open`, and what reading keeps in the budget.
    converted_bytes: int = 0
    keeps: str | None = None
    # How many numbers `read_with_sums` gives for each row.
    n_sums: int = 0

    @abstractmethod
    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans | Array:
        """Read `rows`, which are in range and may be unsorted, repeated or none, on the calling thread.

        A dense matrix gives a new C-contiguous array of `len(rows)` rows.
        """

    def read_with_sums(self, rows: Rows, allocate: Allocate) -> tuple[RowSpans | Array, Array]:
        """Do as `read`, and add a float64 table of the sums that a cache is to keep beside the rows."""
        return self.read(rows, allocate), np.empty((len(rows), 0))

    def row_sizes(self, rows: Rows) -> Rows:
        """Return an upper bound on the values that `read` returns for each row, with no values read."""
        return np.full(len(rows), self.shape[1], np.int64)

    def read_order(self, rows: Rows) -> Rows:
        """Return each row a sort key under which rows that are stored together come together."""
        return rows

    def provenance(self) -> Provenance | None:
        """Return what fixes the values, in any process, or None if they can change unnoticed."""
        return None

    def will_need(self, rows: Rows) -> None:  # noqa: B027
        """Take the hint that `rows` are about to be read. It costs next to nothing if they are cached."""

    def cached_in(self, folder: Path) -> None:  # noqa: B027
        """Take note that a cache folder is to hold these rows, to keep there what else a later run needs."""

    def sources(self) -> "Iterator[RowReader]":
        """Yield the readers that hold the values, which a view of other matrices does not."""
        yield self


def describe_memory(matrices: Iterable[RowReader]) -> list[str]:
    """Return lines that say what these matrices keep in memory without having been asked to."""
    sources = {source for matrix in matrices for source in matrix.sources()}
    lines = []
    if converted := [source for source in sources if source.converted_bytes]:
        size = format_bytes(sum(source.converted_bytes for source in converted))
        encodings = " and ".join(sorted({source.encoding.upper() for source in converted}))
        lines.append(f"held in memory: {size}, converted from {encodings}")
    if kinds := ", ".join(sorted({source.keeps for source in sources if source.keeps})):
        lines.append(f"kept in memory, within a shared budget of {kept.BUDGET / 2**30:g} GiB: {kinds}")
    return lines


def index_dtype(width: int) -> np.dtype[np.signedinteger]:
    """Return the narrower of the two index types that holds numbers up to `width`."""
    return np.dtype(np.int32 if width < 1 << 31 else np.int64)


def copy_rows(matrix: RowReader, spans: RowSpans, offsets: Rows, indices: Array, data: Array) -> None:
    """Copy rows that were read from `matrix` to these offsets, and check their column numbers."""
    width = matrix.shape[1]
    if gather(*spans[:4], width, offsets, indices, data, False) & OUT_OF_RANGE:
        refuse_columns(spans, width, matrix.name)


def refuse_columns(spans: RowSpans, width: int, name: str) -> NoReturn:
    """Raise for the first column number that is out of range."""
    columns = np.concatenate([spans.indices[a:b] for a, b in zip(spans.starts, spans.ends, strict=True)])
    wrong = columns[(columns < 0) | (columns >= width)][0]
    raise ValueError(
        f"{name} holds the column index {wrong}, which is out of range for its {width} columns. "
        "The matrix is corrupt: write it again from its source."
    )


def nonzero_spans(rows: Array) -> RowSpans:
    """Return dense rows as sparse ones. Negative zeros are kept, so that nothing is lost."""
    (n_rows, width), values = rows.shape, rows.reshape(-1)
    is_stored = values.view(f"u{rows.itemsize}") != 0
    indptr = np.arange(n_rows + 1) * width
    if is_stored.all():  # As scaled values and embeddings are. This is several times as fast.
        columns, values = np.tile(np.arange(width, dtype=index_dtype(width)), n_rows), values.copy()
    else:
        places = np.flatnonzero(is_stored)
        indptr = places.searchsorted(indptr)
        columns, values = (places % width).astype(index_dtype(width)), values[places]
    return RowSpans(indptr[:-1], indptr[1:], columns, values, owned=True)
