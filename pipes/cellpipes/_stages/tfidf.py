"""The stage that weighs counts by term frequency and inverse document frequency."""

import functools
from dataclasses import dataclass

import numpy as np

from cellpipes._kernels.instructions import LOG1P
from cellpipes._stages.transforms import MatrixStage, statistics_digest
from cellpipes._types import Array
from cellpipes._values.operations import Elementwise, Multiply, Normalize, Operation, PerFeature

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
