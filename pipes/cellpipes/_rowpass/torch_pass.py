"""The operations in torch, which runs on any device. Only `apply_checked` makes the host wait for it."""

import itertools
import math
from collections.abc import Sequence

import torch

from cellpipes._rowpass.operations import (
    CellNumbers,
    Densify,
    DivideByGeometricMean,
    Elementwise,
    Multiply,
    Normalize,
    Operation,
    PerFeature,
    Select,
    Standardize,
    float_type,
    widest_float,
)
from cellpipes._values.csr import CSR, PaddedCSR, entries, row_numbers, scatter, with_values
from cellpipes._values.ranges import Checks, stage_name

BATCH_MATRIX = "A matrix in the batch"
_USE_COUNTS = (
    "These values may be scaled already. Open the counts, as with matrices={'X': 'layers/counts'}, "
    "or put this stage before the one that makes values negative."
)


def apply_checked(
    operations: Sequence[Operation],
    matrix: CSR | torch.Tensor,
    numbers: CellNumbers,
    name: str = BATCH_MATRIX,
) -> CSR | torch.Tensor:
    """Do as `apply`, but raise where finite values give NaN, infinity or a meaningless result."""
    checks = Checks(name)
    result = apply(operations, matrix, numbers, None if matrix.dtype.is_complex else checks)
    checks.finish()
    return result


def apply(
    operations: Sequence[Operation],
    matrix: CSR | torch.Tensor,
    numbers: CellNumbers,
    checks: Checks | None = None,
) -> CSR | torch.Tensor:
    for _, group in itertools.groupby(operations, lambda operation: isinstance(operation, Densify)):
        run, dtype = list(group), matrix.dtype
        # A product can overflow a half float before the logarithm that follows brings it back.
        widens = dtype in (torch.float16, torch.bfloat16) and any(
            isinstance(each, Multiply | Standardize) for each in run
        )
        matrix = _cast(matrix, torch.float32) if widens else matrix
        for operation in run:
            operation.check_width(matrix.shape[1])
            matrix = _apply_one(operation, matrix, numbers, checks)
        if widens and checks:
            checks.cast(_values(matrix), dtype)
        matrix = _cast(matrix, dtype) if widens else matrix
    return matrix


def _values(matrix: CSR | torch.Tensor) -> torch.Tensor:
    return entries(matrix)[1] if isinstance(matrix, CSR) else matrix


def _cast(matrix: CSR | torch.Tensor, dtype: torch.dtype) -> CSR | torch.Tensor:
    return with_values(matrix, entries(matrix)[1].to(dtype)) if isinstance(matrix, CSR) else matrix.to(dtype)


def _apply_one(
    operation: Operation, matrix: CSR | torch.Tensor, numbers: CellNumbers, checks: Checks | None
) -> CSR | torch.Tensor:
    values = _values(matrix)
    match operation:
        case Densify():
            dtype = operation.dtype_after(values.dtype, not isinstance(matrix, CSR))
            if checks:
                checks.cast(values, dtype)
            return scatter(matrix, dtype) if isinstance(matrix, CSR) else matrix.to(dtype)
        case Select():
            if isinstance(matrix, CSR):
                return map_columns(matrix, operation.numbers(matrix.shape[1]), len(operation), sums=False)
            sources = operation.sources.on(matrix.device)
            return matrix.index_select(1, sources.clamp(min=0)).masked_fill_(sources < 0, 0)
        case Standardize():
            dense = scatter(matrix, float_type(values.dtype)) if isinstance(matrix, CSR) else matrix
            result = _standardized(dense, operation, numbers[operation.per_cell])
            if checks:
                checks.overflow(dense, result, operation.label)
            return result
        case Normalize():
            result = _normalized(operation, matrix, numbers, checks)
        case DivideByGeometricMean():
            logs = values.to(torch.promote_types(values.dtype, torch.float32)).log1p()
            means = _row_sums(matrix, logs) / (matrix.shape[1] - numbers[operation.per_cell]).clamp(min=1)
            result = _scaled(matrix, values, (-means).exp()).masked_fill_(values == 0, 0)
            if checks:
                _require_above(-1, values, operation.label, checks)
                checks.overflow(values, result, operation.label, _by_entry(matrix, means).isfinite())
        case Multiply():
            weights = operation.weights.on(values.device, float_type(values.dtype))
            result = values * (weights[entries(matrix)[0].long()] if isinstance(matrix, CSR) else weights)
            if checks:
                checks.overflow(values, result, operation.label)
        case Elementwise():
            result = operation.of(values)
            if checks:
                _require_above(operation.kind.undefined_up_to, values, operation.label, checks)
                checks.overflow(values, result, operation.label)
        case _:
            raise NotImplementedError(f"There are no torch operations for {operation.word}.")
    return with_values(matrix, result) if isinstance(matrix, CSR) else result


