"""Run a `RowPass` on the CPU. Results do not depend on the number of threads."""

import sys
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch

from cellpipes._kernels.fused import transform_sparse_rows
from cellpipes._kernels.fused_dense import transform_dense_rows, transform_values
from cellpipes._kernels.instructions import LOG1P, Tables
from cellpipes._kernels.streaming import CACHED_OUTPUT_BYTES, LINE_BYTES
from cellpipes._matrix.matrix import RowSpans
from cellpipes._matrix.rows import index_dtype
from cellpipes._runtime.pickling import INTEGER_OF_SIZE
from cellpipes._runtime.resources import Resources
from cellpipes._types import Array
from cellpipes._values.canonical import CSRArrays, canonical
from cellpipes._values.operations import NO_CELL_NUMBERS, CellNumbers
from cellpipes._values.packed import PackedRows, views
from cellpipes._values.row_pass import RowPass
from cellpipes._values.tensors import NUMPY_FLOATS, as_tensor, output_allocator, require_room

SparseRows: TypeAlias = RowSpans | PackedRows

# The least output for which it pays to wake another thread.
_BYTES_PER_PART = 16 << 20
# numpy has a vectorised log1p only for this, and elsewhere takes several times as long as our kernel.
_NUMPY_LOG1P_IS_FASTER = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() == "AVX512"


