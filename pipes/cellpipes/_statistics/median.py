"""The median total, which `normalize` aims for where it is given no target."""

from typing import Any

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._engine.stage import BatchInfo, Stage
from cellpipes._runtime.resources import Resources
from cellpipes._stages.keys import value_at
from cellpipes._statistics.cells import CellCoverage, source_rows
from cellpipes._statistics.passes import Pass, pass_over
from cellpipes._statistics.qc import TOTAL, SumStage
from cellpipes._types import Array
from cellpipes._values.arguments import as_array


class _TotalStage(Stage):
    """Finds each cell's total, or 0 if it lacks the matrix. The pass's key is the matrix or a column."""

    name = "normalize"

    def __init__(self, over: Pass, coverage: CellCoverage, *, is_column: bool) -> None:
        self._over, self._coverage = over, coverage
        self._sum = None if is_column else SumStage(over, np.zeros((0, 0), bool), self.name)

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Array:
        if self._sum is None:
            totals = as_array(value_at(batch, self._over.key, self.name)).astype(np.float64).reshape(-1)
        else:
            totals = self._sum(batch, info, resources)[:, TOTAL]
        if self._coverage.has_absent_cells:
            totals[self._coverage.patterns_of(source_rows(self._over, batch, info, len(totals))) < 0] = 0
        return totals


def median_total(pipe: IterDataPipe[Any], key: str, totals: str | None) -> float:
    """Return the median of the matrix's row sums, or of the column `totals`. Empty cells are left out."""
    of_matrix = pass_over(pipe, key)
    over = of_matrix if totals is None else pass_over(pipe, totals)
    parts = over.run([_TotalStage(over, CellCoverage(of_matrix), is_column=totals is not None)], "median of")
    found = np.concatenate([np.empty(0), *(part[(part > 0) & np.isfinite(part)] for part in parts)])
    if not len(found):
        raise ValueError(
            f"No cell has a positive total in {over.key!r}, so there is no median. Pass a target_sum."
        )
    return float(np.median(found, overwrite_input=True))
