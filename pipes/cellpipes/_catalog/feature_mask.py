"""A mask of datasets by features, kept as its distinct rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cellpipes._types import Array


@dataclass(frozen=True, eq=False)
class FeatureMask:
    """Which features each dataset measured. As a whole table, it would take 1.3 GB for 35,000 files."""

    # The distinct rows, in order of first appearance. It may be a read-only view.
    patterns: NDArray[np.bool_]
    # Each dataset's row of `patterns`.
    pattern_of: Array

    @classmethod
    def of(cls, rows: NDArray[np.bool_], row_of: Array) -> FeatureMask:
        """Return the mask `rows[row_of]`."""
        numbers: dict[bytes, int] = {}
        number_of_row = np.zeros(len(rows), np.int64)
        for row in dict.fromkeys(row_of.tolist()):
            number_of_row[row] = numbers.setdefault(np.packbits(rows[row]).tobytes(), len(numbers))
        pattern_of = number_of_row[row_of]
        return cls(rows[row_of[np.unique(pattern_of, return_index=True)[1]]], pattern_of)

    @classmethod
    def all_or_none(cls, has_all: NDArray[np.bool_], width: int) -> FeatureMask:
        """Return a mask that takes no memory for its features, which may be every base of a genome."""
        narrow = cls.of(np.array([[False], [True]]), has_all.astype(np.int64))
        return cls(np.broadcast_to(narrow.patterns, (len(narrow.patterns), width)), narrow.pattern_of)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, FeatureMask)
            and np.array_equal(self.pattern_of, other.pattern_of)
            and np.array_equal(self.patterns, other.patterns)
        )

    def select(self, sources: Array) -> FeatureMask:
        """Return the mask of the columns `sources`, where -1 is one that no dataset measured."""
        return self.of(self.patterns[:, sources] & (sources >= 0), self.pattern_of)

    def table(self) -> NDArray[np.bool_]:
        """Return a row for each dataset: a read-only view, where one can stand for the whole."""
        shape = len(self.pattern_of), self.patterns.shape[1]
        if len(self.patterns) == 1:
            return np.broadcast_to(self.patterns, shape)
        if self.patterns.strides[1] == 0:
            return np.broadcast_to(self.patterns[self.pattern_of, :1], shape)
        return np.asarray(self.patterns[self.pattern_of])
