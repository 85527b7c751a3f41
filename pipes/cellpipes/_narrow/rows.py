"""The rows that a narrow cache is built from, and how a pipe finds their sums again."""

import functools
import hashlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cellpipes._kernels.gather import check_columns
from cellpipes._matrix.columns import ColumnMap
from cellpipes._matrix.matrix import Provenance, RowReader, RowSpans
from cellpipes._matrix.views import ColumnMapped
from cellpipes._rowpass import transforms
from cellpipes._rowpass.instructions import LOG1P
from cellpipes._rowpass.numba_kernels import sum_spans
from cellpipes._rowpass.operations import (
    Densify,
    DivideByGeometricMean,
    Elementwise,
    Normalize,
    Operation,
    PerCell,
    PerFeature,
    Standardize,
    part_of,
    per_cell_sources,
)
from cellpipes._rowpass.plan import RowPass
from cellpipes._runtime.resources import Resources
from cellpipes._stages.readers import slices
from cellpipes._stages.schema import column_at
from cellpipes._types import Allocate, Array, Rows
from cellpipes._values.canonical import canonical
from cellpipes._values.csr import CSR, host_spans
from cellpipes._values.tensors import as_array

# Rows that are made dense before they are summed go in slices of this many values, which stay in the cache.
_DENSE_VALUES = 1 << 20


class SumTable:
    """The sums of some ascending rows, or of all. It is filled once the cache has been built."""

    sums: PerFeature
    rows: PerFeature | None


class CachedSums:
    """Gives each cell of a batch its entry in a `SumTable`, which it finds by the cell's index.

    The stages own the table. Plans of passes are remembered after their pipe is gone, and must not hold it.
    """

    def __init__(self, index_key: str, table: SumTable, *, is_owner: bool = False) -> None:
        self._index_key, self._table = index_key, weakref.ref(table)
        self._owned = table if is_owner else None

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(CachedSums, is_owner=True), (self._index_key, self._table())

    def __call__(self, batch: Mapping[str, object], n_rows: int, device: torch.device) -> torch.Tensor:
        # A missing neighbour has the index -1, and so another cell's sum. Its row is empty and stays so.
        index, table = batch[self._index_key], self._table()
        assert table is not None
        if isinstance(index, np.ndarray):  # For a job on the host, numpy is several times as fast.
            slots = index if table.rows is None else table.rows.values.searchsorted(index)
            return torch.from_numpy(table.sums.values.take(slots)).to(device)
        places = column_at(batch, self._index_key, "cache", n_rows, device, torch.int64)
        if table.rows is not None:
            places = torch.searchsorted(table.rows.on(device), places.contiguous())
        return table.sums.on(device)[places]


class RowSum(NamedTuple):
    """The number by which `operation` divides each row, after the operations `before` it."""

    before: tuple[Operation, ...]
    operation: Normalize | DivideByGeometricMean
    # What those take for each cell, in the order of the cache's rows.
    numbers: Mapping[PerCell, Array]

    def digest(self) -> str:
        """Return text that differs for any two sums that may differ, in any process."""
        summary = hashlib.sha256()
        for operation in (*self.before, self.operation):
            summary.update(f"{operation.word};".encode())
            for name, value in vars(operation).items():
                if name.startswith("_") or name == "label":
                    continue
                if name == "target_sum" and operation is self.operation:
                    continue  # It applies after the sum.
                if name == "per_cell" and value is not None:
                    value = PerFeature(self.numbers[value])
                if isinstance(value, PerFeature):
                    table = np.ascontiguousarray(value.values)
                    value = table.dtype.str, table.shape, hashlib.sha256(table.data).hexdigest()
                summary.update(f"{name}={value};".encode())
        return summary.hexdigest()


class NarrowRows(ColumnMapped):
    """Some columns of a matrix. Its sums are each whole row's number of values, and then `sums`.

    `rows` are the ascending rows that will be read, or None for all.
    """

    def __init__(
        self, base: RowReader, columns: Array, rows: Rows | None, sums: Mapping[str, RowSum]
    ) -> None:
        super().__init__(base, ColumnMap.taking(columns, base.shape[1]))
        self._rows, self._sums, self.n_sums = rows, sums, 1 + len(sums)
        self.read_profile = base.read_profile  # A build sizes its parts by this, and reads whole rows.

    def provenance(self) -> Provenance | None:
        known = super().provenance()
        return None if known is None else [*known, ("", f"with sums {list(self._sums)}")]

    def read_with_sums(self, rows: Rows, allocate: Allocate) -> tuple[RowSpans | Array, Array]:
        found, width, resources = self.base.read(rows, allocate), self.base.shape[1], Resources(allocate)
        if isinstance(found, RowSpans) and check_columns(*found[:3], width):
            found = canonical(found, width, self.name, resources).spans()
        sizes = found.ends - found.starts if isinstance(found, RowSpans) else np.full(len(rows), width)
        slots = rows if self._rows is None else self._rows.searchsorted(rows)
        sums = [self._sum(each, found, slots, resources) for each in self._sums.values()]
        return self.mapped(found, allocate), np.stack([sizes, *sums], axis=1, dtype=np.float64)

    def _sum(self, wanted: RowSum, found: RowSpans | Array, slots: Rows, resources: Resources) -> Array:
        operations, last, width = wanted.before, wanted.operation, self.base.shape[1]
        if isinstance(last, DivideByGeometricMean):
            operations += (Elementwise(LOG1P, last.label),)
        if not operations:
            return _totals(found)
        numbers = {source: torch.from_numpy(each[slots]) for source, each in wanted.numbers.items()}
        is_dense = not isinstance(found, RowSpans)
        rows = canonical(found, width, self.name, resources) if isinstance(found, RowSpans) else found
        grows = any(isinstance(each, Densify | Standardize) for each in operations)
        totals, as_read = np.empty(len(slots)), RowPass(width, is_dense, self.dtype)
        for part in slices(slice(0, len(slots)), max(_DENSE_VALUES // width if grows else len(slots), 1)):
            matrix = transforms.from_result(rows, as_read, resources, part)
            made = transforms.apply(matrix, operations, resources, part_of(numbers, part))
            totals[part] = _totals(host_spans(made) if isinstance(made, CSR) else as_array(made))
            if isinstance(last, DivideByGeometricMean):
                n_measured = made.shape[1] - numbers[last.per_cell][part].numpy()
                totals[part] = np.exp(totals[part] / np.maximum(n_measured, 1))
        return totals


def numbers_by_row(
    operations: Sequence[Operation], labels: Mapping[str, Array], slots: Rows
) -> dict[PerCell, Array] | None:
    """Return what these operations take from the cells' labels, for the rows of a cache.

    Return None if the labels do not tell, or if copies of one row have different numbers.
    """
    numbers = {}
    for source in per_cell_sources(operations):
        try:
            given = source(labels, len(slots), torch.device("cpu")).numpy()
        except KeyError:  # A stage makes that key.
            return None
        numbers[source] = np.empty(slots.max(initial=-1) + 1)
        numbers[source][slots] = given
        if not np.array_equal(numbers[source][slots], given, equal_nan=True):
            return None
    return numbers


def _totals(rows: RowSpans | Array) -> Array:
    if isinstance(rows, RowSpans):
        starts, ends, data = rows.starts, rows.ends, rows.data
    else:
        starts = np.arange(len(rows)) * rows.shape[1]
        ends, data = starts + rows.shape[1], rows.reshape(-1)
    totals = np.empty(len(starts))
    sum_spans(starts, ends, data.astype(np.float32) if data.dtype == np.float16 else data, totals)
    return totals
