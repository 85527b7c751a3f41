"""What HDF5 files and zarr stores have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from cellpipes._errors import reading
from cellpipes._formats.stored_matrices import Description, describe_element, element_matrix
from cellpipes._formats.zarr.missing_chunks import SparsePart
from cellpipes._io.descriptors import release_files
from cellpipes._matrix.arrays import StoredArray
from cellpipes._matrix.matrix import Matrix


class Container(ABC):
    """A tree of groups and arrays, as it was when first opened. It is picklable and holds no descriptor."""

    name: str
    # "hdf5" or "zarr".
    format: str

    @abstractmethod
    def root(self) -> AbstractContextManager[Any]:
        """Open the top h5py.Group or zarr.Group, for metadata. Raises if the file has changed."""

    @abstractmethod
    def open_array(self, node: Any, name: str, part: SparsePart | None = None) -> StoredArray:
        """Choose the reader for an array of this container. That of a `part` minds missing chunks."""

    @contextmanager
    def element(self, path: str, root: Any = None) -> Iterator[Any]:
        """Open the group or array at `path`."""
        path = path.strip("/")
        with self.root() if root is None else nullcontext(root) as top:
            if path and path not in top:
                parent = path.rpartition("/")[0]
                near = top.get(parent, top) if parent else top
                choices = sorted(near.keys()) if hasattr(near, "keys") else []
                raise KeyError(f"{self.name} has no element {path!r}. In {near.name!r} there is: {choices}.")
            yield top[path] if path else top

    def matrix(self, element_path: str, *, tenx: bool = False, root: Any = None) -> Matrix:
        """Open a dense array or a CSR or CSC group; with `tenx`, a Cell Ranger group, by cell."""
        with self._opening(element_path, root) as (node, name):
            return element_matrix(node, name, self.name, self.open_array, tenx=tenx)

    def describe(self, element_path: str, tenx: bool = False, *, root: Any = None) -> Description:
        """Tell what `matrix` would open, with a sample of its values."""
        with self._opening(element_path, root) as (node, name):
            return describe_element(node, name, self.open_array, tenx=tenx)

    @contextmanager
    def _opening(self, path: str, root: Any) -> Iterator[tuple[Any, str]]:
        name = f"{self.name}:{path.strip('/')}"
        try:
            with reading(name), self.element(path, root) as node:
                yield node, name
        finally:
            release_files()
