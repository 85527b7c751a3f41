"""The transforms as torch operations, which run on any device."""

import torch

from cellpipes._values.csr import CSR, assemble, row_numbers


def float_type(values: torch.Tensor) -> torch.dtype:
    return values.dtype if values.is_floating_point() else torch.float32


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _factors(sums: torch.Tensor, total: float) -> torch.Tensor:
    return torch.where(sums != 0, total / sums, 1.0)


def normalized_values(matrix: CSR | torch.Tensor, total: float) -> torch.Tensor:
    """Give the stored values with each row scaled to `total`. Sums are wide, lest half floats overflow."""
    wide = widest_float(matrix.device)
    if isinstance(matrix, CSR):
        rows, values = row_numbers(matrix), matrix.data.to(wide)
        sums = values.new_zeros(len(matrix)).index_add_(0, rows, values)
        return (values * _factors(sums, total)[rows]).to(float_type(matrix.data))
    factors = _factors(matrix.sum(dim=1, keepdim=True, dtype=wide), total)
    working = torch.promote_types(float_type(matrix), torch.float32)
    return (matrix * factors.to(working)).to(float_type(matrix))


def _from_sorted(
    rows: torch.Tensor, columns: torch.Tensor, data: torch.Tensor, shape: tuple[int, int]
) -> CSR:
    indptr = torch.searchsorted(rows.contiguous(), torch.arange(shape[0] + 1, device=rows.device))
    return assemble(indptr, columns.contiguous(), data, shape)


def sparse_from_dense(matrix: torch.Tensor) -> CSR:
    rows, columns = matrix.nonzero(as_tuple=True)
    return _from_sorted(rows, columns, matrix[rows, columns], (matrix.shape[0], matrix.shape[1]))


def select_dense(matrix: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    return matrix.index_select(1, sources.clamp(min=0)).masked_fill_(sources < 0, 0)


def select_sparse(matrix: CSR, numbers: torch.Tensor, width: int) -> CSR:
    columns = numbers[matrix.indices.long()]
    kept = (columns >= 0).nonzero().squeeze(1)
    rows, columns = row_numbers(matrix)[kept], columns[kept]
    order = torch.argsort(rows * width + columns)
    return _from_sorted(rows, columns[order], matrix.data[kept[order]], (len(matrix), width))


def tokenize(
    matrix: CSR, length: int, scale: torch.Tensor | None, pad: int
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = row_numbers(matrix), matrix.indices.long()
    values = matrix.data.detach().to(widest_float(matrix.device))
    counted = (values != 0) & ~values.isnan()
    scores = torch.where(counted, values if scale is None else values / scale[columns], -torch.inf)
    # Columns ascend within a row, so two stable sorts order by row, then score, then column.
    order = torch.argsort(scores, descending=True, stable=True)
    order = order[torch.argsort(rows[order], stable=True)]
    places = torch.arange(len(rows), device=rows.device) - matrix.indptr[rows]
    # What does not fit goes to a spare column, which spares the device a count of what does.
    places = torch.where(counted[order], places, length).clamp_(max=length)
    tokens = rows.new_full((len(matrix), length + 1), -1).index_put_((rows, places), columns[order])[
        :, :length
    ]
    mask = tokens >= 0
    return tokens.masked_fill(~mask, pad).contiguous(), mask.contiguous()
