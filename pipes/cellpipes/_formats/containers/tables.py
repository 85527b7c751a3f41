"""The tables of HDF5 and zarr files.

Table columns in HDF5 and zarr, in the encodings of anndata and of R's writers.
"""

from __future__ import annotations

from abc import abstractmethod
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeAlias

import numpy as np

from cellpipes._errors import ConflictError, reading
from cellpipes._formats.containers import nodes
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.hdf5.classic import ClassicGroup, column_bytes
from cellpipes._formats.containers.hdf5.walker import UNSUPPORTED
from cellpipes._formats.containers.nodes import ArrayNode, Group, Node, is_group
from cellpipes._formats.tables import ALL_ROWS, Table, as_names
from cellpipes._imports import LazyModule, is_instance, pd
from cellpipes._matrix.checks import check_counts
from cellpipes._types import Array

# Up to this many names cost little memory, even if a damaged header has made them up.
_FEW_NAMES = 10**6


def _chunk_rows(node: Node) -> int:
    values = node.get("values") if nodes.is_group(node) else node
    # A categorical has no `values`: each read of it decodes all of its labels.
    return length_of(node) if values is None else int((getattr(values, "chunks", None) or (1,))[0])


class StoredTable(Table):
    """A table that is read again whenever it is needed."""

    def __init__(self, container: Container, path: str, n_rows: int, columns: list[str]) -> None:
        self._container, self._path = container, path
        self.name, self.n_rows, self.columns = f"{container.name}:{path}", n_rows, columns
        nodes.check_fits_memory(n_rows, 8, self.name)
        is_var = path.rpartition("/")[2] in ("var", "raw.var", "features")
        check_counts(self.name, cells=0 if is_var else n_rows, features=n_rows if is_var else 0)

    @abstractmethod
    def _read(self, root: Group, column: str | None, name: str, rows: slice) -> Values:
        """Read a column, or the index for None."""

    def opened(self) -> AbstractContextManager[object]:
        return self._container.root()

    def names(self, rows: slice = ALL_ROWS) -> Array:
        with self._container.root() as root, reading(self.name):
            return as_names(self._read(root, None, self.name, rows))

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        where = f"{self.name}/{name}"
        with self._container.root() as root, reading(where):
            return pd.Series(self._read(root, name, where, rows), name=name, copy=False)

    def _check_names_are_stored(self, node: Node, name: str) -> None:
        if nodes.is_group(node):
            for member in ("categories", "values"):
                if member in node:
                    self._check_names_are_stored(node[member], name)
        elif (count := length_of(node)) > _FEW_NAMES and not self._container.stores_names(node):
            raise ValueError(
                f"{name} claims {count:,} names but does not store them, so it is corrupt or incomplete. "
                "Write or download it again."
            )

    def _with_labels(self, codes: Array, labels: Node, name: str, *, ordered: bool = False) -> Values:
        """Join codes with labels that are stored apart from them."""
        self._check_names_are_stored(labels, name)
        with self._container.column(labels, name, holds_names=True) as checked:
            return categorical(codes, checked, name, ordered=ordered)

    def _check_length(self, node: Node, name: str) -> None:
        if (length := length_of(node)) != self.n_rows:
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
        with container.root() as root:
            if index is None:
                n_rows = nodes.integer_attribute(root[path], "df:shape")
            else:
                n_rows = length_of(names := root[f"{path}/{index}"])
            super().__init__(container, path, n_rows, list(members))
            if n_rows > _FEW_NAMES and index is not None:
                self._check_names_are_stored(names, self.name)

    def chunk_rows(self) -> int:
        if self._index is None:
            return 1
        with self._container.root() as root, reading(self.name):
            return _chunk_rows(root[f"{self._path}/{self._index}"])

    def stored_bytes(self, column: str | None) -> list[bytes] | None:
        """Return all that the index and `column` are decoded from, or None if that takes h5py or zarr."""
        members = [self._index, *([] if column is None else [self._members[column]])]
        with self._container.root() as root, suppress(*UNSUPPORTED):
            if isinstance(root, ClassicGroup) and self._index is not None:
                return [piece for member in members for piece in column_bytes(root[f"{self._path}/{member}"])]
        return None

    def _read(self, root: Group, column: str | None, name: str, rows: slice) -> Values:
        member = self._index if column is None else self._members[column]
        if member is None:
            return np.arange(*rows.indices(self.n_rows))
        node = root[f"{self._path}/{member}"]
        self._check_length(node, name)
        if nodes.is_group(node) and "categories" in node:
            self._check_names_are_stored(node["categories"], name)
        with self._container.column(node, name, holds_names=column is None) as checked:
            return self._decode(root, member, checked, name, rows)

    def _decode(self, root: Group, member: str, node: Node, name: str, rows: slice) -> Values:
        if not nodes.is_group(node) and "categories" in node.attrs:  # As anndata 0.7 wrote them.
            labels = nodes.child(root[self._path], f"__categories/{member}")
            if labels is None:
                labels = root[self._path][nodes.attribute(node, "categories")]
            ordered = bool(nodes.integer_attribute(labels, "ordered"))
            return self._with_labels(read_column(node, name, rows), labels, name, ordered=ordered)
        if (levels := factor_levels(root[self._path], member)) is not None:
            # SeuratDisk's first versions kept R's numbering. That shows only where the last level is used.
            values = read_column(node, name)
            is_from_one = values.max(initial=0) == length_of(levels) and not (values == 0).any()
            return self._with_labels(np.where(values > 0, values - is_from_one, values)[rows], levels, name)
        return read_column(node, name, rows)


