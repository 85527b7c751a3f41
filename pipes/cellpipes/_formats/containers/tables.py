"""Tables and their columns in HDF5 and zarr, in the encodings of anndata and of R's writers."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeAlias

import numpy as np

from cellpipes._errors import ConflictError, reading
from cellpipes._formats.containers import nodes
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.hdf5.walked import WalkedGroup, column_bytes
from cellpipes._formats.containers.hdf5.walker import UNSUPPORTED
from cellpipes._formats.containers.nodes import ArrayNode, Group, Node, is_group
from cellpipes._formats.tables import ALL_ROWS, Table, as_names
from cellpipes._imports import LazyModule, is_instance, pd
from cellpipes._matrix.checks import check_counts
from cellpipes._types import Array

# A numpy array, or a categorical or nullable array of pandas.
Values: TypeAlias = "Array | pd.api.extensions.ExtensionArray"

_R_MISSING_INTEGER = -(2**31)
_anndata_io = LazyModule("anndata.io")
# Up to this many names cost little memory, even if a damaged header has made them up.
_FEW_NAMES = 10**6


class _StoredTable(Table):
    """A table that is read again whenever it is needed."""

    def __init__(self, container: Container, path: str, columns: list[str]) -> None:
        self._container, self._path = container, path
        self.name, self.columns = f"{container.name}:{path}", columns
        with container.root() as root:
            names = self._node(root, None)
            n_rows = nodes.integer_attribute(root[path], "df:shape") if names is None else _length_of(names)
            nodes.check_fits_memory(n_rows, 8, self.name)
            is_var = path.rpartition("/")[2] in ("var", "raw.var", "features")
            check_counts(self.name, cells=0 if is_var else n_rows, features=n_rows if is_var else 0)
            if names is not None and n_rows > _FEW_NAMES:
                self._check_names_are_stored(names, self.name)
        self.n_rows = n_rows

    @abstractmethod
    def _node(self, root: Group, column: str | None) -> Node | None:
        """Return what holds a column, or the index for None. With no index, rows are named by number."""

    @abstractmethod
    def _decode(self, root: Group, column: str | None, node: Any, name: str, rows: slice) -> Values: ...

    def opened(self) -> AbstractContextManager[object]:
        return self._container.root()

    def names(self, rows: slice = ALL_ROWS) -> Array:
        return as_names(self._read(None, self.name, rows))

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        return pd.Series(self._read(name, f"{self.name}/{name}", rows), name=name, copy=False)

    def chunk_rows(self) -> int:
        with self._container.root() as root, reading(self.name):
            names = self._node(root, None)
            if is_group(names) and (names := names.get("values")) is None:
                return self.n_rows  # Each read of a categorical decodes all of its labels.
            return int((getattr(names, "chunks", None) or (1,))[0])

    def _read(self, column: str | None, name: str, rows: slice) -> Values:
        with self._container.root() as root, reading(name):
            if (node := self._node(root, column)) is None:
                return np.arange(*rows.indices(self.n_rows))
            if (length := _length_of(node)) != self.n_rows:
                raise ValueError(
                    f"{name} has length {length}, but the table has {self.n_rows} rows. "
                    "The file is damaged, or has changed since it was opened."
                )
            if is_group(node) and "categories" in node:
                self._check_names_are_stored(node["categories"], name)
            holds_names = column is None or isinstance(self, RecordTable)
            with self._container.column(node, name, holds_names=holds_names) as checked:
                return self._decode(root, column, checked, name, rows)

    def _check_names_are_stored(self, node: Node, name: str) -> None:
        if is_group(node):
            for member in ("categories", "values"):
                if member in node:
                    self._check_names_are_stored(node[member], name)
        elif (count := _length_of(node)) > _FEW_NAMES and not self._container.stores_names(node):
            raise ValueError(
                f"{name} claims {count:,} names but does not store them, so it is corrupt or incomplete. "
                "Write or download it again."
            )

    def _with_labels(self, codes: Array, labels: Node, name: str, *, ordered: bool = False) -> Values:
        """Join codes with labels that are stored apart from them."""
        self._check_names_are_stored(labels, name)
        with self._container.column(labels, name, holds_names=True) as checked:
            return _categorical(codes, checked, name, ordered=ordered)


class GroupTable(_StoredTable):
    """A group with a member for each column, and usually one for the index."""

    def __init__(
        self,
        container: Container,
        path: str,
        index: str | None,
        members: dict[str, str],
        index_name: str | None = None,
    ) -> None:
        self._index, self._members, self.index_name = index, members, index_name
        super().__init__(container, path, list(members))

    def _member(self, column: str | None) -> str | None:
        return self._index if column is None else self._members[column]

    def _node(self, root: Group, column: str | None) -> Node | None:
        return None if (member := self._member(column)) is None else root[f"{self._path}/{member}"]

    def _decode(self, root: Group, column: str | None, node: Any, name: str, rows: slice) -> Values:
        if is_group(node):
            return read_column(node, name, rows)
        table, old_labels = root[self._path], f"__categories/{self._member(column)}"
        if "categories" in node.attrs:  # As anndata 0.7 wrote them.
            if (labels := nodes.child(table, old_labels)) is None:
                labels = table[nodes.attribute(node, "categories")]
            ordered = bool(nodes.integer_attribute(labels, "ordered"))
            return self._with_labels(read_column(node, name, rows), labels, name, ordered=ordered)
        # SeuratDisk leaves the labels there too, with nothing that points to them.
        if is_instance(table, "h5py.Group") and node.dtype.kind in "iu" and old_labels in table:
            # Its first versions kept R's numbering. That shows only where the last level is used.
            values, labels = read_column(node, name), table[old_labels]
            is_from_one = values.max(initial=0) == _length_of(labels) and not (values == 0).any()
            return self._with_labels(np.where(values > 0, values - is_from_one, values)[rows], labels, name)
        return read_column(node, name, rows)

    def stored_bytes(self, column: str | None) -> list[bytes] | None:
        """Return all that the index and `column` are decoded from, or None if that takes h5py or zarr."""
        with self._container.root() as root, suppress(*UNSUPPORTED):
            if isinstance(root, WalkedGroup):
                names = column_bytes(self._node(root, None))
                return names if column is None else names + column_bytes(self._node(root, column))
        return None


class RecordTable(_StoredTable):
    """A compound array with its categories in uns, as anndata wrote up to 0.6."""

    def __init__(self, container: Container, path: str, node: ArrayNode) -> None:
        self.index_name, *columns = node.dtype.names or ()
        super().__init__(container, path, columns)

    def _node(self, root: Group, column: str | None) -> Any:
        return root[self._path]

    def _decode(self, root: Group, column: str | None, node: Any, name: str, rows: slice) -> Values:
        if column is None:
            return nodes.read_array(node, name, rows, self.index_name)
        if node.dtype[column].kind not in "iu":
            return nodes.read_array(node, name, rows, column)
        values = nodes.read_array(node, name, field=column)
        if names := _enum_names(node.dtype[column]):
            return _from_enum(values[rows], names)
        labels = nodes.child(root, f"uns/{column}_categories")
        # obs and var shared these names, so labels that are too few belong to the other table.
        if labels is not None and values.max(initial=0) < _length_of(labels):
            return self._with_labels(values[rows], labels, name)
        return values[rows]


def _length_of(node: Node) -> int:
    """Return the number of values in a column of any encoding, without reading it."""
    if is_group(node):
        return _length_of(node["codes" if "codes" in node else "values"])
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
        names = _enum_names(node.dtype)
        return _from_enum(values.ravel(), names) if names else values.ravel()
    if "levels" in node and "values" in node:  # An h5Seurat's factor, numbered from 1.
        codes = read_column(node["values"], name, rows)
        return _categorical(np.where(codes > 0, codes - 1, codes), node["levels"], name)
    if "codes" in node and "categories" in node:
        ordered = bool(nodes.integer_attribute(node, "ordered"))
        return _categorical(read_column(node["codes"], name, rows), node["categories"], name, ordered=ordered)
    if "values" in node and "mask" in node:
        if _length_of(node["values"]) != _length_of(node["mask"]):
            raise ValueError(f"{name} has values and a mask whose lengths disagree.")
        values = pd.array(read_column(node["values"], name, rows))
        values[read_column(node["mask"], name, rows).astype(bool)] = None
        return values
    values = _anndata_io.read_elem(nodes.readable(node))
    return values if rows == ALL_ROWS else values[rows]


def _enum_names(dtype: np.dtype[Any]) -> dict[str, int]:
    """Return the value of each name, if this is an HDF5 enum: hdf5r stores factors and logicals so."""
    names = dtype.metadata.get("enum", {}) if dtype.metadata else {}  # Where h5py keeps them.
    return {nodes.decode(name): value for name, value in names.items()}


def _from_enum(values: Array, names: dict[str, int]) -> Values:
    """Return a factor as a categorical, and a logical as its zeros and ones, with NA missing."""
    numbers = values.astype(values.dtype.str)
    if set(names) <= {"FALSE", "TRUE", "NA"}:
        is_missing = numbers == names["NA"] if "NA" in names else np.zeros(len(numbers), bool)
        return pd.arrays.IntegerArray(numbers, is_missing) if is_missing.any() else numbers
    labels = sorted(names, key=names.__getitem__)
    return pd.Categorical.from_codes(
        pd.Index([names[label] for label in labels]).get_indexer(numbers), labels
    )


def _categorical(codes: Array, labels: Node, name: str, *, ordered: bool = False) -> pd.Categorical:
    """Join codes with the node that holds their labels."""
    categories = pd.Index(np.asarray(read_column(labels, name)))
    if codes.dtype.kind == "f":
        codes = np.nan_to_num(codes, nan=-1).astype(np.int64)
    if codes.dtype.kind == "i" and codes.dtype.itemsize >= 4:
        codes = np.where(codes == _R_MISSING_INTEGER, -1, codes)
    if len(codes) and not -1 <= int(codes.min()) <= int(codes.max()) < len(categories):
        raise ValueError(
            f"{name} has codes from {codes.min()} to {codes.max()}, but {len(categories)} categories. "
            "The file is damaged."
        )
    return pd.Categorical.from_codes(codes, categories, ordered=ordered)
