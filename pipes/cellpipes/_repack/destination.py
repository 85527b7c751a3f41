"""Make a file appear whole or not at all, and never in the place of a source.

It is written in a hidden folder, whose owner holds a lock that the system releases however the process ends.
So the folders that killed processes left can be told from those in use, and cleared.
"""

import errno
import fcntl
import os
import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py

from cellpipes._errors import warn
from cellpipes._formats.containers.zarr.backends import find_metadata
from cellpipes._io.local import rename_unless_taken
from cellpipes._io.location import Location
from cellpipes._matrix.convert import SCRATCH_PREFIX

_DRAFT = "draft"
_LOCK = "lock"
_MARK = b"cellpipes is writing here, on "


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
        draft = folder / _DRAFT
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


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Make a folder in `parent` for the length of the block, after clearing the abandoned ones there."""
    for other in parent.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError):  # It is in use, is someone else's, or has gone meanwhile.
            _clear_if_abandoned(other)
    with (
        tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent) as folder,
        open(Path(folder, _LOCK), "xb", buffering=0) as lock,
    ):
        # The mark comes second, so that no folder is ever cleared before it is locked, or where it cannot be.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(_own_mark())
        yield Path(folder)


def _own_mark() -> bytes:
    return _MARK + os.fsencode(socket.gethostname())


def _clear_if_abandoned(folder: Path) -> None:
    if folder.is_symlink() or not (folder / _LOCK).is_file():
        return
    with open(folder / _LOCK, "r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        mark = lock.read(1024)
        if mark != _own_mark():
            # A shared file system may keep each machine's locks to itself.
            if mark.startswith(_MARK):
                warn(
                    f"{folder} holds an unfinished file from {os.fsdecode(mark.removeprefix(_MARK))}. "
                    "Delete it, unless cellpipes is still running there."
                )
            return
        # Only by our own names: anything else keeps its folder from being removed.
        (folder / _DRAFT).unlink(missing_ok=True)
        for converted in folder.glob(f"{SCRATCH_PREFIX}*"):
            if not converted.is_symlink():
                for file in converted.glob(f"{SCRATCH_PREFIX}*"):
                    file.unlink()
                converted.rmdir()
    (folder / _LOCK).unlink()
    folder.rmdir()
