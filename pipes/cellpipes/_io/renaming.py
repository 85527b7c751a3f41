"""Giving a finished file a name that another process may want too."""

import errno
import os
from pathlib import Path


def rename_unless_taken(draft: Path, path: Path) -> bool:
    """Move `draft` to `path`. If that name is taken, leave both files alone and return False."""
    try:
        os.link(draft, path)  # Unlike a rename, it looks and acts in one step.
    except OSError as error:
        if error.errno == errno.EEXIST or os.path.lexists(path):
            return False
        os.replace(draft, path)  # The file system has no hard links.
    else:
        draft.unlink()
    return True
