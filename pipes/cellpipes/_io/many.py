"""The same work for each of many files, at once where they are remote."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from contextvars import copy_context
from typing import TypeVar

from cellpipes._io.urls import is_url
from cellpipes._runtime.threads import is_pool_thread, map_on_threads

T = TypeVar("T")
U = TypeVar("U")

# Their threads mostly wait. At 30 ms a request, this many keep one core busy.
_FILES_AT_ONCE = 32
# Results that may wait for their turn, so that one slow file does not leave the threads idle.
_AHEAD = 2 * _FILES_AT_ONCE
_QUIET_SECONDS = 1.0


def for_each_file(
    work: Callable[[T], U], items: Sequence[T], names: Iterable[str], doing: str | None = None
) -> Iterator[U]:
    """Yield the result for each item, in order. If any of `names` is a URL, `work` runs on threads.

    A progress bar says what it is `doing`.
    """
    is_remote = len(items) > 1 and any(map(is_url, names))
    with closing(_on_threads(work, items) if is_remote else (work(item) for item in items)) as results:
        if doing is None or len(items) < 2 or is_pool_thread():
            yield from results
            return
        from cellpipes._runtime.progress import is_watched, progress_bar  # It imports tqdm.

        options = {"unit": " files", "delay": _QUIET_SECONDS, "disable": not is_watched()}
        yield from progress_bar(iterable=results, total=len(items), desc=doing, **options)


def _on_threads(work: Callable[[T], U], items: Sequence[T]) -> Generator[U, None, None]:
    context, n_threads = copy_context(), min(_FILES_AT_ONCE, len(items))
    return map_on_threads(lambda item: context.copy().run(work, item), items, n_threads, _AHEAD)
