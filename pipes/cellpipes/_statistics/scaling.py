"""The stage that gives each feature a mean of 0 and a variance of 1.

The stage that weighs counts by term frequency and inverse document frequency.

The stages that take the centred log ratio, `log1p(x / exp(mean(log1p(x))))`, by cell or by feature.
"""

import functools
import math
import numbers
from dataclasses import dataclass, replace

import numpy as np
import torch

from cellpipes._rowpass.instructions import LOG1P
from cellpipes._rowpass.operations import (
    DivideByGeometricMean,
    Elementwise,
    Multiply,
    Normalize,
    Operation,
    PerFeature,
    Standardize,
)
from cellpipes._stages.per_cell import Coverage
from cellpipes._stages.schema import MatrixSchema
from cellpipes._stages.transforms import MatrixStage, statistics_digest
from cellpipes._types import Array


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


# The default of both muon and Signac.
_SCALE_FACTOR = 1e4


@dataclass(frozen=True, eq=False, repr=False)
class TfidfStage(MatrixStage):
    # Each feature's mean count, or NaN if it has no statistics.
    means: Array
    method: str

    name = "tfidf"

    def __post_init__(self) -> None:
        if self.method not in ("muon", "signac"):
            raise ValueError(f'method must be "muon" or "signac", not {self.method!r}.')
        if (self.means < 0).any():
            raise ValueError(".tfidf() needs the statistics of counts, but these have a negative mean.")

    def options(self) -> list[str]:
        return [f"method={self.method!r}"]

    def identity(self) -> str:
        return f"{super().identity()}:{self.method}:{statistics_digest(self.means)}"

    @functools.cached_property
    def operations(self) -> tuple[Operation, ...]:
        # A model that was trained where a feature had no counts has seen only zeros there, and still does.
        idf = 1 / np.where(self.means > 0, self.means, np.inf)
        normalize, log1p = Normalize(_SCALE_FACTOR, label=self.name), Elementwise(LOG1P, self.name)
        if self.method == "signac":
            return normalize, Multiply(PerFeature(idf), repr(self)), log1p
        return normalize, log1p, Multiply(PerFeature(np.log1p(idf)), repr(self))


# The logarithm of ten billion, which no count reaches. The mean count of a protein often exceeds this number.
_HIGHEST_LOG = 23


@dataclass(frozen=True, eq=False, repr=False)
class CellClrStage(MatrixStage):
    coverage: Coverage

    name = "clr"

    @functools.cached_property
    def operations(self) -> tuple[Operation, ...]:
        patterns = self.coverage.patterns
        unmeasured = np.zeros(1) if patterns is None else (~patterns).sum(axis=1)
        left_out = self.coverage.per_cell(unmeasured, self.name, zero_if_absent=False)
        width = None if patterns is None or patterns.all() else patterns.shape[1]
        return DivideByGeometricMean(left_out, width, repr(self)), Elementwise(LOG1P, self.name)


@dataclass(frozen=True, eq=False, repr=False)
class FeatureClrStage(MatrixStage):
    # Each feature's mean of the logged counts, or NaN if it has no statistics and so becomes zero.
    means: Array

    name = "clr"

    def __post_init__(self) -> None:
        if (odd := self.means[(self.means < 0) | (self.means > _HIGHEST_LOG)]).size:
            raise ValueError(
                f".clr() needs the statistics of the logged counts, but these have a mean of {odd[0]:g}. "
                f"Take them after .log1p({self.key!r})."
            )

    def options(self) -> list[str]:
        return ["for each feature"]

    def identity(self) -> str:
        return f"{super().identity()}:{statistics_digest(self.means)}"

    @functools.cached_property
    def operations(self) -> tuple[Operation, ...]:
        weights = PerFeature(np.nan_to_num(np.exp(-self.means)))
        return Multiply(weights, repr(self)), Elementwise(LOG1P, self.name)
