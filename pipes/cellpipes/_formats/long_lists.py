"""What differs for a file that is one of many: it must be quick to open, and keep little in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Up to this many, opening takes a second at most, and CSC matrices are converted at once.
MOST_IN_SHORT_LIST = 32

_is_long: ContextVar[bool] = ContextVar("is_long", default=False)


def is_many(n_items: int) -> bool:
    return n_items > MOST_IN_SHORT_LIST


@contextmanager
def opening_list(n_items: int) -> Iterator[None]:
    """Tell the files that are opened within the block how many there are."""
    token = _is_long.set(is_many(n_items))
    try:
        yield
    finally:
        _is_long.reset(token)


def is_long_list() -> bool:
    return _is_long.get()
