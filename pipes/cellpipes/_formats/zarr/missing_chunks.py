"""Telling a chunk that a sparse matrix has lost from one that zarr left out.

zarr stores no file for a chunk or shard that holds only the fill value, and keeps no list of the others. So
a missing file is an error where the fill value makes no sense, and a warning where it could be right.
"""

import re
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from cellpipes._types import Rows

# A few rows may truly repeat one position a few times. Past either bound, no writer made that on purpose.
_MOST_REPEATING_ROWS = 3
_MOST_REPEATS = 1000
_NUMBERED_KEY = re.compile(r"(?:c[./])?(\d+)")
_REMEDY = "Copy or download the store again."


@dataclass(frozen=True)
class SparsePart:
    """One of a sparse matrix's three arrays, with what is known of its values."""

    role: Literal["indptr", "indices", "data"]
    # The number of positions that `indices` chooses from, and of stored values.
    width: int
    count: int
    # None while it is itself being read.
    indptr: Rows | None = None

    def is_certain(self, fill: Any) -> bool:
        """Tell whether the array can hold nothing but `fill`."""
        return bool(fill == 0 and (self.count == 0 or (self.role == "indices" and self.width == 1)))

    def is_possible(self, start: int, stop: int, fill: Any) -> bool:
        """Tell whether entries `start:stop` could all be `fill`. An indptr has checks of its own."""
        if self.role != "indices" or self.indptr is None:
            return True
        first, last = self.indptr.searchsorted([start, stop], side="right")
        sizes = np.diff(self.indptr[first - 1 : last + 1].clip(start, stop))
        repeats = sizes[sizes > 1] - 1
        is_rare = len(repeats) <= _MOST_REPEATING_ROWS and repeats.sum() <= _MOST_REPEATS
        return bool(0 <= fill < self.width and is_rare)


@dataclass
class Gaps:
    """Judges the missing files of the zarr array that holds `part`. Each file has `span` entries."""

    name: str
    part: SparsePart
    length: int
    span: int
    fill: Any
    _has_warned: bool = field(default=False, init=False)

    @classmethod
    def of(cls, array: Any, name: str, part: SparsePart) -> "Gaps | None":
        """Return the judge for a zarr array, or None if its files have no one length."""
        try:
            (span,) = array.shards or array.chunks
        except NotImplementedError:
            return None
        fill = 0 if array.fill_value is None else array.fill_value
        return cls(name, part, array.shape[0], max(1, span), fill)

    def check_listing(self, keys: list[str]) -> None:
        """Judge every file that is not among `keys`."""
        count = -(-self.length // self.span)
        numbers = {int(match[1]) for match in map(_NUMBERED_KEY.fullmatch, keys) if match}
        # A damaged header can claim any number of files, so only the first gaps are looked at.
        for number in range(min(count, 2 * len(numbers) + 1000)):
            if number not in numbers:
                self._judge(number)

    def check_missing(self, key: str) -> None:
        """Judge a file that a read has not found."""
        if match := _NUMBERED_KEY.fullmatch(key):
            self._judge(int(match[1]))

    def _judge(self, number: int) -> None:
        if self.part.is_certain(self.fill):
            return
        start, stop = number * self.span, min((number + 1) * self.span, self.length)
        missing = f"{self.name} is missing chunk {number}, with entries {start:,} to {stop - 1:,}"
        if not self.part.is_possible(start, stop, self.fill):
            raise FileNotFoundError(f"{missing}, which cannot all be the fill value {self.fill}. {_REMEDY}")
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{missing}. They are read as {self.fill}, which is right if zarr left the chunk out for "
                f"holding nothing else, and wrong if it was lost, as in an interrupted copy. {_REMEDY} If it "
                "is whole, writing it with zarr's `array.write_empty_chunks` setting ends this warning.",
                stacklevel=2,
            )
