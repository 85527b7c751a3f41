"""What a format implements for obs and var: a table that is read a column, or a slice of one, at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cellpipes._errors import ConflictError
from cellpipes._imports import pd
from cellpipes._types import Array

ALL_ROWS = slice(None)
# As Python strings, this many barcodes take about 10 MB, and the fixed cost of a read is lost among them.
SLICE_ROWS = 1 << 16


class Table(ABC):
    """A picklable table. One in a file keeps no values, and holds the file open only while it reads.

    `rows` is a slice with no step, which may be empty or reach past the end. A long table is read in many
    slices, so the cost of a read should follow its rows.

    A subclass sets `name`, which messages use, `n_rows` and `columns`, and defines `names` and `column`.

    Examples
    --------
    >>> import pandas as pd, cellpipes
    >>> class Wells(cellpipes.formats.Table):
    ...     name, n_rows, columns = "wells", 3, ["well"]
    ...
    ...     def names(self, rows=slice(None)):
    ...         return [f"cell_{row}" for row in range(self.n_rows)[rows]]
    ...
    ...     def column(self, name, rows=slice(None)):
    ...         return pd.Series(range(self.n_rows)[rows], dtype="int64") % 2
    >>> Wells().frame()["well"].to_dict()
    {'cell_0': 0, 'cell_1': 1, 'cell_2': 0}
    """

    # The file and the element, for error messages.
    name: str
    n_rows: int
    columns: list[str]
    index_name: str | None = None

    @abstractmethod
    def names(self, rows: slice = ALL_ROWS) -> ArrayLike:
        """Read barcodes or feature names, as a list of strings or an array of numpy, pandas or Arrow."""

    @abstractmethod
    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        """Read one of `columns`, with a default index.

        Its type is the same whichever the rows, and a categorical has all of its categories.
        """

    def chunk_rows(self) -> int:
        """Return how many rows are decoded together, however few of them a read asks for."""
        return 1

    def opened(self) -> AbstractContextManager[object]:
        """Keep the file open within a block."""
        return nullcontext()

    def frame(self) -> pd.DataFrame:
        """Read everything."""
        with self.opened():
            index = pd.Index(read_names(self), name=self.index_name)
            return pd.DataFrame({name: self.column(name).array for name in self.columns}, index=index)


def row_slices(*tables: Table) -> Iterator[slice]:
    """Cut tables of one length into slices whose names take little memory, in whole chunks of the largest."""
    n_rows = tables[0].n_rows
    chunk = max(table.chunk_rows() for table in tables) if n_rows > SLICE_ROWS else 1
    step = -(-SLICE_ROWS // chunk) * chunk
    return (slice(start, start + step) for start in range(0, n_rows, step))


@contextmanager
def opened_together(tables: Iterable[Table]) -> Iterator[None]:
    with ExitStack() as files:
        for table in tables:
            files.enter_context(table.opened())
        yield


def as_names(values: ArrayLike) -> Array:
    """Return names of any type as an object array of strings."""
    names = np.asarray(values, dtype=object)
    if pd.api.types.infer_dtype(names, skipna=False) == "string":
        return names
    return np.array([str(name) for name in names], dtype=object)


def read_names(table: Table, rows: slice = ALL_ROWS) -> Array:
    """Read a table's names as an object array of strings, whatever its format holds them in."""
    return as_names(table.names(rows))


def nullable_series(values: Any) -> pd.Series:
    """Return Arrow's integers or bools in pandas' nullable type. As floats, integers could lose digits."""
    return pd.Series(pd.array(np.empty(0, values.type.to_pandas_dtype())).dtype.__from_arrow__(values))


class FrameTable(Table):
    """A DataFrame in memory."""

    def __init__(self, frame: pd.DataFrame, name: str) -> None:
        # A shallow copy: the user's frame may be sorted or cut in place later, or refer to its AnnData.
        self._frame = pd.DataFrame(frame).copy(deep=False)
        self.name, self.n_rows, self.index_name = name, len(frame), frame.index.name
        self._labels = [str(column) for column in frame.columns]
        self.columns = list(dict.fromkeys(self._labels))

    def names(self, rows: slice = ALL_ROWS) -> Array:
        return as_names(self._frame.index[rows])

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        if self._labels.count(name) > 1:
            raise ConflictError(f"{self.name} has several columns named {name!r}. Rename all but one.")
        return self._frame.iloc[rows, self._labels.index(name)].reset_index(drop=True)


class TableRows(Table):
    """Some rows of a table."""

    def __init__(self, table: Table, rows: Array) -> None:
        self._table, self._rows = table, rows
        self.name, self.n_rows, self.columns = table.name, len(rows), table.columns

    def names(self, rows: slice = ALL_ROWS) -> Array:
        return read_names(self._table)[self._rows[rows]]

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        column = self._table.column(name).iloc[self._rows]
        if column.dtype == "category":
            column = column.cat.remove_unused_categories()
        return column.iloc[rows].reset_index(drop=True)

    def opened(self) -> AbstractContextManager[object]:
        return self._table.opened()
