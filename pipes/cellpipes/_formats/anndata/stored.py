"""AnnData and MuData in HDF5 or zarr."""

from contextlib import AbstractContextManager
from typing import Any

from cellpipes._errors import reading
from cellpipes._formats import nodes
from cellpipes._formats.anndata.matrices import as_matrix
from cellpipes._formats.container import Container
from cellpipes._formats.dataset import NO_MODALITY, Dataset, Element, Modality, frame_element
from cellpipes._formats.roots import open_matrix, root_of
from cellpipes._formats.stored_tables import open_table

MAPPINGS = ("layers", "obsm")


def read_anndata(container: Container, root: Any) -> Dataset | None:
    """Give the item, or None if the file is no AnnData."""
    if "obs" not in root:
        return None
    return Dataset(container.name, {NO_MODALITY: StoredModality(container, "")})


def read_mudata(container: Container, root: Any) -> Dataset | None:
    """Give the item, or None if the file is no MuData."""
    group = nodes.child(root, "mod")
    if not nodes.is_group(group):
        return None
    there = nodes.members_of(group, container.name)
    order = nodes.text_list_attribute(group, "mod-order") or []
    # A store that cannot be listed, as over HTTP, still has the modalities that it names.
    names = dict.fromkeys([*(name for name in order if name in there or name in group), *there])
    modalities: dict[str, Modality] = {
        name: StoredModality(container, f"mod/{there.get(name, name)}/") for name in names
    }
    global_part = StoredModality(container, "") if "obs" in root else None
    return Dataset(container.name, modalities, global_part, nodes.integer_attribute(root, "axis"))


class StoredModality(Modality):
    """The AnnData in the group at `prefix`, which is empty or ends in a slash."""

    def __init__(self, container: Container, prefix: str) -> None:
        self.container, self.prefix = container, prefix
        self.name = f"{container.name}:{prefix[:-1]}" if prefix else container.name
        with root_of(container) as root:
            if prefix and f"{prefix}mod" in root:
                raise ValueError(
                    f"{self.name} is itself a MuData. Save it as a file of its own, and open that."
                )
        self.obs = open_table(container, f"{prefix}obs")

    def opened(self) -> AbstractContextManager[object]:
        return root_of(self.container)

    def elements(self) -> list[str]:
        with root_of(self.container) as root, reading(self.name):
            paths = ["X", "raw/X"]
            for kind in MAPPINGS:
                keys = nodes.members_of(nodes.child(root, self.prefix + kind), self.name)
                paths += [f"{kind}/{key}" for key in keys]
            return [path for path in paths if self.has(path)]

    def has(self, path: str) -> bool:
        return self.locate(path) is not None

    def locate(self, path: str) -> str | None:
        """Give the path in the file of an element, or None if there is no such element."""
        kind, _, key = path.partition("/")
        with root_of(self.container) as root, reading(f"{self.container.name}:{self.prefix}{path}"):
            if path == "raw/X" and f"{self.prefix}raw.X" in root:
                return f"{self.prefix}raw.X"
            if path not in ("X", "raw/X") and not (kind in MAPPINGS and key):
                return None
            node = nodes.child(root, self.prefix + kind)
            if nodes.is_null(node):
                return None
            if key and not nodes.is_group(node):
                return self.prefix + path if key in (node.dtype.names or ()) else None
            if key and (numbered := nodes.numbered_members(node, self.name)) is not None:
                member = dict(numbered).get(key)
                return member and f"{self.prefix}{kind}/{member}"
            return None if key and nodes.is_null(nodes.child(node, key)) else self.prefix + path

    def _open(self, path: str) -> Element:
        kind, _, key = path.partition("/")
        stored, name = self.locate(path), f"{self.container.name}:{self.prefix}{path}"
        assert stored is not None
        with root_of(self.container) as root, reading(name):
            if kind != "obsm":
                var = stored.removesuffix("X") + "var" if kind == "raw" else f"{self.prefix}var"
                return Element(open_matrix(self.container, stored), open_table(self.container, var))
            if not nodes.is_group(parent := root[self.prefix + kind]):
                return Element(as_matrix(nodes.read_array(parent, name, key), name), None)
            node = root[stored]
            is_frame = "_index" in node.attrs or nodes.text_attribute(node, "encoding-type") == "dataframe"
            if is_frame or (not nodes.is_group(node) and node.dtype.names):
                return frame_element(open_table(self.container, stored).frame(), name)
            return Element(open_matrix(self.container, stored), None)
