"""AnnData and MuData in HDF5 or zarr."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from cellpipes._errors import reading
from cellpipes._formats.containers import nodes
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.nodes import Group, Node, child, is_group, is_null
from cellpipes._formats.containers.streamed import StreamedCSC
from cellpipes._formats.containers.tables import GroupTable, RecordTable, read_column
from cellpipes._formats.contract import (
    NO_MODALITY,
    Dataset,
    Description,
    Element,
    LazyMatrix,
    Modality,
    frame_element,
)
from cellpipes._formats.tables import Table
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.readers import MemoryDense

_MAPPINGS = ("layers", "obsm")
# The members of an AnnData or MuData that are read, or that follow from those.
_KNOWN = {"X", "layers", "obs", "var", "obsm", "raw", "raw.X", "raw.var", "mod", "obsmap", "varmap"}
# By encoding: the attribute or else the array that lists the keys, and how the members' names begin.
_NUMBERED_LAYOUTS: dict[tuple[str | None, str | None], tuple[str, str, str]] = {
    ("dataframe", "0.3.0"): ("df:columns", "columns", "column"),
    ("dict", "0.2.0"): ("dict:keys", "keys", "item"),
}


def read(container: Container) -> Dataset | None:
    """Return the MuData or AnnData in the container, or None if it holds neither."""
    name, is_zarr = container.name, container.format == "zarr"
    with container.root() as root:
        group = child(root, "mod")
        if not is_group(group):
            if "obs" not in root:
                return None
            only = StoredAnnData(container, "").modality()
            return Dataset(name, {NO_MODALITY: only}, format="AnnData zarr" if is_zarr else "h5ad")
        there = _members_of(group, name)
        order = nodes.text_list_attribute(group, "mod-order") or []
        # A store that cannot be listed, as over HTTP, still has the modalities that it names.
        keys = dict.fromkeys([*(key for key in order if key in there or key in group), *there])
        modalities = {key: StoredAnnData(container, f"mod/{there.get(key, key)}/").modality() for key in keys}
        global_part = StoredAnnData(container, "").modality(keys) if "obs" in root else None
        axis = nodes.integer_attribute(root, "axis")
        return Dataset(name, modalities, global_part, axis, "MuData zarr" if is_zarr else "h5mu")


class StoredAnnData:
    """The AnnData in the group at `prefix`, which is empty or ends in a slash."""

    def __init__(self, container: Container, prefix: str) -> None:
        self._container, self._prefix = container, prefix
        self._name = f"{container.name}:{prefix[:-1]}" if prefix else container.name

    def modality(self, masks: Collection[str] = ()) -> Modality:
        """For a MuData's global part, `masks` names the modalities, each of which has a mask in varm."""
        with self._container.root() as root:
            if self._prefix and f"{self._prefix}mod" in root:
                raise ValueError(
                    f"{self._name} is itself a MuData. Save it as a file of its own, and open that."
                )
        obs, matrices = _open_table(self._container, f"{self._prefix}obs"), _Lookup(self._paths, self._matrix)
        graphs, unread = _Lookup(partial(self._keys, "obsp"), self._graph), partial(self._unread, masks)
        return Modality(obs, self._var, matrices, unread=unread, graphs=graphs, name=self._name)

    def _var(self) -> Table | None:
        with self._container.root() as root:
            path = f"{self._prefix}var"
            return _open_table(self._container, path) if path in root else None

    def _keys(self, kind: str) -> list[str]:
        with self._container.root() as root, reading(self._name):
            return list(_members_of(child(root, self._prefix + kind), self._name))

    def _paths(self) -> list[str]:
        with self._container.root():
            paths = ["X", "raw/X", *(f"{kind}/{key}" for kind in _MAPPINGS for key in self._keys(kind))]
            return [path for path in paths if self._locate(path)]

    def _matrix(self, path: str) -> LazyMatrix | None:
        kind, _, key = path.partition("/")
        if not (path in ("X", "raw/X") or (kind in _MAPPINGS and key)) or not (stored := self._locate(path)):
            return None
        return LazyMatrix(partial(self._open, path, stored), partial(self._describe, path, stored))

    def _graph(self, key: str) -> Callable[[], RowReader] | None:
        stored = key and self._locate(f"obsp/{key}")
        return partial(self._container.matrix, stored) if stored else None

    def _locate(self, path: str) -> str | None:
        """Return the path in the file of an element, or None if there is no such element."""
        kind, _, key = path.partition("/")
        with self._container.root() as root, reading(f"{self._container.name}:{self._prefix}{path}"):
            if path == "raw/X" and f"{self._prefix}raw.X" in root:
                return f"{self._prefix}raw.X"
            node = child(root, self._prefix + kind)
            if is_null(node):
                return None
            if key and not is_group(node):
                return self._prefix + path if key in (node.dtype.names or ()) else None
            if key and (numbered := _numbered_members(node, self._name)) is not None:
                member = dict(numbered).get(key)
                return member and f"{self._prefix}{kind}/{member}"
            return None if key and is_null(child(node, key)) else self._prefix + path

    def _open(self, path: str, stored: str) -> Element:
        kind, _, key = path.partition("/")
        name = f"{self._container.name}:{self._prefix}{path}"
        with self._container.root() as root, reading(name):
            if kind != "obsm":
                var = stored.removesuffix("X") + "var" if kind == "raw" else f"{self._prefix}var"
                # First, as it refuses an absurd number of features.
                table = _open_table(self._container, var)
                return Element(self._reader(stored), table)
            if not is_group(parent := root[self._prefix + kind]):
                with self._container.column(parent, name, holds_names=True) as fields:
                    return Element(MemoryDense(nodes.read_array(fields, name, field=key), name), None)
            if _is_table(root[stored]):
                return frame_element(_open_table(self._container, stored).frame(), name)
            return Element(self._reader(stored), None)

    def _reader(self, stored: str) -> RowReader:
        is_streamed = self._container.options.is_in_long_list
        return (is_streamed and StreamedCSC.of(self._container, stored)) or self._container.matrix(stored)

    def _describe(self, path: str, stored: str) -> Description:
        with self._container.root() as root:
            # A field of a compound array, in a small file of anndata 0.6.
            if "/" in stored and not is_group(root[stored.rpartition("/")[0]]):
                return Description.of(self._open(path, stored).matrix)
            if _is_table(root[stored]):
                return _describe_table(_open_table(self._container, stored))
            return self._container.describe(stored)

    def _unread(self, masks: Collection[str]) -> list[str]:
        with self._container.root() as root:
            group = root[self._prefix[:-1]] if self._prefix else root
            names = [name for name in sorted(group) if name not in _KNOWN]
            names += ["raw/varm"] if is_group(child(group, "raw")) else []
            return [
                name for name in names if _holds_anything(child(group, name), masks if name == "varm" else ())
            ]


