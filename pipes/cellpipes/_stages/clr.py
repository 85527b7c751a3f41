"""The stages that take the centred log ratio, `log1p(x / exp(mean(log1p(x))))`, by cell or by feature."""

import functools
from dataclasses import dataclass

import numpy as np

from cellpipes._kernels.instructions import LOG1P
from cellpipes._stages.coverage import Coverage
from cellpipes._stages.transforms import MatrixStage, statistics_digest
from cellpipes._types import Array
from cellpipes._values.operations import DivideByGeometricMean, Elementwise, Multiply, Operation, PerFeature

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
