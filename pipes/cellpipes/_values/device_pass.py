"""From packed rows on a device to a batch's matrix: by a Triton kernel that has proved right, or by torch."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from cellpipes._kernels import packing
from cellpipes._kernels.fused import SELECT
from cellpipes._matrix.matrix import RowSpans
from cellpipes._runtime.resources import DEFAULT_RESOURCES
from cellpipes._values import transforms_torch
from cellpipes._values.csr import CSR, assemble
from cellpipes._values.device_rows import DeviceRows, unpack, write_table
from cellpipes._values.operations import Densify, Operation, new_numbers
from cellpipes._values.packed import pack
from cellpipes._values.row_pass import RowPass, plan_pass
from cellpipes._values.tensors import TORCH_TYPES, batch_dtype

Decode: TypeAlias = Callable[[DeviceRows], CSR | torch.Tensor]

# The kernel's results for each type, and how far they may lie from torch's. Others must be equal.
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# Rows for the check: empty, short enough for long gaps, and longer than the kernel's block.
_CHECKED_SIZES = (0, 3, 40, 2500)


@dataclass(frozen=True, eq=False)
class DevicePass:
    """How one matrix of a batch is made on a device."""

    width: int
    stored: np.dtype[Any]
    # What the kernel does as it decodes, which ends in a dense matrix; or nothing, for a sparse one.
    fused: tuple[Operation, ...]
    row_pass: RowPass | None
    # What torch operations do after that.
    rest: tuple[Operation, ...]

    def run(self, rows: DeviceRows) -> CSR | torch.Tensor:
        device = rows.packed.device
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):  # Triton launches on the current GPU, wherever its tensors are.
                return self.run(rows)
        matrix = _choose_decoder(self, device)(rows)
        for operation in self.rest:
            matrix = transforms_torch.apply(operation, matrix)
        return matrix

    def decode_with_torch(self, rows: DeviceRows) -> CSR | torch.Tensor:
        matrix: CSR | torch.Tensor = unpack(rows, self.width, self.stored)
        for operation in self.fused:
            matrix = transforms_torch.apply(operation, matrix)
        return matrix


@functools.lru_cache(maxsize=128)
def plan_device_pass(
    operations: tuple[Operation, ...], width: int, stored: np.dtype[Any], is_dense: bool
) -> DevicePass:
    if is_dense:
        # It was packed as its non-zeros, so it is densified first, which the operations can fuse with.
        operations = (Densify(TORCH_TYPES[batch_dtype(stored)]), *operations)
    row_pass = plan_pass(operations, width, batch_dtype(stored), False)
    if row_pass.densify in _TOLERANCES or is_dense:
        fused = operations[: len(operations) - len(row_pass.rest)]
        return DevicePass(width, stored, fused, row_pass, row_pass.rest)
    return DevicePass(width, stored, (), None, operations)


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.lru_cache(maxsize=128)
def _choose_decoder(plan: DevicePass, device: torch.device) -> Decode:
    """Return the kernel if it compiles and agrees with torch on a few rows. This waits, once."""
    if not runs_triton(device) or plan.width >= 1 << 31:
        return plan.decode_with_torch
    sample = _sample_rows(plan, device)
    expected = plan.decode_with_torch(sample)
    try:
        decode = _dense_kernel(plan, plan.row_pass, device) if plan.row_pass else _sparse_kernel(plan, device)
        if _agree(decode(sample), expected):
            return decode
        cause = "gave other values than torch on a few rows. Please report this"
    except Exception as error:  # Triton, its compiler and the driver raise errors of many types.
        cause = f"cannot run here ({type(error).__name__}: {str(error).strip()[-300:]})"
    warnings.warn(
        f"cellpipes' Triton kernel for {device} {cause}. Batches are made with torch operations instead, "
        "which give the same values and are slower.",
        stacklevel=1,
    )
    return plan.decode_with_torch


def _sample_rows(plan: DevicePass, device: torch.device) -> DeviceRows:
    random = np.random.default_rng(0)
    chosen = [
        np.sort(random.choice(plan.width, min(size, plan.width), replace=False)) for size in _CHECKED_SIZES
    ]
    indptr = np.cumsum([0, *map(len, chosen)])
    values = random.choice([0, 0.5, 1, 1, 2, 3, 100, 30_000], indptr[-1])
    values = (values if plan.stored.itemsize > 1 else values.clip(max=100)).astype(plan.stored)
    spans = RowSpans(indptr[:-1], indptr[1:], np.concatenate(chosen).astype(np.int32), values, owned=False)
    buffer = np.zeros(packing.most_bytes(len(chosen), len(values), plan.width, values.itemsize), np.uint8)
    offsets, table = np.zeros(len(chosen) + 1, np.int64), np.empty((len(chosen) + 1, 2), np.int64)
    sizes = pack(spans, plan.width, "A sample", DEFAULT_RESOURCES, offsets, buffer)
    write_table(offsets[:-1], sizes, table)
    packed, pairs = (torch.from_numpy(array.ravel()).to(device) for array in (buffer, table))
    return DeviceRows(packed, pairs, 0, len(chosen), len(values))


def _agree(found: CSR | torch.Tensor, expected: CSR | torch.Tensor) -> bool:
    if isinstance(found, CSR) and isinstance(expected, CSR):
        return all(
            torch.equal(getattr(found, part), getattr(expected, part))
            for part in ("indptr", "indices", "data")
        )
    assert isinstance(found, torch.Tensor)
    assert isinstance(expected, torch.Tensor)
    tolerance = _TOLERANCES.get(expected.dtype, 0.0)
    return torch.allclose(
        found.double(), expected.double(), rtol=tolerance, atol=tolerance / 1000, equal_nan=True
    )


def _triton_type(dtype: np.dtype[Any]) -> Any:
    import triton.language  # Here, since it may be missing and takes long to import.

    return getattr(triton.language, "uint8" if dtype.kind == "b" else dtype.name)


def dense_constants(row_pass: RowPass, stored: np.dtype[Any]) -> tuple[Any, ...]:
    """Return the constant arguments of `decode_dense`."""
    from cellpipes._kernels import gpu

    codes = [each.code for each in row_pass.instructions]
    if len(codes) > gpu.MOST_INSTRUCTIONS.value:
        raise ValueError(
            f"it takes up to {gpu.MOST_INSTRUCTIONS.value} steps, and this pipe has {len(codes)}"
        )
    digits = sum(code * 8**step for step, code in enumerate(codes))
    first_select = codes.index(SELECT) if SELECT in codes else len(codes)
    return _triton_type(stored), _triton_type(row_pass.dtype), digits, len(codes), first_select


def _numbers_by_step(row_pass: RowPass) -> list[Any]:
    """Return each stored column's number before each instruction, and at the end."""
    steps, widths = [np.arange(row_pass.width, dtype=np.int32)], iter(row_pass.widths)
    for _, _, sources in row_pass.instructions:
        before = steps[-1]
        steps.append(
            before
            if sources is None
            else np.where(before >= 0, new_numbers(sources, next(widths))[before], -1)
        )
    return steps


