"""Transform a batch's matrices, wherever they lie, with numba or torch. Inputs stay intact."""

from typing import TypeAlias

import numpy as np
import torch

from cellpipes._matrix.matrix import RowSpans, nonzero_spans
from cellpipes._packed.rows import PackedRows
from cellpipes._rowpass import torch_pass
from cellpipes._rowpass.numba_pass import SparseRows, changes_values_only, new_values, run_pass, unpack
from cellpipes._rowpass.operations import (
    NO_CELL_NUMBERS,
    CellNumbers,
    Densify,
    Operation,
    before_densify,
    is_safe,
)
from cellpipes._rowpass.plan import RowPass, plan_pass
from cellpipes._rowpass.torch_pass import BATCH_MATRIX
from cellpipes._runtime.resources import DEFAULT_RESOURCES, Resources
from cellpipes._types import Array
from cellpipes._values import csr
from cellpipes._values.canonical import CSRArrays, canonical
from cellpipes._values.csr import CSR
from cellpipes._values.ranges import ValueRange
from cellpipes._values.tensors import as_tensor, cast_dense, output_tensor

AnyMatrix: TypeAlias = CSR | torch.Tensor


def apply(
    matrix: AnyMatrix,
    operations: tuple[Operation, ...],
    resources: Resources,
    numbers: CellNumbers = NO_CELL_NUMBERS,
    known: ValueRange | None = None,
) -> AnyMatrix:
    """Run the operations: on the CPU in as few passes as they allow, and elsewhere one by one.

    A device checks the results, which makes the host wait, unless their type or `known` proves them safe.
    """
    while operations:
        if suits_kernels(matrix) and (done := _apply_one_pass(matrix, operations, resources, numbers)):
            matrix, operations = done
        elif matrix.device.type != "cpu":
            return _apply_with_torch(operations, matrix, numbers, known)
        elif isinstance(first := operations[0], Densify):
            if isinstance(matrix, CSR):
                matrix = csr.densify(matrix, first.dtype, resources)
            elif not first.only_sparse:
                matrix = cast_dense(matrix, BATCH_MATRIX, first.dtype, resources)
            operations = operations[1:]
        else:
            run = before_densify(operations)
            matrix, operations = _apply_with_torch(run, matrix, numbers, None), operations[len(run) :]
    return matrix


def _apply_one_pass(
    matrix: AnyMatrix, operations: tuple[Operation, ...], resources: Resources, numbers: CellNumbers
) -> tuple[AnyMatrix, tuple[Operation, ...]] | None:
    """Return the result and the operations that are left, or None if the kernels cannot run the first."""
    rows = csr.host_spans(matrix) if isinstance(matrix, CSR) else matrix.contiguous().numpy()
    dtype = rows.data.dtype if isinstance(rows, RowSpans) else rows.dtype
    row_pass = plan_pass(operations, matrix.shape[1], dtype, not isinstance(rows, RowSpans))
    if not row_pass.operations:
        return None
    if isinstance(matrix, CSR) and isinstance(rows, RowSpans) and changes_values_only(row_pass):
        values, is_doubtful = new_values(row_pass, np.append(0, rows.ends), rows.data, resources, numbers)
        if is_doubtful:
            review(row_pass, rows, BATCH_MATRIX, numbers)
        return csr.with_values(matrix, output_tensor(values, resources)), row_pass.rest
    result = run_checked(row_pass, rows, BATCH_MATRIX, resources, numbers)
    return matrix if result is rows else from_result(result, row_pass, resources), row_pass.rest


def _apply_with_torch(
    operations: tuple[Operation, ...], matrix: AnyMatrix, numbers: CellNumbers, known: ValueRange | None
) -> AnyMatrix:
    if is_safe(operations, matrix.dtype, not isinstance(matrix, CSR), known):
        return torch_pass.apply(operations, matrix, numbers)
    return torch_pass.apply_checked(operations, matrix, numbers)


def suits_kernels(matrix: AnyMatrix) -> bool:
    values = csr.entries(matrix)[1] if isinstance(matrix, CSR) else matrix
    is_half = values.dtype in (torch.float16, torch.bfloat16)
    return csr.runs_on_host(values) and not is_half and not values.is_complex()


def spans_of(matrix: AnyMatrix) -> RowSpans:
    """Return a matrix that suits the kernels as sparse rows."""
    return csr.host_spans(matrix) if isinstance(matrix, CSR) else nonzero_spans(matrix.contiguous().numpy())


def run_checked(
    row_pass: RowPass, rows: SparseRows | Array, name: str, resources: Resources, numbers: CellNumbers
) -> CSRArrays | Array:
    """Run a pass on the host, and raise where finite values give NaN, infinity or a meaningless result."""
    result, is_doubtful = run_pass(row_pass, rows, name, resources, numbers)
    if is_doubtful:
        review(row_pass, rows, name, numbers)
    return result


def from_result(
    result: CSRArrays | Array, row_pass: RowPass, resources: Resources, rows: slice | None = None
) -> CSR | torch.Tensor:
    """Wrap what `run_pass` has made, or some rows of it."""
    if isinstance(result, np.ndarray):
        values = output_tensor(result if rows is None else result[rows], resources)
        return values if row_pass.densify in (None, values.dtype) else values.view(row_pass.densify)
    indptr, indices, data = result
    if rows is not None:
        indptr = indptr[rows.start : rows.stop + 1]
        start, stop = indptr[0], indptr[-1]
        indptr, indices, data = indptr - start, indices[start:stop], data[start:stop]
    offsets, columns, values = (output_tensor(part, resources) for part in (indptr, indices, data))
    return csr.assemble(offsets, columns, values, (len(indptr) - 1, row_pass.widths[-1]))


def review(row_pass: RowPass, rows: SparseRows | Array, name: str, numbers: CellNumbers) -> None:
    """Raise the cause of a kernel's doubt, unless that is only NaN or infinity in the rows themselves."""
    matrix: AnyMatrix
    if isinstance(rows, np.ndarray):
        matrix = values = as_tensor(np.require(rows, requirements="W"))
    else:
        if isinstance(rows, PackedRows):
            arrays = unpack(rows, row_pass.width)
        else:
            shared = rows._replace(owned=False)
            arrays = canonical(shared, row_pass.width, name, DEFAULT_RESOURCES, may_widen=True)
        indptr, indices, values = map(as_tensor, arrays)
        matrix = csr.assemble(indptr, indices, values, (len(indptr) - 1, row_pass.width))
    if not is_safe(row_pass.operations, values.dtype, row_pass.reads_dense, ValueRange.of(values.numpy())):
        torch_pass.apply_checked(row_pass.operations, matrix, numbers, name)
