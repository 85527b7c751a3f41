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


def tokenize(
    matrix: CSR | torch.Tensor, length: int, scale: torch.Tensor | None, pad: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(matrix, CSR):
        tokens = _rank_sparse(matrix, length, scale)
    else:
        counted, scores = _scores(matrix, scale)
        order = torch.argsort(scores, dim=1, descending=True, stable=True)[:, :length]
        tokens = torch.where(counted.gather(1, order), order, -1)
        tokens = torch.nn.functional.pad(tokens, (0, length - tokens.shape[1]), value=-1)
    mask = tokens >= 0
    return tokens.masked_fill(~mask, pad).contiguous(), mask.contiguous()


def _scores(values: torch.Tensor, scale: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return which values count, and scores that put all the others last."""
    values = values.detach().to(widest_float(values.device))
    counted = (values != 0) & ~values.isnan()
    scores = (values if scale is None else values / scale).clamp(min=torch.finfo(values.dtype).min)
    return counted, torch.where(counted, scores, -torch.inf)


def _rank_sparse(matrix: CSR, length: int, scale: torch.Tensor | None) -> torch.Tensor:
    rows, (indices, values) = row_numbers(matrix), entries(matrix)
    columns = indices.long()
    counted, scores = _scores(values, None if scale is None else scale[columns])
    # Columns ascend within a row, so two stable sorts order by row, then score, then column.
    order = torch.argsort(scores, descending=True, stable=True)
    order = order[torch.argsort(rows[order], stable=True)]
    places = torch.arange(len(rows), device=rows.device) - matrix.indptr[rows]
    # What does not fit goes to a spare row or column, which spares the host a count of what does.
    places = torch.where(counted[order], places, length).clamp_(max=length)
    tokens = rows.new_full((len(matrix) + 1, length + 1), -1)
    return tokens.index_put_((rows, places), columns[order])[:-1, :-1]