class _Lookup(Mapping[str, Any]):
    """A key is looked for by itself, since a store cannot always be listed, as over HTTP."""

    def __init__(self, list_keys: Callable[[], list[str]], find: Callable[[str], object | None]) -> None:
        self._list_keys, self._find = list_keys, find

    def __iter__(self) -> Iterator[str]:
        return iter(self._list_keys())

    def __len__(self) -> int:
        return len(self._list_keys())

    def __contains__(self, key: object) -> bool:
        # `Mapping` would take the KeyError that h5py raises in a damaged file for a missing key.
        return self._find(str(key)) is not None

    def __getitem__(self, key: str) -> Any:
        if (found := self._find(key)) is None:
            raise KeyError(key)
        return found


def _open_table(container: Container, path: str) -> Table:
    """Open an AnnData table of any age."""
    name = f"{container.name}:{path}"
    with container.root() as root, reading(name):
        node = root[path]
        if not is_group(node):
            if not node.dtype.names:
                raise ValueError(f"{name} is not a table.")
            return RecordTable(container, path, node)
        if (numbered := _numbered_members(node, name)) is not None:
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


def _members_of(node: Node | None, name: str) -> dict[str, str]:
    """Return the member of a group, or the field of a compound array, that holds each key of a mapping."""
    if node is None:
        return {}
    if not is_group(node):
        return {field: field for field in node.dtype.names or ()}
    numbered = _numbered_members(node, name)
    return {key: key for key in sorted(node)} if numbered is None else dict(numbered)


def _numbered_members(group: Group, name: str) -> list[tuple[str, str]] | None:
    """Return pairs of key and member if the members are numbered, as anndata 0.14 can write them."""
    spec = nodes.text_attribute(group, "encoding-type"), nodes.text_attribute(group, "encoding-version")
    if spec not in _NUMBERED_LAYOUTS:
        return None
    attribute, array, stem = _NUMBERED_LAYOUTS[spec]
    keys = nodes.text_list_attribute(group, attribute)
    return [
        (key, f"{stem}_{i}")
        for i, key in enumerate(read_column(group[array], name) if keys is None else keys)
    ]


def _is_table(node: Node) -> bool:
    if not is_group(node):
        return bool(node.dtype.names)
    return "_index" in node.attrs or nodes.text_attribute(node, "encoding-type") == "dataframe"


def _holds_anything(node: Node | None, ignored: Collection[str]) -> bool:
    return not is_null(node) and (not is_group(node) or any(key not in ignored for key in node))


def _describe_table(table: Table) -> Description:
    sample = np.empty(0)
    if table.columns:
        first = table.column(table.columns[0]).dropna()
        if first.dtype.kind not in "biuf":
            raise TypeError("it is a table that does not hold numbers alone.")
        sample = np.asarray(first)
    shape = (table.n_rows, len(table.columns))
    return Description(shape, sample.dtype, "table", None, shape[0] * shape[1], sample)
