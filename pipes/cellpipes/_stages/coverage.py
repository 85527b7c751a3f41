"""Which of a matrix's zeros were measured, and which stand in for an absent cell or feature."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cellpipes._catalog.features import Runs
from cellpipes._stages.per_cell import ByDataset
from cellpipes._stages.schema import RowOrigin, Schema
from cellpipes._types import Array
from cellpipes._values.operations import PerFeature

ONE_RUN = Runs(np.zeros(0, np.int64), np.zeros(1, np.int64))


@dataclass(frozen=True, eq=False)
class Coverage:
    # The distinct rows of `measured`, or None if nothing is known of the features.
    patterns: NDArray[np.bool_] | None
    # The cells' rows of `patterns`.
    runs: Runs
    origin: RowOrigin

    @classmethod
    def of(cls, schema: Schema, key: str) -> Coverage:
        if (matrix := schema.matrices.get(key)) is None:
            return cls(None, ONE_RUN, RowOrigin(f"{key}_present"))
        mask, origin = matrix.measured(), matrix.origin
        if origin.all_present and schema.is_complete:
            origin = origin._replace(present_key=None)
        if len(mask.patterns) == 1:
            return cls(mask.patterns, ONE_RUN, origin)
        if origin.rows is None:
            raise ValueError(
                f"The files of {key!r} measured different features, and this pipe mixes several sources, so "
                "a cell's file is unknown. Add this stage to each pipe before you combine them."
            )
        starts, rows = origin.rows.runs
        return cls(mask.patterns, Runs(starts, mask.pattern_of[rows]), origin)

    def per_cell(self, by_pattern: Array, stage: str, *, zero_if_absent: bool) -> ByDataset:
        """Return the source of each cell's entry in `by_pattern`."""
        numbers, origin = by_pattern[self.runs.rows], self.origin
        varies = (numbers != numbers[0]).any()
        starts = PerFeature(self.runs.starts) if varies else None
        present_key = origin.present_key if zero_if_absent else None
        return ByDataset(
            PerFeature(numbers), starts, stage, present_key, not origin.all_present, f"{origin.prefix}index"
        )
