"""The stages that transform one matrix of a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cellpipes._catalog.features import FeatureMask
from cellpipes._imports import pd
from cellpipes._kernels.instructions import KINDS, LOG1P
from cellpipes._plan.seeds import digest
from cellpipes._stages.per_cell import FromKey
from cellpipes._stages.schema import DescribedStage, MatrixSchema, Schema
from cellpipes._types import Array
from cellpipes._values.operations import Elementwise, Normalize, Operation, Select


@dataclass(frozen=True, eq=False, repr=False)
class MatrixStage(DescribedStage):
    """Reads the matrix `key` and writes the matrix `out`. `compile_pipe` fuses these into stages that run."""

    key: str
    out: str

    @property
    def operations(self) -> tuple[Operation, ...]:
        """What it does to the matrix. Passes are cached by these, so they must be equal at each call."""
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


def statistics_digest(*columns: Array) -> str:
    """Return a digest for checkpoints. It ignores the last bits, in which two machines' sums may differ."""
    return digest(np.nan_to_num(np.concatenate(columns).astype(np.float32), nan=np.inf))


@dataclass(frozen=True, eq=False, repr=False)
class NormalizeStage(MatrixStage):
    target_sum: float
    # The batch key of each cell's total, or None for the sum of its row.
    totals: str | None = None

    name = "normalize"

    def options(self) -> list[str]:
        return [f"target_sum={self.target_sum:g}", *[f"totals={self.totals!r}"] * (self.totals is not None)]

    def identity(self) -> str:
        return f"{super().identity()}:{self.target_sum!r}" + (
            "" if self.totals is None else f":{self.totals}"
        )

    @property
    def operations(self) -> tuple[Operation, ...]:
        return (Normalize(self.target_sum, None if self.totals is None else FromKey(self.totals, self.name)),)


@dataclass(frozen=True, eq=False, repr=False)
class ElementwiseStage(MatrixStage):
    """The stage for any elementwise instruction of `_kernels/instructions.py`."""

    code: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", KINDS[self.code].word)

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        return super().matrix_after(matrix) if KINDS[self.code].makes_floats else matrix

    @property
    def operations(self) -> tuple[Operation, ...]:
        return (Elementwise(self.code, self.name),)


@dataclass(frozen=True, eq=False, repr=False)
class Log1pStage(ElementwiseStage):
    code: int = LOG1P


def selected_var(var: Callable[[], pd.DataFrame], sources: Array, names: pd.Index | None) -> pd.DataFrame:
    table = var()
    index = table.index[sources] if names is None else names.rename(table.index.name)
    return table.reset_index(drop=True).reindex(sources).set_axis(index)


def selected_measured(measured: Callable[[], FeatureMask], sources: Array) -> FeatureMask:
    return measured().select(sources)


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
    def operations(self) -> tuple[Operation, ...]:
        return (Select(self.sources, self.width, repr(self)),)
