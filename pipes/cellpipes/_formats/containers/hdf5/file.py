"""HDF5 files. h5py reads their metadata, and the values are read around it wherever that is possible."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from cellpipes._errors import FileChangedError, reading
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.hdf5.chunks import (
    ListedChunks,
    direct_array,
    hdf5_header,
    is_found_lazily,
    remote_chunks,
)
from cellpipes._formats.containers.hdf5.guards import guarding, load_filters_of
from cellpipes._formats.containers.hdf5.walked import WalkedArray, WalkedFile, WalkedGroup, WalkedNode
from cellpipes._formats.containers.hdf5.walker import SIGNATURE, UNSUPPORTED, Seen, Walker, find_superblock
from cellpipes._formats.containers.matrices import SparsePart
from cellpipes._formats.containers.missing_chunks import check_end, check_written, is_written, may_fill
from cellpipes._formats.containers.nodes import is_group
from cellpipes._formats.contract import OpenOptions
from cellpipes._formats.tables import ALL_ROWS
from cellpipes._imports import h5py
from cellpipes._io.file import File
from cellpipes._io.local import LocalFile, Stamp
from cellpipes._matrix.arrays import Header, LibraryArray, StoredArray
from cellpipes._runtime.kept import Kept
from cellpipes._types import Array, Rows

# The part of a superblock that holds its "open for writing" flag and its checksum.
_FLAG_BYTES = 48
# The pieces that `_FileWithWriter` compares.
_SAMPLES = 256
_SAMPLE_BYTES = 64 << 10
# What Python takes for an entry of `Seen`, besides its bytes.
_ENTRY_BYTES = 180


class HDF5Container(Container):
    format = "hdf5"

    def __init__(self, file: File, options: OpenOptions, base: int | None = None) -> None:
        """`base` is the place of the superblock. Without it, h5py reads all groups and attributes."""
        self.name, self.options, self._file, self._base = file.name, options, file, base
        self.version = file.version and file.version + " filled" * options.fills_gaps
        # The names and paths of columns that have no gap. A long one is read in many slices.
        self._whole: set[tuple[str, str]] = set()
        self._kept: Kept[str, Seen] = Kept()

    @classmethod
    def of(cls, file: File, options: OpenOptions) -> HDF5Container | None:
        """Return None unless this is an HDF5 file."""
        with file.open() as stream:
            base = find_superblock(stream, file.size)
        return None if base is None else cls(file, options, base)

    @contextmanager
    def _open_root(self) -> Iterator[Any]:
        file = self._file
        opened: list[h5py.File] = []
        with ExitStack() as stack:

            def h5py_root() -> h5py.File:
                if not opened:
                    root = stack.enter_context(self._open_file())
                    stack.enter_context(guarding(root, file))
                    opened.append(root)
                return opened[0]

            walked = None
            # A file that this process is writing is of a subclass, and is left to h5py.
            is_one_of_many = self.options.is_in_long_list and type(file) is LocalFile
            if self._base is not None and (is_one_of_many or not isinstance(file, LocalFile)):
                stream, seen = stack.enter_context(file.open()), stack.enter_context(self._seen())
                stack.callback(self._check)
                with suppress(*UNSUPPORTED):
                    walker = Walker(file, stream, self._base, seen)
                    walked = WalkedFile(walker, h5py_root).node(walker.root(), "/")
            yield walked if isinstance(walked, WalkedGroup) else h5py_root()

    @contextmanager
    def _seen(self) -> Iterator[Seen]:
        """Keep what was read of a remote file's structure. That spares each later visit three requests."""
        seen = dict(self._kept.get("seen") or {})
        yield seen
        if seen and not self._file.keeps:  # A download is kept whole.
            self._kept.put("seen", seen, sum(map(len, seen.values())) + _ENTRY_BYTES * len(seen))

    @contextmanager
    def _open_file(self) -> Iterator[h5py.File]:
        """Open the file with no guard for its strings, which is enough to read numbers."""
        file = self._file
        self._check()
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
            except KeyError as error:  # Older versions of HDF5 cannot follow a stream's link at all.
                if isinstance(file, LocalFile) or "external file" not in str(error):
                    raise
                raise _remote_link(f"An element of {self.name}") from error
            finally:
                self._check()

    def _check(self) -> None:
        if isinstance(self._file, LocalFile):  # A remote file's reads prove their version.
            self._file.check()

    @contextmanager
    def column(self, node: Any, name: str, *, holds_names: bool = False) -> Iterator[Any]:
        self._refuse_remote_link(node, name)
        if not self.options.fills_gaps and (name, node.name) not in self._whole:
            check_written(node, name)
            self._whole.add((name, node.name))
        yield node

    def stores_names(self, node: Any) -> bool:
        return is_written(node)

    def open_array(self, node: Any, name: str, part: SparsePart | None = None) -> StoredArray:
        fills = may_fill(part, self.options.fills_gaps)
        array = None
        if isinstance(node, WalkedArray) and (array := self._open_walked(node, name, part, fills)) is None:
            node = node.in_h5py()
        array = array or self._open_dataset(node, name, part, fills)
        if not fills:
            check_end(array, part)
        array.keeps = self._file.keeps
        return array

    def _open_walked(
        self, node: WalkedArray, name: str, part: SparsePart | None, fills: bool
    ) -> StoredArray | None:
        """Return None if a gap is possible, since only h5py knows the value to fill it with."""
        file, header = self._file, node.header(name)
        if (index := node.chunk_index(name)) and is_found_lazily(file, index):
            return None if fills else remote_chunks(file, index, part, fills).reader(header, node.codecs)
        if part is not None and part.role == "indptr" and (values := node.read(ALL_ROWS)) is not None:
            return _ReadVector(header, values, file.version)
        table = node.chunk_table()
        return None if table is None else ListedChunks(file, table).reader(header, node.codecs)

    def _open_dataset(
        self, dataset: h5py.Dataset, name: str, part: SparsePart | None, fills: bool
    ) -> StoredArray:
        self._refuse_remote_link(dataset, name)
        home = self
        if isinstance(self._file, LocalFile) and not is_handle_of(dataset.file.id, self.name):
            self._file.check()
            # The dataset is in another file, behind an external link.
            home = HDF5Container(snapshot_local_file(os.path.abspath(dataset.file.filename)), self.options)
        load_filters_of(dataset)
        header = hdf5_header(dataset, name)
        if direct := direct_array(dataset, header, home._file, part, fills):
            return direct
        if not fills:
            check_written(dataset, name)
        array = LibraryArray(
            header, partial(home._checked_element, dataset.name, home._other_files(dataset, name))
        )
        # A virtual dataset can draw on files that are not listed here.
        array.version = None if dataset.is_virtual or dataset.external else home._file.version
        return array

    def _refuse_remote_link(self, node: Any, name: str) -> None:
        """h5py follows a stream's link to another file into that same stream, and so to other values."""
        if isinstance(self._file, LocalFile):
            return
        members = [node[member] for member in node] if is_group(node) else [node]
        members = [member for member in members if not isinstance(member, WalkedNode)]
        with self.root() as root:
            if any(member.id.fileno != root["/"].id.fileno for member in members):
                raise _remote_link(name)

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