def _require_above(bound: float, values: torch.Tensor, label: str, checks: Checks) -> None:
    if bound > -math.inf:
        text = f"has the value {{}} within .{stage_name(label)}(), which needs values above {bound:g}. "
        checks.refuse((values <= float(bound)) & values.isfinite(), values, ValueError, text + _USE_COUNTS)


def _normalized(
    operation: Normalize, matrix: CSR | torch.Tensor, numbers: CellNumbers, checks: Checks | None
) -> torch.Tensor:
    values = _values(matrix)
    if operation.per_cell is None:
        totals = _row_sums(matrix, values)
        result = _scaled(matrix, values, _factors(totals, operation.target_sum))
    else:
        totals = numbers[operation.per_cell]
        factors = _factors(totals, operation.target_sum).where((totals >= 0) & totals.isfinite(), torch.nan)
        result = _scaled(matrix, values, factors).masked_fill_(values == 0, 0)
    if checks:
        totals, is_own = _by_entry(matrix, totals), operation.per_cell is None
        # A row's own sum is NaN or infinite only if one of its values is, which is not a stage's fault.
        is_bad = (totals <= 0) & totals.isfinite() if is_own else (totals < 0) | ~totals.isfinite()
        remedy = _USE_COUNTS if is_own else "Correct that column, or the .map() that makes it."
        text = f"has a cell whose total is {{}}, and .{operation.label}() needs a positive one. {remedy}"
        checks.refuse(is_bad & (values != 0), totals, ValueError, text)
        checks.overflow(values, result, operation.label, totals.isfinite())
    return result


def _by_entry(matrix: CSR | torch.Tensor, by_row: torch.Tensor) -> torch.Tensor:
    """Return each value's number from `by_row`, or a column that broadcasts to that."""
    if isinstance(matrix, CSR):
        return torch.nn.functional.pad(by_row, (0, 1))[row_numbers(matrix)]
    return by_row[:, None]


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
    result = float_type(values.dtype)
    if isinstance(matrix, CSR):
        return (values * _by_entry(matrix, factors)).to(result)
    return (values * factors[:, None].to(torch.promote_types(result, torch.float32))).to(result)


def _standardized(dense: torch.Tensor, operation: Standardize, patterns: torch.Tensor) -> torch.Tensor:
    device, dtype = dense.device, float_type(dense.dtype)
    result = (dense.to(dtype) - operation.means.on(device, dtype)) * operation.factors.on(device, dtype)
    if operation.limit < torch.finfo(dtype).max:
        result = result.clamp(-operation.limit, operation.limit)
    return result.where(operation.measured.on(device)[patterns.long()], 0)


def map_columns(
    matrix: CSR | torch.Tensor, targets: PerFeature, width: int, *, sums: bool
) -> CSR | torch.Tensor:
    """Do as a `ColumnMap` with these `targets`. Without `sums`, no two columns may share one."""
    numbers, n_rows = targets.on(matrix.device), len(matrix)
    if not isinstance(matrix, CSR):
        added = matrix.new_zeros(n_rows, width + 1).index_add_(1, numbers.where(numbers >= 0, width), matrix)
        return added[:, :width]
    # Dropped entries are sorted to the end, since only the device knows how many they are.
    (indices, values), end = entries(matrix), n_rows * width
    columns = numbers[indices.long()]
    places, order = torch.where(columns >= 0, row_numbers(matrix) * width + columns, end).sort(stable=sums)
    kept = values[order].masked_fill_(places == end, 0)  # No later check may object to padding.
    if sums:
        groups = (places.diff(prepend=places[:1]) != 0).cumsum(0)
        kept = torch.zeros_like(kept).index_add_(0, groups, kept)
        places = torch.full_like(places, end).scatter_(0, groups, places)
    indptr = torch.searchsorted(places, torch.arange(n_rows + 1, device=places.device) * width)
    return PaddedCSR(indptr, (places % width).to(numbers.dtype), kept, (n_rows, width))
