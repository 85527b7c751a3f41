"""The stage that replaces each cell's values by their bins, as scGPT does."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cellpipes._engine.stage import BatchInfo
from cellpipes._runtime.resources import Resources
from cellpipes._stages.drawing import DrawingStage
from cellpipes._stages.keys import matrix_at
from cellpipes._stages.schema import Schema
from cellpipes._tokens.binning import bin_values
from cellpipes._values.containers import with_items
from cellpipes._values.operations import PerFeature


@dataclass(frozen=True, eq=False, repr=False)
class BinStage(DrawingStage):
    key: str
    out: str
    # The bin of the zeros counts as one.
    bins: int

    name = "bin"

    def __repr__(self) -> str:
        out = f", out={self.out!r}" * (self.out != self.key)
        return f"bin({self.key!r}, {self.bins}{out})"

    def identity(self) -> str:
        return f"bin:{self.key}:{self.out}:{self.bins}"

    def schema_after(self, schema: Schema) -> Schema:
        if self.key not in schema.matrices:
            return schema
        return schema.with_matrix(self.out, replace(schema.matrices[self.key], dtype="float32"))

    @functools.cached_property
    def _levels(self) -> PerFeature:
        return PerFeature(np.linspace(0, 1, self.bins - 1))

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        matrix = matrix_at(batch, self.key, self.name)
        bins = bin_values(matrix, self._levels, self.seed(info), self.with_pinning(resources))
        return with_items(batch, {self.out: bins})
