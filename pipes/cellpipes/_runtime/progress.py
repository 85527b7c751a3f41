"""Progress bars, and text that is safe to show on a terminal."""

import sys
import threading
from typing import Any

from tqdm import tqdm


def plain(text: str) -> str:
    """Return text as one line that a terminal only shows: line breaks and escapes are spelled out."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


class _Bar(tqdm):  # type: ignore[misc]
    # With no thread of its own, since workers are forked while it is shown.
    monitor_interval = 0

    def __str__(self) -> str:
        return plain(super().__str__())  # It names matrices, as the file does.


# tqdm's own lock comes from multiprocessing, and making one fixes the program's start method.
_Bar.set_lock(threading.RLock())


def is_watched() -> bool:
    """Return whether stderr goes to a terminal or a notebook, and not to a log."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel.")


def progress_bar(**options: Any) -> Any:
    """Make a bar on stderr that is gone when it closes. A log file gets few updates."""
    return _Bar(mininterval=0.1 if sys.stderr.isatty() else 10, leave=False, file=sys.stderr, **options)
