"""What is known about a pipe's batches before any is read, and how a stage finds its input in a batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cellpipes._catalog.catalog import Catalog, LazyMapping
from cellpipes._catalog.features import FeatureMask, Measured, Runs
from cellpipes._engine.stage import BatchInfo, Feed, Stage
from cellpipes._imports import pd, scipy
from cellpipes._plan.seeds import derive_seed
from cellpipes._values.csr import CSR
from cellpipes._values.tensors import batch_dtype, tensor_if_array

ONE_RUN = Runs(np.zeros(0, np.int64), np.zeros(1, np.int64))


class RowOrigin(NamedTuple):
    """How a batch shows which cells have a matrix, and which row of its `measured` is each cell's."""

    # The batch key of the presence mask, if there is one.
    present_key: str | None = None
    all_present: bool = True
    # Gives that row for a `batch["index"]`. None if that is unknown.
    rows: Measured | None = None
    # For partners: what their keys begin with, as in `batch[prefix + "index"]`, and how many a cell has.
    prefix: str = ""
    rows_per_cell: int = 1

    @property
    def masked_key(self) -> str:
        """The key under which the matrix's own catalog has the presence mask."""
        return (self.present_key or "").removeprefix(self.prefix).removesuffix("_present")


@dataclass(frozen=True)
class MatrixSchema:
    width: int
    is_sparse: bool
    dtype: str
    row_bytes: float
    # Functions, since most pipes never look at their feature tables.
    var: Callable[[], pd.DataFrame]
    measured: Callable[[], FeatureMask]
    origin: RowOrigin

    def measured_table(self) -> NDArray[np.bool_]:
        return self.measured().table()

    def pattern_runs(self, key: str) -> Runs:
        """Return which of the `measured` patterns holds for each `batch["index"]`."""
        mask = self.measured()
        if len(mask.patterns) == 1:
            return ONE_RUN
        if self.origin.rows is None:
            raise ValueError(
                f"The files of {key!r} measured different features, and this pipe mixes several sources, so "
                "a cell's file is unknown. Add this stage to each pipe before you combine them."
            )
        starts, rows = self.origin.rows.runs
        return Runs(starts, mask.pattern_of[rows])

    def as_dense(self, dtype: str) -> MatrixSchema:
        row_bytes = self.width * getattr(torch, dtype).itemsize
        return replace(self, is_sparse=False, dtype=dtype, row_bytes=row_bytes)

    def has_gaps(self) -> bool:
        """Return whether some cells measured only part of the features, so that columns are not all alike."""
        patterns = self.measured().patterns
        return bool((patterns.any(axis=1) != patterns.all(axis=1)).any())


class _PerMatrix(LazyMapping[Any]):
    """`.var` or `.measured` as users see it: values are copies, and mistakes get a hint."""

    def __init__(self, name: str, loaders: dict[str, Callable[[], Any]]) -> None:
        super().__init__(loaders)
        self._name = name

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(
                f"There is no matrix {key!r}; the matrices are {list(self)}. "
                f".{self._name} has an entry for each."
            )
        value = super().__getitem__(key)
        # The mask of a matrix as wide as a genome is a read-only view of one value. A copy takes gigabytes.
        is_huge_view = isinstance(value, np.ndarray) and value.size > 1 << 28 and not value.flags.writeable
        return value if is_huge_view else value.copy()

    def __repr__(self) -> str:
        return f"<mapping with the keys {list(self)}>"

    if not TYPE_CHECKING:  # Type checkers should still see this mistake.

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                return object.__getattribute__(self, name)
            keys = list(self)
            raise AttributeError(
                f".{self._name} has an entry for each matrix, here {keys}. "
                f"Choose one first, as in .{self._name}[{next(iter(keys), 'X')!r}].{name}."
            )


@dataclass(frozen=True)
class Schema:
    matrices: Mapping[str, MatrixSchema] = field(default_factory=dict)
    other_keys: tuple[str, ...] = ()
    # True while batches hold these keys alone, in our own types: no user's code has had a hand in them.
    is_complete: bool = False
    # True if `batch["index"]` holds the rows of a source of cells.
    has_index: bool = False
    # What the other keys take for each cell, beyond one number each.
    other_bytes: int = 0

    @property
    def var(self) -> Mapping[str, pd.DataFrame]:
        return _PerMatrix("var", {key: matrix.var for key, matrix in self.matrices.items()})

    @property
    def measured(self) -> Mapping[str, NDArray[np.bool_]]:
        return _PerMatrix("measured", {key: matrix.measured_table for key, matrix in self.matrices.items()})

    def require_matrix(self, key: str, stage: str) -> None:
        _require_one_key(key, stage)
        if self.is_complete and key not in self.matrices:
            raise KeyError(f".{stage}() found no matrix {key!r}; the matrices are {list(self.matrices)}.")

    def require_free(self, key: str, stage: str) -> None:
        _require_one_key(key, stage)
        if self.is_complete and (key in self.matrices or key in self.other_keys):
            raise ValueError(f".{stage}() would overwrite the batch's {key!r}. Choose another key.")

    def with_matrix(self, key: str, matrix: MatrixSchema) -> Schema:
        return replace(self, matrices={**self.matrices, key: matrix})

    def with_keys(self, *keys: str, row_bytes: int = 0) -> Schema:
        return replace(self, other_keys=(*self.other_keys, *keys), other_bytes=self.other_bytes + row_bytes)

    def row_bytes(self) -> float:
        other_bytes = 8 * len(self.other_keys) + self.other_bytes
        return (
            sum(each.row_bytes * each.origin.rows_per_cell for each in self.matrices.values()) + other_bytes
        )

    def describe(self, rows: int | None) -> list[str]:
        lines = [
            f"{key}: {'sparse' if matrix.is_sparse else 'dense'} {matrix.dtype} "
            f"({'n' if rows is None else rows * matrix.origin.rows_per_cell}, {matrix.width})"
            for key, matrix in self.matrices.items()
        ]
        return lines + [f"also: {', '.join(self.other_keys)}"] * bool(self.other_keys)


