"""Transforms of a batch's sparse and dense matrices, wherever they lie. None changes its input."""

from typing import TypeAlias

import numpy as np
import torch

from cellpipes._matrix.matrix import RowSpans
from cellpipes._runtime.resources import Resources
from cellpipes._values import csr, transforms_torch
from cellpipes._values.csr import CSR
from cellpipes._values.host_pass import changes_values_only, new_values, run_pass
from cellpipes._values.operations import Densify, Operation
from cellpipes._values.row_pass import plan_pass
from cellpipes._values.tensors import cast_dense, output_tensor

AnyMatrix: TypeAlias = CSR | torch.Tensor

_NAME = "A matrix in the batch"


def suits_kernels(matrix: AnyMatrix) -> bool:
    values = csr.entries(matrix)[1] if isinstance(matrix, CSR) else matrix
    is_half = values.dtype in (torch.float16, torch.bfloat16)
    return csr.runs_on_host(values) and not is_half and not values.is_complex()


def apply(matrix: AnyMatrix, operations: tuple[Operation, ...], resources: Resources) -> AnyMatrix:
    """Run the operations: on the CPU in as few passes as they allow, and elsewhere one by one."""
    while operations:
        if suits_kernels(matrix):
            rows = csr.host_spans(matrix) if isinstance(matrix, CSR) else matrix.contiguous().numpy()
            is_dense = isinstance(rows, np.ndarray)
            dtype = rows.dtype if isinstance(rows, np.ndarray) else rows.data.dtype
            row_pass = plan_pass(operations, matrix.shape[1], dtype, is_dense)
            if len(row_pass.rest) < len(operations):
                if isinstance(matrix, CSR) and isinstance(rows, RowSpans) and changes_values_only(row_pass):
                    values = new_values(row_pass, np.append(0, rows.ends), rows.data, resources)
                    matrix = csr.with_values(matrix, output_tensor(values, resources))
                elif (result := run_pass(row_pass, rows, _NAME, resources)) is not rows:
                    matrix = csr.from_result(result, row_pass, resources)
                operations = row_pass.rest
                continue
        first, operations = operations[0], operations[1:]
        if isinstance(first, Densify) and isinstance(matrix, CSR):
            matrix = csr.densify(matrix, first.dtype, resources)
        elif isinstance(first, Densify) and isinstance(matrix, torch.Tensor) and not first.only_sparse:
            matrix = cast_dense(matrix, _NAME, first.dtype, resources)
        else:
            matrix = transforms_torch.apply(first, matrix)
    return matrix
