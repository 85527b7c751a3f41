"""Hidden folders for unfinished files, and clearing those that a killed process left.

A folder's owner holds a lock on a file in it, which the system releases however the process ends.
"""

import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cellpipes._errors import warn
from cellpipes._matrix.convert import SCRATCH_PREFIX

DRAFT = "draft"
_LOCK = "lock"
_MARK = b"cellpipes is writing here, on "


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
        (folder / DRAFT).unlink(missing_ok=True)
        for converted in folder.glob(f"{SCRATCH_PREFIX}*"):
            if not converted.is_symlink():
                for file in converted.glob(f"{SCRATCH_PREFIX}*"):
                    file.unlink()
                converted.rmdir()
    (folder / _LOCK).unlink()
    folder.rmdir()
