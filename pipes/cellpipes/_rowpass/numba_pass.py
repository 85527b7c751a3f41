"""Run a `RowPass` on the CPU. Results do not depend on the number of threads.

Most functions also return whether the kernels doubt a result. `transforms.review` settles that.
"""

import sys
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import torch

from cellpipes._kernels.gather import stored_columns, stored_values
from cellpipes._kernels.streaming import CACHED_OUTPUT_BYTES, LINE_BYTES
from cellpipes._matrix.matrix import RowSpans, index_dtype
from cellpipes._packed.rows import PackedRows, views
from cellpipes._rowpass.instructions import LOG1P
from cellpipes._rowpass.numba_kernels import (
    DOUBTFUL,
    PADDING,
    transform_dense_rows,
    transform_sparse_rows,
    transform_values,
)
from cellpipes._rowpass.operations import NO_CELL_NUMBERS, CellNumbers, Densify, part_of
from cellpipes._rowpass.plan import RowPass, plan_pass
from cellpipes._runtime.resources import DEFAULT_RESOURCES, Resources
from cellpipes._types import Array
from cellpipes._values.canonical import CSRArrays, canonical
from cellpipes._values.ranges import cast_into, require_room
from cellpipes._values.tensors import NUMPY_FLOATS, as_tensor, output_allocator, output_tensor

SparseRows: TypeAlias = RowSpans | PackedRows

# The least output for which it pays to wake another thread.
_BYTES_PER_PART = 16 << 20
# numpy has a vectorised log1p only for this, and elsewhere takes several times as long as our kernel.
_NUMPY_LOG1P_IS_FASTER = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() == "AVX512"
_NO_PROGRAM = np.empty((0, 4), np.int64), np.empty(0), np.empty(0, np.int32), np.empty(0, np.uint8)
_NOT_PACKED = np.empty(0, np.uint16), np.empty(0, np.uint32)


