"""AnnData and MuData in HDF5 or zarr.

Comparing the feature names of two files without making a Python string of each.

How anndata keeps a mapping or a table in a group.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

import numpy as np

from cellpipes._errors import reading
from cellpipes._formats.anndata.frames import frame_element
from cellpipes._formats.containers import nodes
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.nodes import (
    Group,
    Node,
    integer_attribute,
    is_group,
    text_attribute,
    text_list_attribute,
)
from cellpipes._formats.containers.tables import GroupTable, RecordTable, read_column
from cellpipes._formats.contract import NO_MODALITY, Dataset, Description, Element, LazyMatrix, Modality
from cellpipes._formats.tables import Table
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.memory import MemoryDense

MAPPINGS = ("layers", "obsm")
# The members of an AnnData or MuData that are read, or that follow from those.
_KNOWN = {"X", "layers", "obs", "var", "obsm", "raw", "raw.X", "raw.var", "mod", "obsmap", "varmap"}


def read(container: Container) -> Dataset | None:
    """Return the MuData or AnnData in the container, or None if it holds neither."""
    name, is_zarr = container.name, container.format == "zarr"
    with container.root() as root:
        group = nodes.child(root, "mod")
        if not nodes.is_group(group):
            if "obs" not in root:
                return None
            only = _read_modality(container, "")
            return Dataset(name, {NO_MODALITY: only}, format="AnnData zarr" if is_zarr else "h5ad")
        there = members_of(group, name)
        order = nodes.text_list_attribute(group, "mod-order") or []
        # A store that cannot be listed, as over HTTP, still has the modalities that it names.
        keys = dict.fromkeys([*(key for key in order if key in there or key in group), *there])
        modalities = {key: _read_modality(container, f"mod/{there.get(key, key)}/") for key in keys}
        global_part = _read_modality(container, "", keys) if "obs" in root else None
        axis = nodes.integer_attribute(root, "axis")
        return Dataset(name, modalities, global_part, axis, "MuData zarr" if is_zarr else "h5mu")


def _read_modality(container: Container, prefix: str, masks: Collection[str] = ()) -> Modality:
    """Return the AnnData in the group at `prefix`, which is empty or ends in a slash.

    For a MuData's global part, `masks` names the modalities, each of which has a mask in varm.
    """
    name = f"{container.name}:{prefix[:-1]}" if prefix else container.name
    with container.root() as root:
        if prefix and f"{prefix}mod" in root:
            raise ValueError(f"{name} is itself a MuData. Save it as a file of its own, and open that.")
    return Modality(
        open_table(container, f"{prefix}obs"),
        partial(_open_var, container, f"{prefix}var"),
        _StoredMatrices(container, prefix, name),
        unread=partial(_unread, container, prefix, masks),
        graphs=_StoredGraphs(container, f"{prefix}obsp"),
        name=name,
    )


class _StoredMatrices(Mapping[str, LazyMatrix]):
    """A matrix is looked for by its name, since a store cannot always be listed, as over HTTP."""

    def __init__(self, container: Container, prefix: str, name: str) -> None:
        self._container, self._prefix, self._name = container, prefix, name

    def __iter__(self) -> Iterator[str]:
        with self._container.root() as root, reading(self._name):
            paths = ["X", "raw/X"]
            for kind in MAPPINGS:
                keys = members_of(nodes.child(root, self._prefix + kind), self._name)
                paths += [f"{kind}/{key}" for key in keys]
            return iter([path for path in paths if path in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, path: object) -> bool:
        # `Mapping` would take the KeyError that h5py raises in a damaged file for a missing matrix.
        return self._locate(str(path)) is not None

    def __getitem__(self, path: str) -> LazyMatrix:
        if (stored := self._locate(path)) is None:
            raise KeyError(path)
        return LazyMatrix(partial(self._open, path, stored), partial(self._describe, path, stored))

    def _locate(self, path: str) -> str | None:
        """Return the path in the file of an element, or None if there is no such element."""
        kind, _, key = path.partition("/")
        with self._container.root() as root, reading(f"{self._container.name}:{self._prefix}{path}"):
            if path == "raw/X" and f"{self._prefix}raw.X" in root:
                return f"{self._prefix}raw.X"
            if path not in ("X", "raw/X") and not (kind in MAPPINGS and key):
                return None
            node = nodes.child(root, self._prefix + kind)
            if nodes.is_null(node):
                return None
            if key and not nodes.is_group(node):
                return self._prefix + path if key in (node.dtype.names or ()) else None
            if key and (numbered := numbered_members(node, self._name)) is not None:
                member = dict(numbered).get(key)
                return member and f"{self._prefix}{kind}/{member}"
            return None if key and nodes.is_null(nodes.child(node, key)) else self._prefix + path

    def _open(self, path: str, stored: str) -> Element:
        kind, _, key = path.partition("/")
        name = f"{self._container.name}:{self._prefix}{path}"
        with self._container.root() as root, reading(name):
            if kind != "obsm":
                var = stored.removesuffix("X") + "var" if kind == "raw" else f"{self._prefix}var"
                table = open_table(self._container, var)  # First, as it refuses an absurd number of features.
                return Element(self._container.matrix(stored), table)
            if not nodes.is_group(parent := root[self._prefix + kind]):
                with self._container.column(parent, name, holds_names=True) as fields:
                    return Element(MemoryDense(nodes.read_array(fields, name, field=key), name), None)
            if is_table(root[stored]):
                return frame_element(open_table(self._container, stored).frame(), name)
            return Element(self._container.matrix(stored), None)

    def _describe(self, path: str, stored: str) -> Description:
        with self._container.root() as root:
            # A field of a compound array, in a small file of anndata 0.6.
            if "/" in stored and not nodes.is_group(root[stored.rpartition("/")[0]]):
                return Description.of(self._open(path, stored).matrix)
            if is_table(root[stored]):
                return _describe_table(open_table(self._container, stored))
            return self._container.describe(stored)


def _open_var(container: Container, path: str) -> Table | None:
    with container.root() as root:
        return open_table(container, path) if path in root else None


def _unread(container: Container, prefix: str, masks: Collection[str]) -> list[str]:
    with container.root() as root:
        group = root[prefix[:-1]] if prefix else root
        names = [name for name in sorted(group) if name not in _KNOWN]
        if nodes.is_group(nodes.child(group, "raw")):
            names.append("raw/varm")
        return [
            name
            for name in names
            if _holds_anything(nodes.child(group, name), masks if name == "varm" else ())
        ]


def _holds_anything(node: nodes.Node | None, ignored: Collection[str]) -> bool:
    return not nodes.is_null(node) and (not nodes.is_group(node) or any(key not in ignored for key in node))


def _describe_table(table: Table) -> Description:
    sample = np.empty(0)
    if table.columns:
        first = table.column(table.columns[0]).dropna()
        if first.dtype.kind not in "biuf":
            raise TypeError("it is a table that does not hold numbers alone.")
        sample = np.asarray(first)
    shape = (table.n_rows, len(table.columns))
    return Description(shape, sample.dtype, "table", None, shape[0] * shape[1], sample)


# By encoding: the attribute or else the array that lists the keys, and how the members' names begin.
NUMBERED_LAYOUTS: dict[tuple[str | None, str | None], tuple[str, str, str]] = {
    ("dataframe", "0.3.0"): ("df:columns", "columns", "column"),
    ("dict", "0.2.0"): ("dict:keys", "keys", "item"),
}


def is_table(node: Node) -> bool:
    if not is_group(node):
        return bool(node.dtype.names)
    return "_index" in node.attrs or text_attribute(node, "encoding-type") == "dataframe"


def numbered_members(group: Group, name: str) -> list[tuple[str, str]] | None:
    """Return pairs of key and member if the members are numbered, as anndata 0.14 can write them."""
    spec = text_attribute(group, "encoding-type"), text_attribute(group, "encoding-version")
    if spec not in NUMBERED_LAYOUTS:
        return None
    attribute, array, stem = NUMBERED_LAYOUTS[spec]
    keys = text_list_attribute(group, attribute)
    return [
        (key, f"{stem}_{i}")
        for i, key in enumerate(read_column(group[array], name) if keys is None else keys)
    ]


def members_of(node: Node | None, name: str) -> dict[str, str]:
    """Return the member of a group, or the field of a compound array, that holds each key of a mapping."""
    if node is None:
        return {}
    if not is_group(node):
        return {field: field for field in node.dtype.names or ()}
    numbered = numbered_members(node, name)
    return {key: key for key in sorted(node)} if numbered is None else dict(numbered)


def open_table(container: Container, path: str) -> Table:
    """Open an AnnData table of any age."""
    name = f"{container.name}:{path}"
    with container.root() as root, reading(name):
        node = root[path]
        if not is_group(node):
            if not node.dtype.names:
                raise ValueError(f"{name} is not a table.")
            return RecordTable(container, path, node)
        if (numbered := numbered_members(node, name)) is not None:
            has_index = "df:index" in node.attrs
            label, member = numbered.pop(integer_attribute(node, "df:index")) if has_index else ("", None)
            return GroupTable(container, path, member, dict(numbered), label or None)
        index = text_attribute(node, "_index") or ("index" if "index" in node else "_index")
        if index not in node:
            raise ValueError(f"{name} has lost its index, {index!r}. The file is damaged.")
        columns = text_list_attribute(node, "column-order")
        if columns is None:
            columns = sorted(set(node) - {index, "__categories"})
        members = {column: column for column in columns if column}
        return GroupTable(container, path, index, members, None if index == "_index" else index)


class _StoredGraphs(Mapping[str, Callable[[], RowReader]]):
    def __init__(self, container: Container, path: str) -> None:
        self._container, self._path = container, path

    def _members(self) -> dict[str, str]:
        name = f"{self._container.name}:{self._path}"
        with self._container.root() as root, reading(name):
            group = nodes.child(root, self._path)
            return members_of(group, name) if nodes.is_group(group) else {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._members())

    def __len__(self) -> int:
        return len(self._members())

    def __getitem__(self, name: str) -> Callable[[], RowReader]:
        with self._container.root() as root:
            # A store that cannot be listed, as over HTTP, still has its members.
            path = f"{self._path}/{self._members().get(name, name)}"
            if not name or path not in root:
                raise KeyError(name)
        return partial(self._container.matrix, path, may_stream=False)
