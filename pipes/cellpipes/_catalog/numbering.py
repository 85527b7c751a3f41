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
        self._text, self._starts = np.empty(0, np.uint8), np.zeros(1, np.int64)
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
        encoded = np.frombuffer(name_bytes(names), np.uint8)
        ends = np.flatnonzero(encoded == 0) + 1
        if len(ends) != len(names):  # Some hold the byte that marks their ends.
            ends = np.cumsum([len(name_bytes(name)) for name in names[:, None]])
        used = self._starts[self.count]
        if (needed := used + len(encoded)) > len(self._text):
            # In place, since a copy would double the peak. No view of the text outlives a statement.
            self._text.resize(needed + needed // 16, refcheck=False)
        self._text[used:needed] = encoded
        return self._number(used + ends)

    def _number(self, ends: Array) -> Array:
        numbers = np.empty(len(ends), self.dtype)
        self.count = number_strings(self._text, self._starts, self.count, self._slots, ends, numbers)
        return numbers
