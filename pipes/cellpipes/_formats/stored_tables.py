"""The tables of HDF5 and zarr files."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pandas as pd

from cellpipes._errors import reading
from cellpipes._formats import nodes
from cellpipes._formats.container import Container
from cellpipes._formats.roots import attribute, root_of
from cellpipes._formats.tables import Table, as_names
from cellpipes._types import Array


def open_table(container: Container, path: str) -> Table:
    """Open an AnnData table of any age."""
    name = f"{container.name}:{path}"
    with root_of(container) as root, reading(name):
        node = root[path]
        if not nodes.is_group(node):
            if not node.dtype.names:
                raise ValueError(f"{name} is not a table.")
            return RecordTable(container, path, node)
        if (numbered := nodes.numbered_members(node, name)) is not None:
            has_index = "df:index" in node.attrs
            label, member = (
                numbered.pop(nodes.integer_attribute(node, "df:index")) if has_index else ("", None)
            )
            return GroupTable(container, path, member, dict(numbered), label or None)
        index = nodes.text_attribute(node, "_index") or ("index" if "index" in node else "_index")
        if index not in node:
            raise ValueError(f"{name} has lost its index, {index!r}. The file is damaged.")
        columns = nodes.text_list_attribute(node, "column-order")
        if columns is None:
            columns = sorted(set(node) - {index, "__categories"})
        members = {column: column for column in columns if column}
        return GroupTable(container, path, index, members, None if index == "_index" else index)


class StoredTable(Table):
    """A table that is read again whenever it is needed."""

    def __init__(self, container: Container, path: str, n_rows: int, columns: list[str]) -> None:
        self._container, self._path = container, path
        self.name, self.n_rows, self.columns = f"{container.name}:{path}", n_rows, columns
        nodes.check_fits_memory(n_rows, 8, self.name)

    @abstractmethod
    def _read(self, root: Any, column: str | None, name: str) -> Any:
        """Read a column, or the index for None."""

    def opened(self) -> AbstractContextManager[object]:
        return root_of(self._container)

    def names(self) -> Array:
        with root_of(self._container) as root, reading(self.name):
            return as_names(self._read(root, None, self.name))

    def column(self, name: str) -> pd.Series:
        where = f"{self.name}/{name}"
        with root_of(self._container) as root, reading(where):
            return pd.Series(self._read(root, name, where), name=name, copy=False)

    def _check_length(self, node: Any, name: str) -> None:
        if (length := nodes.length_of(node)) != self.n_rows:
            raise ValueError(
                f"{name} has length {length}, but the table has {self.n_rows} rows. "
                "The file is damaged, or has changed since it was opened."
            )


class GroupTable(StoredTable):
    """A group with a member for each column. With no member for the index, rows are named by number."""

    def __init__(
        self,
        container: Container,
        path: str,
        index: str | None,
        members: dict[str, str],
        index_name: str | None = None,
    ) -> None:
        self._index, self._members, self.index_name = index, members, index_name
        with root_of(container) as root:
            if index is None:
                n_rows = nodes.integer_attribute(root[path], "df:shape")
            else:
                n_rows = nodes.length_of(root[f"{path}/{index}"])
        super().__init__(container, path, n_rows, list(members))

    def _read(self, root: Any, column: str | None, name: str) -> Any:
        member = self._index if column is None else self._members[column]
        if member is None:
            return range(self.n_rows)
        node = root[f"{self._path}/{member}"]
        self._check_length(node, name)
        if column is None:
            nodes.check_names_are_stored(node, name)
        values = nodes.read_column(node, name)
        if not nodes.is_group(node) and "categories" in node.attrs:  # As anndata 0.7 wrote them.
            labels = nodes.child(root[self._path], f"__categories/{member}")
            if labels is None:
                labels = root[self._path][attribute(node, "categories")]
            ordered = bool(nodes.integer_attribute(labels, "ordered"))
            return nodes.categorical(values, labels, name, ordered=ordered)
        if (levels := nodes.factor_levels(root[self._path], member)) is not None:
            # SeuratDisk's first versions kept R's numbering. That shows only where the last level is used.
            is_from_one = values.max(initial=0) == nodes.length_of(levels) and not (values == 0).any()
            return nodes.categorical(np.where(values > 0, values - is_from_one, values), levels, name)
        return values


class RecordTable(StoredTable):
    """A compound array with its categories in uns, as anndata wrote up to 0.6."""

    def __init__(self, container: Container, path: str, node: Any) -> None:
        self.index_name, *columns = node.dtype.names
        super().__init__(container, path, nodes.length_of(node), columns)

    def _read(self, root: Any, column: str | None, name: str) -> Any:
        node = root[self._path]
        self._check_length(node, name)
        values = nodes.read_array(node, name, column or self.index_name)
        if column is not None and (names := nodes.enum_names(node.dtype[column])):
            return nodes.from_enum(values, names)
        if column is not None and values.dtype.kind in "iu":
            labels = nodes.child(root, f"uns/{column}_categories")
            # obs and var shared these names, so labels that are too few belong to the other table.
            if labels is not None and values.max(initial=0) < nodes.length_of(labels):
                return nodes.categorical(values, labels, name)
        return values
