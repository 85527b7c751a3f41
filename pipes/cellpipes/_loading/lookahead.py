"""Starting work before it is asked for."""

from collections import deque
from collections.abc import Callable, Generator
from typing import TypeAlias

from cellpipes._loading.parts import Item, Pending

Items: TypeAlias = Generator[Item, None, None]


def ahead(items: Items, start: Callable[[Item], Pending], depth: int) -> Items:
    """Keep `depth` items under way, and yield their results in order. An error waits for its turn."""
    pending: deque[Pending] = deque()
    failures: list[Exception] = []

    def top_up() -> None:
        try:
            while len(pending) < depth and not failures and (item := next(items, None)) is not None:
                pending.append(start(item))
        except Exception as error:
            failures.append(error)

    try:
        top_up()
        while pending:
            ready = [pending.popleft().result()]
            top_up()
            yield ready.pop()  # Keeps no reference, so the buffer is free as soon as the user is done.
        if failures:
            raise failures.pop()
    finally:
        for task in pending:
            task.cancel()
        pending.clear()
        failures.clear()
        items.close()


def in_turn(items: Items, work: Callable[[Item], Item]) -> Items:
    """Do the work on the iterating thread, when each result is asked for."""
    try:
        for item in items:
            ready = [work(item)]
            del item
            yield ready.pop()
    finally:
        items.close()
