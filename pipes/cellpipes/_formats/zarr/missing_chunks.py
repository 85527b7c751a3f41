"""Distinguish a chunk that a sparse matrix has lost from one that zarr left out.

zarr stores no file for a chunk or shard that holds only the fill value, and keeps no list of the others. So
a missing file is an error where the fill value makes no sense, and a warning where it could be right.
"""

import re
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import zarr

from cellpipes._formats.stored_matrices import SparsePart

# A few rows may truly repeat one position a few times. Past either bound, no writer made that on purpose.
_MOST_REPEATING_ROWS = 3
_MOST_REPEATS = 1000
_NUMBERED_KEY = re.compile(r"(?:c[./])?(\d+)")
_REMEDY = "Copy or download the store again."


@dataclass
class Gaps:
    """Raises or warns for missing files of the zarr array that holds `part`. A file has `span` entries."""

    name: str
    part: SparsePart
    length: int
    span: int
    fill: float
    _has_warned: bool = field(default=False, init=False)

    @classmethod
    def of(cls, array: "zarr.Array[Any]", name: str, part: SparsePart) -> "Gaps | None":
        """Return the checks for a zarr array, or None if its files have no one length."""
        try:
            (span,) = array.shards or array.chunks
        except NotImplementedError:
            return None
        fill = 0 if array.fill_value is None else array.fill_value
        return cls(name, part, array.shape[0], max(1, span), fill)

    def check_listing(self, keys: list[str]) -> None:
        """Check every file that is not among `keys`."""
        count = -(-self.length // self.span)
        numbers = {int(match[1]) for match in map(_NUMBERED_KEY.fullmatch, keys) if match}
        # A damaged header can claim any number of files, so only the first gaps are looked at.
        for number in range(min(count, 2 * len(numbers) + 1000)):
            if number not in numbers:
                self._check(number)

    def check_missing(self, key: str) -> None:
        """Check a file that a read has not found."""
        if match := _NUMBERED_KEY.fullmatch(key):
            self._check(int(match[1]))

    def _check(self, number: int) -> None:
        if self._is_certain():
            return
        start, stop = number * self.span, min((number + 1) * self.span, self.length)
        missing = f"{self.name} is missing chunk {number}, with entries {start:,} to {stop - 1:,}"
        if not self._is_possible(start, stop):
            raise FileNotFoundError(f"{missing}, which cannot all be the fill value {self.fill}. {_REMEDY}")
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{missing}. They are read as {self.fill}, which is right if zarr left the chunk out for "
                f"holding nothing else, and wrong if it was lost, as in an interrupted copy. {_REMEDY} If it "
                "is whole, writing it with zarr's `array.write_empty_chunks` setting ends this warning.",
                stacklevel=2,
            )

    def _is_certain(self) -> bool:
        """Return whether the array can hold nothing but the fill value."""
        part = self.part
        return bool(self.fill == 0 and (part.count == 0 or (part.role == "indices" and part.width == 1)))

    def _is_possible(self, start: int, stop: int) -> bool:
        """Return whether entries `start:stop` could all be the fill value. An indptr has its own checks."""
        indptr = self.part.indptr
        if self.part.role != "indices" or indptr is None:
            return True
        first, last = indptr.searchsorted([start, stop], side="right")
        sizes = np.diff(indptr[first - 1 : last + 1].clip(start, stop))
        repeats = sizes[sizes > 1] - 1
        is_rare = len(repeats) <= _MOST_REPEATING_ROWS and repeats.sum() <= _MOST_REPEATS
        return bool(0 <= self.fill < self.part.width and is_rare)