def _require_one_key(key: object, stage: str) -> None:
    if not isinstance(key, Hashable):
        raise TypeError(
            f".{stage}() takes one key, not {key!r}. For several matrices, call it once for each."
        )


def schema_of_catalog(catalog: Catalog, assigned: Iterable[str]) -> Schema:
    matrices = {
        key: MatrixSchema(
            matrix.shape[1],
            matrix.is_sparse,
            batch_dtype(matrix.dtype).name,
            matrix.read_profile.row_bytes,
            catalog.var.loader(key),
            catalog.measured.loader(key),
            RowOrigin(f"{key}_present", bool(catalog.present[key].all()), catalog.measured_rows[key])
            if key in catalog.present
            else RowOrigin(rows=catalog.measured_rows[key]),
        )
        for key, matrix in catalog.matrices.items()
    }
    keys = [*(f"{key}_present" for key in catalog.present), *catalog.columns, *assigned, "index"]
    return Schema(matrices, tuple(dict.fromkeys(keys)), is_complete=True, has_index=True)


class DescribedStage(Stage):
    """A stage that a user adds. Its constructor checks the arguments, against the schema so far."""

    # True if it treats each cell alone, with no user's code, and puts no random numbers in a matrix.
    # Statistics may then take batches of any size, and leave out what they do not need.
    is_cellwise = False
    # The matrix whose features it finds by name, if there is one. A `map` before it must keep their order.
    named_key: str | None = None

    def schema_after(self, schema: Schema) -> Schema:
        raise NotImplementedError

    def saved(self) -> dict[str, Any] | None:
        """Return the arguments for a recipe, as `_recipes/format.py` lists them, if it can be saved."""
        return None


class RandomStage(DescribedStage):
    # Its place among the pipe's stages of this kind, so that each has its own random numbers. It is set when
    # the stage is added.
    ordinal = 0

    def seed(self, info: BatchInfo) -> int:
        return derive_seed(self.name, self.ordinal, *info.key) >> 1  # It must fit an int64.


class JoinableStage(RandomStage):
    """A random stage that a device runs on several batches at once, to share the cost of its launches."""

    # The matrix that it works on.
    key: str
    # The most entries that it makes for a row, apart from one for each of the matrix's.
    entries_per_row: int

    def run_joined(self, batch: Any, seeds: torch.Tensor, widths: dict[str, list[int]]) -> dict[str, Any]:
        """Return the changes to batches of one size that lie end to end, and have a seed each.

        `widths` has each batch's number of columns, for the keys whose batches are to be cut to that.
        """
        raise NotImplementedError


def schemas_along(schema: Schema, stages: Sequence[Stage]) -> list[Schema]:
    """Return `schema`, and the schema after each stage."""
    schemas = [schema]
    for stage in stages:
        schemas.append(stage.schema_after(schemas[-1]) if isinstance(stage, DescribedStage) else Schema())
    return schemas


class DescribedFeed(Feed):
    """A feed with what is known of its batches."""

    schema: Schema
    batch_size: int | None = None
    # The rows of its source, unless that is a third-party datapipe.
    n_rows: int | None = None

    def categories(self) -> Mapping[str, pd.Index]:
        """Return the labels of each key that its batches hold as codes."""
        return {}


def require_mapping(batch: object, stage: str) -> None:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f".{stage}() needs batches with keys, but got a {type(batch).__name__}. Map it to a dict."
        )


def value_at(batch: Any, key: str, stage: str) -> Any:
    require_mapping(batch, stage)
    if key not in batch:
        raise KeyError(f".{stage}() found no {key!r} in the batch, whose keys are {list(batch)}.")
    return batch[key]


def matrix_at(batch: Any, key: str, stage: str) -> CSR | torch.Tensor:
    value = value_at(batch, key, stage)
    if isinstance(value, CSR):
        return value
    value = tensor_if_array(value)
    if scipy.sparse.issparse(value) or (isinstance(value, torch.Tensor) and value.layout != torch.strided):
        return CSR(value)
    if not isinstance(value, torch.Tensor) or value.ndim != 2:
        raise TypeError(f".{stage}() needs a matrix of cells by features, which the batch's {key!r} is not.")
    return value


def column_at(
    batch: Mapping[str, object], key: str, stage: str, n_rows: int, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    value = value_at(batch, key, stage)
    try:
        column = torch.as_tensor(tensor_if_array(value), dtype=dtype, device=device)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f".{stage}() needs numbers in the batch's {key!r}, which has something else."
        ) from error
    if column.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f".{stage}() needs a number for each of the {n_rows} cells, but the batch's {key!r} has the "
            f"shape {tuple(column.shape)}. A .map() that drops cells must drop them from every key."
        )
    return column.reshape(n_rows)