def _dense_kernel(plan: DevicePass, row_pass: RowPass, device: torch.device) -> Decode:
    from cellpipes._kernels.gpu import WARPS, decode_dense

    dtype, out_width = row_pass.densify, row_pass.widths[-1]
    numbers = np.stack(_numbers_by_step(row_pass)) if len(row_pass.widths) > 1 else np.zeros(1, np.int32)
    targets = np.array([*(each.target_sum for each in row_pass.instructions), 0.0])
    tables = [torch.from_numpy(array).to(device) for array in (numbers, targets)]
    fixed = (*tables, plan.width, out_width, *dense_constants(row_pass, plan.stored))

    def decode(rows: DeviceRows) -> torch.Tensor:
        out = torch.empty((rows.n_rows, out_width), dtype=dtype, device=device)
        if rows.n_rows and out_width:
            decode_dense[(rows.n_rows,)](rows.packed, rows.table, rows.first, out, *fixed, num_warps=WARPS)
        return out

    return decode


def _sparse_kernel(plan: DevicePass, device: torch.device) -> Decode:
    from cellpipes._kernels.gpu import WARPS, decode_sparse

    stored, dtype = _triton_type(plan.stored), TORCH_TYPES[batch_dtype(plan.stored)]

    def decode(rows: DeviceRows) -> CSR | torch.Tensor:
        if not rows.n_values:
            return plan.decode_with_torch(rows)  # Triton takes no empty tensors.
        indptr = torch.empty(rows.n_rows + 1, dtype=torch.int64, device=device)
        indices = torch.empty(rows.n_values, dtype=torch.int32, device=device)
        data = torch.empty(rows.n_values, dtype=dtype, device=device)
        decode_sparse[(rows.n_rows,)](
            rows.packed, rows.table, rows.first, indptr, indices, data, stored, num_warps=WARPS
        )
        return assemble(indptr, indices, data, (rows.n_rows, plan.width))

    return decode
