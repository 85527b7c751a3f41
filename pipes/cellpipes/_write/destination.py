"""Make a file appear whole or not at all, and never in the place of a source.

It is written in a hidden folder, whose owner holds a lock that the system releases however the process ends.
So the folders that killed processes left can be told from those in use, and cleared.
"""

import ctypes
import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cellpipes._errors import warn
from cellpipes._formats.containers.zarr.backends import find_metadata
from cellpipes._io.local import rename_unless_taken
from cellpipes._io.location import Location, PathOrURL
from cellpipes._matrix.convert import SCRATCH_PREFIX

_DRAFT = "draft"
_LOCK = "lock"
_MARK = b"cellpipes is writing here, on "
# From Linux's headers.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(destination: PathOrURL, sources: Iterable[str], suffixes: Sequence[str]) -> Path:
    """Return the absolute path, if it has one of `suffixes` and writing there can harm no source."""
    location = Location(destination)
    if location.is_remote:
        raise ValueError(f"{location} is not a local path. Write the file here, and then upload it.")
    path = Path(location.name)
    is_zarr = path.suffix.lower() == ".zarr" and ".zarr" in suffixes
    if not is_zarr and (path.is_dir() or str(destination).endswith("/")):
        raise IsADirectoryError(f"{destination} is a folder. Name the file to write.")
    if path.suffix.lower() not in suffixes:
        raise ValueError(
            f"Name the file to write, an {' or '.join(filter(None, suffixes))}, not {destination}."
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write {path.name} in.")
    for source in map(Location, sources):
        if source.is_remote or not source.exists():
            continue
        if path.exists() and path.samefile(source.name):
            raise ValueError(f"{destination} is a source, and is never replaced. Choose another name.")
        if _is_inside(path, Path(source.name)) and find_metadata(source):
            raise ValueError(f"{destination} is inside the source {source.name}. Choose another folder.")
        if path.is_dir() and _is_inside(Path(source.name), path):
            raise ValueError(f"{destination} holds the source {source.name}. Choose another name.")
    if path.is_dir() and not find_metadata(location) and any(path.iterdir()):
        raise IsADirectoryError(f"{destination} is a folder but no zarr store, and is never replaced.")
    return path


def _is_inside(path: Path, folder: Path) -> bool:
    """Return whether `folder` holds the path, or what that links to."""
    above = {*path.resolve().parents, *(path.parent.resolve() / path.name).parents}
    return any(each.exists() and each.samefile(folder) for each in above)


def require_free(path: Path, *, overwrite: bool, is_shared: Callable[[], bool] = lambda: False) -> None:
    """Refuse a name that is taken, unless `is_shared` says that another process writes the same there."""
    if os.path.lexists(path) and not overwrite and not is_shared():
        raise FileExistsError(
            f"{path} exists. Choose another name, or replace it with overwrite=True or --overwrite."
        )


@contextmanager
def staged(path: Path, *, overwrite: bool, is_shared: Callable[[], bool] = lambda: False) -> Iterator[Path]:
    """Yield a path in a scratch folder, and move the file or folder made there into place on success."""
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"The folder {path.parent} is not writable.")
    with scratch_folder(path.parent) as folder:
        draft = folder / _DRAFT
        yield draft
        for each in (draft, *draft.rglob("*")):
            if each.is_file():
                with each.open("rb") as file:
                    os.fsync(file.fileno())
        if overwrite and not draft.is_dir():
            os.replace(draft, path)
        elif not rename_unless_taken(draft, path):
            require_free(path, overwrite=overwrite, is_shared=is_shared)
            if overwrite:
                _replace_folder(draft, path)


def _replace_folder(draft: Path, path: Path) -> None:
    """Put `draft` in the place of `path`, which moves to the scratch folder. No rename replaces a folder."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and not exchange(
        _AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(path), _RENAME_EXCHANGE
    ):
        return
    # Some file systems cannot swap two names. A kill between these steps leaves the old store in the scratch
    # folder, under a name that is never cleared.
    old = draft.with_name(f"previous-{path.name}")
    try:
        path.rename(old)
        draft.rename(path)
    finally:
        if not os.path.lexists(path):
            old.rename(path)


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
        if (folder / _DRAFT).is_dir():
            shutil.rmtree(folder / _DRAFT)
        (folder / _DRAFT).unlink(missing_ok=True)
        for converted in folder.glob(f"{SCRATCH_PREFIX}*"):
            if not converted.is_symlink():
                for file in converted.glob(f"{SCRATCH_PREFIX}*"):
                    file.unlink()
                converted.rmdir()
    (folder / _LOCK).unlink()
    folder.rmdir()