class _ReadVector(StoredArray):
    """A vector that has been read. For a short one, setting up any other reader costs more."""

    def __init__(self, header: Header, values: Array, version: str | None) -> None:
        self.header, self._values, self.version = header, values, version

    def read_into(self, starts: Rows, ends: Rows, out: Array) -> None:
        np.concatenate([self._values[start:end] for start, end in zip(starts, ends, strict=True)], out=out)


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


def is_handle_of(identifier: h5py.h5f.FileID, path: str) -> bool:
    """Return whether an open HDF5 file is the one now at `path`."""
    if identifier.get_access_plist().get_driver() != h5py.h5fd.SEC2 or not os.path.exists(path):
        return False
    return os.path.samestat(os.fstat(identifier.get_vfd_handle()), os.stat(path))


def snapshot_local_file(path: str) -> LocalFile:
    """Return the file as it is now. If this process has it open for writing, h5py first flushes it."""
    if "h5py" not in sys.modules:
        return LocalFile(path)
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET
    for identifier in h5py.h5f.get_obj_ids(types=kinds):
        with suppress(OSError, ValueError, RuntimeError):  # Closed meanwhile.
            # A dataset keeps its file open after the h5py.File is gone.
            file = h5py.h5i.get_file_id(identifier)
            if file.get_intent() & h5py.h5f.ACC_RDWR and is_handle_of(file, path):
                h5py.h5f.flush(file)
                break
    else:
        return LocalFile(path)
    return _FileWithWriter(path)


class _FileWithWriter(LocalFile):
    """Merely closing the writer rewrites the superblock, so a new time is excused if the content is the same.

    Up to 16 MiB are compared: the whole of a small file, and evenly spread pieces of a larger one.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.version = None  # The writer may change it within one tick of the clock.
        self._digest = self._sample()

    def _sample(self) -> int:
        digest = 0
        with open(self.name, "rb") as stream:
            for start in range(0, self.size, max(_SAMPLE_BYTES, self.size // _SAMPLES)):
                stream.seek(start)
                piece = stream.read(_SAMPLE_BYTES)
                if (at := piece.find(SIGNATURE)) >= 0:
                    piece = piece[:at] + piece[at + _FLAG_BYTES :]
                digest = zlib.crc32(piece, digest)
        return digest

    def check(self) -> None:
        try:
            super().check()
        except FileChangedError:
            if not os.path.isfile(self.name):
                raise
            now = Stamp.of(os.stat(self.name))
            if (now.inode, now.size) != (self.stamp.inode, self.size) or self._sample() != self._digest:
                raise
            self.stamp = now

    def borrow(self) -> int:
        try:
            return super().borrow()
        except FileChangedError:
            self.check()
            return super().borrow()


def _remote_link(name: str) -> ValueError:
    return ValueError(f"{name} is a link to another file, so it cannot be read remotely. Download both.")
