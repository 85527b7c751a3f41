"""The stages that transform one matrix of a batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cellpipes._engine.stage import BatchInfo
from cellpipes._plan.seeds import digest
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage
from cellpipes._stages.keys import matrix_at
from cellpipes._stages.schema import DescribedStage, MatrixSchema, Schema
from cellpipes._types import Array
from cellpipes._values import transforms
from cellpipes._values.containers import with_items
from cellpipes._values.operations import (
    Binarize,
    Log1p,
    Normalize,
    Operation,
    PerFeature,
    Select,
    require_width,
)


@dataclass(frozen=True, eq=False, repr=False)
class MatrixStage(DescribedStage):
    """Reads the matrix `key` and writes the matrix `out`. `compile_pipe` fuses these into stages that run."""

    key: str
    out: str

    @property
    def operation(self) -> Operation:
        raise NotImplementedError

    def options(self) -> list[str]:
        return []

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        return matrix if "float" in matrix.dtype else replace(matrix, dtype="float32")

    def __repr__(self) -> str:
        out = [f"out={self.out!r}"] * (self.out != self.key)
        return f"{self.name}({', '.join([repr(self.key), *self.options(), *out])})"

    def identity(self) -> str:
        return f"{self.name}:{self.key}:{self.out}"

    def schema_after(self, schema: Schema) -> Schema:
        if self.key not in schema.matrices:
            return schema
        return schema.with_matrix(self.out, self.matrix_after(schema.matrices[self.key]))


@dataclass(frozen=True, eq=False, repr=False)
class NormalizeStage(MatrixStage):
    target_sum: float

    name = "normalize"

    def options(self) -> list[str]:
        return [f"target_sum={self.target_sum:g}"]

    def identity(self) -> str:
        return f"{super().identity()}:{self.target_sum!r}"

    @property
    def operation(self) -> Operation:
        return Normalize(self.target_sum)


class Log1pStage(MatrixStage):
    name = "log1p"

    @property
    def operation(self) -> Operation:
        return Log1p()


class BinarizeStage(MatrixStage):
    name = "binarize"

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        return matrix

    @property
    def operation(self) -> Operation:
        return Binarize()


def selected_var(var: Callable[[], pd.DataFrame], sources: Array, names: pd.Index | None) -> pd.DataFrame:
    table = var()
    index = table.index[sources] if names is None else names.rename(table.index.name)
    return table.reset_index(drop=True).reindex(sources).set_axis(index)


def selected_measured(measured: Callable[[], NDArray[np.bool_]], sources: Array) -> NDArray[np.bool_]:
    return np.asarray(measured()[:, sources] & (sources >= 0))


@dataclass(frozen=True, eq=False, repr=False)
class SelectStage(MatrixStage):
    # The old number of each new column, or -1 for one of zeros.
    sources: Array
    features: pd.Index | None
    width: int | None

    name = "select"

    def options(self) -> list[str]:
        return [f"{len(self.sources)} features"]

    def identity(self) -> str:
        return f"{super().identity()}:{digest(self.sources)}"

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        sources = self.sources
        return replace(
            matrix,
            width=len(sources),
            row_bytes=matrix.row_bytes * len(sources) / max(matrix.width, 1),
            var=functools.partial(selected_var, matrix.var, sources, self.features),
            measured=functools.partial(selected_measured, matrix.measured, sources),
        )

    @functools.cached_property
    def operation(self) -> Operation:
        return Select(self.sources, self.width, repr(self))


@dataclass(frozen=True, eq=False, repr=False)
class TokenizeStage(DescribedStage, PinningStage):
    key: str
    length: int
    scale: PerFeature | None
    pad: int

    name = "tokenize"

    def __repr__(self) -> str:
        return f"tokenize({self.key!r}, {self.length})"

    def identity(self) -> str:
        return (
            f"tokenize:{self.key}:{self.length}:{self.pad}:{digest(self.scale.values) if self.scale else ''}"
        )

    def schema_after(self, schema: Schema) -> Schema:
        # A token and its mask take 9 bytes.
        return schema.with_keys(f"{self.key}_tokens", f"{self.key}_mask", row_bytes=9 * self.length)

    def __call__(self, batch: Any, step: BatchInfo, resources: Resources) -> Any:
        matrix = matrix_at(batch, self.key, self.name)
        if self.scale is not None:
            require_width(matrix.shape[1], len(self.scale.values), repr(self))
        tokens, mask = transforms.tokenize(
            matrix, self.length, self.scale, self.pad, self.with_pinning(resources)
        )
        return with_items(batch, {f"{self.key}_tokens": tokens, f"{self.key}_mask": mask})