def run_pass(
    row_pass: RowPass,
    rows: SparseRows | Array,
    name: str,
    resources: Resources,
    numbers: CellNumbers = NO_CELL_NUMBERS,
) -> tuple[CSRArrays | Array, bool]:
    """Return the transformed rows. A dense result in a type that numba lacks comes as its bits."""
    if isinstance(rows, np.ndarray):
        return _from_dense(row_pass, rows, resources, numbers)
    if row_pass.densify is None:
        return _to_sparse(row_pass, rows, name, resources, numbers)
    dtype, doubts = NUMPY_FLOATS.get(row_pass.densify), []
    if dtype is None:
        # torch casts the few stored values, and the kernel places their bits.
        found, doubt = _to_sparse(row_pass, rows, name, resources._replace(pins=False), numbers)
        dtype, doubts = np.dtype(f"i{row_pass.densify.itemsize}"), [doubt]
        bits = np.empty(len(found.data), dtype)
        cast_into(bits, as_tensor(found.data), row_pass.densify, name)
        rows = found._replace(data=bits).spans()
        row_pass = RowPass(row_pass.widths[-1], False, dtype, (), row_pass.densify)
    out = output_allocator(resources)((len(rows.starts), row_pass.widths[-1]), dtype)
    past_cache = out.nbytes > CACHED_OUTPUT_BYTES

    def fill_part(part: slice) -> None:
        own = part_of(numbers, part)
        doubts.append(fill_dense(row_pass, rows.part(part), out[part], past_cache, name, resources, own))

    if out.nbytes < 2 * _BYTES_PER_PART:
        doubts.append(fill_dense(row_pass, rows, out, past_cache, name, resources, numbers))
    else:
        resources.split(fill_part, len(out), out.nbytes // _BYTES_PER_PART)
    return out, any(doubts)


def unpack(rows: PackedRows, width: int, resources: Resources = DEFAULT_RESOURCES) -> CSRArrays:
    return _to_sparse(RowPass(width, False, rows.dtype), rows, "A cache", resources, NO_CELL_NUMBERS)[0]


def densify_spans(
    spans: RowSpans, width: int, name: str, dtype: torch.dtype, resources: Resources
) -> torch.Tensor:
    row_pass = plan_pass((Densify(dtype),), width, spans.data.dtype, False)
    result, is_doubtful = run_pass(row_pass, spans, name, resources)
    if is_doubtful:
        require_room(as_tensor(canonical(spans, width, name, DEFAULT_RESOURCES).data), dtype, name)
    assert isinstance(result, np.ndarray)
    return output_tensor(result, resources).view(dtype)


def fill_dense(
    row_pass: RowPass,
    rows: SparseRows,
    out: Array,
    past_cache: bool,
    name: str,
    resources: Resources,
    numbers: CellNumbers = NO_CELL_NUMBERS,
) -> bool:
    """Write the transformed rows over `out`, whatever it holds."""
    flags = _run_kernel(row_pass, numbers, rows, out, past_cache)
    if flags & ~DOUBTFUL:
        mended = _mended(rows, row_pass.width, name, resources)
        return fill_dense(row_pass, mended, out, past_cache, name, resources, numbers)
    return bool(flags)


def changes_values_only(row_pass: RowPass) -> bool:
    keeps_columns = row_pass.program is not None and len(row_pass.widths) == 1 and row_pass.densify is None
    # Weights are read by column, and only `transform_sparse_rows` checks a sparse row's columns.
    return keeps_columns and (
        row_pass.reads_dense or all(each.weights is None for each in row_pass.instructions)
    )


def new_values(
    row_pass: RowPass, indptr: Array, data: Array, resources: Resources, numbers: CellNumbers
) -> tuple[Array, bool]:
    """Run a pass that `changes_values_only` on canonical rows, whose columns then need no copy."""
    assert row_pass.program is not None
    out = output_allocator(resources)(data.shape, row_pass.dtype)
    if _NUMPY_LOG1P_IS_FASTER and [each.code for each in row_pass.instructions] == [LOG1P]:
        faults: list[str] = []
        with np.errstate(divide="call", invalid="call", call=lambda fault, _: faults.append(fault)):
            return np.log1p(data, out=out, dtype=out.dtype), bool(faults)
    spare = np.empty(int(np.diff(indptr).max(initial=0)) + LINE_BYTES, row_pass.dtype)
    tables, past_cache = row_pass.tables(numbers), out.nbytes > CACHED_OUTPUT_BYTES
    doubt = transform_values(indptr, data, row_pass.program, tables, row_pass.limit, spare, past_cache, out)
    out[indptr[-1] :] = 0  # Room that the rows do not use.
    return out, doubt


def _to_sparse(
    row_pass: RowPass, rows: SparseRows, name: str, resources: Resources, numbers: CellNumbers
) -> tuple[CSRArrays, bool]:
    if isinstance(rows, RowSpans) and not row_pass.instructions:
        return canonical(rows, row_pass.width, name, resources, may_widen=True), False
    sizes, selects = _sizes(rows), len(row_pass.widths) > 1
    allocate, shape = resources.allocate if selects else output_allocator(resources), (int(sizes.sum()),)
    columns, values = allocate(shape, index_dtype(row_pass.width)), allocate(shape, row_pass.dtype)
    result = CSRArrays(np.zeros(len(sizes) + 1, np.int64), columns, values)
    past_cache = not selects and columns.nbytes + values.nbytes > CACHED_OUTPUT_BYTES
    flags = _run_kernel(row_pass, numbers, rows, result, past_cache)
    if flags & ~DOUBTFUL:
        mended = _mended(rows, row_pass.width, name, resources)
        if row_pass.dtype.kind != "f":
            row_pass = replace(row_pass, dtype=mended.data.dtype)
        return _to_sparse(row_pass, mended, name, resources, numbers)
    # This sorts what a select has reordered, and copies the few values kept out of the large buffers.
    return canonical(result.spans(), row_pass.widths[-1], name, resources) if selects else result, bool(flags)


def _from_dense(
    row_pass: RowPass, rows: Array, resources: Resources, numbers: CellNumbers
) -> tuple[Array, bool]:
    if row_pass.program is None and rows.dtype == row_pass.dtype:
        return rows, False
    if changes_values_only(row_pass):
        bounds = np.arange(len(rows) + 1) * row_pass.width
        values, doubt = new_values(row_pass, bounds, rows.reshape(-1), resources, numbers)
        return values.reshape(rows.shape), doubt
    out = output_allocator(resources)((len(rows), row_pass.widths[-1]), row_pass.dtype)
    if row_pass.program is None:
        out[...] = rows
        return out, False
    spare = np.empty((2, max(row_pass.widths[:-1])), row_pass.dtype)
    tables = row_pass.tables(numbers)
    return out, transform_dense_rows(rows, row_pass.program, tables, row_pass.limit, spare, out)


def _sizes(rows: SparseRows) -> Array:
    return rows.sizes if isinstance(rows, PackedRows) else rows.ends - rows.starts


def _run_kernel(
    row_pass: RowPass, numbers: CellNumbers, rows: SparseRows, out: CSRArrays | Array, past_cache: bool
) -> int:
    sizes, dtype, column_dtype = _sizes(rows), row_pass.dtype, index_dtype(row_pass.width)
    longest = int(sizes.max(initial=0))
    # The padding is computed with, and leftover bits could be floats that the processor is slow at.
    columns, values = np.empty(longest, column_dtype), np.zeros(2 * longest + PADDING, dtype)
    if isinstance(rows, PackedRows):
        words, gaps, escaped = views(rows.buffer, rows.dtype)
        indices = data = stored_values(escaped, dtype)
    else:
        indices, data = stored_columns(rows.indices, column_dtype), stored_values(rows.data, dtype)
        words, gaps = _NOT_PACKED
    if isinstance(out, CSRArrays):
        sparse, dense, any_order = out, np.empty((0, 0), dtype), False
    else:
        sparse = CSRArrays(np.empty(0, np.int64), columns[:0], values[:0])
        dense, any_order = out, row_pass.takes_any_order
    source = rows.starts, sizes, indices, data, words, gaps, row_pass.width
    work = row_pass.program or _NO_PROGRAM, row_pass.tables(numbers), row_pass.limit, any_order
    spare = columns, values, np.empty(longest, np.uint32)
    zeros = np.zeros(dense.shape[1] + LINE_BYTES if past_cache else 0, dense.dtype)
    return transform_sparse_rows(*source, *work, *spare, past_cache, *sparse, dense, zeros)


def _mended(rows: SparseRows, width: int, name: str, resources: Resources) -> RowSpans:
    """Sort and sum the rows that the kernel has refused. This also reports a column that is out of range."""
    assert isinstance(rows, RowSpans)  # Packed rows are canonical.
    shared = rows._replace(owned=False)  # Other results may be made from the same rows.
    return canonical(shared, width, name, Resources(resources.allocate), may_widen=True).spans()
