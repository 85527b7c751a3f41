"""Make a file appear whole or not at all, and never in the place of a source."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py

from cellpipes._formats.containers.zarr.backends import find_metadata
from cellpipes._io.local import rename_unless_taken
from cellpipes._io.location import Location
from cellpipes._repack.scratch import DRAFT, scratch_folder


def check_destination(destination: str, sources: Iterable[str], *, overwrite: bool) -> Path:
    """Return the absolute path, if a file may be written there."""
    location = Location(destination)
    if location.is_remote:
        raise ValueError(f"{destination} is not a local path. Write the file here, and then upload it.")
    path = Path(location.name)
    if path.is_dir() or destination.endswith("/"):
        raise IsADirectoryError(f"{destination} is a folder. The last argument names the file to write.")
    if path.suffix.lower() not in (".h5ad", ".h5mu", ""):
        raise ValueError(f"The last argument names the file to write, an .h5ad or .h5mu, not {destination}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write {path.name} in.")
    for source in map(Location, sources):
        if source.is_remote or not source.exists():
            continue
        if path.exists() and path.samefile(source.name):
            raise ValueError(f"{destination} is a source, and is never replaced. Choose another name.")
        if path.resolve().is_relative_to(Path(source.name).resolve()) and find_metadata(source):
            raise ValueError(f"{destination} is inside the source {source.name}. Choose another folder.")
    if os.path.lexists(path) and not overwrite:
        raise _exists(path)
    return path


def _exists(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} exists. Choose another name, or replace it with --overwrite.")


@contextmanager
def staged(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a path to write to, in a scratch folder, and move the file into place if the block succeeds."""
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"The folder {path.parent} is not writable.")
    with scratch_folder(path.parent) as folder:
        draft = folder / DRAFT
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        if overwrite:
            os.replace(draft, path)
        elif not rename_unless_taken(draft, path):
            raise _exists(path)


@contextmanager
def new_hdf5(draft: Path, header_bytes: int) -> Iterator[h5py.File]:
    """Create a file whose failed writes raise at once.

    HDF5 would otherwise hold values back until a dataset is dropped. If the disk is full by then, h5py can
    only print the error, and the process crashes later.
    """
    creation, access = h5py.h5p.create(h5py.h5p.FILE_CREATE), h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    creation.set_userblock(header_bytes)
    access.set_cache(0, 0, 0, 0)
    access.set_sieve_buf_size(0)
    file = h5py.File(h5py.h5f.create(os.fsencode(draft), h5py.h5f.ACC_EXCL, creation, access))
    try:
        yield file
    except BaseException as error:
        with suppress(Exception):
            os.truncate(draft, 0)  # Closing writes too, and needs room.
            file.close()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, os.strerror(error.errno), str(draft.parent.parent)) from error
        raise
    file.close()
