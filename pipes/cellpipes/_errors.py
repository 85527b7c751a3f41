"""The parts that error messages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class ConflictError(ValueError):
    """Modalities or files say things about a column that cannot both hold."""


def listing(names: Iterable[object], limit: int = 60) -> str:
    """Return the first `limit` names, quoted."""
    quoted = [repr(str(name) if isinstance(name, str) else name) for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more or "none"


def choices(wanted: object, names: Iterable[str]) -> str:
    """Return the valid names, after the one that `wanted` may be a misspelling of."""
    names = list(names)
    close = get_close_matches(str(wanted), names, n=1)
    return (f"Did you mean {close[0]!r}? " if close else "") + f"Choices: {listing(names)}."


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Add a note to an error that says what was being read, unless it says so already."""
    try:
        yield
    except Exception as error:
        notes = getattr(error, "__notes__", ())
        if not any(name in text for text in (str(error), *notes)):
            advice = "" if notes else " If the file is damaged, write or download it again."
            error.add_note(f"While reading {name}.{advice}")
        raise


class FileChangedError(OSError):
    """A file is no longer the one that was opened."""


def changed(name: str, how: str) -> FileChangedError:
    return FileChangedError(f"{name} has changed since it was opened: {how}. Open it again to read it.")
