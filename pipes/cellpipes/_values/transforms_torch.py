"""The transforms as torch operations, which run on any device. None makes the host wait for it."""

import torch

from cellpipes._values.csr import CSR, PaddedCSR, entries, row_numbers, with_values
from cellpipes._values.operations import Binarize, Densify, Log1p, Normalize, Operation, widest_float


def apply(operation: Operation, matrix: CSR | torch.Tensor) -> CSR | torch.Tensor:
    values = entries(matrix)[1] if isinstance(matrix, CSR) else matrix
    if isinstance(operation, Densify):
        if isinstance(matrix, CSR):
            return matrix.to_dense(operation.dtype)
        return matrix if operation.only_sparse else matrix.to(operation.dtype)
    if isinstance(operation, Normalize):
        values = _normalized(matrix, values, operation.target_sum)
    elif isinstance(operation, Log1p):
        values = values.to(_float_type(values)).log1p()
    elif isinstance(operation, Binarize):
        values = (values != 0).to(values.dtype)
    elif isinstance(matrix, CSR):
        return _select_sparse(matrix, operation.numbers(matrix.shape[1]).on(matrix.device), len(operation))
    else:
        operation.check(matrix.shape[1])
        sources = operation.sources.on(matrix.device)
        values = matrix.index_select(1, sources.clamp(min=0)).masked_fill_(sources < 0, 0)
    return with_values(matrix, values) if isinstance(matrix, CSR) else values


def _float_type(values: torch.Tensor) -> torch.dtype:
    return values.dtype if values.is_floating_point() else torch.float32


def _factors(sums: torch.Tensor, total: float) -> torch.Tensor:
    return torch.where(sums != 0, total / sums, 1.0)


def _normalized(matrix: CSR | torch.Tensor, values: torch.Tensor, total: float) -> torch.Tensor:
    """Return the stored values with each row scaled to `total`. Sums are wide, lest half floats overflow."""
    wide, result = widest_float(values.device), _float_type(values)
    if isinstance(matrix, CSR):
        rows, values = row_numbers(matrix), values.to(wide)
        sums = values.new_zeros(len(matrix) + 1).index_add_(0, rows, values)
        return (values * _factors(sums, total)[rows]).to(result)
    factors = _factors(values.sum(dim=1, keepdim=True, dtype=wide), total)
    return (values * factors.to(torch.promote_types(result, torch.float32))).to(result)


def _select_sparse(matrix: CSR, numbers: torch.Tensor, width: int) -> CSR:
    """Sort the dropped entries to the end, since only the device knows how many they are."""
    (indices, values), n_rows = entries(matrix), len(matrix)
    columns = numbers[indices.long()]
    places = torch.where(columns >= 0, row_numbers(matrix) * width + columns, n_rows * width)
    places, order = torch.sort(places)
    indptr = torch.searchsorted(places, torch.arange(n_rows + 1, device=places.device) * width)
    return PaddedCSR(indptr, (places % width).to(numbers.dtype), values[order], (n_rows, width))
