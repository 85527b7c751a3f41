"""An h5ad or h5mu in a long list of local files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import h5py
import numpy as np

from cellpipes._formats.containers.hdf5.chunks import ListedChunks, is_read_in_pieces
from cellpipes._formats.containers.hdf5.classic import ClassicArray, ClassicGroup, open_node
from cellpipes._formats.containers.hdf5.file import HDF5Container
from cellpipes._formats.containers.hdf5.walker import UNACCOUNTED, ClassicFile
from cellpipes._formats.containers.matrices import SparsePart
from cellpipes._formats.tables import ALL_ROWS
from cellpipes._io.local import LocalFile
from cellpipes._matrix.arrays import ChunkedArray, Header, PlainArray, StoredArray
from cellpipes._types import Array, Rows


class _ReadVector(StoredArray):
    """A vector that has been read. For a short one, setting up any other reader costs more."""

    def __init__(self, header: Header, values: Array) -> None:
        self.header, self._values = header, values

    def read_into(self, starts: Rows, ends: Rows, out: Array) -> None:
        np.concatenate([self._values[start:end] for start, end in zip(starts, ends, strict=True)], out=out)


class ClassicContainer(HDF5Container):
    _file: LocalFile

    @contextmanager
    def _open_root(self) -> Iterator[ClassicGroup | h5py.File]:
        file, open_with_h5py = self._file, super()._open_root
        with file.open() as stream, ExitStack() as stack:
            opened: list[h5py.File] = []

            def h5py_root() -> h5py.File:
                if not opened:
                    opened.append(stack.enter_context(open_with_h5py()))
                return opened[0]

            root = None
            with suppress(*UNACCOUNTED):
                classic = ClassicFile(stream.fileno(), file.size)
                root = open_node(classic, classic.root_address, "/", h5py_root)
            try:
                # Other formats' readers expect h5py's own nodes.
                yield root if isinstance(root, ClassicGroup) and "obs" in root else h5py_root()
            finally:
                file.check()

    def _check_written(self, node: ClassicArray | h5py.Dataset, name: str) -> None:
        if isinstance(node, ClassicArray):
            with suppress(*UNACCOUNTED):
                node.list_chunks()  # It accounts only for an array that has all of them.
                return
            node = node.in_h5py()
        super()._check_written(node, name)

    def stores_names(self, node: ClassicArray | h5py.Dataset) -> bool:
        return super().stores_names(node.in_h5py() if isinstance(node, ClassicArray) else node)

    def _open_array(
        self, node: ClassicArray | h5py.Dataset, name: str, part: SparsePart | None
    ) -> StoredArray:
        if not isinstance(node, ClassicArray):
            return super()._open_array(node, name, part)
        array = self._direct_array(node, name, is_read_whole=part is not None and part.role == "indptr")
        if array is None:
            return super()._open_array(node.in_h5py(), name, part)
        array.version = self._file.version
        return array

    def _direct_array(self, node: ClassicArray, name: str, *, is_read_whole: bool) -> StoredArray | None:
        chunks = node.chunks or node.shape
        compression = next((step.name for step in node.codecs if step.name != "shuffle"), None)
        header = Header(
            name, node.shape, node.dtype, chunks, "gzip" if compression == "zlib" else compression
        )
        if is_read_whole and (values := node.read(ALL_ROWS)) is not None:
            return _ReadVector(header, values)
        try:
            positions, sizes, masks = node.list_chunks()
        except UNACCOUNTED:
            return None
        if is_read_in_pieces(header, node.codecs):
            return PlainArray(header, self._file, positions)
        return ChunkedArray(header, ListedChunks(self._file, positions, sizes, masks), node.codecs)
