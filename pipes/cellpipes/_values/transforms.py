"""Transforms of a batch's sparse and dense matrices, wherever they lie. None changes its input."""

import itertools
from typing import TypeAlias

import numpy as np
import torch

from cellpipes._matrix.matrix import RowSpans
from cellpipes._matrix.rows import nonzero_spans
from cellpipes._runtime.resources import Resources
from cellpipes._values import csr, transforms_torch
from cellpipes._values.csr import CSR
from cellpipes._values.host_pass import changes_values_only, new_values, run_pass
from cellpipes._values.operations import NO_CELL_NUMBERS, CellNumbers, Densify, Operation
from cellpipes._values.plan_pass import plan_pass
from cellpipes._values.tensors import cast_dense, output_tensor

AnyMatrix: TypeAlias = CSR | torch.Tensor

_NAME = "A matrix in the batch"


def suits_kernels(matrix: AnyMatrix) -> bool:
    values = csr.entries(matrix)[1] if isinstance(matrix, CSR) else matrix
    is_half = values.dtype in (torch.float16, torch.bfloat16)
    return csr.runs_on_host(values) and not is_half and not values.is_complex()


def spans_of(matrix: AnyMatrix) -> RowSpans:
    """Return a matrix that suits the kernels as sparse rows."""
    return csr.host_spans(matrix) if isinstance(matrix, CSR) else nonzero_spans(matrix.contiguous().numpy())


def apply(
    matrix: AnyMatrix,
    operations: tuple[Operation, ...],
    resources: Resources,
    numbers: CellNumbers = NO_CELL_NUMBERS,
) -> AnyMatrix:
    """Run the operations: on the CPU in as few passes as they allow, and elsewhere one by one."""
    while operations:
        if suits_kernels(matrix):
            rows = csr.host_spans(matrix) if isinstance(matrix, CSR) else matrix.contiguous().numpy()
            is_dense = isinstance(rows, np.ndarray)
            dtype = rows.dtype if isinstance(rows, np.ndarray) else rows.data.dtype
            row_pass = plan_pass(operations, matrix.shape[1], dtype, is_dense)
            if len(row_pass.rest) < len(operations):
                if isinstance(matrix, CSR) and isinstance(rows, RowSpans) and changes_values_only(row_pass):
                    values = new_values(
                        row_pass, np.append(0, rows.ends), rows.data, resources, row_pass.tables(numbers)
                    )
                    matrix = csr.with_values(matrix, output_tensor(values, resources))
                elif (result := run_pass(row_pass, rows, _NAME, resources, numbers)) is not rows:
                    matrix = csr.from_result(result, row_pass, resources)
                operations = row_pass.rest
                continue
        if not isinstance(first := operations[0], Densify):
            run = tuple(itertools.takewhile(lambda operation: not isinstance(operation, Densify), operations))
            matrix, operations = transforms_torch.apply(run, matrix, numbers), operations[len(run) :]
            continue
        if isinstance(matrix, CSR):
            matrix = csr.densify(matrix, first.dtype, resources)
        elif not first.only_sparse:
            matrix = cast_dense(matrix, _NAME, first.dtype, resources)
        operations = operations[1:]
    return matrix
