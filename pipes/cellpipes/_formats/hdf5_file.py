"""HDF5 for formats of the public protocol, with the checks and the fast reads that h5ad files get."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, cast

from cellpipes._errors import reading
from cellpipes._formats.containers import nodes
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.hdf5.file import HDF5Container, snapshot_local_file
from cellpipes._formats.containers.hdf5.walker import find_superblock
from cellpipes._formats.contract import OpenOptions
from cellpipes._formats.tables import ALL_ROWS
from cellpipes._io.location import Location
from cellpipes._matrix.arrays import ChunkedArray
from cellpipes._types import Array

if TYPE_CHECKING:
    import h5py


class HDF5File:
    """A local or remote HDF5 file, from `HDF5File.at`. It is picklable, and raises if the file changes.

    Examples
    --------
    >>> import tempfile, h5py
    >>> from cellpipes.formats import HDF5File, Location
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with h5py.File(f"{folder}/cells.h5", "w") as file:
    ...         file["genes"] = ["CD3E", "CD19"]
    ...     HDF5File.at(Location(f"{folder}/cells.h5")).read("genes").tolist()
    ['CD3E', 'CD19']
    """

    def __init__(self, container: Container) -> None:
        self._container = container

    @classmethod
    def at(cls, location: Location) -> HDF5File | None:
        """Return the file at `location`, or None if that is not an HDF5 file."""
        if not location.is_file():
            return None
        file = location.file() if location.is_remote else snapshot_local_file(location.name)
        with file.open() as stream:
            if find_superblock(stream, file.size) is None:
                return None
        return cls(HDF5Container(file, OpenOptions(fills_gaps=location.fills_gaps)))

    def root(self) -> AbstractContextManager[h5py.File]:
        """Open the file with h5py, to look at its structure. Reads within the block share the handle."""
        return cast("AbstractContextManager[h5py.File]", self._container.root())

    def read(self, path: str, rows: slice = ALL_ROWS) -> Array:
        """Read rows of a dataset, with text as `str`."""
        name = f"{self._container.name}:{path}"
        with self.root() as root, reading(name), self._container.column(root[path], name) as node:
            return nodes.read_array(node, name, rows)

    def matrix(self, path: str) -> HDF5Matrix:
        """Open a dataset of numbers with two dimensions."""
        return HDF5Matrix(self._container, path)


class HDF5Matrix:
    """A dataset that several threads can read at once, where h5py would let one at a time.

    `HDF5File.matrix` makes it. It has the dataset's `shape`, `dtype`, `chunks` and `compression`, and a
    `version` for `Matrix.version`.

    Examples
    --------
    >>> import tempfile, h5py, numpy as np
    >>> from cellpipes.formats import HDF5File, Location
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with h5py.File(f"{folder}/cells.h5", "w") as file:
    ...         file["counts"] = np.float32([[1, 2], [3, 4]])
    ...     matrix = HDF5File.at(Location(f"{folder}/cells.h5")).matrix("counts")
    ...     matrix.read(rows=range(1, 2), columns=range(2)).tolist()
    [[3.0, 4.0]]
    """

    def __init__(self, container: Container, path: str) -> None:
        self._container, self._path, name = container, path, f"{container.name}:{path}"
        with container.root() as root, reading(name):
            node = root[path]
            if len(getattr(node, "shape", None) or ()) != 2 or node.dtype.kind not in "biuf":
                raise ValueError(f"{name} is not a matrix of numbers.")
            self.chunks: tuple[int, int] | None = node.chunks
            self._array = container.open_array(node, name)
        header = self._array.header
        self.shape, self.dtype, self.compression = header.shape, header.dtype, header.compression
        self.version = cast("str | None", self._array.version)

    def read(self, rows: range, columns: range) -> Array:
        """Read a rectangle that is not empty, and lies within the dataset."""
        if self.chunks and isinstance(self._array, ChunkedArray):
            return self._array.read_rectangle(rows, columns)
        container = self._container
        with container.root() as root, container.column(root[self._path], self._array.header.name) as node:
            values: Array = nodes.readable(node)[rows.start : rows.stop, columns.start : columns.stop]
            return values
