"""The stages that transform one matrix of a batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cellpipes._loading.parts import Step
from cellpipes._plan.randomness import digest
from cellpipes._runtime.resources import Resources
from cellpipes._stages.keys import matrix_at
from cellpipes._stages.schema import DescribedStage, MatrixSchema, Schema
from cellpipes._storage.matrix import Array
from cellpipes._values import transforms
from cellpipes._values.containers import with_items
from cellpipes._values.transforms import AnyMatrix, PerFeature


@dataclass(frozen=True, eq=False, repr=False)
class MatrixStage(DescribedStage):
    """Reads the matrix `key` and writes the matrix `out`."""

    key: str
    out: str

    def apply(self, matrix: AnyMatrix, resources: Resources) -> AnyMatrix:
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

    def __call__(self, batch: Any, step: Step, resources: Resources) -> Any:
        return with_items(batch, {self.out: self.apply(matrix_at(batch, self.key, self.name), resources)})


@dataclass(frozen=True, eq=False, repr=False)
class NormalizeStage(MatrixStage):
    target_sum: float

    name = "normalize"

    def options(self) -> list[str]:
        return [f"target_sum={self.target_sum:g}"]

    def identity(self) -> str:
        return f"{super().identity()}:{self.target_sum!r}"

    def apply(self, matrix: AnyMatrix, resources: Resources) -> AnyMatrix:
        return transforms.normalize(matrix, self.target_sum, resources)


class Log1pStage(MatrixStage):
    name = "log1p"

    def apply(self, matrix: AnyMatrix, resources: Resources) -> AnyMatrix:
        return transforms.log1p(matrix, resources)


class BinarizeStage(MatrixStage):
    name = "binarize"

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        return matrix

    def apply(self, matrix: AnyMatrix, resources: Resources) -> AnyMatrix:
        return transforms.binarize(matrix, resources)


def _require_width(matrix: AnyMatrix, width: int, stage: DescribedStage) -> None:
    if matrix.shape[1] != width:
        raise ValueError(
            f".{stage!r} was built for {width} features, but the batch has {matrix.shape[1]}. "
            "Put it before any .map() that changes the features."
        )


@functools.lru_cache(maxsize=32)
def _new_numbers(sources: PerFeature, width: int) -> PerFeature:
    found = np.flatnonzero(sources.values >= 0)
    if sources.values.max() >= width:
        raise IndexError(f"Feature {sources.values.max()} is out of range for {width} features.")
    numbers = np.full(width, -1, np.int32)
    numbers[sources.values[found]] = found
    return PerFeature(numbers)


def _selected_var(var: Callable[[], pd.DataFrame], sources: Array, names: pd.Index | None) -> pd.DataFrame:
    table = var()
    index = table.index[sources] if names is None else names.rename(table.index.name)
    return table.reset_index(drop=True).reindex(sources).set_axis(index)


def _selected_measured(measured: Callable[[], NDArray[np.bool_]], sources: Array) -> NDArray[np.bool_]:
    return np.asarray(measured()[:, sources] & (sources >= 0))


@dataclass(frozen=True, eq=False, repr=False)
class SelectStage(MatrixStage):
    # The old number of each new column, or -1 for one of zeros.
    sources: PerFeature
    names: pd.Index | None
    width: int | None

    name = "select"

    def options(self) -> list[str]:
        return [f"{len(self.sources.values)} features"]

    def identity(self) -> str:
        return f"{super().identity()}:{digest(self.sources.values)}"

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        sources = self.sources.values
        return replace(
            matrix,
            width=len(sources),
            row_bytes=matrix.row_bytes * len(sources) / max(matrix.width, 1),
            var=functools.partial(_selected_var, matrix.var, sources, self.names),
            measured=functools.partial(_selected_measured, matrix.measured, sources),
        )

    def apply(self, matrix: AnyMatrix, resources: Resources) -> AnyMatrix:
        if self.width is not None:
            _require_width(matrix, self.width, self)
        return transforms.select(matrix, self.sources, _new_numbers(self.sources, matrix.shape[1]), resources)


@dataclass(frozen=True, eq=False, repr=False)
class TokenizeStage(DescribedStage):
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
        return schema.with_keys(f"{self.key}_tokens", f"{self.key}_mask")

    def __call__(self, batch: Any, step: Step, resources: Resources) -> Any:
        matrix = matrix_at(batch, self.key, self.name)
        if self.scale is not None:
            _require_width(matrix, len(self.scale.values), self)
        tokens, mask = transforms.tokenize(matrix, self.length, self.scale, self.pad)
        return with_items(batch, {f"{self.key}_tokens": tokens, f"{self.key}_mask": mask})
