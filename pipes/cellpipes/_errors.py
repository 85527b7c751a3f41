"""The parts that errors and warnings share."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class CellpipesWarning(UserWarning):
    """Something is slow, or a request was carried out exactly but is probably a mistake."""


def warn(message: str) -> None:
    """Give a warning that points to the line outside cellpipes that led to it."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "cellpipes":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CellpipesWarning, stacklevel=level)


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


def check_choice(option: str, value: object, first: str, second: str) -> None:
    if value not in (first, second):
        raise ValueError(f'{option} must be "{first}" or "{second}", not {value!r}.')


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
