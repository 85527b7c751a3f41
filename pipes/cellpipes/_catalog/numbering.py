"""Number the distinct names among very many, in the memory of their bytes."""

import numpy as np

from cellpipes._catalog.features import name_bytes
from cellpipes._kernels.numbering import number_strings
from cellpipes._plan.seeds import position_dtype
from cellpipes._types import Array


class Numbering:
    """Gives the names of some lists, of these lengths, the codes of `pd.factorize`, a slice at a time.

    pandas needs them all at once as Python strings, at over 100 bytes each, repeats included. This takes a
    distinct name's own length and about 16 bytes.
    """

    def __init__(self, lengths: list[int]) -> None:
        self.count, self.dtype = 0, position_dtype(sum(lengths))
        self._text, self._starts = bytearray(), np.zeros(1, np.int64)
        self._make_room(max(lengths))

    def _make_room(self, n_names: int) -> None:
        """Start a table that `n_names` fill by half. Past three quarters, its searches would slow down."""
        known, self.count = self._starts[1 : self.count + 1], 0
        self._slots = np.full(2 * n_names, -1, self.dtype)
        self._starts = np.zeros(1 + 3 * n_names // 2, np.int64)
        self._number(known)

    def add(self, names: Array) -> Array:
        """Return the number of each name. One that is new gets the next number."""
        if self.count + len(names) >= len(self._starts):
            self._make_room(self.count + len(names))
        encoded = name_bytes(names)
        ends = np.flatnonzero(np.frombuffer(encoded, np.uint8) == 0) + 1
        if len(ends) != len(names):  # Some hold the byte that marks their ends.
            ends = np.cumsum([len(name_bytes(name)) for name in names[:, None]])
        used = self._starts[self.count]
        self._text[used:] = encoded
        return self._number(used + ends)

    def _number(self, ends: Array) -> Array:
        numbers, text = np.empty(len(ends), self.dtype), np.frombuffer(self._text, np.uint8)
        self.count = number_strings(text, self._starts, self.count, self._slots, ends, numbers)
        return numbers
