"""Work on a code for each cell, a part at a time: numpy and pandas would widen them all to 8 bytes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cellpipes._imports import pd
from cellpipes._types import Array

# A few arrays of 8-byte numbers of this length take some MB, and Python's own time is lost among them.
_CELLS_AT_ONCE = 1 << 18


def parts(length: int) -> Iterator[slice]:
    return (slice(start, min(start + _CELLS_AT_ONCE, length)) for start in range(0, length, _CELLS_AT_ONCE))


def narrow(integers: Array) -> Array:
    """Copy integers to the smallest signed type that holds them."""
    reach = max(int(integers.max(initial=0)), -1 - int(integers.min(initial=0)))
    return integers.astype(np.min_scalar_type(-1 - reach))


def recode(codes: Array, new: Array) -> Array:
    """Replace each code by its entry in `new`, and keep -1."""
    recoded: Array = narrow(np.append(new, -1))[codes]
    return recoded


def without_unused(labels: pd.Categorical) -> pd.Categorical:
    """Do as `remove_unused_categories`, which sorts the codes, at 30 bytes each."""
    is_used = np.zeros(len(labels.categories) + 1, bool)
    is_used[labels.codes] = True
    if (is_used := is_used[:-1]).all():
        return labels
    codes = recode(labels.codes, np.cumsum(is_used) - 1)
    return pd.Categorical.from_codes(codes, labels.categories[is_used], labels.ordered)


def number_pairs(first: Array, second: Array, n_second: int) -> tuple[Array, Array]:
    """Number the pairs of codes that occur, in order. Also return each as `first * n_second + second`."""

    def pairs_in(part: slice) -> Array:
        return np.asarray(first[part].astype(np.int64) * n_second + second[part])

    seen = [pd.unique(pairs_in(part)) for part in parts(len(first))]
    pairs = pd.Index(np.unique(np.concatenate([np.empty(0, np.int64), *seen])))
    codes = np.empty(len(first), np.min_scalar_type(-1 - len(pairs)))
    for part in parts(len(first)):
        codes[part] = pairs.get_indexer(pairs_in(part))
    return codes, pairs.to_numpy()
