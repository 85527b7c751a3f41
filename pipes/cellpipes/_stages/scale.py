"""The stage that gives each feature a mean of 0 and a variance of 1."""

import functools
import math
import numbers
from dataclasses import dataclass, replace

import numpy as np
import torch

from cellpipes._stages.coverage import Coverage
from cellpipes._stages.schema import MatrixSchema
from cellpipes._stages.transforms import MatrixStage, statistics_digest
from cellpipes._types import Array
from cellpipes._values.operations import Operation, PerFeature, Standardize


@dataclass(frozen=True, eq=False, repr=False)
class ScaleStage(MatrixStage):
    # NaN for a feature with no statistics, which becomes zero.
    means: Array
    variances: Array
    max_value: float | None
    coverage: Coverage

    name = "scale"
    grows_batch = True

    def __post_init__(self) -> None:
        limit: object = self.max_value
        if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) > 0):
            raise ValueError(f"max_value must be a positive number or None, not {limit!r}.")
        if (self.variances < 0).any():
            raise ValueError(f"statistics has a negative var, {np.nanmin(self.variances):g}.")

    @property
    def _limit(self) -> float:
        return math.inf if self.max_value is None else float(self.max_value)

    def options(self) -> list[str]:
        return [f"max_value={self._limit:g}"] * (self.max_value is not None)

    def identity(self) -> str:
        return f"{super().identity()}:{statistics_digest(self.means, self.variances)}:{self._limit!r}"

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        matrix = super().matrix_after(matrix)
        return replace(
            matrix, is_sparse=False, row_bytes=matrix.width * getattr(torch, matrix.dtype).itemsize
        )

    @functools.cached_property
    def operations(self) -> tuple[Operation, ...]:
        is_known, patterns = ~np.isnan(self.means), self.coverage.patterns
        # The first row is for cells that lack the matrix.
        measured = np.vstack([np.zeros_like(is_known), is_known if patterns is None else patterns & is_known])
        row_of = self.coverage.per_cell(np.arange(1, len(measured)), self.name, zero_if_absent=True)
        # As in scanpy, a constant feature is only centred.
        factors = 1 / np.sqrt(np.where(self.variances > 0, self.variances, 1))
        tables = PerFeature(np.nan_to_num(self.means)), PerFeature(factors)
        return (Standardize(*tables, self._limit, PerFeature(measured), row_of, repr(self)),)
