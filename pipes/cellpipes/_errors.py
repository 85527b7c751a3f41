"""The parts that error messages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class ConflictError(ValueError):
    """Modalities or files say things about a column that cannot both hold."""


def listing(names: Iterable[object], limit: int = 60) -> str:
    """Quote names, but not thousands."""
    quoted = [repr(str(name) if isinstance(name, str) else name) for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more or "none"


def choices(wanted: object, names: Iterable[str]) -> str:
    """List the valid names, after the one that `wanted` may be a slip for."""
    names = list(names)
    close = get_close_matches(str(wanted), names, n=1)
    return (f"Did you mean {close[0]!r}? " if close else "") + f"Choices: {listing(names)}."


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Add to an error a note that says where, unless it says so already."""
    try:
        yield
    except Exception as error:
        if name not in str(error) and not getattr(error, "__notes__", None):
            error.add_note(f"While reading {name}. If the file is damaged, write or download it again.")
        raise


class FileChangedError(OSError):
    """A file is no longer the one that was opened."""


def changed(name: str, how: str) -> FileChangedError:
    return FileChangedError(f"{name} has changed since it was opened: {how}. Open it again to read it.")
