"""obs and var tables, read a column at a time."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pandas as pd

from cellpipes._errors import ConflictError
from cellpipes._types import Array


class Table(ABC):
    """A picklable table. One in a file keeps no values, and holds the file open only while it reads."""

    # The file and the element, for error messages.
    name: str
    n_rows: int
    columns: list[str]
    index_name: str | None = None

    @abstractmethod
    def names(self) -> Array:
        """Read the barcodes or feature names, as an object array of strings."""

    @abstractmethod
    def column(self, name: str) -> pd.Series:
        """Read one of `columns`, with a default index."""

    def opened(self) -> AbstractContextManager[object]:
        """Keep the file open within a block."""
        return nullcontext()

    def frame(self) -> pd.DataFrame:
        """Read everything."""
        with self.opened():
            index = pd.Index(self.names(), name=self.index_name)
            return pd.DataFrame({name: self.column(name).array for name in self.columns}, index=index)


def as_names(values: Any) -> Array:
    """Make an object array of strings from names of any type."""
    names = np.asarray(values, dtype=object)
    if pd.api.types.infer_dtype(names, skipna=False) == "string":
        return names
    return np.array([str(name) for name in names], dtype=object)


class FrameTable(Table):
    """A DataFrame in memory."""

    def __init__(self, frame: pd.DataFrame, name: str) -> None:
        # A shallow copy: the user's frame may be sorted or cut in place later, or refer to its AnnData.
        self._frame = pd.DataFrame(frame).copy(deep=False)
        self.name, self.n_rows, self.index_name = name, len(frame), frame.index.name
        self._labels = [str(column) for column in frame.columns]
        self.columns = list(dict.fromkeys(self._labels))

    def names(self) -> Array:
        return as_names(self._frame.index)

    def column(self, name: str) -> pd.Series:
        if self._labels.count(name) > 1:
            raise ConflictError(f"{self.name} has several columns named {name!r}. Rename all but one.")
        return self._frame.iloc[:, self._labels.index(name)].reset_index(drop=True)


class LazyTable(Table):
    """The obs or var of an AnnData from `read_lazy`."""

    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset = dataset
        self.name, self.n_rows = name, dataset.shape[0]
        self._index = getattr(dataset, "true_index_dim", None)
        self.columns = [str(column) for column in dataset.columns if column != self._index]

    def names(self) -> Array:
        # Without `load_annotation_index`, `.index` holds row numbers.
        return as_names(getattr(self._dataset, "true_index", self._dataset.index))

    def column(self, name: str) -> pd.Series:
        return self._dataset[[name]].to_memory()[name].reset_index(drop=True)

    def __reduce__(self) -> tuple[Any, ...]:
        # Its columns refer to open files.
        return FrameTable, (self.frame(), self.name)


class TableRows(Table):
    """Some rows of a table."""

    def __init__(self, table: Table, rows: Array) -> None:
        self._table, self._rows = table, rows
        self.name, self.n_rows, self.columns = table.name, len(rows), table.columns

    def names(self) -> Array:
        return self._table.names()[self._rows]

    def column(self, name: str) -> pd.Series:
        column = self._table.column(name).iloc[self._rows].reset_index(drop=True)
        return column.cat.remove_unused_categories() if column.dtype == "category" else column

    def opened(self) -> AbstractContextManager[object]:
        return self._table.opened()
