"""The stages that run a series of row stages, such as `normalize` and `densify`, as one pass."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from cellpipes._cache.matrices import as_cache
from cellpipes._engine.stage import BatchInfo, Job, RunSinglyError, Stage, replace_values, shared_among
from cellpipes._kernels.streaming import CACHED_OUTPUT_BYTES
from cellpipes._matrix.matrix import RowSpans
from cellpipes._rowpass import transforms
from cellpipes._rowpass.numba_pass import SparseRows, fill_dense
from cellpipes._rowpass.operations import (
    CellNumbers,
    Densify,
    Operation,
    PerCell,
    cell_numbers,
    given_totals,
    is_safe,
    part_of,
    per_cell_sources,
)
from cellpipes._rowpass.plan import RowPass, plan_pass
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage
from cellpipes._stages.readers import CellReader, ReadRequest, numbers_from_labels, slices
from cellpipes._stages.schema import matrix_at
from cellpipes._stages.transforms import DensifyStage, MatrixStage
from cellpipes._types import Allocate, Array
from cellpipes._values.batch import Batch
from cellpipes._values.canonical import CSRArrays
from cellpipes._values.containers import with_items
from cellpipes._values.csr import CSR
from cellpipes._values.ranges import ValueRange
from cellpipes._values.tensors import NUMPY_FLOATS, output_allocator, output_tensor

# This much of a file is still in the CPU cache when it is transformed.
_SLICE_BYTES = 2 << 20


class Recipe(NamedTuple):
    """How a matrix comes from one that the batch had before the run."""

    source: str
    operations: tuple[Operation, ...]
    # The stage to name if the source is missing.
    first_stage: str

    def then(self, *operations: Operation) -> "Recipe":
        return self._replace(operations=self.operations + operations)


def untouched_recipes(reader: CellReader) -> dict[str, Recipe]:
    """Return a recipe for each matrix as it is read."""
    return {key: Recipe(key, (), reader.name) for key in reader.matrices}


def recipes_after(stages: Sequence[Stage], recipes: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """Extend the recipes by these stages, and add one for each matrix that they transform or make.

    A densify only joins recipes that exist, since any other key may hold something that is no matrix.
    """
    recipes = dict(recipes)
    for stage in stages:
        if isinstance(stage, MatrixStage):
            before = recipes.get(stage.key, Recipe(stage.key, (), stage.name))
            recipes[stage.out] = before.then(*stage.operations)
        elif isinstance(stage, DensifyStage):
            for key in recipes:
                if stage.everything or key in stage.keys:
                    recipes[key] = recipes[key].then(Densify(stage.dtype, only_sparse=key not in stage.keys))
    return recipes


class Measured(NamedTuple):
    """A batch on its way to a device, and for each result the range of the values that it is made from."""

    batch: Any
    known: dict[str, ValueRange]


@dataclass(frozen=True, eq=False, repr=False)
class MeasureStage(Stage):
    """Looks at values as they leave the host, so that the `FusedStage` after the move need not wait."""

    recipes: Mapping[str, Recipe]

    name = "to"

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Measured:
        known: dict[str, ValueRange | None] = {}
        # Any other type may have a `to` method that changes the values.
        for key, (source, operations, _) in self.recipes.items() if type(batch) in (Batch, dict) else ():
            matrix = batch.get(source)
            if isinstance(matrix, CSR) or (type(matrix) is torch.Tensor and matrix.layout == torch.strided):
                known[key] = _measure(matrix, operations, batch) if len(matrix.shape) == 2 else None
        return Measured(batch, {key: found for key, found in known.items() if found})


def _measure(matrix: CSR | torch.Tensor, operations: tuple[Operation, ...], batch: Any) -> ValueRange | None:
    values = matrix.data if isinstance(matrix, CSR) else matrix
    if not transforms.suits_kernels(matrix) or is_safe(operations, matrix.dtype, values is matrix):
        return None
    totals = [source(batch, len(matrix), matrix.device) for source in given_totals(operations)]
    for column in totals:
        # A range leaves out the totals that are not finite, which only an empty cell may have.
        if (is_missing := column.isnan() | column.isinf()).any():
            sizes = matrix.indptr.diff()[is_missing] if isinstance(matrix, CSR) else matrix[is_missing]
            if sizes.any():
                return None
    return ValueRange.of(values.numpy()).with_totals(totals)


class FusedStage(PinningStage):
    """Makes the matrices of `recipes`, in the place of `stages`.

    `if_measured` has recipes for keys that may hold anything, to use where a `MeasureStage` found a matrix.
    """

    def __init__(
        self, recipes: Mapping[str, Recipe], stages: Sequence[Stage], if_measured: Mapping[str, Recipe]
    ) -> None:
        self.recipes, self._stages, self._if_measured = recipes, stages, if_measured
        self.names = tuple(stage.name for stage in stages)

    def __repr__(self) -> str:
        return "+".join(map(repr, self._stages))

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        resources = self.with_pinning(resources)
        made, recipes = {}, self.recipes
        known: Mapping[str, ValueRange] = {}
        if isinstance(batch, Measured):
            batch, known = batch
            recipes = {**recipes, **{key: each for key, each in self._if_measured.items() if key in known}}
        for key, (source, operations, first_stage) in recipes.items():
            matrix = matrix_at(batch, source, first_stage)
            numbers = cell_numbers(operations, batch, len(matrix), matrix.device)
            made[key] = transforms.apply(matrix, operations, resources, numbers, known.get(key))
        return with_items(batch, made) if made else batch


class ReadStage(PinningStage):
    """Reads all of a job's batches at once, and runs the `stages` that follow the read as it does."""

    def __init__(self, reader: CellReader, stages: Sequence[Stage]) -> None:
        self.reader, self._stages = reader, (reader, *stages)
        self.names = tuple(stage.name for stage in self._stages)
        # For each matrix of the batch, transformed or not.
        self.recipes = recipes_after(stages, untouched_recipes(reader))
        # By source: the key and the pass of each result. One that may keep the rows as read comes last.
        self._passes: dict[str, list[tuple[str, RowPass]]] = {}
        self._per_cell: dict[str, list[PerCell]] = {}
        for key, (source, operations, _) in self.recipes.items():
            matrix = reader.matrices[source]
            row_pass = plan_pass(operations, matrix.shape[1], matrix.dtype, not matrix.is_sparse)
            self._passes.setdefault(source, []).append((key, row_pass))
            self._per_cell.setdefault(source, []).extend(per_cell_sources(operations))
        for results in self._passes.values():
            results.sort(key=lambda result: _keeps_rows(result[1]))

    def __repr__(self) -> str:
        return "+".join(map(repr, self._stages))

    @property
    def needs_one_pass(self) -> bool:
        return not any(row_pass.rest for results in self._passes.values() for _, row_pass in results)

    def run(self, job: Job, resources: Resources) -> Job:
        began, resources = time.perf_counter(), self.with_pinning(resources)
        read = self.reader.prepare(job)
        columns: dict[str, list[transforms.AnyMatrix]] = {key: [] for key in self.reader.matrices}
        for key, values in read.labels.items():
            edges = itertools.pairwise(read.bounds_of(len(values)))
            columns[key] = [output_tensor(values[start:stop], resources) for start, stop in edges]
        columns |= {key: [] for key in self.recipes}
        reading: list[float] = []
        for source, results in self._passes.items():
            request = read.requests[source]
            parts = [slice(*edges) for edges in itertools.pairwise(read.bounds_of(len(request.rows)))]
            numbers = numbers_from_labels(self._per_cell[source], read.labels, len(request.rows))
            for key, row_pass, result in self._make(source, results, request, numbers, resources, reading):
                if len(job) > 1 and isinstance(result, CSRArrays) and result.data.dtype != row_pass.dtype:
                    raise RunSinglyError("Sums of repeats widen the type, of their own batch alone.")
                for part in parts:
                    made = transforms.from_result(result, row_pass, resources, part)
                    if row_pass.rest:
                        made = transforms.apply(made, row_pass.rest, resources, part_of(numbers, part))
                    columns[key].append(made)
        batches = batches_from(columns)
        # Idle threads may have shared the reading, so its seconds can add up to more than have passed.
        transforming = max(time.perf_counter() - began - sum(reading), 0.0)
        spent = ((self.names[0], sum(reading)), *shared_among(self.names[1:] or self.names, transforming))
        return replace_values(job, batches, spent)

    def _make(
        self,
        source: str,
        results: list[tuple[str, RowPass]],
        request: ReadRequest,
        numbers: CellNumbers,
        resources: Resources,
        reading: list[float],
    ) -> Iterator[tuple[str, RowPass, CSRArrays | Array]]:
        """Yield the results that come from one matrix, and add the seconds of each read to `reading`."""
        matrix, (key, last) = self.reader.matrices[source], results[-1]

        def read(wanted: ReadRequest, allocate: Allocate) -> SparseRows | Array:
            began = time.perf_counter()
            found = self.reader.rows(source, wanted, allocate)
            reading.append(time.perf_counter() - began)
            return found

        # Only rows that are copied from a plain file gain from slices. Packed ones are small.
        is_copied = not (matrix.read_profile.in_memory or matrix.read_profile.chunk_rows or as_cache(matrix))
        length = self.reader.slice_length(source, request, _SLICE_BYTES) if is_copied else None
        if length and len(results) == 1 and last.densify in NUMPY_FLOATS:
            shape = len(request.rows), last.widths[-1]
            out = output_allocator(resources)(shape, NUMPY_FLOATS[last.densify])
            past_cache = out.nbytes > CACHED_OUTPUT_BYTES

            def fill_part(part: slice) -> None:
                for some in slices(part, length):
                    rows = read(request.part(some), resources.allocate)
                    assert not isinstance(rows, np.ndarray)  # Dense rows need no densify.
                    own = part_of(numbers, some)
                    if fill_dense(last, rows, out[some], past_cache, matrix.name, resources, own):
                        transforms.review(last, rows, matrix.name, own)

            resources.split(fill_part, len(out), len(out) // length)
            yield key, last, out
            return
        is_kept = _keeps_rows(last) and not (as_cache(matrix) and matrix.is_sparse)
        rows = read(request, output_allocator(resources) if is_kept else resources.allocate)
        for key, row_pass in results:
            is_last = key == results[-1][0]
            shared = rows._replace(owned=False) if isinstance(rows, RowSpans) and not is_last else rows
            result = transforms.run_checked(row_pass, shared, matrix.name, resources, numbers)
            is_shared = isinstance(result, np.ndarray) and result is rows and not is_last
            yield key, row_pass, np.copy(result) if is_shared else result


def batches_from(columns: Mapping[str, Sequence[object]]) -> list[Batch]:
    """Return the batches of a job, given each key's value in each of them."""
    return [Batch(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _keeps_rows(row_pass: RowPass) -> bool:
    return not row_pass.instructions and row_pass.densify is None
