"""What HDF5 files and zarr stores have in common."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from cellpipes._errors import reading
from cellpipes._formats.containers.matrices import SparsePart, describe_element, element_matrix
from cellpipes._formats.containers.nodes import ArrayNode, Group, Node
from cellpipes._formats.contract import Description, OpenOptions
from cellpipes._io.local import release_files
from cellpipes._matrix.arrays import StoredArray
from cellpipes._matrix.matrix import RowReader


class _OpenRoots(threading.local):
    def __init__(self) -> None:
        self.by_container: dict[Container, Group] = {}


_open_roots = _OpenRoots()


class Container(ABC):
    """Nested groups and arrays, as they were when first opened. It is picklable and holds no descriptor."""

    name: str
    # "hdf5" or "zarr".
    format: str
    options: OpenOptions
    # Of its one file, where it has one and that shows a version.
    version: str | None = None

    @abstractmethod
    def _open_root(self) -> AbstractContextManager[Group]: ...

    @abstractmethod
    def open_array(self, node: ArrayNode, name: str, part: SparsePart | None = None) -> StoredArray:
        """Return the reader for one of the arrays. It raises for a chunk that may have been lost."""

    @abstractmethod
    def column(self, node: Node, name: str, *, holds_names: bool = False) -> AbstractContextManager[Any]:
        """Yield a column's array or group to read, and raise for a chunk that may have been lost."""

    @abstractmethod
    def stores_names(self, node: ArrayNode) -> bool:
        """Return False if a long array of names is plainly not there, whatever its header claims."""

    @contextmanager
    def root(self) -> Iterator[Group]:
        """Open the top group, or share the one that an enclosing block has open."""
        roots = _open_roots.by_container
        if self in roots:
            yield roots[self]
            return
        with self._open_root() as root:
            roots[self] = root
            try:
                yield root
            finally:
                del roots[self]

    def matrix(self, path: str, *, tenx: bool = False) -> RowReader:
        """Open a dense array or a CSR or CSC group; with `tenx`, a Cell Ranger group, by cell."""
        with self.node(path) as (node, name):
            return element_matrix(node, name, self.name, self.open_array, tenx=tenx)

    def describe(self, path: str, *, tenx: bool = False) -> Description:
        """Describe what `matrix` would open, without converting it."""
        with self.node(path) as (node, name):
            return describe_element(node, name, self.open_array, tenx=tenx)

    @contextmanager
    def node(self, path: str) -> Iterator[tuple[Node, str]]:
        """Yield an element, and its name for messages."""
        name = f"{self.name}:{path}"
        try:
            with self.root() as root, reading(name):
                if path not in root:
                    parent = path.rpartition("/")[0]
                    near = root[parent] if parent and parent in root else root
                    raise KeyError(
                        f"{self.name} has no element {path!r}. In {near.name!r} there is: {sorted(near)}."
                    )
                yield root[path], name
        finally:
            release_files()
