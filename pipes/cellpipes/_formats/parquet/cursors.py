"""Reading on in a row group, which pyarrow can decode only from its start."""

import os
import time
import weakref
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# A shuffle has up to 128 row groups under way. Each takes about 7 MB, whatever its size.
_MOST_KEPT = 160
# One that nothing has read for this long was left behind, as at the end of an epoch.
_IDLE_SECONDS = 300.0


class Cursor:
    """Goes forward through the decoded pieces of one row group."""

    def __init__(self, pieces: Iterator[pa.RecordBatch]) -> None:
        self._pieces = pieces
        self._piece: pa.RecordBatch | None = None
        # The rows of the piece in hand.
        self.start = self._stop = 0

    def take(self, rows: NDArray[np.int64]) -> Iterator[pa.RecordBatch]:
        """Yield `rows`, which ascend from `start` or later, in pieces. Stop early if the group ends."""
        while len(rows):
            while self._piece is None or rows[0] >= self._stop:
                if (piece := next(self._pieces, None)) is None:
                    return
                self._piece, self.start, self._stop = piece, self._stop, self._stop + piece.num_rows
            count = rows.searchsorted(self._stop)
            own, rows = rows[:count] - self.start, rows[count:]
            is_run = own[-1] - own[0] == len(own) - 1
            yield self._piece.slice(own[0], len(own)) if is_run else self._piece.take(own)


# By the identity of their matrix, their group and their start, the oldest first. A thread has a cursor to
# itself by removing it, so there is no lock for a fork or the garbage collector to find held.
_kept: dict[tuple[int, int, int], tuple[Cursor, float, weakref.ref[object]]] = {}
os.register_at_fork(after_in_child=_kept.clear)


def starts(owner: object, group: int) -> list[int]:
    """Return the rows from which the kept cursors of a group can go on, in order."""
    wanted = id(owner), group
    return sorted(key[2] for key in _kept.copy() if key[:2] == wanted)


def resume(owner: object, group: int, row: int) -> Cursor | None:
    """Return the kept cursor that is nearest before a row, if there is one."""
    before = [start for start in starts(owner, group) if start <= row]
    found = _kept.pop((id(owner), group, before[-1]), None) if before else None
    return None if found is None else found[0]


def keep(owner: object, group: int, cursor: Cursor) -> None:
    """Keep a cursor for a later read, at most for as long as its owner lives."""
    key, now = (id(owner), group, cursor.start), time.monotonic()
    _kept[key] = cursor, now, weakref.ref(owner, lambda _: _kept.pop(key, None))
    for oldest, (_, last_used, _) in _kept.copy().items():
        if len(_kept) <= _MOST_KEPT and now - last_used < _IDLE_SECONDS:
            break
        _kept.pop(oldest, None)