def run_pass(
    row_pass: RowPass,
    rows: SparseRows | Array,
    name: str,
    resources: Resources,
    numbers: CellNumbers = NO_CELL_NUMBERS,
) -> CSRArrays | Array:
    """Return the transformed rows. A dense result in a type that numba lacks comes as its bits."""
    if isinstance(rows, np.ndarray):
        return _from_dense(row_pass, rows, resources, row_pass.tables(numbers))
    if row_pass.densify is None:
        return _to_sparse(row_pass, rows, name, resources, row_pass.tables(numbers))
    dtype = NUMPY_FLOATS.get(row_pass.densify)
    if dtype is None:
        # torch casts the few stored values, and the kernel places their bits.
        found = _to_sparse(row_pass, rows, name, resources._replace(pins=False), row_pass.tables(numbers))
        require_room(found.data, row_pass.densify, name)
        dtype = np.dtype(f"i{row_pass.densify.itemsize}")
        rows = found._replace(data=_cast_to_bits(found.data, row_pass.densify, dtype)).spans()
        row_pass = replace(row_pass, width=row_pass.widths[-1], dtype=dtype, instructions=())
    out = output_allocator(resources)((len(rows.starts), row_pass.widths[-1]), dtype)
    past_cache = out.nbytes > CACHED_OUTPUT_BYTES
    if out.nbytes < 2 * _BYTES_PER_PART:
        fill_dense(row_pass, rows, out, past_cache, name, resources, row_pass.tables(numbers))
        return out

    def fill_part(part: slice) -> None:
        some = (
            rows._replace(starts=rows.starts[part], sizes=rows.sizes[part])
            if isinstance(rows, PackedRows)
            else rows._replace(starts=rows.starts[part], ends=rows.ends[part])
        )
        fill_dense(row_pass, some, out[part], past_cache, name, resources, row_pass.tables(numbers, part))

    resources.split(fill_part, len(out), out.nbytes // _BYTES_PER_PART)
    return out


def fill_dense(
    row_pass: RowPass,
    rows: SparseRows,
    out: Array,
    past_cache: bool,
    name: str,
    resources: Resources,
    tables: Tables | None = None,
) -> None:
    """Write the transformed rows over `out`, whatever it holds."""
    sizes = _sizes(rows)
    longest = int(sizes.max(initial=0))
    columns, values = np.empty(longest, index_dtype(row_pass.width)), np.empty(longest, row_pass.dtype)
    zeros = np.zeros(out.shape[1] + LINE_BYTES if past_cache else 0, out.dtype)
    if _run_kernel(
        row_pass, tables, rows, sizes, row_pass.takes_any_order, columns, values, None, out, zeros
    ):
        mended = _mended(rows, row_pass.width, name, resources)
        fill_dense(row_pass, mended, out, past_cache, name, resources, tables)


def _to_sparse(
    row_pass: RowPass, rows: SparseRows, name: str, resources: Resources, tables: Tables | None
) -> CSRArrays:
    if isinstance(rows, RowSpans) and not row_pass.instructions:
        return canonical(rows, row_pass.width, name, resources, may_widen=True)
    sizes, selects = _sizes(rows), len(row_pass.widths) > 1
    allocate, shape = resources.allocate if selects else output_allocator(resources), (int(sizes.sum()),)
    columns, values = allocate(shape, index_dtype(row_pass.width)), allocate(shape, row_pass.dtype)
    indptr = np.zeros(len(sizes) + 1, np.int64)
    if _run_kernel(row_pass, tables, rows, sizes, False, columns, values, indptr, None, values[:0]):
        mended = _mended(rows, row_pass.width, name, resources)
        if row_pass.dtype.kind != "f":
            row_pass = replace(row_pass, dtype=mended.data.dtype)
        return _to_sparse(row_pass, mended, name, resources, tables)
    result = CSRArrays(indptr, columns, values)
    # This sorts what a select has reordered, and copies the few values kept out of the large buffers.
    return canonical(result.spans(), row_pass.widths[-1], name, resources) if selects else result


def changes_values_only(row_pass: RowPass) -> bool:
    keeps_columns = row_pass.program is not None and len(row_pass.widths) == 1 and row_pass.densify is None
    # Weights are read by column, and only `transform_sparse_rows` checks a sparse row's columns.
    return keeps_columns and (
        row_pass.reads_dense or all(each.weights is None for each in row_pass.instructions)
    )


def new_values(
    row_pass: RowPass, indptr: Array, data: Array, resources: Resources, tables: Tables | None = None
) -> Array:
    """Run a pass that `changes_values_only` on canonical rows, whose columns then need no copy."""
    assert row_pass.program is not None
    out = output_allocator(resources)(data.shape, row_pass.dtype)
    if _NUMPY_LOG1P_IS_FASTER and [each.code for each in row_pass.instructions] == [LOG1P]:
        return np.log1p(data, out=out, dtype=out.dtype)
    spare = np.empty(int(np.diff(indptr).max(initial=0)) + LINE_BYTES, row_pass.dtype)
    transform_values(indptr, data, row_pass.program, tables, spare, out.nbytes > CACHED_OUTPUT_BYTES, out)
    out[indptr[-1] :] = 0  # Room that the rows do not use.
    return out


def _sizes(rows: SparseRows) -> Array:
    return rows.sizes if isinstance(rows, PackedRows) else rows.ends - rows.starts


def _run_kernel(
    row_pass: RowPass,
    tables: Tables | None,
    rows: SparseRows,
    sizes: Array,
    any_order: bool,
    columns: Array,
    values: Array,
    indptr: Array | None,
    dense: Array | None,
    zeros: Array,
) -> int:
    if isinstance(rows, PackedRows):
        indices, gaps, data = views(rows.buffer, rows.dtype)
    else:
        indices, gaps, data = rows.indices, None, rows.data
    longest = len(columns) if indptr is None else int(sizes.max(initial=0))
    found = np.empty(longest if len(row_pass.widths) > 1 else 0, np.int64)
    source = rows.starts, sizes, indices, data, gaps, row_pass.width
    return transform_sparse_rows(
        *source, row_pass.program, tables, any_order, columns, values, found, indptr, dense, zeros
    )


def _mended(rows: SparseRows, width: int, name: str, resources: Resources) -> RowSpans:
    """Sort and sum the rows that the kernel has refused. This also reports a column that is out of range."""
    assert isinstance(rows, RowSpans)  # Packed rows are canonical.
    # Not in place: other results may be made from the same rows.
    return canonical(
        rows._replace(owned=False), width, name, Resources(resources.allocate), may_widen=True
    ).spans()


def _cast_to_bits(values: Array, dtype: torch.dtype, bits: np.dtype[Any]) -> Array:
    if not len(values):
        return np.empty(0, bits)
    return as_tensor(values).to(dtype).view(INTEGER_OF_SIZE[dtype.itemsize]).numpy()


def _from_dense(row_pass: RowPass, rows: Array, resources: Resources, tables: Tables | None) -> Array:
    if row_pass.program is None and rows.dtype == row_pass.dtype:
        return rows
    if changes_values_only(row_pass):
        bounds = np.arange(len(rows) + 1) * row_pass.width
        return new_values(row_pass, bounds, rows.reshape(-1), resources, tables).reshape(rows.shape)
    out = output_allocator(resources)((len(rows), row_pass.widths[-1]), row_pass.dtype)
    if row_pass.program is None:
        out[...] = rows
    else:
        transform_dense_rows(
            rows, row_pass.program, tables, np.empty((2, max(row_pass.widths[:-1])), row_pass.dtype), out
        )
    return out
