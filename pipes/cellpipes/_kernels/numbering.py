"""Number the distinct names among very many, without keeping them."""

import numpy as np

from cellpipes._imports import pd
from cellpipes._kernels.jit import loop
from cellpipes._types import Array

# Any two keys of 16 bytes. Each gives 64 bits of a name's digest.
_SIPHASH_KEYS = ("cellpipes: low  ", "cellpipes: high ")


class Numbering:
    """Gives the names of some lists, of these lengths, the codes of `pd.factorize`, a slice at a time.

    pandas needs them all at once as Python strings, at over 100 bytes each, repeats included. This takes 24
    bytes for a distinct name of any length, since it compares digests of 128 bits. The chance that any two
    of a billion names share one is below 1e-20.
    """

    def __init__(self, lengths: list[int]) -> None:
        self.count, self.dtype = 0, np.int32 if sum(lengths) < 1 << 31 else np.int64
        self._known = np.empty((0, 2), np.uint64)
        self._make_room(max(lengths))

    def _make_room(self, n_names: int) -> None:
        """Start a table that `n_names` fill by half. Past three quarters, its searches would slow down."""
        known, self.count = self._known[: self.count], 0
        self._slots = np.full(2 * n_names, -1, self.dtype)
        self._known = np.empty((3 * n_names // 2, 2), np.uint64)  # Pages take memory only once written.
        self._number(known)

    def add(self, names: Array) -> Array:
        """Return the number of each name. One that is new gets the next number."""
        if self.count + len(names) > len(self._known):
            self._make_room(self.count + len(names))
        # Encoded here, since pandas would do it for each key, and refuse lone surrogates.
        encoded = np.array([name.encode("utf-8", "surrogatepass") for name in names.tolist()], dtype=object)
        halves = [pd.util.hash_array(encoded, hash_key=key, categorize=False) for key in _SIPHASH_KEYS]
        return self._number(np.stack(halves, axis=1))

    def _number(self, digests: Array) -> Array:
        numbers = np.empty(len(digests), self.dtype)
        self.count = _number_digests(self._known, self.count, self._slots, digests, numbers)
        return numbers


@loop
def _number_digests(known: Array, count: int, slots: Array, digests: Array, numbers: Array) -> int:
    """Write the number of each digest, add the new ones to the `count` in `known`, and return the new count.

    A digest is a row of two uint64. `slots` holds numbers, and -1 where it is free.
    """
    for i in range(len(digests)):
        low, high = digests[i, 0], digests[i, 1]
        slot = np.int64(low % np.uint64(len(slots)))
        while slots[slot] >= 0 and (known[slots[slot], 0] != low or known[slots[slot], 1] != high):
            slot = slot + 1 if slot + 1 < len(slots) else np.int64(0)
        if slots[slot] < 0:
            known[count, 0], known[count, 1] = low, high
            slots[slot] = count
            count += 1
        numbers[i] = slots[slot]
    return count
