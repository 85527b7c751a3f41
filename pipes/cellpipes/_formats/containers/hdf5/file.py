"""HDF5 files. h5py reads their metadata, and the values are read around it where that can be verified."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import h5py

from cellpipes._errors import reading
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.hdf5.chunks import direct_array, hdf5_header
from cellpipes._formats.containers.hdf5.guards import guarding, load_filters_of
from cellpipes._formats.containers.hdf5.indexed import indexed_array
from cellpipes._formats.containers.hdf5.local import is_handle_of, snapshot_local_file
from cellpipes._formats.containers.hdf5.unwritten import check_end, check_written, written_share
from cellpipes._formats.containers.matrices import SparsePart
from cellpipes._formats.containers.nodes import is_group
from cellpipes._formats.contract import OpenOptions
from cellpipes._io.file import File
from cellpipes._io.local import LocalFile
from cellpipes._matrix.arrays import LibraryArray, StoredArray


def _open_local(path: str) -> h5py.File:
    # HDF5 refuses locking options that differ from those of a handle that this process already has.
    for locking in (False, None, True):
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if "locking" not in str(error):
                raise
    return h5py.File(path, "r", locking="best-effort")


def _virtual_members(dataset: h5py.Dataset) -> dict[str, list[str]]:
    """Return the datasets that a virtual one is made of, by file."""
    members: dict[str, list[str]] = {}
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        members.setdefault(source.file_name, []).extend(
            [] if "%b" in source.dset_name else [source.dset_name]
        )
    return members


def _external_lengths(dataset: h5py.Dataset) -> dict[str, int]:
    """Return the length that each raw file of a dataset with external storage must have."""
    lengths: dict[str, int] = {}
    left = dataset.nbytes
    for path, offset, size in dataset.external or ():
        if used := min(size, left):
            lengths[os.fsdecode(path)] = max(offset + used, lengths.get(os.fsdecode(path), 0))
        left -= used
    return lengths


class HDF5Container(Container):
    format = "hdf5"

    def __init__(self, file: File, options: OpenOptions) -> None:
        self.name, self.options = file.name, options
        self._file = file
        # The names and paths of columns that have no gap. A long one is read in many slices.
        self._whole: set[tuple[str, str]] = set()

    @contextmanager
    def _open_root(self) -> Iterator[h5py.File]:
        with self._open_file() as root, guarding(root, self._file):
            yield root

    @contextmanager
    def _open_file(self) -> Iterator[h5py.File]:
        """Open the file with no guard for its strings, which is enough to read numbers."""
        file = self._file
        file.check()
        with ExitStack() as stack, reading(self.name):
            try:
                if isinstance(file, LocalFile):
                    root = stack.enter_context(_open_local(file.name))
                else:
                    root = stack.enter_context(h5py.File(stack.enter_context(file.open()), "r"))
            except OSError as error:
                if error.errno or type(error) is not OSError:
                    raise
                file.check()
                if "already open for write" in str(error):
                    raise OSError(
                        f"{self.name} is being written by another program, or was not closed by one, and its "
                        f"version of HDF5 allows no reader meanwhile: {error}"
                    ) from error
                fault = "truncated" if "truncated" in str(error) else "truncated or corrupt"
                raise OSError(f"{self.name} is an HDF5 file, but is {fault}: {error}") from error
            try:
                yield root
            finally:
                file.check()

    @contextmanager
    def column(self, node: Any, name: str, *, holds_names: bool = False) -> Iterator[Any]:
        if not self.options.fills_gaps and (name, node.name) not in self._whole:
            for array in [node[member] for member in node] if is_group(node) else [node]:
                if not is_group(array):
                    self._check_written(array, name)
            self._whole.add((name, node.name))
        yield node

    def _check_written(self, node: Any, name: str) -> None:
        check_written(node, name)

    def stores_names(self, node: Any) -> bool:
        return written_share(node) >= 1

    def open_array(self, node: Any, name: str, part: SparsePart | None = None) -> StoredArray:
        array = self._open_array(node, name, part)
        if not self.options.fills_gaps:
            check_end(array, part)
        return array

    def _open_array(self, node: Any, name: str, part: SparsePart | None) -> StoredArray:
        home = node.file
        if isinstance(self._file, LocalFile) and not is_handle_of(home.id, self.name):
            self._file.check()
            # The dataset is in another file, behind an external link.
            file = snapshot_local_file(os.path.abspath(home.filename))
            return HDF5Container(file, self.options)._open_own_array(node, name, part)
        return self._open_own_array(node, name, part)

    def _open_own_array(self, node: h5py.Dataset, name: str, part: SparsePart | None) -> StoredArray:
        load_filters_of(node)
        header, file = hdf5_header(node, name), self._file
        fills_gaps = self.options.fills_gaps or (part is not None and part.is_all_zeros)
        if not isinstance(file, LocalFile) and (
            indexed := indexed_array(node, header, file, part, fills_gaps=fills_gaps)
        ):
            # It finds a gap only by reading, so a cache that has filled one must not stand in for it.
            indexed.version = file.version and file.version + " filled" * fills_gaps
            return indexed
        if not fills_gaps:
            check_written(node, name)
        if direct := direct_array(node, header, file):
            direct.version = file.version
            return direct
        other_files = self._other_files(node, name)
        array = LibraryArray(header, partial(self._checked_element, node.name, other_files))
        # A virtual dataset can draw on files that are not listed here.
        array.version = None if node.is_virtual or node.external else self._file.version
        return array

    def _other_files(self, dataset: h5py.Dataset, name: str) -> list[LocalFile]:
        """Snapshot the files that hold a dataset's values: HDF5 silently reads what they lack as zeros."""
        members, lengths = _virtual_members(dataset), _external_lengths(dataset)
        self._check_members(dataset.file, members.pop(".", []), name)
        paths = {*members, *lengths}
        if paths and not isinstance(self._file, LocalFile):
            raise ValueError(f"{name} keeps its values in other files, so it cannot be read remotely.")
        files = []
        prefixes = f"{os.environ.get('HDF5_VDS_PREFIX', '')}:{os.environ.get('HDF5_EXTFILE_PREFIX', '')}"
        home = os.path.dirname(self.name)
        folders = [*filter(None, prefixes.replace("${ORIGIN}", home).split(":")), home, os.getcwd()]
        for path in sorted(path for path in paths if "%b" not in path):  # "%b" stands for a series of files.
            places = [
                os.path.join(folder, end) for end in (path, os.path.basename(path)) for folder in folders
            ]
            found = next(filter(os.path.isfile, places), None)
            if found is None:
                raise FileNotFoundError(f"{name} keeps its values in {path}, which is missing.")
            files.append(snapshot_local_file(found))
            if files[-1].size < lengths.get(path, 0):
                raise ValueError(f"{name} keeps its values in {found}, which is truncated. Copy it again.")
            if path in members:
                with HDF5Container(files[-1], self.options)._open_file() as root:
                    self._check_members(root, members[path], name, f"{found}:")
        return files

    def _check_members(self, root: h5py.File, members: list[str], name: str, prefix: str = "") -> None:
        for member in dict.fromkeys(members):
            if member not in root:
                raise ValueError(f"{name} keeps its values in {prefix}{member}, which is missing.")
            if not self.options.fills_gaps:
                check_written(root[member], f"{prefix}{member}, a source of {name},")

    @contextmanager
    def _checked_element(self, path: str, other_files: list[LocalFile]) -> Iterator[h5py.Dataset]:
        with self._open_file() as root:
            dataset = root[path]
            load_filters_of(dataset)  # A spawned worker starts with none.
            yield dataset
        for file in other_files:
            file.check()