class RecordTable(StoredTable):
    """A compound array with its categories in uns, as anndata wrote up to 0.6."""

    def __init__(self, container: Container, path: str, node: ArrayNode) -> None:
        self.index_name, *columns = node.dtype.names or ()
        super().__init__(container, path, length_of(node), columns)
        self._check_names_are_stored(node, self.name)

    def chunk_rows(self) -> int:
        with self._container.root() as root, reading(self.name):
            return _chunk_rows(root[self._path])

    def _read(self, root: Group, column: str | None, name: str, rows: slice) -> Values:
        node = root[self._path]
        self._check_length(node, name)
        with self._container.column(node, name, holds_names=True) as checked:
            return self._decode(root, column, checked, name, rows)

    def _decode(self, root: Group, column: str | None, node: ArrayNode, name: str, rows: slice) -> Values:
        if column is None:
            return nodes.read_array(node, name, rows, self.index_name)
        if node.dtype[column].kind not in "iu":
            return nodes.read_array(node, name, rows, column)
        values = nodes.read_array(node, name, field=column)
        if names := enum_names(node.dtype[column]):
            return from_enum(values[rows], names)
        labels = nodes.child(root, f"uns/{column}_categories")
        # obs and var shared these names, so labels that are too few belong to the other table.
        if labels is not None and values.max(initial=0) < length_of(labels):
            return self._with_labels(values[rows], labels, name)
        return values[rows]


# A numpy array, or a categorical or nullable array of pandas.
Values: TypeAlias = "Array | pd.api.extensions.ExtensionArray"

R_MISSING_INTEGER = -(2**31)
_anndata_io = LazyModule("anndata.io")


def length_of(node: Node) -> int:
    """Return the number of values in a column of any encoding, without reading it."""
    if is_group(node):
        return length_of(node["codes" if "codes" in node else "values"])
    if not hasattr(node, "shape"):
        raise ValueError(f"{node.name} is neither an array nor a group.")
    return int(node.shape[0]) if node.shape else 1


def read_column(node: Node, name: str, rows: slice = ALL_ROWS) -> Values:
    """Read a plain, categorical or nullable column.

    The members show which it is, since anndata's readers need tags that many writers omit or misspell.
    """
    if not is_group(node):
        values = nodes.read_array(node, name, rows)
        if values.size != len(values):
            raise ConflictError(f"{name} has shape {node.shape}, and is not a column.")
        names = enum_names(node.dtype)
        return from_enum(values.ravel(), names) if names else values.ravel()
    if "levels" in node and "values" in node:  # An h5Seurat's factor, numbered from 1.
        codes = read_column(node["values"], name, rows)
        return categorical(np.where(codes > 0, codes - 1, codes), node["levels"], name)
    if "codes" in node and "categories" in node:
        ordered = bool(nodes.integer_attribute(node, "ordered"))
        return categorical(read_column(node["codes"], name, rows), node["categories"], name, ordered=ordered)
    if "values" in node and "mask" in node:
        if length_of(node["values"]) != length_of(node["mask"]):
            raise ValueError(f"{name} has values and a mask whose lengths disagree.")
        values = pd.array(read_column(node["values"], name, rows))
        values[read_column(node["mask"], name, rows).astype(bool)] = None
        return values
    values = _anndata_io.read_elem(nodes.readable(node))
    return values if rows == ALL_ROWS else values[rows]


def enum_names(dtype: np.dtype[Any]) -> dict[str, int]:
    """Return the value of each name, if this is an HDF5 enum: hdf5r stores factors and logicals so."""
    names = dtype.metadata.get("enum", {}) if dtype.metadata else {}  # Where h5py keeps them.
    return {nodes.decode(name): value for name, value in names.items()}


def from_enum(values: Array, names: dict[str, int]) -> Values:
    """Return a factor as a categorical, and a logical as its zeros and ones, with NA missing."""
    numbers = values.astype(values.dtype.str)
    if set(names) <= {"FALSE", "TRUE", "NA"}:
        is_missing = numbers == names["NA"] if "NA" in names else np.zeros(len(numbers), bool)
        return pd.arrays.IntegerArray(numbers, is_missing) if is_missing.any() else numbers
    labels = sorted(names, key=names.__getitem__)
    return pd.Categorical.from_codes(
        pd.Index([names[label] for label in labels]).get_indexer(numbers), labels
    )


def factor_levels(table: Group, member: str) -> Node | None:
    """Return the node with a column's labels, if SeuratDisk left it there with nothing that points to it."""
    if not is_instance(table, "h5py.Group") or "__categories" not in table:
        return None
    is_coded = not is_group(table[member]) and table[member].dtype.kind in "iu"
    return nodes.child(table["__categories"], member) if is_coded else None


def categorical(codes: Array, labels: Node, name: str, *, ordered: bool = False) -> pd.Categorical:
    """Join codes with the node that holds their labels."""
    categories = pd.Index(np.asarray(read_column(labels, name)))
    if codes.dtype.kind == "f":
        codes = np.nan_to_num(codes, nan=-1).astype(np.int64)
    if codes.dtype.kind == "i" and codes.dtype.itemsize >= 4:
        codes = np.where(codes == R_MISSING_INTEGER, -1, codes)
    if len(codes) and not -1 <= int(codes.min()) <= int(codes.max()) < len(categories):
        raise ValueError(
            f"{name} has codes from {codes.min()} to {codes.max()}, but {len(categories)} categories. "
            "The file is damaged."
        )
    return pd.Categorical.from_codes(codes, categories, ordered=ordered)
