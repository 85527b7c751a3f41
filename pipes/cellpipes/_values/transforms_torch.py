"""The transforms as torch operations, which run on any device. None makes the host wait for it."""

import itertools
from collections.abc import Sequence

import torch

from cellpipes._values.csr import CSR, PaddedCSR, entries, row_numbers, with_values
from cellpipes._values.operations import (
    Binarize,
    CellNumbers,
    Densify,
    DivideByGeometricMean,
    Log1p,
    Multiply,
    Normalize,
    Operation,
    Standardize,
    check_width,
    widest_float,
)


def apply(
    operations: Sequence[Operation], matrix: CSR | torch.Tensor, numbers: CellNumbers
) -> CSR | torch.Tensor:
    for _, group in itertools.groupby(operations, lambda operation: isinstance(operation, Densify)):
        run, dtype = list(group), matrix.dtype
        # A product can overflow a half float before the logarithm that follows brings it back.
        widens = dtype in (torch.float16, torch.bfloat16) and any(
            isinstance(each, Multiply | Standardize) for each in run
        )
        matrix = _cast(matrix, torch.float32) if widens else matrix
        for operation in run:
            matrix = _apply_one(operation, matrix, numbers)
        matrix = _cast(matrix, dtype) if widens else matrix
    return matrix


def _cast(matrix: CSR | torch.Tensor, dtype: torch.dtype) -> CSR | torch.Tensor:
    return with_values(matrix, entries(matrix)[1].to(dtype)) if isinstance(matrix, CSR) else matrix.to(dtype)


def _apply_one(operation: Operation, matrix: CSR | torch.Tensor, numbers: CellNumbers) -> CSR | torch.Tensor:
    values = entries(matrix)[1] if isinstance(matrix, CSR) else matrix
    check_width(operation, matrix.shape[1])
    if isinstance(operation, Densify):
        if isinstance(matrix, CSR):
            return matrix.to_dense(operation.dtype)
        return matrix if operation.only_sparse else matrix.to(operation.dtype)
    if isinstance(operation, Standardize):
        dense = matrix.to_dense(_float_type(values)) if isinstance(matrix, CSR) else matrix
        return _standardized(dense, operation, numbers[operation.per_cell])
    if isinstance(operation, Normalize) and operation.per_cell is not None:
        totals = numbers[operation.per_cell]
        factors = _factors(totals, operation.target_sum).where((totals >= 0) & totals.isfinite(), torch.nan)
        values = _scaled(matrix, values, factors).masked_fill_(values == 0, 0)
    elif isinstance(operation, Normalize):
        values = _scaled(matrix, values, _factors(_row_sums(matrix, values), operation.target_sum))
    elif isinstance(operation, DivideByGeometricMean):
        logs = values.to(torch.promote_types(values.dtype, torch.float32)).log1p()
        means = _row_sums(matrix, logs) / (matrix.shape[1] - numbers[operation.per_cell]).clamp(min=1)
        values = _scaled(matrix, values, (-means).exp()).masked_fill_(values == 0, 0)
    elif isinstance(operation, Multiply):
        weights = operation.weights.on(values.device, _float_type(values))
        values = values * (weights[entries(matrix)[0].long()] if isinstance(matrix, CSR) else weights)
    elif isinstance(operation, Log1p):
        values = values.to(_float_type(values)).log1p()
    elif isinstance(operation, Binarize):
        values = (values != 0).to(values.dtype)
    elif isinstance(matrix, CSR):
        return _select_sparse(matrix, operation.numbers(matrix.shape[1]).on(matrix.device), len(operation))
    else:
        sources = operation.sources.on(matrix.device)
        values = matrix.index_select(1, sources.clamp(min=0)).masked_fill_(sources < 0, 0)
    return with_values(matrix, values) if isinstance(matrix, CSR) else values


def _float_type(values: torch.Tensor) -> torch.dtype:
    return values.dtype if values.is_floating_point() else torch.float32


def _factors(sums: torch.Tensor, total: float) -> torch.Tensor:
    return torch.where(sums != 0, total / sums, 1.0)


def _row_sums(matrix: CSR | torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return the sum of each row's `values` in a wide type, lest half floats overflow."""
    wide = widest_float(values.device)
    if not isinstance(matrix, CSR):
        return values.sum(dim=1, dtype=wide)
    sums = values.new_zeros(len(matrix) + 1, dtype=wide)  # Padding goes to a spare row.
    return sums.index_add_(0, row_numbers(matrix), values.to(wide))[:-1]


def _scaled(matrix: CSR | torch.Tensor, values: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Return the stored values, each times its row's factor."""
    result = _float_type(values)
    if isinstance(matrix, CSR):
        return (values * torch.nn.functional.pad(factors, (0, 1))[row_numbers(matrix)]).to(result)
    return (values * factors[:, None].to(torch.promote_types(result, torch.float32))).to(result)


def _standardized(dense: torch.Tensor, operation: Standardize, patterns: torch.Tensor) -> torch.Tensor:
    device, dtype = dense.device, _float_type(dense)
    result = (dense.to(dtype) - operation.means.on(device, dtype)) * operation.factors.on(device, dtype)
    if operation.limit < torch.finfo(dtype).max:
        result = result.clamp(-operation.limit, operation.limit)
    return result.where(operation.measured.on(device)[patterns.long()], 0)


def _select_sparse(matrix: CSR, numbers: torch.Tensor, width: int) -> CSR:
    """Sort the dropped entries to the end, since only the device knows how many they are."""
    (indices, values), n_rows = entries(matrix), len(matrix)
    columns = numbers[indices.long()]
    places = torch.where(columns >= 0, row_numbers(matrix) * width + columns, n_rows * width)
    places, order = torch.sort(places)
    indptr = torch.searchsorted(places, torch.arange(n_rows + 1, device=places.device) * width)
    return PaddedCSR(indptr, (places % width).to(numbers.dtype), values[order], (n_rows, width))
