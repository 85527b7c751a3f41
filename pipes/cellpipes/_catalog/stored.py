"""AnnData and MuData in HDF5 or zarr."""

from contextlib import AbstractContextManager
from typing import Any

from cellpipes._catalog import nodes
from cellpipes._catalog.items import PLAIN, Element, Item, Modality, frame_element
from cellpipes._catalog.messages import reading
from cellpipes._catalog.stored_tables import open_table
from cellpipes._storage import Container, as_matrix


def read_anndata(container: Container, root: Any) -> Item | None:
    """Give the item, or None if the file is no AnnData."""
    if "obs" not in root:
        return None
    return Item(container.name, {PLAIN: StoredModality(container, "")})


def read_mudata(container: Container, root: Any) -> Item | None:
    """Give the item, or None if the file is no MuData."""
    group = nodes.child(root, "mod")
    if not nodes.is_group(group):
        return None
    there = sorted(group)
    order = nodes.text_list_attribute(group, "mod-order") or []
    # A store that cannot be listed, as over HTTP, still has the modalities that it names.
    names = dict.fromkeys([*(name for name in order if name in there or name in group), *there])
    modalities: dict[str, Modality] = {name: StoredModality(container, f"mod/{name}/") for name in names}
    shared = StoredModality(container, "") if "obs" in root else None
    return Item(container.name, modalities, shared, nodes.integer_attribute(root, "axis"))


class StoredModality(Modality):
    """The AnnData in the group at `prefix`, which is empty or ends in a slash."""

    def __init__(self, container: Container, prefix: str) -> None:
        self.container, self.prefix = container, prefix
        self.name = f"{container.name}:{prefix[:-1]}" if prefix else container.name
        with nodes.root_of(container) as root:
            if prefix and f"{prefix}mod" in root:
                raise ValueError(
                    f"{self.name} is itself a MuData. Save it as a file of its own, and open that."
                )
        self.obs = open_table(container, f"{prefix}obs")

    def opened(self) -> AbstractContextManager[object]:
        return nodes.root_of(self.container)

    def elements(self) -> list[str]:
        with nodes.root_of(self.container) as root, reading(self.name):
            paths = ["X", *self._members(root, "layers"), "raw/X", *self._members(root, "obsm")]
            return [path for path in paths if path not in ("X", "raw/X") or self.has(path)]

    def _members(self, root: Any, kind: str) -> list[str]:
        node = nodes.child(root, self.prefix + kind)
        if node is None:
            return []
        return [
            f"{kind}/{name}" for name in (sorted(node) if nodes.is_group(node) else node.dtype.names or ())
        ]

    def has(self, path: str) -> bool:
        kind, _, member = path.partition("/")
        with nodes.root_of(self.container) as root, reading(f"{self.name}:{path}"):
            if path == "raw/X" and f"{self.prefix}raw.X" in root:
                return True
            if path not in ("X", "raw/X") and not (kind in ("layers", "obsm") and member):
                return False
            node = nodes.child(root, self.prefix + kind)
            if nodes.is_null(node) or not member:
                return not nodes.is_null(node)
            if nodes.is_group(node):
                return not nodes.is_null(nodes.child(node, member))
            return member in (node.dtype.names or ())

    def _open(self, path: str) -> Element:
        kind, _, member = path.partition("/")
        stored, var = self.prefix + path, self.prefix + ("raw/var" if kind == "raw" else "var")
        name = f"{self.container.name}:{stored}"
        with nodes.root_of(self.container) as root, reading(name):
            if kind == "raw" and f"{self.prefix}raw.X" in root:
                stored, var = f"{self.prefix}raw.X", f"{self.prefix}raw.var"
            if member and stored.endswith(path) and not nodes.is_group(parent := root[self.prefix + kind]):
                values = nodes.read_array(parent, name, member)
                return Element(as_matrix(values[:, None] if values.ndim == 1 else values, name), None)
            if kind != "obsm":
                return Element(self.container.matrix(stored, root=root), open_table(self.container, var))
            node = root[stored]
            if "_index" in node.attrs or (not nodes.is_group(node) and node.dtype.names):
                return frame_element(open_table(self.container, stored).frame(), name)
            if not nodes.is_group(node) and node.ndim == 1:
                return Element(as_matrix(nodes.read_array(node, name)[:, None], name), None)
            return Element(self.container.matrix(stored, root=root), None)
