"""Launch the Triton kernels, with a pass's tables in the form that they take."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from cellpipes._kernels.instructions import MULTIPLY, SELECT, STANDARDIZE
from cellpipes._types import Array
from cellpipes._values.csr import CSR, assemble
from cellpipes._values.device_rows import DeviceRows, unpack
from cellpipes._values.operations import new_numbers
from cellpipes._values.row_pass import RowPass
from cellpipes._values.tensors import TORCH_TYPES, batch_dtype

Decode: TypeAlias = Callable[[DeviceRows], CSR | torch.Tensor]


def _triton_type(dtype: np.dtype[Any]) -> object:
    import triton.language  # Here, since it may be missing and takes long to import.

    return getattr(triton.language, "uint8" if dtype.kind == "b" else dtype.name)


def dense_constants(row_pass: RowPass, stored: np.dtype[Any]) -> tuple[object, ...]:
    """Return the constant arguments of `decode_dense`."""
    from cellpipes._kernels import gpu

    codes = [each.code for each in row_pass.instructions]
    if len(codes) > gpu.MOST_INSTRUCTIONS.value:
        raise ValueError(
            f"it takes up to {gpu.MOST_INSTRUCTIONS.value} steps, and this pipe has {len(codes)}"
        )
    standardizes = int(STANDARDIZE in codes)
    length, digits, slots, n_given = len(codes) - standardizes, 0, 0, 0
    for step, each in enumerate(row_pass.instructions[:length]):
        digits += each.code * 256**step
        slots += (codes[:step].count(MULTIPLY) if each.code == MULTIPLY else n_given) * 256**step
        n_given += each.per_cell is not None
    first_select = codes.index(SELECT) if SELECT in codes else length
    types = _triton_type(stored), _triton_type(row_pass.dtype)
    return *types, digits, length, first_select, slots, len(row_pass.per_cell), standardizes


def _numbers_by_step(row_pass: RowPass) -> list[Array]:
    """Return each stored column's number before each instruction, and at the end."""
    steps, widths = [np.arange(row_pass.width, dtype=np.int32)], iter(row_pass.widths)
    for sources in (each.sources for each in row_pass.instructions):
        before = steps[-1]
        steps.append(
            before
            if sources is None
            else np.where(before >= 0, new_numbers(sources, next(widths))[before], -1)
        )
    return steps


def _feature_tables(row_pass: RowPass) -> tuple[Array | None, Array | None]:
    """Return the `weights` and `measured` of `decode_dense`."""
    weights: list[Array] = []
    measured = None
    for each, numbers in zip(row_pass.instructions, _numbers_by_step(row_pass), strict=False):
        if each.weights is not None and each.measured is not None:
            weights.insert(0, each.weights.ravel())
            measured = np.ascontiguousarray(each.measured, np.uint8)
        elif each.weights is not None:
            weights.append(each.weights[0, numbers])
    return np.concatenate(weights).astype(row_pass.dtype) if weights else None, measured


def dense_kernel(row_pass: RowPass, stored: np.dtype[Any], device: torch.device) -> Decode:
    from cellpipes._kernels.gpu import WARPS, decode_dense

    dtype, out_width, per_cell = row_pass.densify, row_pass.widths[-1], row_pass.per_cell
    numbers = np.stack(_numbers_by_step(row_pass)) if len(row_pass.widths) > 1 else np.zeros(1, np.int32)
    targets = np.array([*(each.target for each in row_pass.instructions), 0.0])
    tables = [
        None if array is None else torch.from_numpy(array).to(device)
        for array in (numbers, targets, *_feature_tables(row_pass))
    ]
    fixed = (*tables, row_pass.width, out_width, *dense_constants(row_pass, stored))

    def decode(rows: DeviceRows) -> torch.Tensor:
        out = torch.empty((rows.n_rows, out_width), dtype=dtype, device=device)
        given = torch.stack([rows.per_cell[source] for source in per_cell], dim=1) if per_cell else None
        if rows.n_rows and out_width:
            decode_dense[(rows.n_rows,)](
                rows.packed, rows.table, rows.first, out, given, *fixed, num_warps=WARPS
            )
        return out

    return decode


def sparse_kernel(width: int, stored: np.dtype[Any], device: torch.device) -> Decode:
    from cellpipes._kernels.gpu import WARPS, decode_sparse

    stored_type, dtype = _triton_type(stored), TORCH_TYPES[batch_dtype(stored)]

    def decode(rows: DeviceRows) -> CSR | torch.Tensor:
        if not rows.n_values:
            return unpack(rows, width, stored)  # Triton takes no empty tensors.
        indptr = torch.empty(rows.n_rows + 1, dtype=torch.int64, device=device)
        indices = torch.empty(rows.n_values, dtype=torch.int32, device=device)
        data = torch.empty(rows.n_values, dtype=dtype, device=device)
        decode_sparse[(rows.n_rows,)](
            rows.packed, rows.table, rows.first, indptr, indices, data, stored_type, num_warps=WARPS
        )
        return assemble(indptr, indices, data, (rows.n_rows, width))

    return decode
